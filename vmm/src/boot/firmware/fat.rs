//! Lists the folders of a FAT file system, by their short names, which firmware takes too.
//!
//! The fatfs crate does far more, but it follows a chain of clusters for ever and does unchecked
//! arithmetic on what it reads, and here that is a guest's to choose.

use std::iter;

use super::boot_loaders::Sector;

const ENTRY_SIZE: usize = 32;
const VOLUME_LABEL: u8 = 0x08;
const FOLDER: u8 = 0x10;
const DELETED: u8 = 0xe5;
/// Of one folder. That is 1024 entries.
const MOST_SECTORS: usize = 64;

pub struct Entry {
    /// In upper case.
    pub name: String,
    pub is_folder: bool,
    cluster: u64,
}

/// Places are in sectors from the start of the disk.
pub struct FileSystem<'a> {
    read: &'a dyn Fn(u64) -> Option<Sector>,
    table: u64,
    /// Of an entry in the table: 12, 16 or 32.
    bits: u64,
    /// With 12 or 16 bits the root lies between these two. With 32 it is a chain like any other.
    fixed_root: u64,
    data: u64,
    root_cluster: u64,
    cluster_size: u64,
    clusters: u64,
}

impl<'a> FileSystem<'a> {
    pub fn at(start: u64, read: &'a dyn Fn(u64) -> Option<Sector>) -> Option<Self> {
        // A sector that can be read is below 2^55, so none of the sums here overflows.
        let boot = read(start)?;
        let field = |offset, size| number(&boot[offset..][..size]);
        let first_set = |short: u64, long| if short == 0 { long } else { short };
        let table = start + field(14, 2);
        let fixed_root = table + field(16, 1) * first_set(field(22, 2), field(36, 4));
        let data = fixed_root + (field(17, 2) * ENTRY_SIZE as u64).div_ceil(512);
        let end = start + first_set(field(19, 2), field(32, 4));
        let clusters = end.checked_sub(data)?.checked_div(field(13, 1))?;
        (field(11, 2) == 512).then_some(Self {
            read,
            table,
            bits: match clusters {
                _ if field(22, 2) == 0 => 32,
                ..4085 => 12,
                _ => 16,
            },
            fixed_root,
            data,
            root_cluster: field(44, 4),
            cluster_size: field(13, 1),
            clusters,
        })
    }

    /// What is in a folder, or with `None` in the root.
    pub fn list(&self, folder: Option<&Entry>) -> Vec<Entry> {
        let sectors = match folder {
            None if self.bits < 32 => (self.fixed_root..self.data).take(MOST_SECTORS).collect(),
            _ => self.chain(folder.map_or(self.root_cluster, |it| it.cluster)),
        };
        let bytes = Vec::from_iter(sectors.into_iter().map_while(self.read).flatten());
        let entries = bytes.chunks(ENTRY_SIZE).take_while(|entry| entry[0] != 0);
        // The parts of a long name have the label's attribute too.
        let entries = entries.filter(|entry| entry[0] != DELETED && entry[11] & VOLUME_LABEL == 0);
        Vec::from_iter(entries.map(|entry| {
            let text = |bytes: &[u8]| bytes.trim_ascii_end().escape_ascii().to_string();
            let name = format!("{}.{}", text(&entry[..8]), text(&entry[8..11]));
            let high = if self.bits == 32 {
                number(&entry[20..22])
            } else {
                0
            };
            Entry {
                name: name.strip_suffix('.').unwrap_or(&name).to_ascii_uppercase(),
                is_folder: entry[11] & FOLDER != 0,
                cluster: high << 16 | number(&entry[26..28]),
            }
        }))
    }

    /// The first sectors of the chain that starts at `cluster`.
    fn chain(&self, cluster: u64) -> Vec<u64> {
        let clusters = iter::successors(Some(cluster), |&cluster| self.after(cluster));
        let places = clusters.map_while(|it| it.checked_sub(2).filter(|&it| it < self.clusters));
        let starts = places.map(|place| self.data + place * self.cluster_size);
        (starts
            .flat_map(|start| start..start + self.cluster_size)
            .take(MOST_SECTORS))
        .collect()
    }

    fn after(&self, cluster: u64) -> Option<u64> {
        let (bit, sector) = (
            cluster * self.bits % 4096,
            self.table + cluster * self.bits / 4096,
        );
        // An entry of 12 bits can straddle two sectors.
        let pair = [(self.read)(sector)?, (self.read)(sector + 1)?];
        let word = number(&pair.as_flattened()[usize::try_from(bit / 8).ok()?..][..4]);
        Some(word >> (bit % 8) & ((1 << self.bits.min(28)) - 1))
    }
}

fn number(little_endian: &[u8]) -> u64 {
    (little_endian.iter().rev()).fold(0, |high, &byte| high << 8 | u64::from(byte))
}
