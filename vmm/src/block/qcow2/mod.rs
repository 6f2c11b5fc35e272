//! qcow2 images. imago maps, allocates and decompresses their clusters.
//!
//! imago gets one open file, and is told that the image has no other. Backing files come from our
//! own chain, and data moves straight between the file and the caller's buffer.

mod header;
mod storage;
mod tables;

use std::fs::File;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use imago::{FormatAccess, ShallowMapping};

use super::chain::{self, Image, at_most};
use super::file::Outgoing;
use super::layout::{Layout, Part, Source};
use header::{Header, damaged};
use storage::{Shared, Storage};

pub fn layout(path: &Path, file: &File) -> Result<Layout> {
    let header = Header::read(file)?;
    let (source, size) = (Source::Sparse(path.to_owned()), header.size);
    Ok(Layout {
        parts: vec![Part { source, size }],
        is_one_file: true,
        is_qcow2: true,
        unwritable: header.unwritable.map(String::from),
        backing: header.backing,
        ..Layout::default()
    })
}

pub struct Qcow2 {
    file: Arc<File>,
    header: Header,
    /// `None` once it has failed to load, or imago has panicked.
    driver: Option<Driver>,
}

/// All that is cached of an image.
struct Driver {
    storage: Arc<Storage>,
    imago: FormatAccess<Shared>,
    cluster_size: u64,
    writable: bool,
    cluster: Vec<u8>,
    /// Which compressed cluster of the disk `cluster` holds.
    inflated: Option<u64>,
}

/// Where a stretch of the disk has its data.
enum Place {
    File { offset: u64, is_exclusive: bool },
    Compressed,
    Zeros,
    Backing,
}

impl Qcow2 {
    pub fn open(file: Arc<File>) -> Result<Self> {
        let (header, driver) = (Header::read(&file)?, None);
        let mut image = Self {
            file,
            header,
            driver,
        };
        image.reload(false)?;
        Ok(image)
    }

    pub fn size(&self) -> u64 {
        self.header.size
    }

    /// How much memory the L2 tables that imago keeps can take.
    pub fn largest_cache(&self) -> u64 {
        const CACHED_TABLES: u64 = 128;
        let cluster_size = self.header.cluster_size();
        let tables = self.size().div_ceil(cluster_size / 8 * cluster_size);
        tables.min(CACHED_TABLES) * cluster_size
    }

    pub fn reload(&mut self, writable: bool) -> Result<()> {
        self.driver = None;
        let header = Header::read(&self.file)?;
        ensure!(
            header.size == self.header.size && header.backing == self.header.backing,
            "its size or its backing file has changed since it was opened"
        );
        let metadata = tables::survey(&self.file, &header)?;
        if writable {
            if let Some(cause) = header.unwritable {
                bail!("{cause}.");
            }
            tables::check_refcounts(&self.file, &header, &metadata)?;
        }
        let storage = Storage::new(self.file.clone(), &header, writable.then_some(metadata))?;
        let storage = Arc::new(storage);
        let open = || imago::qcow2::Qcow2::<Shared>::open_image(Shared(storage.clone()), writable);
        let opened =
            panic::catch_unwind(AssertUnwindSafe(open)).map_err(|_| anyhow!(unusable()))?;
        let mut image = opened.map_err(|cause| damaged(&cause.to_string()))?;
        image.set_backing(None);
        image.set_data_file(None);
        self.driver = Some(Driver {
            storage,
            imago: FormatAccess::new(image),
            cluster_size: header.cluster_size(),
            writable,
            cluster: Vec::new(),
            inflated: None,
        });
        Ok(())
    }

    pub fn read_at(&mut self, buffer: &mut [u8], at: u64, backing: &mut [Image]) -> io::Result<()> {
        self.drive(|driver| driver.read_at(buffer, at, backing))
    }

    pub fn write_at(&mut self, data: &[u8], at: u64, backing: &mut [Image]) -> io::Result<()> {
        self.drive(|driver| driver.write_at(data, at, backing))
    }

    /// Stops at the first cluster that the backing file shows through.
    pub fn write_in_place(
        &mut self,
        data: &mut dyn Outgoing,
        at: u64,
        has_backing: bool,
    ) -> io::Result<()> {
        self.drive(|driver| driver.write_in_place(data, at, has_backing))
    }

    pub fn write_back(&mut self) -> io::Result<()> {
        self.drive(|driver| driver.write_back())
    }

    /// imago asserts things that a damaged image can make false.
    fn drive(&mut self, work: impl FnOnce(&mut Driver) -> io::Result<()>) -> io::Result<()> {
        let driver = self.driver.as_mut().ok_or_else(unusable)?;
        panic::catch_unwind(AssertUnwindSafe(|| work(driver))).unwrap_or_else(|_| {
            let driver = self.driver.take();
            let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(driver)));
            Err(unusable())
        })
    }
}

fn unusable() -> io::Error {
    io::Error::other(damaged("its tables cannot be used"))
}

