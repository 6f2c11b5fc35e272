//! The counter core: one vCPU's counters, behind either vendor's registers.
//!
//! A counter's value is what the guest wrote plus what its host events have counted since, cut to
//! the width. Overflows are found by that arithmetic whenever a counter is looked at. The host's
//! signal only makes sure that somebody looks, so it may come late, early or not at all without
//! changing a count.

mod controls;
mod counter;
mod global_inuse;
mod host_events;
mod inspect;
mod interrupt;
mod metrics;
mod msr;
mod onlooker;
mod perf_capabilities;
mod state;
mod topdown;

#[cfg(test)]
mod counting_test;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
mod host_events_test;
#[cfg(test)]
mod interrupt_test;
#[cfg(test)]
mod pacing_test;
#[cfg(test)]
mod registers_test;
#[cfg(any(test, fuzzing))]
mod test_rig;

use std::io;
use std::num::NonZeroU32;
use std::time::Duration;

use controls::Controls;
use counter::Counter;
use host_events::{HostEvents, Lane};
pub use inspect::{CounterUse, Inspection};
use interrupt::InterruptLine;
pub use msr::COUNTER_MSRS;
use msr::Msr;
pub use onlooker::{CounterMsrs, EventFilter, Onlooker};
pub use state::SavedCounters;

use crate::backend::{Backend, ThreadBackend};
use crate::decode::{CounterId, Layout, Register};
use crate::registers::intel::{RDPMC_METRICS, STATUS_COUNTERS_FROZEN};
use crate::translate::Translator;
use crate::{Backing, CounterPlan, FreezeMode, Identity, Incident, Plan};

/// The registers that have a file of their own.
const OTHER_MSRS: &[Msr] = &[
    global_inuse::MSR,
    perf_capabilities::MSR,
    topdown::PERF_METRICS,
];

/// The outcome of a guest's register access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Access<T> {
    /// The register is not one of [`COUNTER_MSRS`].
    NotMine,
    /// The instruction completed.
    Done(T),
    /// The guest must get a general-protection fault.
    Fault,
}

/// The performance counters of one vCPU.
///
/// It counts the thread that made it, so it must be made on the vCPU's thread and cannot leave it.
/// After each access and each [`wake`](Self::wake), call
/// [`deliver_interrupt`](Self::deliver_interrupt) and [`take_incident`](Self::take_incident).
pub struct VirtualPmu {
    layout: Layout,
    events: Translator,
    mode: FreezeMode,
    controls: Controls,
    controls_at_power_on: Controls,
    counters: Vec<Counter>,
    status: u64,
    /// For ring 0 and for the others, a bit by [`CounterId`] for each counter of instructions.
    instruction_counters: [u32; 2],
    line: InterruptLine,
    host: HostEvents,
}

impl VirtualPmu {
    /// Makes the counters of `plan`, in their power-on state.
    ///
    /// The calling thread gets `signal` whenever it should call [`wake`](Self::wake), so it needs
    /// a handler that makes it leave the guest. `tsc_khz` is the rate of reference cycles.
    ///
    /// # Errors
    ///
    /// If the plan is invalid or has no counters, or the host has no timers to spare.
    pub fn new(plan: &Plan, signal: i32, tsc_khz: NonZeroU32) -> io::Result<Self> {
        plan.validate().map_err(io::Error::other)?;
        let counters =
            (plan.counters.as_ref()).ok_or_else(|| io::Error::other("the plan has no counters"))?;
        let backend = ThreadBackend::new(counters.core_type, signal, tsc_khz)?;
        Ok(Self::with_backend(
            plan.identity,
            counters,
            Box::new(backend),
        ))
    }

    fn with_backend(identity: Identity, plan: &CounterPlan, backend: Box<dyn Backend>) -> Self {
        let layout = Layout::of(identity, plan);
        let events = Translator::new(identity, plan);
        let backings = plan.general.iter().chain(&plan.fixed);
        let counters = (layout.counters().zip(backings))
            .map(|(id, &backing)| {
                let lane = layout.fixed_number(id).map_or(Lane::General, Lane::Fixed);
                let mut counter = Counter::new(backing, lane, layout.value_mask);
                counter.metrics = (Some(id) == layout.slots()).then(Box::default);
                counter
            })
            .collect();
        let hardware = plan
            .general
            .iter()
            .filter(|&&backing| backing == Backing::Hardware);
        let controls = Controls::at_power_on(plan, &layout, &events);
        Self {
            controls_at_power_on: controls.clone(),
            controls,
            layout,
            events,
            mode: plan.freeze_mode,
            counters,
            status: 0,
            instruction_counters: [0; 2],
            line: InterruptLine::new(),
            host: HostEvents::new(backend, hardware.count()),
        }
    }

