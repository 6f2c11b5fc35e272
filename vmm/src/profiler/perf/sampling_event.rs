//! The event whose overflows are a profile's samples.
//!
//! A hardware event's period is ours to keep. The kernel's frequency mode starts at a period of 1
//! and then overshoots tenfold, and Linux 6.12 gives each sample the next one's period.
//! Either puts millions of events on the wrong frame.

use std::io;
use std::time::Duration;

use vpmc::perf_event::{Event, Mapping, Record, THIS_THREAD, Words, sys};

use super::pace::Pace;
use super::{CLOCK, Scope};
use crate::profiler::protocol::EventCode;
use crate::profiler::sample::HostWork;

/// The handling of an overflow counts some eight changes of period. A period near that is a storm.
const FLOOR_IN_PERIOD_CHANGES: u64 = 16;
/// A host's stack may take a quarter of one.
const PAGES: usize = 4;

/// Where the thread was when an event overflowed, and the events since the overflow before.
pub enum Overflow {
    GuestUser {
        period: u64,
    },
    GuestKernel {
        period: u64,
    },
    /// `time` is by perf's clock.
    Host {
        period: u64,
        time: u64,
        work: HostWork,
    },
    Lost {
        count: u64,
    },
}

/// An event of this thread that signals at each overflow. It is not pinned, so it gets only a
/// hardware counter that the guest's events leave.
pub struct SamplingEvent {
    event: Event,
    pages: Mapping,
    /// `None` for the clock.
    pace: Option<Pace>,
    /// The count at the last sample, unless samples have been lost since.
    sampled: Option<u64>,
    mark: Option<u64>,
}

impl SamplingEvent {
    pub fn new(code: EventCode, hertz: u32, host_stacks: bool, signal: i32) -> io::Result<Self> {
        let mut attributes = Scope::ALL.attributes(code);
        attributes.sample_type = (sys::PERF_SAMPLE_TIME | sys::PERF_SAMPLE_READ).into();
        if host_stacks {
            attributes.sample_type |= u64::from(sys::PERF_SAMPLE_CALLCHAIN);
            // The kernel would follow frame pointers, which pmcvm does not keep.
            attributes.set_exclude_callchain_user(1);
        }
        let interval = 1_000_000_000 / u64::from(hertz);
        let pace = (code != CLOCK).then(|| Pace::new(interval));
        attributes.sample_period = pace.as_ref().map_or(interval, Pace::period);
        let event = Event::open(attributes, THIS_THREAD, None)?;
        let pages = Mapping::with_pages(&event, PAGES)?;
        event.signal_this_thread(signal)?;
        Ok(Self {
            event,
            pages,
            pace,
            sampled: Some(0),
            mark: None,
        })
    }

    /// An event may be too rare for its period, so [`Self::drain`] must be called at least once in
    /// this much of the thread's running time.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.pace.as_ref().map(Pace::longest_wait)
    }

    pub fn mark(&mut self) {
        self.mark = self.pages.count();
    }

    /// Keeps the events since [`Self::mark`] out of the next sample's period, if the host lets us read
    /// them. Returns whether they have caused a sample themselves, which is then to be dropped.
    pub fn leave_out_since_mark(&mut self) -> bool {
        let rise =
            (self.mark.take().zip(self.pages.count())).map(|(then, now)| now.wrapping_sub(then));
        // Only a counter's own bits are right.
        self.sampled =
            (self.sampled).map(|count| count.wrapping_add(rise.unwrap_or(0) & 0xffff_ffff));
        self.pages.has_records()
    }

    /// Takes the overflows since the last call.
    pub fn drain(&mut self, overflows: &mut Vec<Overflow>) {
        let mut reading = None;
        self.pages.drain_whole(
            |Record {
                 kind,
                 cpu_mode,
                 words,
             },
             body| {
                let [time, count] = words;
                let mut period = self.pace.as_ref().map_or(1, Pace::period);
                if kind == sys::PERF_RECORD_LOST {
                    self.sampled = None;
                } else if kind == sys::PERF_RECORD_SAMPLE
                    && let Some(before) = self.sampled.replace(count)
                {
                    period = count.saturating_sub(before);
                    reading = body.clone().nth(3).map(|running| [count, running]);
                }
                overflows.extend(match (kind, cpu_mode) {
                    (sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_GUEST_USER) => {
                        Some(Overflow::GuestUser { period })
                    }
                    (sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_GUEST_KERNEL) => {
                        Some(Overflow::GuestKernel { period })
                    }
                    (sys::PERF_RECORD_SAMPLE, _) => {
                        let work = HostWork {
                            exit: None,
                            is_in_vmm: cpu_mode == sys::PERF_RECORD_MISC_USER,
                            stack: call_chain(body),
                        };
                        Some(Overflow::Host { period, time, work })
                    }
                    (sys::PERF_RECORD_LOST, _) => Some(Overflow::Lost { count: words[1] }),
                    // The host has stopped the event until its next tick, which may cost more.
                    (sys::PERF_RECORD_THROTTLE, _) => Some(Overflow::Lost { count: 1 }),
                    _ => None,
                });
            },
        );
        self.keep_pace(reading);
    }

    /// `reading` is the last sample's count and running time, which spare a system call.
    fn keep_pace(&mut self, reading: Option<[u64; 2]>) -> Option<()> {
        let pace = self.pace.as_mut()?;
        let [count, running] = reading.or_else(|| self.event.read().map(|it| [it[0], it[2]]))?;
        let wanted = pace.review(count, running)?;
        let mut floor = 0;
        if wanted < pace.period() {
            let count = self.event.read()?[0];
            self.event.set_period(pace.period()).ok()?;
            floor = self.event.read()?[0].saturating_sub(count) * FLOOR_IN_PERIOD_CHANGES;
        }
        let period = wanted.max(floor.min(pace.period()));
        pace.set_period(self.event.set_period(period).ok()?);
        Some(())
    }

    /// Nanoseconds that the thread has run for, and how many of them without a counter.
    pub fn times(&self) -> [u64; 2] {
        self.event.read().map_or([0; 2], |[_, all, counted]| {
            [all, all.saturating_sub(counted)]
        })
    }
}

/// It follows the time, the three words of a reading and its own length. Each caller is given by an
/// address within its call.
fn call_chain(sample: Words) -> Vec<u64> {
    let addresses = sample.skip(5).filter(|&it| it < sys::PERF_CONTEXT_MAX);
    let inside = |(depth, address): (usize, u64)| address.wrapping_sub((depth > 0).into());
    addresses.enumerate().map(inside).collect()
}
