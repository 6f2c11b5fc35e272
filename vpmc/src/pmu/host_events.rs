//! The host events of one vCPU, kept open and shared out among its counters.
//!
//! A guest stops and restarts its counters at every task switch and interrupt. The host events
//! keep running meanwhile, so a stop or a start is one reading and no system call. An event is
//! disabled only when another needs its hardware counter, or when it has lain idle for a while.

use std::io;
use std::time::Duration;

use super::rate_limit::RateLimit;
use super::wakeups::Wakeups;
use crate::backend::{Backend, FAR_PERIOD, HostEvent, Request, Scope, Source};
use crate::incident::{Cause, IncidentLog};

/// Open events for each vCPU. Each costs a descriptor and two locked pages.
const MOST_OPEN: usize = 32;
/// A lost counter raises no signal, so a busy vCPU looks this often.
const PATROL_INTERVAL: Duration = Duration::from_millis(250);

/// Which of the plan's hardware counters an event may occupy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    General,
    Fixed(usize),
}

/// A counter's use of one host event. It must go back through [`HostEvents::release`].
#[derive(Debug)]
pub(super) struct Tap {
    index: usize,
    count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Tapped,
    /// Still running on the host, for a counter that may soon want it again.
    Idle,
    Disabled,
}

struct Entry {
    request: Request,
    lane: Lane,
    event: Box<dyn HostEvent>,
    state: State,
    last_use: u64,
    released_at: u64,
    wakeups: Wakeups,
}

impl Entry {
    fn occupies(&self, lane: Lane) -> bool {
        self.lane == lane && self.state != State::Disabled && needs_lane(self.request)
    }

    fn disable(&mut self) {
        // If this fails the event keeps its counter, and whoever then goes without is reported.
        let _ = self.event.set_enabled(false);
        self.state = State::Disabled;
        self.wakeups.forget_target();
    }

    fn set_period(&mut self, count: u64, period: u64) -> io::Result<()> {
        self.wakeups.restart(count, self.event.set_period(period)?);
        Ok(())
    }
}

fn needs_lane(request: Request) -> bool {
    request.is_pinned() && request.source != Source::CpuTime
}

pub(super) struct HostEvents {
    pub backend: Box<dyn Backend>,
    pub incidents: IncidentLog,
    /// How often an event in use was found to have missed something.
    pub losses: u64,
    entries: Vec<Entry>,
    general_lanes: usize,
    uses: u64,
    /// The time and the value of `uses` at the last patrol, while patrols are on.
    last_patrol: Option<(Duration, u64)>,
    short_of_counters: bool,
    rate_limit: RateLimit,
}

impl HostEvents {
    pub fn new(backend: Box<dyn Backend>, general_lanes: usize) -> Self {
        Self {
            backend,
            incidents: IncidentLog::new(),
            losses: 0,
            entries: Vec::with_capacity(MOST_OPEN),
            general_lanes,
            uses: 0,
            last_patrol: None,
            short_of_counters: false,
            rate_limit: RateLimit::default(),
        }
    }

    /// Starts counting `request` from now.
    pub fn tap(&mut self, request: &Request, lane: Lane) -> io::Result<Tap> {
        if let Some(index) = self.find(request, lane, State::Idle) {
            let entry = &mut self.entries[index];
            let reading = entry.event.read();
            if reading.scheduled {
                entry.state = State::Tapped;
                let count = reading.count;
                // Some program has run since, so this is no interrupt handler restarting its counter.
                if request.scope == Scope::GuestUser && count != entry.released_at {
                    entry.wakeups.forget_target();
                }
                return Ok(Tap { index, count });
            }
            entry.disable();
        }
        self.tap_by_system_call(*request, lane)
    }

    #[cold]
    fn tap_by_system_call(&mut self, request: Request, lane: Lane) -> io::Result<Tap> {
        // Counters lost so far have missed events. Those that the changes below upset have not.
        self.report_losses();
        let index = self.enable(request, lane)?;
        self.reschedule();
        if self.last_patrol.is_none() {
            self.backend.wake_while_busy(Some(PATROL_INTERVAL));
            self.last_patrol = Some((self.backend.now(), self.uses));
        }
        let count = self.entries[index].event.read().count;
        Ok(Tap { index, count })
    }

    /// The events since `tap` was made or last drained.
    pub fn drain(&mut self, tap: &mut Tap) -> u64 {
        let entry = &mut self.entries[tap.index];
        let reading = entry.event.read();
        if !reading.scheduled {
            let request = entry.request;
            self.report_loss(request);
            if request.is_pinned() {
                self.report_losses();
                self.reschedule();
            }
        }
        reading.count - std::mem::replace(&mut tap.count, reading.count)
    }

    pub fn release(&mut self, tap: Tap) {
        self.uses += 1;
        let entry = &mut self.entries[tap.index];
        (entry.state, entry.last_use) = (State::Idle, self.uses);
        entry.released_at = tap.count;
    }

    /// Has the thread woken `distance` events after the last drain, or `floor` if that is more.
    pub fn wake_after(&mut self, tap: &Tap, distance: u64, floor: u64) -> io::Result<()> {
        if self.rate_limit.is_reached() {
            return Ok(());
        }
        let jitters = self.entries[tap.index].request.scope.includes_host();
        // Each event that counts the host also counts the handling of the others' overflows.
        let floor = match jitters && distance < floor * MOST_OPEN as u64 {
            true => floor * (1 + self.others_that_sample_the_host(tap)),
            false => floor,
        };
        let entry = &mut self.entries[tap.index];
        match entry.wakeups.request(tap.count, distance, floor, jitters) {
            Some(period) => entry.set_period(tap.count, period),
            None => Ok(()),
        }
    }

