//! Opens the disks of an incoming VM, which may name only files that the user has allowed.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::DiskEntry;
use crate::block::{Allowed, Disk};

impl DiskEntry {
    /// Opens the disk without its lock, which the VM's source may still hold.
    pub fn open(&self, allowed: &Allowed) -> Result<Arc<Disk>> {
        let mut disk =
            Disk::open_unlocked(&self.path, self.read_only, &|path| allowed.admit(path))?;
        disk.write_through = self.write_through;
        let describe = |bytes, read_only| match read_only {
            true => format!("{bytes} bytes, read-only"),
            false => format!("{bytes} bytes, writable"),
        };
        ensure!(
            (disk.size(), disk.is_read_only()) == (self.bytes, self.read_only),
            "the disk {} is {} here, and the guest knows it as {}; \
             both hosts must have the same file under that path",
            self.path.display(),
            describe(disk.size(), disk.is_read_only()),
            describe(self.bytes, self.read_only)
        );
        Ok(Arc::new(disk))
    }
}

#[cfg(test)]
#[path = "allowed_test.rs"]
mod tests;
