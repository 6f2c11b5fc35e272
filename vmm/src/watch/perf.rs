//! The perf events with which the host measures a VM. The guest's own are in `vpmc`.
#![allow(
    unsafe_code,
    reason = "perf_event_open and its mapped pages have no safe wrapper"
)]

use std::arch::asm;
use std::fs::File;
use std::io::{self, Read};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr, perf_event_mmap_page};
use vm_memory::{FileOffset, MmapRegion};

use super::protocol::EventCode;

const PAGE: usize = 4096;

pub const CLOCK: EventCode = EventCode {
    kind: sys::PERF_TYPE_SOFTWARE,
    config: sys::PERF_COUNT_SW_CPU_CLOCK as u64,
};

/// Where an event counts.
#[derive(Clone, Copy)]
pub struct Scope {
    pub guest: bool,
    pub host: bool,
    pub user: bool,
    pub kernel: bool,
}

impl Scope {
    pub const ALL: Self = Self {
        guest: true,
        host: true,
        user: true,
        kernel: true,
    };
    pub const GUEST: Self = Self {
        host: false,
        ..Self::ALL
    };
    pub const HOST: Self = Self {
        guest: false,
        ..Self::ALL
    };

    pub const fn user(self) -> Self {
        Self {
            kernel: false,
            ..self
        }
    }

    pub const fn kernel(self) -> Self {
        Self {
            user: false,
            ..self
        }
    }

    fn attributes(self, code: EventCode) -> perf_event_attr {
        let times = sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING;
        let mut attributes = perf_event_attr {
            type_: code.kind,
            size: sys::PERF_ATTR_SIZE_VER1,
            config: code.config,
            read_format: times.into(),
            ..Default::default()
        };
        attributes.set_exclude_guest((!self.guest).into());
        attributes.set_exclude_host((!self.host).into());
        attributes.set_exclude_user((!self.user).into());
        attributes.set_exclude_kernel((!self.kernel).into());
        attributes
    }
}

