//! The grain directory and grain tables of a sparse extent, and their redundant copies.
//!
//! A new entry waits in memory until the grain that it points to is on the host's storage, so the
//! file is sound whenever the process or the host stops. Only the two copies can differ then, and
//! `uncleanShutdown` is set for as long as they might.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

use super::header::{Header, TABLE_ENTRIES, UNCLEAN_SHUTDOWN, damaged};
use crate::block::SECTOR_SIZE;
use crate::block::file::{Barrier, ensure_reaches, length, read_part};

const ENTRY_SIZE: u64 = 4;
const TABLE_SIZE: u64 = TABLE_ENTRIES * ENTRY_SIZE;
/// The entry of a grain of zeros that has no place in the file, and hides the parent's.
const ZEROED: u32 = 1;
const MOST_PENDING: usize = 8192;

#[allow(clippy::cast_possible_truncation)]
pub type Table = [u32; TABLE_ENTRIES as usize];

#[derive(Clone, Copy, PartialEq)]
pub enum Grain {
    Unallocated,
    Zeroed,
    At(u64),
}

impl Grain {
    pub fn of(entry: u32, header: &Header) -> Self {
        match entry {
            0 => Self::Unallocated,
            ZEROED if header.has_zeroed_grains => Self::Zeroed,
            sector => Self::At(offset_of(sector)),
        }
    }
}

struct Directory {
    offset: u64,
    /// The sector of each grain table, or 0.
    tables: Vec<u32>,
}

pub struct Tables {
    /// The primary one is first.
    directories: Vec<Directory>,
    /// Entries that the file lacks as yet, by their offset in it.
    pending: BTreeMap<u64, u32>,
    file_length: u64,
    barrier: Barrier,
}

impl Tables {
    pub fn read(file: &File, header: &Header) -> Result<Self> {
        let (mut directories, mut places) = (Vec::new(), Vec::new());
        for offset in [header.directory]
            .into_iter()
            .chain(header.redundant_directory)
        {
            let size = header.grain_tables() * ENTRY_SIZE;
            let tables =
                Vec::from_iter(entries(&read_part(file, "grain directory", offset, size)?));
            let used = tables.iter().filter(|&&sector| sector != 0);
            places.extend(used.map(|&sector| (offset_of(sector), TABLE_SIZE)));
            places.push((offset, size));
            directories.push(Directory { offset, tables });
        }
        places.sort_unstable();
        let mut end = header.descriptor.end;
        for (offset, size) in places {
            ensure!(
                offset >= end,
                damaged(&format!("its tables overlap at byte {offset}"))
            );
            end = offset + size;
        }
        ensure_reaches(file, "grain tables", end.max(header.overhead))?;
        Ok(Self {
            directories,
            pending: BTreeMap::new(),
            file_length: length(file)?,
            barrier: Barrier::default(),
        })
    }

    /// A new grain goes to the end of the file, where a file that was cut short has an old one.
    pub fn check_grains(&self, file: &File, header: &Header) -> Result<()> {
        let (mut table, mut end) = ([0; _], 0);
        for index in (0..self.directories[0].tables.len()).filter(|&index| self.has(index)) {
            self.load(file, index, &mut table)?;
            if table == [0; _] {
                continue;
            }
            let starts = (index as u64 * TABLE_ENTRIES..).map(|grain| grain * header.grain_size);
            for (&entry, start) in table.iter().zip(starts) {
                let Grain::At(offset) = Grain::of(entry, header) else {
                    continue;
                };
                ensure!(
                    offset >= header.overhead,
                    damaged(&format!("a grain at byte {offset} overlaps its tables"))
                );
                end = end.max(match header.is_compressed {
                    true => offset + 1,
                    false => offset + header.grain_size.min(header.capacity.saturating_sub(start)),
                });
            }
        }
        ensure_reaches(file, "grains", end)
    }

