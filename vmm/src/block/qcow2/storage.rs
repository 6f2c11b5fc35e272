//! The file under imago, which puts imago's writes in an order that survives a crash.
//!
//! imago links a new L2 table or refcount block into the image before it has written that
//! cluster's refcount, and has no barrier between its writes. So links are held back here until
//! [`Storage::link`], and `fdatasync` separates L2 tables from the refcounts and data that they
//! depend on, or that may take the place of what they have let go.

#![allow(
    unsafe_code,
    reason = "imago's storage trait has unsafe methods; their bodies are safe"
)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use imago::io_buffers::{IoVector, IoVectorMut};
use imago::storage::drivers::CommonStorageHelper;

use super::header::{Header, V2_LENGTH, damaged};
use super::tables::{self, Clusters, Metadata, OFFSET_MASK};
use crate::base::lock;
use crate::block::chain::at_most;
use crate::block::file::{Barrier, Outgoing, length, read_padded};

#[derive(Debug)]
pub struct Storage {
    file: Arc<File>,
    cluster_size: u64,
    l1_table: Range<u64>,
    /// `None` while nothing may be written.
    writer: Mutex<Option<Writer>>,
    helper: CommonStorageHelper,
}

#[derive(Debug, Default)]
struct Writer {
    metadata: Clusters,
    file_length: u64,
    /// Entries for the L1 table or the refcount table, each with its offset.
    links: Vec<(u64, [u8; 8])>,
    /// Whether the writes since the last barrier were of L2 tables, if there were any.
    wrote_l2: Option<bool>,
    barrier: Barrier,
}

impl Storage {
    /// It can be written only if it is told where the `metadata` is.
    pub fn new(file: Arc<File>, header: &Header, metadata: Option<Clusters>) -> io::Result<Self> {
        let file_length = length(&file)?;
        Ok(Self {
            file,
            cluster_size: header.cluster_size(),
            l1_table: header.l1_table.clone(),
            writer: Mutex::new(metadata.map(|metadata| Writer {
                metadata,
                file_length,
                ..Writer::default()
            })),
            helper: CommonStorageHelper::default(),
        })
    }

    pub fn stop_writing(&self) {
        *lock(&self.writer) = None;
    }

    /// The last cluster of the file may be short, but none may be missing.
    pub fn read_data(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if read_padded(&self.file, buffer, offset)? < buffer.len() {
            self.ensure_exists(offset, buffer.len(), length(&self.file)?)?;
        }
        Ok(())
    }

    /// Writes to clusters that an L2 table already points to.
    pub fn overwrite_data(
        &self,
        data: &mut dyn Outgoing,
        size: usize,
        offset: u64,
    ) -> io::Result<()> {
        self.with_writer(|writer| {
            self.ensure_exists(offset, size, writer.file_length)?;
            self.ensure_no_metadata(writer, offset, size as u64)?;
            self.put_from(writer, data, size, offset)
        })
    }

    /// Writes to clusters that an L2 table is about to point to.
    pub fn write_new_data(
        &self,
        data: &mut dyn Outgoing,
        size: usize,
        offset: u64,
    ) -> io::Result<()> {
        self.with_writer(|writer| {
            self.ensure_no_metadata(writer, offset, size as u64)?;
            self.order(writer, false)?;
            self.put_from(writer, data, size, offset)
        })
    }

    pub fn has_links(&self) -> bool {
        (lock(&self.writer).as_ref()).is_some_and(|writer| !writer.links.is_empty())
    }

    /// Links the new tables into the image. imago must have written its refcounts.
    pub fn link(&self) -> io::Result<()> {
        self.with_writer(|writer| {
            while let Some(&(offset, entry)) = writer.links.first() {
                writer.barrier.sync(&self.file)?;
                self.put(writer, &entry, offset)?;
                writer.wrote_l2 = Some(false);
                writer.links.remove(0);
            }
            writer.barrier.check()
        })
    }

    fn with_writer(&self, work: impl FnOnce(&mut Writer) -> io::Result<()>) -> io::Result<()> {
        let mut writer = lock(&self.writer);
        work(writer.as_mut().ok_or(io::ErrorKind::ReadOnlyFilesystem)?)
    }