fn open(mut attributes: perf_event_attr, thread: i32) -> io::Result<File> {
    let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` states its own size, and the descriptor that comes back is ours alone.
    unsafe {
        let fd = perf_event_open_sys::perf_event_open(&raw mut attributes, thread, -1, -1, flags);
        Ok(File::from_raw_fd(Errno::result(fd)?))
    }
}

/// The count, the time enabled, and the time on a counter. A pinned event that has lost its counter
/// reads as empty.
fn read(mut event: &File) -> Option<[u64; 3]> {
    let mut bytes = [[0; 8]; 3];
    event.read_exact(bytes.as_flattened_mut()).ok()?;
    Some(bytes.map(u64::from_ne_bytes))
}

/// An event that is pinned, so that the host never multiplexes it.
pub struct Counter(File);

impl Counter {
    pub fn on_this_thread(code: EventCode, scope: Scope) -> io::Result<Self> {
        let mut attributes = scope.attributes(code);
        attributes.set_pinned(1);
        open(attributes, 0).map(Self)
    }

    /// Also counts the threads that it starts from now on.
    pub fn on_thread(thread: i32, code: EventCode, scope: Scope) -> io::Result<Self> {
        let mut attributes = scope.attributes(code);
        attributes.set_pinned(1);
        attributes.set_inherit(1);
        open(attributes, thread).map(Self)
    }

    /// Gives `None` if it has been without a hardware counter.
    #[inline(never)]
    pub fn read(&self) -> Option<u64> {
        read(&self.0).map(|[count, ..]| count)
    }
}

/// An event's control page, and any pages of records after it.
struct Pages(MmapRegion);

impl Pages {
    fn of(event: &File, count: usize) -> io::Result<Self> {
        let file = Some(FileOffset::new(event.try_clone()?, 0));
        let access = libc::PROT_READ | libc::PROT_WRITE;
        (MmapRegion::build(file, count * PAGE, access, libc::MAP_SHARED).map(Self))
            .map_err(io::Error::other)
    }

    /// Unchecked, because `tax` pays for every instruction here four times at each exit.
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        debug_assert!(offset.is_multiple_of(8) && offset < self.0.size());
        // SAFETY: callers give a field of the control page, or an aligned place in the next page.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }
}

/// A counter of this thread that is read without a system call, where the host allows that.
pub struct QuickCounter {
    counter: Counter,
    page: Pages,
}

impl QuickCounter {
    pub fn new(counter: Counter) -> io::Result<Self> {
        let page = Pages::of(&counter.0, 1)?;
        Ok(Self { counter, page })
    }

    #[inline]
    pub fn read(&self) -> Option<u64> {
        const MAY_USE_RDPMC: u64 = 1 << 2;
        type Page = perf_event_mmap_page;
        let word = |offset| self.page.word(offset).load(Ordering::Acquire);
        // The sequence lock and the index share a word.
        let version = word(offset_of!(Page, lock));
        let index = (version >> 32) as u32;
        if index != 0 && word(offset_of!(Page, __bindgen_anon_1)) & MAY_USE_RDPMC != 0 {
            let (low, high): (u64, u64);
            // SAFETY: the kernel has published this index to this thread, and allows RDPMC.
            unsafe {
                asm!("rdpmc", in("ecx") index - 1, out("rax") low, out("rdx") high, options(nostack))
            };
            let spare = 64 - (word(offset_of!(Page, pmc_width)) & 0xff);
            let since = ((high << 32 | low) << spare).cast_signed() >> spare;
            let count = word(offset_of!(Page, offset)).wrapping_add_signed(since);
            if word(offset_of!(Page, lock)) == version {
                return Some(count);
            }
        }
        self.counter.read()
    }
}

/// Where the thread was when an event overflowed.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    GuestUser { period: u64 },
    GuestKernel { period: u64 },
    Host { period: u64 },
    Lost { count: u64 },
}

/// An event of this thread that signals at each overflow. It is not pinned, so it gets only a
/// hardware counter that the guest's events leave.
pub struct Alarm {
    event: File,
    pages: Pages,
}

impl Alarm {
    pub fn new(code: EventCode, hertz: u32, signal: Signal) -> io::Result<Self> {
        // `asm-generic/fcntl.h` has these, and the libc crate does not.
        const SET_SIGNAL: i32 = 10;
        const SET_OWNER: i32 = 15;
        const A_THREAD: i32 = 0;
        let mut attributes = Scope::ALL.attributes(code);
        attributes.sample_type = sys::PERF_SAMPLE_PERIOD.into();
        if code == CLOCK {
            attributes.sample_period = 1_000_000_000 / u64::from(hertz);
        } else {
            attributes.sample_period = hertz.into();
            attributes.set_freq(1);
        }
        let event = open(attributes, 0)?;
        let pages = Pages::of(&event, 2)?;
        let owner = [A_THREAD, nix::unistd::gettid().as_raw()];
        let settings = [
            (SET_OWNER, (&raw const owner).expose_provenance()),
            (SET_SIGNAL, signal as usize),
            (libc::F_SETFL, libc::O_ASYNC as usize),
        ];
        for (command, argument) in settings {
            // SAFETY: only the first takes an address, of two integers as in `f_owner_ex`.
            Errno::result(unsafe { libc::fcntl(event.as_raw_fd(), command, argument) })?;
        }
        Ok(Self { event, pages })
    }

    /// Takes the overflows since the last call.
    pub fn drain(&self, overflows: &mut Vec<Overflow>) {
        let head = self.pages.word(offset_of!(perf_event_mmap_page, data_head));
        let tail = self.pages.word(offset_of!(perf_event_mmap_page, data_tail));
        let word = |at: u64| {
            self.pages
                .word(PAGE + (at & 0xfff) as usize)
                .load(Ordering::Relaxed)
        };
        let (mut next, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        while next < end {
            let (header, period) = (word(next), word(next + 8));
            let mode = (header >> 32) as u32 & sys::PERF_RECORD_MISC_CPUMODE_MASK;
            overflows.extend(match ((header & 0xffff_ffff) as u32, mode) {
                (sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_GUEST_USER) => {
                    Some(Overflow::GuestUser { period })
                }
                (sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_GUEST_KERNEL) => {
                    Some(Overflow::GuestKernel { period })
                }
                (sys::PERF_RECORD_SAMPLE, _) => Some(Overflow::Host { period }),
                (sys::PERF_RECORD_LOST, _) => Some(Overflow::Lost {
                    count: word(next + 16),
                }),
                // The host has stopped the event until its next tick, which may cost more.
                (sys::PERF_RECORD_THROTTLE, _) => Some(Overflow::Lost { count: 1 }),
                _ => None,
            });
            next += (header >> 48).max(8);
        }
        tail.store(end, Ordering::Release);
    }

    /// Nanoseconds that the thread has run for, and how many of them without a counter.
    pub fn times(&self) -> [u64; 2] {
        read(&self.event).map_or([0; 2], |[_, all, counted]| {
            [all, all.saturating_sub(counted)]
        })
    }
}
