//! Takes a disk's writes in place of its image, and is thrown away.
//!
//! Its two files are sparse and have no name, so they are gone when the process is, however it ends.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::SECTOR_SIZE;
use super::chain::{self, Image};

#[allow(clippy::cast_possible_truncation)]
const SECTOR: usize = SECTOR_SIZE as usize;

pub struct Layer {
    folder: PathBuf,
    /// Each written sector, at its place on the disk.
    data: File,
    /// A byte for each sector of the disk, which is 1 once it has been written.
    marks: File,
}

impl Layer {
    pub fn new(disk_size: u64) -> Result<Self> {
        // Many systems keep /tmp in memory.
        let folder = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
        let folder = PathBuf::from(folder.unwrap_or("/var/tmp".into()));
        let create = |size| {
            let file = tempfile::tempfile_in(&folder);
            (file.and_then(|file| file.set_len(size).map(|()| file))).with_context(|| {
                format!(
                    "cannot make a file for its writes in {}; set TMPDIR to another folder",
                    folder.display()
                )
            })
        };
        let (data, marks) = (create(disk_size)?, create(disk_size / SECTOR_SIZE)?);
        Ok(Self {
            folder,
            data,
            marks,
        })
    }

    pub fn read_at(
        &self,
        image: &mut [Image],
        mut buffer: &mut [u8],
        mut at: u64,
    ) -> io::Result<()> {
        let mut marks = vec![0; whole_sectors(buffer.len(), at)?];
        self.marks.read_exact_at(&mut marks, at / SECTOR_SIZE)?;
        for run in marks.chunk_by(|a, b| a == b) {
            let piece;
            (piece, buffer) = buffer.split_at_mut(run.len() * SECTOR);
            match run[0] {
                0 => chain::read_at(image, piece, at)?,
                _ => self.data.read_exact_at(piece, at)?,
            }
            at += piece.len() as u64;
        }
        Ok(())
    }

    pub fn write_at(&self, data: &[u8], at: u64) -> io::Result<()> {
        let marks = vec![1; whole_sectors(data.len(), at)?];
        let written = (self.data.write_all_at(data, at))
            .and_then(|()| self.marks.write_all_at(&marks, at / SECTOR_SIZE));
        written.map_err(|cause| {
            let folder = self.folder.display();
            io::Error::other(format!("its writes go to {folder} (or $TMPDIR): {cause}"))
        })
    }
}

fn whole_sectors(size: usize, at: u64) -> io::Result<usize> {
    let is_aligned = size.is_multiple_of(SECTOR) && at.is_multiple_of(SECTOR_SIZE);
    Ok(is_aligned
        .then_some(size / SECTOR)
        .ok_or(ErrorKind::InvalidInput)?)
}