    fn write_for_imago(&self, writer: &mut Writer, data: &[u8], offset: u64) -> io::Result<()> {
        let cluster = offset / self.cluster_size * self.cluster_size;
        match (writer.metadata.get(&cluster).copied(), data.try_into()) {
            (Some(Metadata::Root), Ok(entry)) => {
                let kind = match self.l1_table.contains(&offset) {
                    true => Metadata::L2Table,
                    false => Metadata::RefcountBlock,
                };
                (writer.metadata).insert(u64::from_be_bytes(entry) & OFFSET_MASK, kind);
                writer.links.push((offset, entry));
                Ok(())
            }
            // The refcount table has moved, and its old clusters are free.
            (Some(Metadata::Root), _) if (offset, data.len()) == (0, V2_LENGTH) => {
                writer.barrier.sync(&self.file)?;
                self.put(writer, data, offset)?;
                writer.barrier.sync(&self.file)?;
                (writer.links).retain(|(offset, _)| self.l1_table.contains(offset));
                let found = Header::read(&self.file).and_then(|it| tables::survey(&self.file, &it));
                writer.metadata.retain(|_, kind| *kind == Metadata::L2Table);
                writer.metadata.extend(found.map_err(io::Error::other)?);
                Ok(())
            }
            (Some(Metadata::Root), _) => Err(overlap(offset)),
            (kind, _) => {
                self.order(writer, kind == Some(Metadata::L2Table))?;
                self.put(writer, data, offset)
            }
        }
    }

    fn order(&self, writer: &mut Writer, is_l2: bool) -> io::Result<()> {
        if writer.wrote_l2 == Some(!is_l2) {
            writer.barrier.sync(&self.file)?;
        }
        writer.wrote_l2 = Some(is_l2);
        Ok(())
    }

    fn put(&self, writer: &mut Writer, data: &[u8], offset: u64) -> io::Result<()> {
        self.put_from(writer, &mut { data }, data.len(), offset)
    }

    fn put_from(
        &self,
        writer: &mut Writer,
        data: &mut dyn Outgoing,
        size: usize,
        offset: u64,
    ) -> io::Result<()> {
        let written = data.write_to(&self.file, offset, size);
        writer.file_length = match written {
            Ok(()) => writer.file_length.max(offset + size as u64),
            Err(_) => length(&self.file)?,
        };
        written
    }

    fn ensure_exists(&self, offset: u64, size: usize, file_length: u64) -> io::Result<()> {
        let last = (offset + size as u64 - 1) / self.cluster_size * self.cluster_size;
        let fault = || {
            damaged(&format!(
                "its cluster at byte {last} is past the file's end"
            ))
        };
        (last < file_length)
            .then_some(())
            .ok_or_else(|| io::Error::other(fault()))
    }

    fn ensure_no_metadata(&self, writer: &Writer, offset: u64, size: u64) -> io::Result<()> {
        let clusters = offset / self.cluster_size * self.cluster_size..offset + size;
        (writer.metadata.range(clusters).next()).map_or(Ok(()), |(&at, _)| Err(overlap(at)))
    }
}

fn overlap(offset: u64) -> io::Error {
    io::Error::other(damaged(&format!(
        "its data overlaps a table at byte {offset}"
    )))
}

/// imago owns its storage, and we go on using it.
#[derive(Debug)]
pub struct Shared(pub Arc<Storage>);

impl std::fmt::Display for Shared {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the image")
    }
}

impl imago::Storage for Shared {
    fn size(&self) -> io::Result<u64> {
        length(&self.0.file)
    }

    unsafe fn pure_readv(&self, buffers: IoVectorMut<'_>, mut offset: u64) -> io::Result<()> {
        for mut buffer in buffers.into_inner() {
            read_padded(&self.0.file, &mut buffer, offset)?;
            offset += buffer.len() as u64;
        }
        Ok(())
    }

    unsafe fn pure_writev(&self, buffers: IoVector<'_>, mut offset: u64) -> io::Result<()> {
        for data in buffers.into_inner() {
            (self.0).with_writer(|writer| self.0.write_for_imago(writer, &data, offset))?;
            offset += data.len() as u64;
        }
        Ok(())
    }

    /// imago clears the rest of a new cluster. At the file's end, that takes no data.
    unsafe fn pure_write_zeroes(&self, offset: u64, size: u64) -> io::Result<()> {
        let storage = &self.0;
        storage.with_writer(|writer| {
            storage.ensure_no_metadata(writer, offset, size)?;
            storage.order(writer, false)?;
            if offset < writer.file_length {
                return storage.put(writer, &vec![0; at_most(size, usize::MAX)], offset);
            }
            storage.file.set_len(offset + size)?;
            writer.file_length = offset + size;
            Ok(())
        })
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        (self.0).with_writer(|writer| writer.barrier.sync(&self.0.file))
    }

    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.0.helper
    }
}
