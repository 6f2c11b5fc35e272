//! What the user must be told when a counter is not right.

use std::collections::VecDeque;
use std::{fmt, io};

use crate::translate::Refusal;

/// A guest can invent event codes without end, and must not fill memory or a log with them.
const MOST_NAMED_EVENTS: usize = 32;

/// Something that was lost, refused or approximated. Its text gives the cause and the remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Incident(pub(crate) Cause);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    Refused { code: u64, reason: Refusal },
    HostRejected { code: u64, errno: i32 },
    MoreEventsRefused,
    CounterLost,
    CounterRegained,
    VmmShareMissing,
    Throttled,
    SamplingTooFast,
    CyclesFromClock,
    ClockInGuestMode,
    GuestOnlyIgnored,
}

impl Incident {
    /// Whether a count or a profile has suffered. It is false for good news.
    pub fn affects_results(&self) -> bool {
        self.0 != Cause::CounterRegained
    }
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self.0 {
            Cause::Refused { code, reason } => {
                return write!(f, "the guest's event r{code:04x} stands still: {reason}");
            }
            Cause::HostRejected { code, errno } => {
                let error = io::Error::from_raw_os_error(errno);
                let remedy = remedy_for(errno);
                return write!(
                    f,
                    "the guest's event r{code:04x} stands still: the host will not count it: \
                     {error}. {remedy}"
                );
            }
            Cause::MoreEventsRefused => {
                "more of the guest's events stand still, and are not listed. \
                 `pmcvm events` shows what it can count"
            }
            Cause::CounterLost => {
                "the host has taken a hardware counter that the guest was using, so the guest's \
                 counts are too low. Stop the host's profiler or NMI watchdog, or leave it room \
                 with vpmc.numGenCtrs"
            }
            Cause::CounterRegained => {
                "the host has given the hardware counters back. Counts that start now are right"
            }
            Cause::VmmShareMissing => {
                "a kernel-only count lacks the VMM's own part of the hypervisor's work, which \
                 needs a spare hardware counter. Count fewer events at once, or count user and \
                 kernel together"
            }
            Cause::Throttled => {
                "the host throttled a counter that overflowed too often, and events in that time \
                 are missing. Sample less often, or raise the host's \
                 kernel.perf_event_max_sample_rate"
            }
            Cause::SamplingTooFast => {
                "the guest samples faster than its interrupts can be handled, so it gets fewer \
                 samples than it asked for. Use a longer period"
            }
            Cause::CyclesFromClock => {
                "the guest's cycles come from CPU time, so they are reference cycles and ignore \
                 frequency changes. Core cycles need a hardware counter: see `pmcvm host`"
            }
            Cause::ClockInGuestMode => {
                "a cycle counter that runs on CPU time includes the hypervisor's time, although \
                 vpmc.freezeMode=guest. Count cycles on a hardware counter: see `pmcvm events`"
            }
            Cause::GuestOnlyIgnored => {
                "this host's counters ignore the guest-only bit, as they do inside some VMs. Every \
                 count includes the hypervisor's work whatever vpmc.freezeMode says, and user-only \
                 counts include the VMM's. Use bare metal, or count user and kernel together with \
                 vpmc.freezeMode=vcpu"
            }
        };
        f.write_str(text)
    }
}

fn remedy_for(errno: i32) -> &'static str {
    match errno {
        libc::EACCES | libc::EPERM => {
            "Set the host's kernel.perf_event_paranoid to 1, and check its \
             kernel.perf_event_mlock_kb"
        }
        libc::EMFILE | libc::ENFILE => "Raise the limit on open files (ulimit -n)",
        _ => "Check the event with `perf stat` on the host",
    }
}

/// Holds each incident until it is taken, and never gives the same one twice.
#[derive(Debug)]
pub(crate) struct IncidentLog {
    seen: Vec<Cause>,
    unread: VecDeque<Incident>,
}

impl IncidentLog {
    pub fn new() -> Self {
        // Room for every cause, so that reporting allocates nothing.
        let room = 2 * MOST_NAMED_EVENTS;
        Self {
            seen: Vec::with_capacity(room),
            unread: VecDeque::with_capacity(room),
        }
    }

    #[cold]
    pub fn report(&mut self, cause: Cause) {
        if self.seen.contains(&cause) {
            return;
        }
        let names_event = matches!(cause, Cause::Refused { .. } | Cause::HostRejected { .. });
        if names_event && self.seen.len() >= MOST_NAMED_EVENTS {
            return self.report(Cause::MoreEventsRefused);
        }
        self.seen.push(cause);
        self.unread.push_back(Incident(cause));
    }

    pub fn take(&mut self) -> Option<Incident> {
        self.unread.pop_front()
    }
}
