//! Disk images: raw files, block devices, qcow2 and VMDK, locked for as long as they are open.

mod allowed;
mod chain;
mod extents;
mod file;
mod fingerprint;
mod format;
mod layer;
mod layout;
mod locks;
mod open;
mod qcow2;
mod vmdk;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

pub use allowed::Allowed;
use chain::Image;
pub use file::Outgoing;
pub use fingerprint::Fingerprint;
use layer::Layer;
use layout::Layout;
use open::{Admit, Use};
use vmdk::DescriptorFile;

use crate::base::lock;

pub const SECTOR_SIZE: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// The disk is read-only all the same, with a warning, if its image cannot be written.
    Write,
    /// The image is only read, and the guest's writes are thrown away with the disk.
    Ephemeral,
    Read,
}

pub struct Disk {
    path: PathBuf,
    size: u64,
    /// The image's data files, and then those of its backing files.
    files: Vec<Arc<File>>,
    own_files: usize,
    /// Of the image. With a layer, the guest can write all the same.
    read_only: bool,
    is_raw_or_flat: bool,
    layer: Option<Layer>,
    /// Whether each write is flushed.
    pub write_through: bool,
    state: Mutex<State>,
    has_been_read: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The image, and then its backing files.
    chain: Vec<Image>,
    /// Without the locks, another process may change what the chain has cached.
    is_locked: bool,
    /// A VMDK's descriptor, until the first write has changed its content ID.
    descriptor: Option<DescriptorFile>,
    /// The offsets of the latest writes.
    recent: VecDeque<u64>,
    write_failed: bool,
    /// Linux reports lost writes to one flush only, and the next would succeed without them.
    flush_failed: bool,
}

impl State {
    fn note_write(&mut self, offset: u64) {
        self.recent.push_front(offset);
        self.recent.truncate(fingerprint::RECENT_WRITES);
    }

    fn reload(&mut self, writable: bool) -> Result<()> {
        let mut images = self.chain.iter_mut().enumerate();
        images.try_for_each(|(depth, image)| image.reload(writable && depth == 0))
    }

    fn write_back(&mut self) -> io::Result<()> {
        if !self.is_locked {
            return Ok(());
        }
        (self.chain[0].write_back()).inspect_err(|_| self.flush_failed = true)
    }
}

impl Disk {
    /// Backing files and sparse extents must lie under the image's folder or an `allowed` one.
    pub fn open(path: &Path, access: Access, allowed: &Allowed) -> Result<Self> {
        let usage = match access {
            Access::Write => Use::Write,
            Access::Ephemeral | Access::Read => Use::Read,
        };
        let allowed = allowed.with_folder_of(path);
        let mut disk = Self::assemble(path, usage, &|it| Ok(it.into()), &|it| allowed.admit(it))?;
        disk.lock()?;
        if access == Access::Ephemeral {
            disk.layer = Some(Layer::new(disk.size).with_context(|| cannot_use(path))?);
        }
        Ok(disk)
    }

    /// `admit` is asked about every file, the image included.
    pub fn open_unlocked(path: &Path, read_only: bool, admit: Admit) -> Result<Self> {
        let usage = if read_only { Use::Read } else { Use::WriteOn };
        Self::assemble(path, usage, admit, admit)
    }

    fn assemble(path: &Path, usage: Use, given: Admit, named: Admit) -> Result<Self> {
        let opened = open::open(path, usage, given, named).with_context(|| cannot_use(path))?;
        Ok(Self {
            path: path.to_owned(),
            size: opened.chain[0].size(),
            files: opened.files,
            own_files: opened.own_files,
            read_only: opened.read_only,
            is_raw_or_flat: opened.is_raw_or_flat,
            layer: None,
            write_through: false,
            has_been_read: AtomicBool::new(false),
            state: Mutex::new(State {
                chain: opened.chain,
                descriptor: opened.descriptor,
                ..State::default()
            }),
        })
    }

