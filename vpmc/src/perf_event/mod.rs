//! `perf_event_open` and the mapped pages of its events. Both the guest's counters and pmcvm's
//! profiler are built on this.
#![allow(unsafe_code, reason = "perf_event_open has no safe wrapper in std")]

mod mapping;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

pub use mapping::{Mapping, Recent, Record, Words};
pub use perf_event_open_sys::bindings as sys;
use perf_event_open_sys::{ioctls, perf_event_open};

/// Less time off a counter than this is the kernel rearranging events. A turn lasts 1 ms or more.
pub const RESCHEDULING_NANOS: u64 = 200_000;
/// For [`Event::open`].
pub const THIS_THREAD: i32 = 0;

/// Minimum periods: 2 on most processors, 32 on Nehalem and Haswell, and 128 for one event on
/// Haswell and Broadwell. The kernel rejects less, and does not say which applies.
const PERIOD_FLOORS: [u64; 3] = [2, 32, 128];

// From the kernel's `asm-generic/fcntl.h`; the libc crate lacks them.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

/// A count, and how long the event has been kept from counting.
#[derive(Clone, Copy)]
pub struct Totals {
    /// From a [`Mapping`], it is right only in as many bits as the hardware counter has. The page's
    /// offset is taken from the counter's last value, which the kernel sign-extends after a write
    /// and not after a read, and any overflow's handler reads every counter.
    pub count: u64,
    /// Nanoseconds spent enabled without a hardware counter.
    pub time_missed: u64,
}

/// Attributes that ask for the times in [`Event::read`], and for nothing else yet.
pub fn attributes() -> sys::perf_event_attr {
    let times = sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING;
    sys::perf_event_attr {
        size: sys::PERF_ATTR_SIZE_VER1,
        read_format: times.into(),
        ..Default::default()
    }
}

/// An open perf event.
pub struct Event(File);

impl Event {
    /// Opens an event that follows `thread` to any CPU, in the group of `leader` if there is one.
    pub fn open(
        attributes: sys::perf_event_attr,
        thread: i32,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        Self::open_at(attributes, thread, -1, leader)
    }

    /// Opens an event that counts on `cpu`, whatever runs there.
    pub fn open_on_cpu(attributes: sys::perf_event_attr, cpu: i32) -> io::Result<Self> {
        Self::open_at(attributes, -1, cpu, None)
    }

    fn open_at(
        mut attributes: sys::perf_event_attr,
        thread: i32,
        cpu: i32,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        // The kernel reads this many bytes.
        attributes.size = attributes.size.min(sys::PERF_ATTR_SIZE_VER1);
        let (leader, flags) = (
            leader.map_or(-1, |it| it.0.as_raw_fd()),
            sys::PERF_FLAG_FD_CLOEXEC,
        );
        // SAFETY: `attributes` is initialised, and no smaller than it says.
        let fd = check(unsafe {
            perf_event_open(&raw mut attributes, thread, cpu, leader, flags.into())
        })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// Has each overflow send `signal` to the calling thread.
    pub fn signal_this_thread(&self, signal: i32) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        // SAFETY: the descriptor is open, and `owner` has the layout of `f_owner_ex`.
        unsafe {
            let owner = [F_OWNER_TID, libc::gettid()];
            check(libc::fcntl(fd, F_SETOWN_EX, &raw const owner))?;
            check(libc::fcntl(fd, F_SETSIG, signal))?;
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)).map(drop)
        }
    }

    /// Starts or stops the event.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let request = if enabled {
            ioctls::ENABLE
        } else {
            ioctls::DISABLE
        };
        // SAFETY: the descriptor is an open perf event.
        check(unsafe { request(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Returns the period in force, which is longer than `wanted` where the processor has a minimum.
    pub fn set_period(&self, wanted: u64) -> io::Result<u64> {
        let mut result = Ok(wanted);
        for floor in PERIOD_FLOORS {
            let period = wanted.max(floor);
            let address = (&raw const period).expose_provenance() as u64;
            // SAFETY: the argument is the address of a live `u64`, as this request expects.
            result = check(unsafe { ioctls::PERIOD(self.0.as_raw_fd(), address) }).map(|_| period);
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// Asks the kernel for the count, the time enabled, and the time on a counter.
    /// Gives `None` for a pinned event that has lost its counter.
    pub fn read(&self) -> Option<[u64; 3]> {
        self.read_words(3)
    }

    /// As [`Self::read`], for a format of `length` words, such as a group's. The rest are zero.
    pub fn read_words<const N: usize>(&self, length: usize) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        // A pinned event that the host could not schedule reads as the end of the file.
        (&self.0)
            .read_exact(words[..length].as_flattened_mut())
            .ok()?;
        Some(words.map(u64::from_ne_bytes))
    }
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
