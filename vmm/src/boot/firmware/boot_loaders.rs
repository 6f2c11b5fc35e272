//! Finds the boot loaders on a disk. All that it reads, a guest may have written.

use std::io;

use super::fat::{Entry, FileSystem};
use crate::block::SECTOR_SIZE;

pub type Sector = [u8; 512];

/// The type of an EFI system partition: in a GPT, as it lies on the disk, and in a master boot record.
const SYSTEM_PARTITION: u128 = 0x2873_2ac1_1ff8_d211_ba4b_00a0_c93e_c93b;
const SYSTEM_PARTITION_IN_MBR: u8 = 0xef;
/// The usual 128 entries.
const GPT_SECTORS: u64 = 32;
const MOST_VENDORS: usize = 16;
/// A vendor's folder may have both, and then shim starts GRUB.
const VENDOR_LOADERS: [&str; 2] = ["SHIMX64.EFI", "GRUBX64.EFI"];

#[derive(Debug, Default, PartialEq)]
pub struct BootLoaders {
    /// The master boot record has code.
    pub for_bios: bool,
    /// There is a `\EFI\BOOT\BOOTX64.EFI`, which firmware finds by itself.
    pub has_efi_fallback: bool,
    /// The paths of those that it must be told of.
    pub of_efi_vendors: Vec<String>,
}

impl BootLoaders {
    /// `read_at` reads the disk. What cannot be read has no boot loader.
    pub fn on(read_at: impl Fn(&mut [u8], u64) -> io::Result<()>) -> Self {
        let read = |number: u64| {
            let (mut sector, offset) = ([0; 512], number.checked_mul(SECTOR_SIZE)?);
            read_at(&mut sector, offset).ok().map(|()| sector)
        };
        let Some(record) = read(0).filter(|sector| sector.ends_with(&[0x55, 0xaa])) else {
            return Self::default();
        };
        let mut found = Self {
            for_bios: record[..440].iter().any(|&byte| byte != 0),
            ..Self::default()
        };
        let start = in_gpt(&read).or_else(|| in_mbr(&record));
        if let Some(system) = start.and_then(|start| FileSystem::at(start, &read)) {
            found.search(&system);
        }
        found
    }

    pub fn for_efi(&self) -> bool {
        self.has_efi_fallback || !self.of_efi_vendors.is_empty()
    }

    fn search(&mut self, system: &FileSystem) -> Option<()> {
        let is_folder = |entry: &Entry| entry.is_folder && !entry.name.starts_with('.');
        let efi = system
            .list(None)
            .into_iter()
            .find(|it| is_folder(it) && it.name == "EFI")?;
        for vendor in system
            .list(Some(&efi))
            .into_iter()
            .filter(is_folder)
            .take(MOST_VENDORS)
        {
            let files = system.list(Some(&vendor));
            let has = |name: &&str| files.iter().any(|it| !it.is_folder && it.name == *name);
            if vendor.name == "BOOT" {
                self.has_efi_fallback = has(&"BOOTX64.EFI");
            } else if let Some(loader) = VENDOR_LOADERS.into_iter().find(has) {
                self.of_efi_vendors
                    .push(format!("\\EFI\\{}\\{loader}", vendor.name));
            }
        }
        Some(())
    }
}

/// The first sector of the system partition.
fn in_gpt(read: &dyn Fn(u64) -> Option<Sector>) -> Option<u64> {
    let header = read(1).filter(|sector| sector.starts_with(b"EFI PART"))?;
    let table = u64::from_le_bytes(*header[72..].first_chunk()?);
    (table..table.checked_add(GPT_SECTORS)?)
        .map_while(read)
        .find_map(|sector| {
            let mut entries = sector.chunks(128);
            let entry = entries.find(|it| it.starts_with(&SYSTEM_PARTITION.to_be_bytes()))?;
            Some(u64::from_le_bytes(*entry[32..].first_chunk()?))
        })
}

fn in_mbr(record: &Sector) -> Option<u64> {
    let entry = record[446..510]
        .chunks(16)
        .find(|it| it[4] == SYSTEM_PARTITION_IN_MBR)?;
    Some(u32::from_le_bytes(*entry[8..].first_chunk()?).into())
}