    /// For a host whose [`HostCheck`](crate::HostCheck) finds that it ignores the guest-only bit.
    /// There every event counts the handling of its own overflow, and a short period would stop
    /// the guest for good.
    pub fn pace_all_events(&mut self) {
        self.host.ignores_guest_only = true;
    }

    /// Emulates RDMSR.
    #[inline]
    pub fn read_msr(&mut self, msr: u32) -> Access<u64> {
        let Some(register) = self.layout.register(msr) else {
            return self.access_other(msr, |pmu, other| Some((other.read)(pmu)));
        };
        let value = match register {
            Register::Select(id) => self.controls.selects[id.0],
            Register::Value(id) => self.settle(id),
            Register::OffcoreResponse(number) => self.controls.offcore_response[number],
            Register::FixedControl => self.controls.fixed_control,
            Register::GlobalControl => self.controls.global_control,
            Register::GlobalStatus => {
                self.settle_all();
                self.status
            }
            Register::StatusClear | Register::StatusSet => 0,
        };
        self.retire_instruction(0);
        Access::Done(value)
    }

    /// Emulates WRMSR.
    #[inline]
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Access<()> {
        let Some((register, value)) = self.layout.write(msr, value) else {
            return self.access_other(msr, |pmu, other| (other.write)(pmu, value));
        };
        match register {
            Register::Select(id) => {
                self.controls.selects[id.0] = value;
                self.reprogram(id);
                self.line.hurry(self.layout.global_bit(id));
            }
            Register::Value(id) => {
                self.settle(id);
                match self.layout.slots() == Some(id) {
                    true => self.write_slots(id, value),
                    false => self.counters[id.0].set_value(value, &mut self.host),
                }
                self.line.note_reload(&self.host);
            }
            Register::OffcoreResponse(number) => {
                self.controls.offcore_response[number] = value;
                self.reprogram_all();
            }
            Register::FixedControl => {
                self.controls.fixed_control = value;
                self.reprogram_all();
                self.line.hurry(!self.layout.general_bits());
            }
            Register::GlobalControl => {
                self.controls.global_control = value;
                self.reprogram_all();
            }
            Register::StatusClear => {
                self.settle_all();
                self.set_status(self.status & !value);
                self.line.withdraw(value);
            }
            Register::StatusSet => self.set_status(self.status | value),
            Register::GlobalStatus => {}
        }
        // As on hardware, the write that starts a counter is counted and the one that stops it is not.
        self.retire_instruction(0);
        Access::Done(())
    }

    /// For an access that `decode` has no register for, or refuses.
    #[cold]
    fn access_other<T>(
        &mut self,
        msr: u32,
        access: impl FnOnce(&mut Self, &Msr) -> Option<T>,
    ) -> Access<T> {
        match Msr::find(&self.layout, msr).and_then(|other| access(self, other)) {
            Some(result) => {
                self.retire_instruction(0);
                Access::Done(result)
            }
            None if COUNTER_MSRS.iter().any(|range| range.contains(&msr)) => Access::Fault,
            None => Access::NotMine,
        }
    }

    /// Emulates RDPMC with `operand` in ECX. `None` means a general-protection fault.
    ///
    /// The caller checks CR4.PCE, if `privilege_level` is not 0.
    pub fn rdpmc(&mut self, operand: u32, privilege_level: u8) -> Option<u64> {
        let value = match self.layout.rdpmc_counter(operand) {
            Some(id) => self.settle(id),
            None if operand == RDPMC_METRICS => self.read_metrics()?,
            None => return None,
        };
        self.retire_instruction(privilege_level);
        Some(value)
    }

    /// Whether [`retire_instruction`](Self::retire_instruction) can change a counter just now.
    pub fn counts_instructions(&self) -> bool {
        self.instruction_counters != [0; 2]
    }