    fn own_files(&self) -> &[Arc<File>] {
        &self.files[..self.own_files]
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether it is a raw image, a block device, or a VMDK with no sparse extent and no parent.
    pub fn is_raw_or_flat(&self) -> bool {
        self.is_raw_or_flat
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only && !self.is_ephemeral()
    }

    pub fn is_ephemeral(&self) -> bool {
        self.layer.is_some()
    }

    /// Whether the host has failed any write. It may tell only a flush, so this makes one.
    pub fn has_lost_a_write(&self) -> bool {
        let has_been_written = !lock(&self.state).recent.is_empty();
        has_been_written && self.flush().is_err() || lock(&self.state).write_failed
    }

    pub fn has_been_read(&self) -> bool {
        self.has_been_read.load(Relaxed)
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.has_been_read.store(true, Relaxed);
        self.peek_at(buffer, offset)
    }

    /// A read of our own, which does not show that the guest has found the disk.
    pub fn peek_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.ensure_inside(offset, buffer.len())?;
        let chain = &mut lock(&self.state).chain;
        match &self.layer {
            Some(layer) => layer.read_at(chain, buffer, offset),
            None => chain::read_at(chain, buffer, offset),
        }
    }

    pub fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.ensure_inside(offset, data.len())?;
        let written = match &self.layer {
            Some(layer) => layer.write_at(data, offset),
            None => self.write_to_image(data, offset),
        };
        self.after_write(written)
    }

    /// Has `read` take these bytes straight from their file and offset, if they lie in one stretch of
    /// a flat image. Otherwise it does nothing, and [`Self::read_at`] must do the work.
    pub fn read_in_place(
        &self,
        offset: u64,
        size: usize,
        read: impl FnOnce(&File, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        self.has_been_read.store(true, Relaxed);
        match lock(&self.state).chain[0].flat_stretch(offset, size) {
            Some((file, at)) if self.layer.is_none() => read(file, at),
            _ => Ok(()),
        }
    }

    /// Writes as much of the start of `data` as can go straight to a file. [`Self::write_at`] must
    /// write the rest.
    pub fn write_in_place(&self, data: &mut dyn Outgoing, offset: u64) -> io::Result<()> {
        let (mut state, size) = (lock(&self.state), data.size());
        self.ensure_inside(offset, size)?;
        // The first write to a VMDK has more to do.
        if self.layer.is_some() || !state.is_locked || state.descriptor.is_some() {
            return Ok(());
        }
        let has_backing = state.chain.len() > 1;
        let written = state.chain[0].write_in_place(data, offset, has_backing);
        if written.is_ok() && data.size() == size {
            return Ok(());
        }
        state.note_write(offset);
        drop(state);
        self.after_write(written)
    }

    fn after_write(&self, written: io::Result<()>) -> io::Result<()> {
        written.inspect_err(|_| lock(&self.state).write_failed = true)?;
        match self.write_through {
            true => self.flush(),
            false => Ok(()),
        }
    }

    fn ensure_inside(&self, offset: u64, size: usize) -> io::Result<()> {
        match offset.checked_add(size as u64) {
            Some(end) if end <= self.size => Ok(()),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    fn write_to_image(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let mut state = lock(&self.state);
        if !state.is_locked && !self.is_raw_or_flat {
            return Err(io::Error::other(
                "its tables cannot be written without its lock",
            ));
        }
        if let Some(descriptor) = &state.descriptor {
            descriptor.renew_content_id()?;
            state.descriptor = None;
        }
        state.note_write(offset);
        let (image, backing) = state.chain.split_at_mut(1);
        image[0].write_at(data, offset, backing)
    }

    /// Returns once every write to the image is on the host's storage.
    pub fn flush(&self) -> io::Result<()> {
        if self.read_only {
            return Ok(());
        }
        let mut state = lock(&self.state);
        if state.flush_failed {
            return Err(io::Error::other("an earlier flush lost data"));
        }
        state.write_back()?;
        let flushed = self
            .own_files()
            .iter()
            .try_for_each(|file| file.sync_data());
        state.flush_failed = flushed.is_err();
        flushed
    }

    /// Lets other processes see every write. A failure is a warning, and fails every later flush.
    pub fn write_back(&self) {
        if let Err(cause) = lock(&self.state).write_back() {
            log::warn!(
                "disk {}: {cause}. Its latest writes are lost.",
                self.path.display()
            );
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.write_back();
        // A process that another test is starting shares our locks until its `exec`.
        #[cfg(test)]
        self.release_locks();
    }
}

/// The image, and the extents that it names as far as it can be read.
pub fn files_of(image: &Path) -> Vec<PathBuf> {
    let file = file::open_image(image, false).ok();
    let layout = file.and_then(|file| Layout::read(image, &file).ok());
    let named = layout.iter().flat_map(Layout::files);
    named.chain([image]).map(Path::to_owned).collect()
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use the disk {}", path.display())
}

#[cfg(test)]
mod tests;
