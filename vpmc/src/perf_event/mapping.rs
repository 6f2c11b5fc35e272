//! An event's mapped pages: its count without a system call, and its log of overflows.

use std::arch::asm;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, compiler_fence, fence};

use super::sys::{PERF_RECORD_MISC_CPUMODE_MASK, perf_event_mmap_page};
use super::{Event, Totals};

const PAGE_SIZE: usize = 4096;
const CAP_USER_RDPMC: u64 = 1 << 2;

/// Not `Send`: RDPMC gives this event's value only on the thread that it counts.
pub struct Mapping(NonNull<perf_event_mmap_page>, LogSize);

/// In bytes: a power of two, and whole pages.
#[derive(Clone, Copy)]
struct LogSize(usize);

/// The start of one record in an event's log.
pub struct Record {
    /// One of `PERF_RECORD_*`.
    pub kind: u32,
    /// Where the thread was: one of `PERF_RECORD_MISC_*`.
    pub cpu_mode: u32,
    /// The two words after the header, which mean something only in a record that has them.
    pub words: [u64; 2],
}

/// Reads a field of the control page, which the kernel may change at any time.
macro_rules! field {
    ($mapping:expr, $($name:ident).+) => {
        // SAFETY: the page is mapped for as long as the `Mapping` lives.
        unsafe { (&raw const (*$mapping.0.as_ptr()).$($name).+).read_volatile() }
    };
}

impl Mapping {
    /// Maps the control page of `event`, and one page of records.
    pub fn new(event: &Event) -> io::Result<Self> {
        Self::with_pages(event, 1)
    }

    /// With this many pages of records, which must be a power of two.
    pub fn with_pages(event: &Event, pages: usize) -> io::Result<Self> {
        Self::map(event, pages, libc::PROT_READ | libc::PROT_WRITE)
    }

    fn map(event: &Event, pages: usize, access: i32) -> io::Result<Self> {
        let (fd, log) = (event.0.as_raw_fd(), LogSize(pages * PAGE_SIZE));
        let length = PAGE_SIZE + log.0;
        // SAFETY: a new shared mapping at an address of the kernel's choice aliases nothing.
        let address =
            unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, fd, 0) };
        NonNull::new(address.cast())
            .filter(|_| address != libc::MAP_FAILED && pages > 0)
            .map(|page| Self(page, log))
            .ok_or_else(io::Error::last_os_error)
    }

    /// Reads the count with RDPMC, or gives `None` if the event is off its hardware counter or
    /// the host forbids that instruction.
    #[inline]
    pub fn read(&self) -> Option<Totals> {
        self.read_with(|count| Totals {
            count,
            time_missed: field!(self, time_enabled).saturating_sub(field!(self, time_running)),
        })
    }

    /// As [`Self::read`], without the time.
    #[inline]
    pub fn count(&self) -> Option<u64> {
        self.read_with(|count| count)
    }

    /// Runs `finish` under the page's sequence lock.
    #[inline]
    fn read_with<T>(&self, finish: impl Fn(u64) -> T) -> Option<T> {
        loop {
            let sequence = field!(self, lock);
            compiler_fence(Ordering::SeqCst);
            let index = field!(self, index);
            if index == 0 || !self.allows_rdpmc() {
                return None;
            }
            let result = finish(rdpmc(index - 1).wrapping_add_signed(field!(self, offset)));
            compiler_fence(Ordering::SeqCst);
            if field!(self, lock) == sequence {
                return Some(result);
            }
        }
    }

    /// Whether the host lets this thread read the event with RDPMC.
    pub fn allows_rdpmc(&self) -> bool {
        field!(self, __bindgen_anon_1.capabilities) & CAP_USER_RDPMC != 0
    }

    /// The bits in the hardware counter.
    pub fn counter_width(&self) -> u16 {
        field!(self, pmc_width)
    }

    /// The count as of the moment that the event left its hardware counter.
    pub fn count_when_stopped(&self) -> Option<u64> {
        // With an index, `offset` is not a count but a correction to the hardware's value.
        (field!(self, index) == 0).then(|| field!(self, offset).cast_unsigned())
    }

    /// Whether [`Self::drain`] would find any.
    pub fn has_records(&self) -> bool {
        field!(self, data_head) != field!(self, data_tail)
    }

    /// Passes each new record to `take`, and frees its room.
    pub fn drain(&mut self, mut take: impl FnMut(Record)) {
        self.drain_whole(|record, _| take(record));
    }

    /// As [`Self::drain`], with all the words after each record's header.
    pub fn drain_whole(&mut self, mut take: impl FnMut(Record, Words)) {
        let head = field!(self, data_head);
        fence(Ordering::Acquire);
        let mut tail = field!(self, data_tail);
        while tail < head {
            let (record, words) = self.record_at(tail);
            tail = words.end;
            take(record, words);
        }
        fence(Ordering::Release);
        // SAFETY: the page is mapped and writable, and this field is ours to write.
        unsafe { (&raw mut (*self.0.as_ptr()).data_tail).write_volatile(head) };
    }

    fn record_at(&self, position: u64) -> (Record, Words<'_>) {
        let word = |number: u64| self.word_at(position.wrapping_add(8 * number));
        // `struct perf_event_header`: the type, the flags and the size.
        let header = word(0);
        let record = Record {
            kind: (header & 0xffff_ffff) as u32,
            cpu_mode: (header >> 32) as u32 & PERF_RECORD_MISC_CPUMODE_MASK,
            words: [word(1), word(2)],
        };
        let words = Words {
            mapping: self,
            next: position.wrapping_add(8),
            end: position.wrapping_add((header >> 48 & !7).max(8)),
        };
        (record, words)
    }

    fn word_at(&self, position: u64) -> u64 {
        let offset = PAGE_SIZE + ((position & 0xffff_fff8) as usize & (self.1.0 - 1));
        // SAFETY: that is an aligned word in the pages of records.
        unsafe { self.0.byte_add(offset).cast::<u64>().read_volatile() }
    }
}

/// The body of one record.
#[derive(Clone)]
pub struct Words<'a> {
    mapping: &'a Mapping,
    next: u64,
    end: u64,
}

impl Iterator for Words<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let word = (self.next != self.end).then(|| self.mapping.word_at(self.next))?;
        self.next = self.next.wrapping_add(8);
        Some(word)
    }
}

/// The latest records of an event of this thread that has `write_backward` set. The kernel
/// overwrites the oldest, so nobody has to read them all.
pub struct Recent(Mapping);

impl Recent {
    /// As [`Mapping::with_pages`].
    pub fn with_pages(event: &Event, pages: usize) -> io::Result<Self> {
        Mapping::map(event, pages, libc::PROT_READ).map(Self)
    }

    /// The newest first.
    pub fn records(&self) -> impl Iterator<Item = (Record, Words<'_>)> {
        // The head counts down from zero.
        let head = field!(self.0, data_head);
        fence(Ordering::Acquire);
        let (mut position, written) = (head, head.wrapping_neg().min(self.0.1.0 as u64));
        std::iter::from_fn(move || {
            let (record, words) = self.0.record_at(position);
            position = words.end;
            (position.wrapping_sub(head) <= written).then_some((record, words))
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference into it exists.
        unsafe { libc::munmap(self.0.as_ptr().cast(), PAGE_SIZE + self.1.0) };
    }
}

fn rdpmc(index: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: the kernel published this index, and allows RDPMC while the event is mapped.
    unsafe {
        asm!("rdpmc", in("ecx") index, out("eax") low, out("edx") high, options(nostack, preserves_flags));
    }
    u64::from(high) << 32 | u64::from(low)
}
