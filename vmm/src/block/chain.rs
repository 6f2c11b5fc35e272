//! An image and its backing files. Each shows the next one wherever it has no data of its own.

use std::fs::File;
use std::io;

use anyhow::Result;

use super::extents::Extents;
use super::file::Outgoing;
use super::qcow2::Qcow2;

pub enum Image {
    /// A raw image or a VMDK.
    Extents(Extents),
    Qcow2(Qcow2),
}

impl Image {
    pub fn size(&self) -> u64 {
        match self {
            Self::Extents(image) => image.size(),
            Self::Qcow2(image) => image.size(),
        }
    }

    pub fn flat_stretch(&self, offset: u64, size: usize) -> Option<(&File, u64)> {
        match self {
            Self::Extents(image) => image.flat_stretch(offset, size),
            Self::Qcow2(_) => None,
        }
    }

    pub fn write_at(&mut self, data: &[u8], offset: u64, backing: &mut [Self]) -> io::Result<()> {
        match self {
            Self::Extents(image) => image.write_at(data, offset, backing),
            Self::Qcow2(image) => image.write_at(data, offset, backing),
        }
    }

    /// Writes as much of the start of `data` as needs no buffer, which may be none of it.
    pub fn write_in_place(
        &mut self,
        data: &mut dyn Outgoing,
        offset: u64,
        has_backing: bool,
    ) -> io::Result<()> {
        let size = data.size();
        match self {
            Self::Extents(image) => (image.flat_stretch(offset, size))
                .map_or(Ok(()), |(file, at)| data.write_to(file, at, size)),
            Self::Qcow2(image) => image.write_in_place(data, offset, has_backing),
        }
    }

    /// Writes the table entries for newly allocated data, once that data is on the host's storage.
    pub fn write_back(&mut self) -> io::Result<()> {
        match self {
            Self::Extents(image) => image.write_back(),
            Self::Qcow2(image) => image.write_back(),
        }
    }

    /// Forgets all that it knows of its files. Only a `writable` image ever changes its tables.
    pub fn reload(&mut self, writable: bool) -> Result<()> {
        match self {
            Self::Extents(image) => image.reload(writable),
            Self::Qcow2(image) => image.reload(writable),
        }
    }
}

/// Past the end of an image, and below the last one, there are zeros.
pub fn read_at(chain: &mut [Image], buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let Some((image, backing)) = chain.split_first_mut() else {
        buffer.fill(0);
        return Ok(());
    };
    let inside = at_most(image.size().saturating_sub(offset), buffer.len());
    let (buffer, beyond) = buffer.split_at_mut(inside);
    beyond.fill(0);
    match image {
        Image::Extents(image) => image.read_at(buffer, offset, backing),
        Image::Qcow2(image) => image.read_at(buffer, offset, backing),
    }
}

/// The smaller of a size on a disk and one in memory.
pub fn at_most(size: u64, limit: usize) -> usize {
    usize::try_from(size).map_or(limit, |size| size.min(limit))
}
