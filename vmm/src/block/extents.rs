//! The data of a raw image or a VMDK: stretches of open files, laid end to end.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::chain::{Image, at_most};
use super::format::Format;
use super::vmdk::{Cache, Sparse};

#[derive(Default)]
pub struct Extents {
    /// Each with its place on the disk.
    extents: Vec<(Range<u64>, Extent)>,
    cache: Cache,
}

pub enum Extent {
    Flat {
        file: Arc<File>,
        offset: u64,
        /// What the file would be taken for, by its name, if it began with the right signature.
        named_as: Option<Format>,
    },
    Sparse(Box<Sparse>),
    Zeros,
    Forbidden,
}

impl Extents {
    pub fn push(&mut self, extent: Extent, size: u64) -> Result<()> {
        let start = self.size();
        let end = start.checked_add(size).context("it is too large")?;
        self.extents.push((start..end, extent));
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.extents.last().map_or(0, |(last, _)| last.end)
    }

    pub fn read_at(&mut self, buffer: &mut [u8], at: u64, parent: &mut [Image]) -> io::Result<()> {
        self.for_each_piece(at, buffer.len(), |extent, cache, within, piece| {
            let piece = &mut buffer[piece];
            match extent {
                Extent::Flat { file, offset, .. } => file.read_exact_at(piece, *offset + within),
                Extent::Sparse(sparse) => sparse.read_at(piece, within, cache, parent),
                Extent::Zeros => {
                    piece.fill(0);
                    Ok(())
                }
                Extent::Forbidden => Err(forbidden()),
            }
        })
    }

    pub fn write_at(&mut self, data: &[u8], at: u64, parent: &mut [Image]) -> io::Result<()> {
        self.for_each_piece(at, data.len(), |extent, cache, within, piece| {
            let piece = &data[piece];
            match extent {
                Extent::Flat {
                    named_as: Some(format),
                    offset: 0,
                    ..
                } if within == 0 && piece.starts_with(format.signature()) => {
                    Err(io::Error::other(format!(
                        "the guest's write would make a raw file pass for {}; \
                         give that file a name that ends in .raw",
                        format.description()
                    )))
                }
                Extent::Flat { file, offset, .. } => file.write_all_at(piece, *offset + within),
                Extent::Sparse(sparse) => sparse.write_at(piece, within, cache, parent),
                Extent::Zeros if piece.iter().all(|&byte| byte == 0) => Ok(()),
                Extent::Zeros => Err(io::Error::other(
                    "a ZERO extent has no file to take a write; give it a FLAT one, or use --ephemeral",
                )),
                Extent::Forbidden => Err(forbidden()),
            }
        })
    }

    /// The file and the offset of these bytes, if they lie in one flat extent. A file's first sector
    /// does not count, because writes to it are inspected.
    pub fn flat_stretch(&self, at: u64, size: usize) -> Option<(&File, u64)> {
        let index = (self.extents).partition_point(|(on_disk, _)| on_disk.end <= at);
        let (on_disk, Extent::Flat { file, offset, .. }) = self.extents.get(index)? else {
            return None;
        };
        let offset = offset + (at - on_disk.start);
        (size as u64 <= on_disk.end - at && offset > 0).then_some((file, offset))
    }

    pub fn write_back(&mut self) -> io::Result<()> {
        self.sparse().try_for_each(Sparse::write_back)
    }

    pub fn reload(&mut self, writable: bool) -> Result<()> {
        self.cache = Cache::default();
        self.sparse().try_for_each(|extent| extent.reload(writable))
    }

    fn sparse(&mut self) -> impl Iterator<Item = &mut Sparse> {
        self.extents.iter_mut().filter_map(|(_, it)| match it {
            Extent::Sparse(sparse) => Some(&mut **sparse),
            _ => None,
        })
    }

    /// Cuts a transfer at the extents' borders. Each range of the buffer comes with its offset in
    /// the extent.
    fn for_each_piece(
        &mut self,
        start: u64,
        size: usize,
        mut transfer: impl FnMut(&mut Extent, &mut Cache, u64, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < size {
            let position = start + done as u64;
            let index = (self.extents).partition_point(|(on_disk, _)| on_disk.end <= position);
            let (on_disk, extent) =
                (self.extents.get_mut(index)).ok_or(ErrorKind::UnexpectedEof)?;
            let end = done + at_most(on_disk.end - position, size - done);
            transfer(extent, &mut self.cache, position - on_disk.start, done..end)?;
            done = end;
        }
        Ok(())
    }
}

fn forbidden() -> io::Error {
    let cause = "the descriptor marks that extent NOACCESS";
    io::Error::new(ErrorKind::PermissionDenied, cause)
}