    /// After an unclean shutdown, makes the redundant tables the same as the primary ones.
    pub fn recover(&mut self, file: &File, header: &Header) -> Result<()> {
        if read_part(file, "header", UNCLEAN_SHUTDOWN as u64, 1)? == [0] {
            return Ok(());
        }
        self.check_grains(file, header)?;
        let mut table = [0; _];
        for index in 0..self.directories.get(1).map_or(0, |it| it.tables.len()) {
            self.load(file, index, &mut table)?;
            let copy = match self.directories[1].tables[index] {
                0 => vec![0; size_of::<Table>()],
                sector => read_part(file, "grain tables", offset_of(sector), TABLE_SIZE)?,
            };
            for (slot, (&entry, old)) in table.iter().zip(entries(&copy)).enumerate() {
                if entry != old {
                    self.set(file, index, slot, entry)?;
                }
            }
        }
        self.write_back(file)?;
        Ok(mark_unclean(file, false)?)
    }

    fn has(&self, index: usize) -> bool {
        self.directories[0].tables[index] != 0
    }

    pub fn load(&self, file: &File, index: usize, table: &mut Table) -> io::Result<()> {
        if !self.has(index) {
            table.fill(0);
            return Ok(());
        }
        let start = offset_of(self.directories[0].tables[index]);
        file.read_exact_at(zerocopy::IntoBytes::as_mut_bytes(table), start)?;
        for (&offset, &entry) in self.pending.range(start..start + TABLE_SIZE) {
            table[usize::try_from((offset - start) / ENTRY_SIZE).map_err(io::Error::other)?] =
                entry;
        }
        Ok(())
    }

    /// Appends `size` bytes of zeros, at a multiple of that size. Returns their sector.
    pub fn allocate(&mut self, file: &File, size: u64) -> io::Result<u32> {
        let start = self.file_length.next_multiple_of(size);
        let sector = u32::try_from(start / SECTOR_SIZE)
            .map_err(|_| io::Error::other("a sparse extent cannot grow past 2 TiB"))?;
        file.set_len(start + size)?;
        self.file_length = start + size;
        Ok(sector)
    }

    /// Sets an entry of table `index`, for a grain that has been written.
    pub fn set(&mut self, file: &File, index: usize, slot: usize, entry: u32) -> io::Result<()> {
        if self.pending.len() >= MOST_PENDING {
            self.write_back(file)?;
        }
        for copy in 0..self.directories.len() {
            if self.directories[copy].tables[index] == 0 {
                let sector = self.allocate(file, TABLE_SIZE)?;
                let directory = &mut self.directories[copy];
                directory.tables[index] = sector;
                (self.pending).insert(directory.offset + index as u64 * ENTRY_SIZE, sector);
            }
        }
        for directory in &self.directories {
            let table = offset_of(directory.tables[index]);
            self.pending.insert(table + slot as u64 * ENTRY_SIZE, entry);
        }
        Ok(())
    }

    pub fn write_back(&mut self, file: &File) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        mark_unclean(file, true)?;
        self.barrier.sync(file)?;
        let pending = Vec::from_iter(&self.pending);
        for run in pending.chunk_by(|a, b| a.0 + ENTRY_SIZE == *b.0) {
            let bytes = Vec::from_iter(run.iter().flat_map(|(_, entry)| entry.to_le_bytes()));
            file.write_all_at(&bytes, *run[0].0)?;
        }
        if self.directories.len() > 1 {
            self.barrier.sync(file)?;
        }
        mark_unclean(file, false)?;
        self.pending.clear();
        Ok(())
    }
}

fn mark_unclean(file: &File, is_unclean: bool) -> io::Result<()> {
    file.write_all_at(&[is_unclean.into()], UNCLEAN_SHUTDOWN as u64)
}

fn entries(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}

pub fn offset_of(sector: u32) -> u64 {
    u64::from(sector) * SECTOR_SIZE
}