impl Driver {
    /// The place of the data at `at`, and how many of the next `size` bytes follow it there.
    fn map(&self, at: u64, size: usize) -> io::Result<(Place, usize)> {
        let (mapping, run) = self.imago.get_shallow_mapping(at, size as u64)?;
        let place = match mapping {
            ShallowMapping::Raw {
                offset, writable, ..
            } => Place::File {
                offset,
                is_exclusive: writable,
            },
            ShallowMapping::Special { .. } => Place::Compressed,
            ShallowMapping::Zero { explicit: true, .. } => Place::Zeros,
            ShallowMapping::Zero { .. } => Place::Backing,
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        };
        Ok((place, at_most(run, size)))
    }

    /// How far into its cluster `at` lies, and how many of the next `size` bytes are in that cluster.
    fn in_cluster(&self, at: u64, size: usize) -> (usize, usize) {
        let within = at % self.cluster_size;
        (
            at_most(within, usize::MAX),
            at_most(self.cluster_size - within, size),
        )
    }

    fn read_at(
        &mut self,
        mut buffer: &mut [u8],
        mut at: u64,
        backing: &mut [Image],
    ) -> io::Result<()> {
        while !buffer.is_empty() {
            let (place, mut size) = self.map(at, buffer.len())?;
            match place {
                Place::File { offset, .. } => {
                    self.storage.read_data(&mut buffer[..size], offset)?
                }
                Place::Zeros => buffer[..size].fill(0),
                Place::Backing => chain::read_at(backing, &mut buffer[..size], at)?,
                Place::Compressed => {
                    let within;
                    (within, size) = self.in_cluster(at, size);
                    self.inflate(at - within as u64)?;
                    buffer[..size].copy_from_slice(&self.cluster[within..][..size]);
                }
            }
            (buffer, at) = (&mut buffer[size..], at + size as u64);
        }
        Ok(())
    }

    fn inflate(&mut self, start: u64) -> io::Result<()> {
        if self.inflated.take() != Some(start) {
            self.cluster
                .resize(at_most(self.cluster_size, usize::MAX), 0);
            self.imago.read(&mut self.cluster[..], start)?;
        }
        self.inflated = Some(start);
        Ok(())
    }

    fn write_at(&mut self, mut data: &[u8], at: u64, backing: &mut [Image]) -> io::Result<()> {
        let end = at + data.len() as u64;
        loop {
            let at = end - data.len() as u64;
            self.write_in_place(&mut data, at, !backing.is_empty())?;
            if data.is_empty() {
                return Ok(());
            }
            let at = end - data.len() as u64;
            let (_, size) = self.map(at, data.len())?;
            data = &data[self.copy_on_write(&data[..size], at, backing)?..];
        }
    }

    fn write_in_place(
        &self,
        data: &mut dyn Outgoing,
        mut at: u64,
        has_backing: bool,
    ) -> io::Result<()> {
        while data.size() > 0 {
            let (place, size) = self.map(at, data.size())?;
            match place {
                Place::File {
                    offset,
                    is_exclusive: true,
                } => self.storage.overwrite_data(data, size, offset)?,
                Place::Backing if has_backing => break,
                _ => self.allocate(data, size, at)?,
            }
            at += size as u64;
        }
        Ok(())
    }

    /// Writes whole clusters, or else one that `backing` fills up. Returns how much of `data` that took.
    fn copy_on_write(&mut self, data: &[u8], at: u64, backing: &mut [Image]) -> io::Result<usize> {
        let (within, size) = self.in_cluster(at, data.len());
        if size as u64 == self.cluster_size {
            let whole = data.len() / size * size;
            return self.allocate(&mut { data }, whole, at).map(|()| whole);
        }
        let start = at - within as u64;
        let length = self.cluster_size.min(self.imago.size() - start);
        self.inflated = None;
        self.cluster.resize(at_most(length, usize::MAX), 0);
        chain::read_at(backing, &mut self.cluster, start)?;
        self.cluster[within..][..size].copy_from_slice(&data[..size]);
        self.allocate(&mut &self.cluster[..], self.cluster.len(), start)
            .map(|()| size)
    }

    fn allocate(&self, data: &mut dyn Outgoing, mut left: usize, mut at: u64) -> io::Result<()> {
        while left > 0 {
            let mapping = (self.imago).prepare_data_mapping(at, left as u64, true)?;
            // Before any L2 entry depends on a new table.
            if self.storage.has_links() {
                self.write_back()?;
            }
            let size = at_most(mapping.length(), left);
            (self.storage).write_new_data(data, size, mapping.offset())?;
            self.imago.commit_data_mapping(mapping)?;
            (left, at) = (left - size, at + size as u64);
        }
        Ok(())
    }

    fn write_back(&self) -> io::Result<()> {
        if self.writable {
            self.imago.flush()?;
            self.storage.link()?;
        }
        Ok(())
    }
}

impl Drop for Driver {
    /// imago flushes as it is dropped, when the image may be another process's.
    fn drop(&mut self) {
        self.storage.stop_writing();
    }
}
