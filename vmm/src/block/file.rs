//! The host's files and block devices, as every format needs them.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Result, ensure};

pub fn open_image(path: &Path, writable: bool) -> io::Result<File> {
    // Opening a named pipe would hang.
    let kind = path.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a file nor a block device"));
    }
    OpenOptions::new().read(true).write(writable).open(path)
}

pub fn is_protected(path: &Path) -> bool {
    open_image(path, true).is_err() && open_image(path, false).is_ok()
}

/// Unlike the size in its metadata, this is right for a block device too.
pub fn length(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

/// Fills with zeros what lies past the file's end, and returns how many bytes came from the file.
pub fn read_padded(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut done = 0;
    while done < buffer.len() {
        match file.read_at(&mut buffer[done..], offset + done as u64) {
            Ok(0) => break,
            Ok(size) => done += size,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer[done..].fill(0);
    Ok(done)
}

/// Reads a header or a table, whose `size` the caller has bounded.
pub fn read_part(file: &File, what: &str, offset: u64, size: u64) -> Result<Vec<u8>> {
    ensure_reaches(file, what, offset.saturating_add(size))?;
    let mut bytes = vec![0; size.try_into()?];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

pub fn ensure_reaches(file: &File, what: &str, end: u64) -> Result<()> {
    let length = length(file)?;
    ensure!(
        length >= end,
        "it is cut short or damaged: the file has {length} bytes, but needs {end} for its {what}. \
         Copy it again."
    );
    Ok(())
}

/// The `N` bytes at a fixed place in a header.
pub fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| header[offset + index])
}

/// Orders writes to a file. Linux reports lost writes to one `fdatasync` only, so this remembers.
#[derive(Debug, Default)]
pub struct Barrier {
    failed: bool,
}

impl Barrier {
    pub fn sync(&mut self, file: &File) -> io::Result<()> {
        self.check()?;
        file.sync_data().inspect_err(|_| self.failed = true)
    }

    pub fn check(&self) -> io::Result<()> {
        match self.failed {
            true => Err(io::Error::other("an earlier flush lost data")),
            false => Ok(()),
        }
    }
}

/// Data on its way to a file. Each write uses up its start.
pub trait Outgoing {
    fn size(&self) -> usize;
    fn write_to(&mut self, file: &File, offset: u64, size: usize) -> io::Result<()>;
}

impl Outgoing for &[u8] {
    fn size(&self) -> usize {
        self.len()
    }

    fn write_to(&mut self, file: &File, offset: u64, size: usize) -> io::Result<()> {
        let piece = self.split_off(..size).ok_or(io::ErrorKind::UnexpectedEof)?;
        file.write_all_at(piece, offset)
    }
}
