//! Disk images: raw files, block devices and flat VMDKs, locked for as long as they are open.

mod format;
mod vmdk;

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::input;

pub const SECTOR_SIZE: u64 = 512;

type Admit<'a> = &'a dyn Fn(&Path) -> Result<PathBuf>;

pub struct Disk {
    path: PathBuf,
    files: Vec<File>,
    extents: Vec<Extent>,
    read_only: bool,
    /// Linux reports lost writes to one flush only, and the next would succeed without them.
    flush_failed: Mutex<bool>,
}

/// A stretch of the disk that lies in one piece in one file.
struct Extent {
    on_disk: Range<u64>,
    file: usize,
    file_offset: u64,
}

/// An extent as an image describes it, in bytes.
#[derive(Debug, PartialEq)]
struct Part {
    path: PathBuf,
    offset: u64,
    size: u64,
    read_only: bool,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let disk = Self::open_unlocked(path, false, &|path| Ok(path.to_owned()))?;
        disk.lock()?;
        Ok(disk)
    }

    /// `admit` is asked about every file before it is opened, and gives the path to use. It is asked
    /// again about what was opened, in case a link has taken the place of a name in between.
    pub fn open_unlocked(path: &Path, read_only: bool, admit: Admit) -> Result<Self> {
        Self::assemble(path, read_only, admit).with_context(|| cannot_use(path))
    }

    /// Taking a lock that we hold does nothing.
    pub fn lock(&self) -> Result<()> {
        let kind = match self.read_only {
            true => libc::F_RDLCK,
            false => libc::F_WRLCK,
        };
        (self.files.iter().try_for_each(|file| set_lock(file, kind)))
            .with_context(|| cannot_use(&self.path))
    }

    /// If this fails, whoever wants the disk next is told that it is in use.
    pub fn unlock(&self) {
        for file in &self.files {
            let _ = set_lock(file, libc::F_UNLCK);
        }
    }

    /// When it was last written, in nanoseconds since 1970. A block device does not tell, and gives 0.
    pub fn modified(&self) -> u64 {
        let of = |file: &File| {
            let found = file.metadata().ok().filter(|found| found.is_file())?;
            let time = found.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
            time.as_nanos().try_into().ok()
        };
        self.files.iter().filter_map(of).max().unwrap_or(0)
    }

    fn assemble(path: &Path, read_only: bool, admit: Admit) -> Result<Self> {
        admit(path)?;
        let mut parts = format::parts(path, &confirm(open_image(path, false)?, admit)?)?;
        for part in &mut parts {
            part.path = admit(&part.path)?;
        }
        let mut read_only = read_only || parts.iter().any(|part| part.read_only);
        if !read_only && let Some(part) = parts.iter().find(|part| is_protected(&part.path)) {
            let part = part.path.display();
            log::warn!("you cannot write to {part}, so the guest gets a read-only disk");
            read_only = true;
        }

        let (mut paths, mut files, mut extents) = (Vec::new(), Vec::new(), Vec::new());
        let mut size = 0u64;
        for part in &parts {
            let name = part.path.display();
            let known = paths.iter().position(|&known| known == &part.path);
            let file = known.unwrap_or(files.len());
            if known.is_none() {
                let opened = open_image(&part.path, !read_only);
                let opened = opened.with_context(|| format!("cannot open {name}"))?;
                files.push(confirm(opened, admit)?);
                paths.push(&part.path);
            }
            let length = length(&files[file])?;
            let needed = part.offset.saturating_add(part.size);
            ensure!(
                length >= needed,
                "{name} has {length} bytes, but the descriptor needs {needed}. Copy it again."
            );
            let end = size.checked_add(part.size).context("it is too large")?;
            extents.push(Extent {
                on_disk: size..end,
                file,
                file_offset: part.offset,
            });
            size = end;
        }
        Ok(Self {
            path: path.to_owned(),
            files,
            extents,
            read_only,
            flush_failed: Mutex::new(false),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.extents.last().map_or(0, |last| last.on_disk.end)
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.for_each_piece(offset, buffer.len(), |file, offset, piece| {
            file.read_exact_at(&mut buffer[piece], offset)
        })
    }

    pub fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.for_each_piece(offset, data.len(), |file, offset, piece| {
            file.write_all_at(&data[piece], offset)
        })
    }

    /// Returns once every write so far is on the host's storage.
    pub fn flush(&self) -> io::Result<()> {
        let mut failed = crate::devices::lock(&self.flush_failed);
        if *failed {
            return Err(io::Error::other("an earlier flush lost data"));
        }
        let flushed = self.files.iter().try_for_each(File::sync_data);
        *failed = flushed.is_err();
        flushed
    }

    /// Cuts a transfer at the extents' borders: a file, an offset in it, and a range of the buffer.
    fn for_each_piece(
        &self,
        start: u64,
        size: usize,
        mut transfer: impl FnMut(&File, u64, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < size {
            let position = start + done as u64;
            let index = (self.extents).partition_point(|extent| extent.on_disk.end <= position);
            let extent = self.extents.get(index).ok_or(ErrorKind::UnexpectedEof)?;
            let room = usize::try_from(extent.on_disk.end - position).unwrap_or(usize::MAX);
            let end = done + room.min(size - done);
            let offset = extent.file_offset + (position - extent.on_disk.start);
            transfer(&self.files[extent.file], offset, done..end)?;
            done = end;
        }
        Ok(())
    }
}

fn cannot_use(path: &Path) -> String {
    let name = path.to_string_lossy().replace(char::is_control, "?");
    format!("cannot use the disk {name}")
}

fn confirm(file: File, admit: Admit) -> Result<File> {
    admit(&input::path_to(&file)).context("its path changed as it was opened")?;
    Ok(file)
}

fn is_protected(path: &Path) -> bool {
    open_image(path, true).is_err() && open_image(path, false).is_ok()
}

fn open_image(path: &Path, writable: bool) -> io::Result<File> {
    // Opening a named pipe would hang.
    let kind = path.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a file nor a block device"));
    }
    OpenOptions::new().read(true).write(writable).open(path)
}

/// Unlike the size in its metadata, this is right for a block device too.
fn length(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

/// An open-file-description lock ends with the process, works over NFS, and is what QEMU honours.
fn set_lock(file: &File, kind: i32) -> Result<()> {
    let whole_file = libc::flock {
        l_type: kind.try_into()?,
        l_whence: libc::SEEK_SET.try_into()?,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    match fcntl(file, FcntlArg::F_OFD_SETLK(&whole_file)) {
        Ok(_) => Ok(()),
        Err(Errno::EAGAIN | Errno::EACCES) => bail!(
            "it is in use by another VM or program, or is given twice. \
             Stop the other user, or give this VM a copy."
        ),
        Err(cause) => bail!("cannot lock it: {cause}. Move it to a file system that has locks."),
    }
}

#[cfg(test)]
#[path = "disk_test.rs"]
mod tests;