    fn others_that_sample_the_host(&self, tap: &Tap) -> u64 {
        let samples = |&(index, entry): &(usize, &Entry)| {
            index != tap.index
                && entry.state == State::Tapped
                && entry.request.scope.includes_host()
                && entry.wakeups.are_near()
        };
        self.entries.iter().enumerate().filter(samples).count() as u64
    }

    /// Silences events that nobody is waiting for, and patrols when that is due. Afterwards every
    /// running counter must ask for its wake-up again.
    pub fn after_wakeup(&mut self) {
        let mut overflows = 0;
        for entry in &mut self.entries {
            if entry.state == State::Disabled {
                continue;
            }
            let throttled = entry.event.acknowledge_wakeup();
            if throttled && entry.state == State::Tapped {
                self.losses += 1;
                self.incidents.report(Cause::Throttled);
            }
            if entry.wakeups.are_near() || throttled {
                let count = entry.event.read().count;
                overflows += u32::from(entry.wakeups.has_fired(count));
                if entry.wakeups.are_unwanted() || throttled {
                    let _ = entry.set_period(count, FAR_PERIOD);
                }
            }
        }
        let now = self.backend.now();
        if let Some(rest) = self.rate_limit.note(now, overflows) {
            self.silence_for(rest);
        }
        if let Some((then, uses)) = self.last_patrol
            && now >= then + PATROL_INTERVAL / 2
        {
            self.patrol(now, uses);
        }
    }

    #[cold]
    fn silence_for(&mut self, rest: Duration) {
        for entry in &mut self.entries {
            if entry.wakeups.are_near() {
                let count = entry.event.read().count;
                let _ = entry.set_period(count, FAR_PERIOD);
            }
        }
        self.backend.wake_after(rest);
        self.incidents.report(Cause::SamplingTooFast);
    }

    /// Gives the host back the counters of events that have been idle since the last patrol.
    fn patrol(&mut self, now: Duration, uses_then: u64) {
        for entry in &mut self.entries {
            if entry.state == State::Idle && entry.last_use <= uses_then {
                entry.disable();
            }
        }
        if self
            .entries
            .iter()
            .all(|entry| entry.state == State::Disabled)
        {
            self.backend.wake_while_busy(None);
            self.last_patrol = None;
        } else {
            self.last_patrol = Some((now, self.uses));
        }
    }

    fn find(&self, request: &Request, lane: Lane, state: State) -> Option<usize> {
        let mut entries = self.entries.iter();
        entries.position(|entry| {
            entry.state == state && entry.lane == lane && entry.request == *request
        })
    }

    fn least_recently_used(&self, eligible: impl Fn(&Entry) -> bool) -> Option<usize> {
        (0..self.entries.len())
            .filter(|&index| eligible(&self.entries[index]))
            .min_by_key(|&index| self.entries[index].last_use)
    }

    fn enable(&mut self, request: Request, lane: Lane) -> io::Result<usize> {
        let room = match lane {
            Lane::General => self.general_lanes,
            Lane::Fixed(_) => 1,
        };
        let occupied = self.entries.iter().filter(|entry| entry.occupies(lane));
        if needs_lane(request)
            && occupied.count() >= room
            && let Some(idle) =
                self.least_recently_used(|entry| entry.state == State::Idle && entry.occupies(lane))
        {
            self.entries[idle].disable();
        }

        if let Some(index) = self.find(&request, lane, State::Disabled) {
            self.entries[index].event.set_enabled(true)?;
            self.entries[index].state = State::Tapped;
            return Ok(index);
        }
        let mut event = self.backend.open(request)?;
        let entry = Entry {
            request,
            lane,
            state: State::Tapped,
            last_use: self.uses,
            released_at: 0,
            wakeups: Wakeups::new(event.read().count),
            event,
        };
        if self.entries.len() >= MOST_OPEN
            && let Some(index) = self.least_recently_used(|entry| entry.state != State::Tapped)
        {
            self.entries[index] = entry;
            return Ok(index);
        }
        self.entries.push(entry);
        Ok(self.entries.len() - 1)
    }

    /// Tries to get a hardware counter for each event in use that lacks one. An idle event may be
    /// in the way, and one pinned event that fails takes all the later ones with it.
    #[cold]
    fn reschedule(&mut self) {
        let starved =
            |entry: &mut Entry| entry.state == State::Tapped && !entry.event.read().scheduled;
        if self.entries.iter_mut().any(starved) {
            let mut made_room = false;
            for entry in &mut self.entries {
                if entry.state == State::Idle {
                    entry.disable();
                    made_room = true;
                }
            }
            for entry in &mut self.entries {
                if starved(entry) && (made_room || entry.request.is_pinned()) {
                    let _ = entry.event.set_enabled(false);
                    let _ = entry.event.set_enabled(true);
                }
            }
            if self.report_losses() {
                return;
            }
        }
        if std::mem::take(&mut self.short_of_counters) {
            self.incidents.report(Cause::CounterRegained);
        }
    }

    /// Returns whether any pinned event in use lacks a counter.
    fn report_losses(&mut self) -> bool {
        let mut any_pinned = false;
        for index in 0..self.entries.len() {
            let entry = &mut self.entries[index];
            if entry.state == State::Tapped && !entry.event.read().scheduled {
                let request = entry.request;
                any_pinned |= request.is_pinned();
                self.report_loss(request);
            }
        }
        any_pinned
    }

    #[cold]
    fn report_loss(&mut self, request: Request) {
        self.losses += 1;
        self.short_of_counters |= request.is_pinned();
        self.incidents.report(if request.is_pinned() {
            Cause::CounterLost
        } else {
            Cause::VmmShareMissing
        });
    }
}
