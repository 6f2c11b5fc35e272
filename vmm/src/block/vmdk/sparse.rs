//! A hosted sparse extent, whose file holds only the grains that have been written.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use flate2::{Decompress, FlushDecompress, Status};

use super::MOST_GRAIN_TABLES;
use super::header::{Header, TABLE_ENTRIES, damaged};
use super::tables::{Grain, Table, Tables, offset_of};
use crate::block::chain::{self, Image, at_most};
use crate::block::file::{field, read_part};

/// With the usual grains, they map 32 GiB.
const CACHED_TABLES: usize = 1024;
/// Before a compressed grain: its sector on the disk, and the size of its data.
const MARKER_SIZE: u64 = 12;

/// Shared by the extents of an image. Each thing is known by where on the disk it starts.
#[derive(Default)]
pub struct Cache {
    tables: Vec<Option<(u64, Box<Table>)>>,
    grain: Vec<u8>,
    /// Which compressed grain `grain` holds.
    inflated: Option<u64>,
}

pub struct Sparse {
    file: Arc<File>,
    header: Header,
    tables: Tables,
    /// Of the extent on the disk.
    start: u64,
    writable: bool,
}

impl Sparse {
    /// `room` is the number of grain tables that it may have.
    pub fn open(file: Arc<File>, start: u64, size: u64, room: u64) -> Result<Self> {
        let header = Header::read(&file)?;
        let capacity = header.capacity;
        ensure!(
            header.grain_tables() <= room,
            "it is too large: with its {capacity} bytes, the disk and its parents need more than \
             {MOST_GRAIN_TABLES} grain tables. Convert it with `qemu-img convert -O qcow2`."
        );
        ensure!(
            capacity >= size && start.checked_add(capacity).is_some(),
            damaged(&format!(
                "it holds {capacity} bytes, and the descriptor says {size}"
            ))
        );
        let tables = Tables::read(&file, &header)?;
        tables.check_grains(&file, &header)?;
        Ok(Self {
            file,
            header,
            tables,
            start,
            writable: false,
        })
    }

    pub fn grain_tables(&self) -> u64 {
        self.header.grain_tables()
    }

    pub fn reload(&mut self, writable: bool) -> Result<()> {
        self.writable = false;
        ensure!(
            Header::read(&self.file)? == self.header,
            "its header has changed since it was opened"
        );
        self.tables = Tables::read(&self.file, &self.header)?;
        if writable {
            ensure!(
                !self.header.is_compressed,
                "it has a compressed extent, which cannot be written. Give --ephemeral."
            );
            self.tables.recover(&self.file, &self.header)?;
        }
        self.writable = writable;
        Ok(())
    }

    pub fn write_back(&mut self) -> io::Result<()> {
        self.tables.write_back(&self.file)
    }

    pub fn read_at(
        &self,
        mut buffer: &mut [u8],
        mut at: u64,
        cache: &mut Cache,
        parent: &mut [Image],
    ) -> io::Result<()> {
        while !buffer.is_empty() {
            let (grain, size) = self.run_at(at, buffer.len(), cache)?;
            let (piece, within);
            (piece, buffer) = buffer.split_at_mut(size);
            within = at % self.header.grain_size;
            match grain {
                Grain::Unallocated => chain::read_at(parent, piece, self.start + at)?,
                Grain::Zeroed => piece.fill(0),
                Grain::At(offset) if self.header.is_compressed => {
                    (self.inflate(offset, at - within, cache))
                        .map_err(|cause| io::Error::other(format!("{cause:#}")))?;
                    piece.copy_from_slice(&cache.grain[at_most(within, usize::MAX)..][..size]);
                }
                Grain::At(offset) => self.file.read_exact_at(piece, offset + within)?,
            }
            at += size as u64;
        }
        Ok(())
    }

