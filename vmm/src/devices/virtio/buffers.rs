//! A request's buffers in guest memory, which a file can read or write in one system call.
//!
//! virtio-queue's `Reader` and `Writer` each walk the whole chain, and only copy.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use vm_memory::bitmap::{AtomicBitmap, BS, Bitmap};
use vm_memory::{GuestMemory, VolatileSlice};

use super::BrokenQueue;
use super::queues::Chain;
use crate::block::Outgoing;
use crate::hv::memory::GuestRam;

/// Linux's `IOV_MAX`.
const MOST_VECTORS: usize = 1024;

type Slice<'a> = VolatileSlice<'a, BS<'a, AtomicBitmap>>;
type VectoredCall = unsafe extern "C" fn(i32, *const libc::iovec, i32, i64) -> isize;

/// Each transfer uses up their start.
#[derive(Default)]
pub struct Buffers<'a> {
    /// None is empty.
    slices: VecDeque<Slice<'a>>,
    size: usize,
}

impl<'a> Buffers<'a> {
    /// Those that the device may read, and those that it may write.
    pub fn of(memory: &'a GuestRam, chain: Chain) -> Result<[Self; 2], BrokenQueue> {
        let mut both = [Self::default(), Self::default()];
        for descriptor in chain {
            let buffers = &mut both[usize::from(descriptor.is_write_only())];
            for slice in memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                (buffers.slices).push_back(slice.map_err(|_| BrokenQueue::Request)?);
            }
            buffers.size += descriptor.len() as usize;
        }
        Ok(both)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn append(&mut self, mut more: Self) {
        self.slices.append(&mut more.slices);
        self.size += more.size;
    }

    pub fn take_last_byte(&mut self) -> Option<Slice<'a>> {
        let last = self.slices.pop_back()?;
        let (rest, byte) = last.split_at(last.len() - 1).ok()?;
        self.slices.extend((!rest.is_empty()).then_some(rest));
        self.size -= 1;
        Some(byte)
    }

    /// Returns how much of `data` they filled.
    pub fn copy_to(&mut self, data: &mut [u8]) -> usize {
        self.consume(data.len(), |slice, done| {
            _ = slice.copy_to(&mut data[done..])
        })
    }

    /// Returns how much of `data` they took.
    pub fn copy_from(&mut self, data: &[u8]) -> usize {
        self.consume(data.len(), |slice, done| slice.copy_from(&data[done..]))
    }

    pub fn fill_from(&mut self, file: &File, offset: u64) -> io::Result<()> {
        // A migration must hear of these writes, and only once they are made.
        let mark = |slice: &Slice| slice.bitmap().mark_dirty(0, slice.len());
        self.transfer(libc::preadv, file, offset..offset + self.size as u64, mark)
    }

    #[allow(unsafe_code, reason = "vm-memory has no vectored I/O")]
    fn transfer(
        &mut self,
        call: VectoredCall,
        file: &File,
        mut range: Range<u64>,
        after: impl Fn(&Slice),
    ) -> io::Result<()> {
        while !range.is_empty() {
            let mut left = usize::try_from(range.end - range.start).map_err(io::Error::other)?;
            let vectors =
                Vec::from_iter(self.slices.iter().take(MOST_VECTORS).map_while(|slice| {
                    let (iov_base, iov_len) =
                        (slice.ptr_guard_mut().as_ptr().cast(), slice.len().min(left));
                    left -= iov_len;
                    (iov_len > 0).then_some(libc::iovec { iov_base, iov_len })
                }));
            let count = vectors.len().try_into().map_err(io::Error::other)?;
            // SAFETY: each vector is guest memory, which stays mapped for 'a and has no Rust references.
            let done = unsafe {
                call(
                    file.as_raw_fd(),
                    vectors.as_ptr(),
                    count,
                    range.start.cast_signed(),
                )
            };
            match Errno::result(done) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(done) => {
                    range.start += self.consume(done.cast_unsigned(), |it, _| after(it)) as u64
                }
                Err(Errno::EINTR) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }

    /// Gives `visit` each slice of the first `most` bytes, with the number of bytes before it.
    fn consume(&mut self, most: usize, mut visit: impl FnMut(&Slice, usize)) -> usize {
        let mut done = 0;
        while done < most
            && let Some(mut slice) = self.slices.pop_front()
        {
            if slice.len() > most - done
                && let Ok((front, rest)) = slice.split_at(most - done)
            {
                self.slices.push_front(rest);
                slice = front;
            }
            visit(&slice, done);
            done += slice.len();
        }
        self.size -= done;
        done
    }
}

impl Outgoing for Buffers<'_> {
    fn size(&self) -> usize {
        self.size
    }

    fn write_to(&mut self, file: &File, offset: u64, size: usize) -> io::Result<()> {
        self.transfer(libc::pwritev, file, offset..offset + size as u64, |_| {})
    }
}
