//! One counter: a stored value, plus whatever its host events have counted since.

use super::host_events::{HostEvents, Lane, Tap};
use crate::incident::Cause;
use crate::policy::{self, Demand, Rings};
use crate::translate::{Event, Kind, Refusal};
use crate::{Backing, FreezeMode};

/// All that the guest's registers say about a counter that is switched on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Program {
    pub code: u64,
    /// The off-core response selector, for the events that have one.
    pub selector: u64,
    pub rings: Rings,
    pub interrupts: bool,
}

/// A counter that the host is counting for.
struct Running {
    demand: Demand,
    counts_instructions: bool,
    main: Tap,
    vmm_share: Option<Tap>,
}

pub(super) struct Counter {
    backing: Backing,
    lane: Lane,
    value_mask: u64,
    value: u64,
    program: Option<Program>,
    /// `None` with a program means that the event was refused, and the counter stands still.
    running: Option<Running>,
}

impl Counter {
    pub fn new(backing: Backing, lane: Lane, value_mask: u64) -> Self {
        Self {
            backing,
            lane,
            value_mask,
            value: 0,
            program: None,
            running: None,
        }
    }

    /// The value as of the last [`Self::settle`].
    pub fn value(&self) -> u64 {
        self.value
    }

    pub fn program(&self) -> Option<Program> {
        self.program
    }

    pub fn interrupts(&self) -> bool {
        self.program.is_some_and(|program| program.interrupts)
    }

    pub fn counts_host(&self) -> bool {
        let demand = self.running.as_ref().map(|running| running.demand);
        demand.is_some_and(|demand| demand.main.scope.includes_host())
    }

    /// The ring filter, if the counter is counting every instruction.
    pub fn instruction_rings(&self) -> Option<Rings> {
        self.running
            .as_ref()
            .filter(|running| running.counts_instructions)?;
        self.program.map(|program| program.rings)
    }

    /// Whether the next overflow is too close for the host to signal it on time.
    pub fn overflow_is_too_close(&self) -> bool {
        let demand = self.running.as_ref().map(|running| running.demand);
        demand.is_some_and(|demand| self.distance_to_wrap() < demand.shortest_period)
    }

    /// Returns whether the counter wrapped.
    pub fn add(&mut self, events: u64) -> bool {
        let wrapped = events >= self.distance_to_wrap();
        self.value = self.value.wrapping_add(events) & self.value_mask;
        wrapped
    }

    /// Brings the value up to date. Returns whether the counter wrapped.
    pub fn settle(&mut self, host: &mut HostEvents) -> bool {
        let Some(running) = &mut self.running else {
            return false;
        };
        let vmm_share = running.vmm_share.as_mut().map_or(0, |tap| host.drain(tap));
        let events = host.drain(&mut running.main) + vmm_share;
        self.add(events)
    }

    /// Replaces the value of a settled counter.
    pub fn set_value(&mut self, value: u64, host: &mut HostEvents) {
        self.value = value;
        self.watch_for_overflow(host);
    }

    /// Switches a settled counter off.
    pub fn stop(&mut self, host: &mut HostEvents) {
        self.program = None;
        if let Some(running) = self.running.take() {
            host.release(running.main);
            if let Some(tap) = running.vmm_share {
                host.release(tap);
            }
        }
    }

    /// Switches a stopped counter on. If it cannot count, the user is told and it stands still.
    pub fn start(
        &mut self,
        program: Program,
        event: Result<Event, Refusal>,
        mode: FreezeMode,
        host: &mut HostEvents,
    ) {
        self.program = Some(program);
        match self.connect(program, event, mode, host) {
            Ok(running) => self.running = Some(running),
            Err(cause) => host.incidents.report(cause),
        }
        self.watch_for_overflow(host);
    }

    /// Asks the host for a wake-up when a settled counter will wrap.
    pub fn watch_for_overflow(&self, host: &mut HostEvents) {
        let (Some(program), Some(running)) = (self.program, &self.running) else {
            return;
        };
        // Without an interrupt, a wrap is found soon enough by the arithmetic of the next access.
        if program.interrupts {
            let floor = running.demand.shortest_period;
            if let Err(error) = host.wake_after(&running.main, self.distance_to_wrap(), floor) {
                host.incidents.report(rejection(program, &error));
            }
        }
    }

    fn distance_to_wrap(&self) -> u64 {
        self.value_mask - self.value + 1
    }

    fn connect(
        &self,
        program: Program,
        event: Result<Event, Refusal>,
        mode: FreezeMode,
        host: &mut HostEvents,
    ) -> Result<Running, Cause> {
        let code = program.code;
        let refused = |reason| Cause::Refused { code, reason };
        let event = event.map_err(refused)?;
        let demand = policy::demand(mode, self.backing, event, program.rings).map_err(refused)?;
        if self.backing == Backing::Clock {
            if event.kind == Kind::Cycles {
                host.incidents.report(Cause::CyclesFromClock);
            }
            if mode == FreezeMode::Guest {
                host.incidents.report(Cause::ClockInGuestMode);
            }
        }

        let main = host
            .tap(demand.main, self.lane)
            .map_err(|error| rejection(program, &error))?;
        let vmm_share = demand.vmm_share.and_then(|request| {
            host.tap(request, self.lane)
                .inspect_err(|_| host.incidents.report(Cause::VmmShareMissing))
                .ok()
        });
        Ok(Running {
            demand,
            counts_instructions: event.kind == Kind::Instructions,
            main,
            vmm_share,
        })
    }
}

fn rejection(program: Program, error: &std::io::Error) -> Cause {
    Cause::HostRejected {
        code: program.code,
        errno: error.raw_os_error().unwrap_or(libc::EINVAL),
    }
}