    pub fn write_at(
        &mut self,
        mut data: &[u8],
        mut at: u64,
        cache: &mut Cache,
        parent: &mut [Image],
    ) -> io::Result<()> {
        if !self.writable {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        while !data.is_empty() {
            let (grain, size) = self.run_at(at, data.len(), cache)?;
            let piece;
            (piece, data) = data.split_at(size);
            match grain {
                Grain::At(offset) => {
                    (self.file).write_all_at(piece, offset + at % self.header.grain_size)?;
                }
                Grain::Zeroed => self.add_grain(piece, at, cache, &mut [])?,
                Grain::Unallocated => self.add_grain(piece, at, cache, parent)?,
            }
            at += size as u64;
        }
        Ok(())
    }

    /// The grain at `at`, and how many of the next `size` bytes one transfer can move.
    fn run_at(&self, at: u64, size: usize, cache: &mut Cache) -> io::Result<(Grain, usize)> {
        let grain_size = self.header.grain_size;
        let (table, slot) = (self.table_at(at, cache)?, self.position(at).1);
        let (first, mut run) = (Grain::of(table[slot], &self.header), grain_size);
        if let (Grain::At(offset), false) = (first, self.header.is_compressed) {
            for &entry in &table[slot + 1..] {
                if run - at % grain_size >= size as u64 || offset_of(entry) != offset + run {
                    break;
                }
                run += grain_size;
            }
        }
        Ok((first, at_most(run - at % grain_size, size)))
    }

    /// The index of the table that maps `at`, and the slot in that table.
    fn position(&self, at: u64) -> (usize, usize) {
        let grain = at / self.header.grain_size;
        let [index, slot] = [grain / TABLE_ENTRIES, grain % TABLE_ENTRIES];
        (at_most(index, usize::MAX), at_most(slot, usize::MAX))
    }

    fn table_at<'c>(&self, at: u64, cache: &'c mut Cache) -> io::Result<&'c mut Table> {
        let span = self.header.table_span();
        let key = self.start + at / span * span;
        cache.tables.resize(CACHED_TABLES, None);
        let place = &mut cache.tables[at_most(key / span, usize::MAX) % CACHED_TABLES];
        let table = match place.take() {
            Some((known, table)) if known == key => table,
            other => {
                let mut table = other.map_or_else(|| Box::new([0; _]), |(_, table)| table);
                (self.tables).load(&self.file, self.position(at).0, &mut table)?;
                table
            }
        };
        Ok(&mut place.insert((key, table)).1)
    }

    /// The rest of the grain comes from `parent`.
    fn add_grain(
        &mut self,
        data: &[u8],
        at: u64,
        cache: &mut Cache,
        parent: &mut [Image],
    ) -> io::Result<()> {
        let (grain_size, within) = (self.header.grain_size, at % self.header.grain_size);
        let (data, within) = if parent.is_empty() || data.len() as u64 == grain_size {
            (data, within)
        } else {
            cache.inflated = None;
            cache.grain.resize(at_most(grain_size, usize::MAX), 0);
            chain::read_at(parent, &mut cache.grain, self.start + at - within)?;
            cache.grain[at_most(within, usize::MAX)..][..data.len()].copy_from_slice(data);
            (&cache.grain[..], 0)
        };
        let sector = self.tables.allocate(&self.file, grain_size)?;
        self.file.write_all_at(data, offset_of(sector) + within)?;
        let (index, slot) = self.position(at);
        self.tables.set(&self.file, index, slot, sector)?;
        self.table_at(at, cache)?[slot] = sector;
        Ok(())
    }

    /// Leaves in the cache the grain that starts at `at` in the extent and at `offset` in the file.
    fn inflate(&self, offset: u64, at: u64, cache: &mut Cache) -> Result<()> {
        if cache.inflated == Some(self.start + at) {
            return Ok(());
        }
        let fault = || damaged(&format!("the grain at byte {offset} does not decompress"));
        let grain_size = self.header.grain_size;
        let marker = read_part(&self.file, "grains", offset, MARKER_SIZE)?;
        let size = u64::from(u32::from_le_bytes(field(&marker, 8)));
        ensure!(size <= 2 * grain_size, fault());
        let packed = read_part(&self.file, "grains", offset + MARKER_SIZE, size)?;
        cache.inflated = None;
        cache.grain.resize(grain_size.try_into()?, 0);
        let mut zlib = Decompress::new(true);
        let status = zlib.decompress(&packed, &mut cache.grain, FlushDecompress::Finish);
        // The last grain may be short.
        let is_whole = zlib.total_out() >= grain_size.min(self.header.capacity - at);
        ensure!(matches!(status, Ok(Status::StreamEnd)) && is_whole, fault());
        cache.inflated = Some(self.start + at);
        Ok(())
    }
}
