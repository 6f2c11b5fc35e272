//! A disk (virtio 1.2, section 5.2).

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::buffers::Buffers;
use super::queues::Chain;
use super::{BrokenQueue, Description, Device, Queues};
use crate::block::{Disk, SECTOR_SIZE};
use crate::hv::memory::GuestRam;

const QUEUE_SIZE: u16 = 256;
/// Data that cannot go straight to or from a file moves through a buffer of this size.
const PIECE_SIZE: usize = 256 * 1024;

pub struct Block {
    disk: Arc<Disk>,
    serial_number: String,
    buffer: Vec<u8>,
    failure_reported: bool,
}

enum Refusal {
    Unsupported,
    /// The request lies outside the disk, or writes to a read-only one.
    Invalid,
    Host(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        Self::Host(cause)
    }
}

impl Block {
    /// `number` counts the machine's disks from 0.
    pub fn new(disk: impl Into<Arc<Disk>>, number: usize) -> Self {
        Self {
            disk: disk.into(),
            serial_number: format!("pmcvm{number}"),
            buffer: vec![0; PIECE_SIZE],
            failure_reported: false,
        }
    }

    /// A request is a header and data to read, then room for data and one byte of status.
    fn answer(
        &mut self,
        memory: &GuestRam,
        chain: Chain,
        write_through: bool,
    ) -> Result<usize, BrokenQueue> {
        let [mut request, mut reply] = Buffers::of(memory, chain)?;
        let status_byte = reply.take_last_byte().ok_or(BrokenQueue::Request)?;
        let (mut header, room) = ([[0; 8]; 2], reply.size());
        if request.copy_to(header.as_flattened_mut()) < size_of_val(&header) {
            return Err(BrokenQueue::Request);
        }
        let [kind_and_priority, sector] = header.map(u64::from_le_bytes);

        let outcome = match u32::try_from(kind_and_priority & u64::from(u32::MAX)) {
            Ok(VIRTIO_BLK_T_IN) => self.read(sector, &mut reply),
            Ok(VIRTIO_BLK_T_OUT) => self.write(sector, &mut request, write_through),
            Ok(VIRTIO_BLK_T_FLUSH) => self.disk.flush().map_err(Refusal::Host),
            Ok(VIRTIO_BLK_T_GET_ID) => {
                let padded = format!("{:\0<20}", self.serial_number);
                let fits = reply.copy_from(padded.as_bytes()) == padded.len();
                fits.then_some(()).ok_or(Refusal::Invalid)
            }
            _ => Err(Refusal::Unsupported),
        };
        let status = match outcome {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Refusal::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Refusal::Invalid) => VIRTIO_BLK_S_IOERR,
            Err(Refusal::Host(cause)) => {
                if !std::mem::replace(&mut self.failure_reported, true) {
                    let path = self.disk.path().display();
                    log::warn!("disk {path}: {cause}. The guest gets an I/O error.");
                }
                VIRTIO_BLK_S_IOERR
            }
        };
        status_byte.copy_from(&status.to_le_bytes()[..1]);
        Ok(room - reply.size() + 1)
    }

    /// The offset of `size` bytes at `sector`, if they are whole sectors of the disk.
    fn locate(&self, sector: u64, size: usize) -> Result<u64, Refusal> {
        let size = size as u64;
        let start = sector.checked_mul(SECTOR_SIZE).ok_or(Refusal::Invalid)?;
        match start.checked_add(size) {
            Some(end) if end <= self.disk.size() && size.is_multiple_of(SECTOR_SIZE) => Ok(start),
            _ => Err(Refusal::Invalid),
        }
    }

    fn read(&mut self, sector: u64, to: &mut Buffers) -> Result<(), Refusal> {
        let mut offset = self.locate(sector, to.size())?;
        (self.disk).read_in_place(offset, to.size(), |file, at| to.fill_from(file, at))?;
        while to.size() > 0 {
            let piece = &mut self.buffer[..to.size().min(PIECE_SIZE)];
            self.disk.read_at(piece, offset)?;
            offset += to.copy_from(piece) as u64;
        }
        Ok(())
    }

    fn write(
        &mut self,
        sector: u64,
        from: &mut Buffers,
        write_through: bool,
    ) -> Result<(), Refusal> {
        if self.disk.is_read_only() {
            return Err(Refusal::Invalid);
        }
        let start = self.locate(sector, from.size())?;
        let end = start + from.size() as u64;
        self.disk.write_in_place(from, start)?;
        while from.size() > 0 {
            let offset = end - from.size() as u64;
            let size = from.copy_to(&mut self.buffer);
            self.disk.write_at(&self.buffer[..size], offset)?;
        }
        if write_through {
            self.disk.flush()?;
        }
        Ok(())
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let sectors = self.disk.size() / SECTOR_SIZE;
        let (no_size_limit, segments) = (0u32, u32::from(QUEUE_SIZE) - 2);
        Description {
            kind: VIRTIO_ID_BLOCK,
            features: 1 << VIRTIO_BLK_F_SEG_MAX
                | 1 << VIRTIO_BLK_F_FLUSH
                | u64::from(self.disk.is_read_only()) << VIRTIO_BLK_F_RO,
            queue_count: 1,
            queue_size: QUEUE_SIZE,
            config: [
                &sectors.to_le_bytes()[..],
                &no_size_limit.to_le_bytes(),
                &segments.to_le_bytes(),
            ]
            .concat(),
        }
    }

    fn serve(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        // A driver that cannot ask for flushes takes every write as durable.
        let write_through = queues.features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        let memory = queues.memory;
        queues.drain(0, |chain| {
            self.answer(memory, chain, write_through).map(Some)
        })
    }
}

#[cfg(test)]
#[path = "block_test.rs"]
mod tests;