    /// Counts an instruction that the VMM carried out for the guest, such as port I/O, which the
    /// processor therefore never retired. The accesses above count themselves.
    #[inline]
    pub fn retire_instruction(&mut self, privilege_level: u8) {
        let mut remaining = self.instruction_counters[usize::from(privilege_level != 0)];
        while remaining != 0 {
            let id = CounterId(remaining.trailing_zeros() as usize);
            remaining &= remaining - 1;
            if self.counters[id.0].add(1) {
                self.overflow(id);
            }
        }
    }

    /// Looks for overflows and lost counters. Call it after the signal; extra calls do no harm.
    pub fn wake(&mut self) {
        self.host.after_wakeup();
        self.collect_all();
        self.host.recover_after_wakeup();
        for counter in &self.counters {
            counter.watch_for_overflow(&mut self.host);
        }
    }

    /// Whether [`deliver_interrupt`](Self::deliver_interrupt) has anything to do.
    #[inline]
    pub fn interrupt_is_due(&self) -> bool {
        self.line.is_due()
    }

    /// Has the thread signalled after `delay`, for a VMM that will not deliver the interrupt yet.
    pub fn postpone_interrupt(&mut self, delay: Duration) {
        self.line.postpone(delay, &mut self.host);
    }

    /// Calls `send` if an overflow interrupt is due.
    ///
    /// `send` raises the interrupt as the local APIC's LVTPC entry directs, and returns false if
    /// that entry is masked. With Intel's registers it also sets the entry's mask bit.
    ///
    /// # Errors
    ///
    /// Those of `send`.
    #[inline]
    pub fn deliver_interrupt<E>(
        &mut self,
        send: impl FnOnce() -> Result<bool, E>,
    ) -> Result<(), E> {
        if !self.line.is_due() {
            return Ok(());
        }
        // Linux restarts Intel's counters just before it unmasks. The hypervisor's work makes that
        // gap long, and an interrupt dropped there would end the profile, so it is offered again.
        let retry = self.layout.is_intel();
        self.line.deliver(&mut self.host, || Ok(send()? || !retry))
    }

    /// The next thing that the user must be told. An incident comes again only after good news.
    #[inline]
    pub fn take_incident(&mut self) -> Option<Incident> {
        self.host.incidents.take()
    }

    /// Brings a counter up to date for the guest, and returns its value.
    fn settle(&mut self, id: CounterId) -> u64 {
        self.collect(id);
        self.host.recover();
        self.counters[id.0].value()
    }

    fn settle_all(&mut self) {
        self.collect_all();
        self.host.recover();
    }

    #[inline(always)]
    fn collect(&mut self, id: CounterId) {
        if self.counters[id.0].settle(&mut self.host) {
            self.overflow(id);
        }
    }

    fn collect_all(&mut self) {
        for id in self.layout.counters() {
            self.collect(id);
        }
    }

    #[inline(never)]
    fn overflow(&mut self, id: CounterId) {
        let (counter, bit) = (&mut self.counters[id.0], self.layout.global_bit(id));
        counter.metrics = None;
        if self.layout.has_global_registers() {
            self.status |= bit;
        }
        if counter.interrupts() {
            self.line.raise(bit, counter.counts_host(&self.host));
        }
    }

    fn set_status(&mut self, status: u64) {
        if (std::mem::replace(&mut self.status, status) ^ status) & STATUS_COUNTERS_FROZEN != 0 {
            self.reprogram_all();
        }
    }

    /// Makes a counter do what the control registers now say.
    fn reprogram(&mut self, id: CounterId) {
        let has_metrics = self.counters[id.0].metrics.is_some();
        let wanted = (self
            .controls
            .program(id, &self.layout, &self.events, has_metrics))
        .filter(|_| self.status & STATUS_COUNTERS_FROZEN == 0);
        if wanted == self.counters[id.0].program() {
            return;
        }
        self.settle(id);
        let counter = &mut self.counters[id.0];
        counter.stop(&mut self.host);
        if let Some(program) = wanted {
            let event = || match self.layout.fixed_number(id) {
                Some(number) => self.events.fixed(number, program.with_metrics),
                None => self.events.general(program.code, program.selector),
            };
            counter.start(program, event, self.mode, &mut self.host);
        }
        let rings = counter.instruction_rings();
        for (counters, level) in self.instruction_counters.iter_mut().zip([0, 3]) {
            let counts = rings.is_some_and(|rings| rings.include(level));
            *counters = *counters & !(1 << id.0) | u32::from(counts) << id.0;
        }
    }

    fn reprogram_all(&mut self) {
        for id in self.layout.counters() {
            self.reprogram(id);
        }
    }
}
