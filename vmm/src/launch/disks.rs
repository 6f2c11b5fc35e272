//! Opens the disks that settings name.

use std::sync::Arc;

use anyhow::Result;

use crate::block::{Access, Allowed, Disk};
use crate::config::{CdImage, Config};

/// In the guest's order: the hard disks, and then the CD images.
pub fn open(config: &Config) -> Result<Vec<Arc<Disk>>> {
    let (allowed, mut disks) = (Allowed::new(&config.allowed)?, Vec::new());
    for disk in &config.disks {
        let access = if disk.ephemeral {
            Access::Ephemeral
        } else {
            Access::Write
        };
        let mut opened = Disk::open(&disk.path, access, &allowed)?;
        opened.write_through = disk.write_through;
        disks.push(Arc::new(opened));
    }
    for CdImage { slot, path } in &config.cd_images {
        match Disk::open(path, Access::Read, &allowed) {
            Ok(opened) => disks.push(Arc::new(opened)),
            Err(error) => log::warn!("the guest runs without the CD in {slot}: {error:#}"),
        }
    }
    Ok(disks)
}
