//! Follows counters that KVM's own PMU implements, from the writes that the guest makes to them.
//!
//! KVM neither keeps a total nor says when its event filter has stopped a counter.

use std::collections::BTreeSet;

use super::controls::Controls;
use super::counter::Program;
use super::inspect::{Inspection, Tally};
use crate::decode::{CounterId, Layout, Register};
use crate::incident::{Cause, IncidentLog};
use crate::registers::{amd, intel, select};
use crate::translate::{Refusal, Translator};
use crate::{AmdInterface, COUNTER_MSRS, EventName, EventSelection, Incident, Plan, Registers};

/// KVM's filter looks at no other field.
const FILTERED_BITS: u64 = select::EVENT | select::UNIT_MASK | select::EVENT_HIGH;

/// What `vpmc.events` allows, as `KVM_SET_PMU_EVENT_FILTER` takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventFilter {
    /// For the general counters.
    pub codes: BTreeSet<u64>,
    /// A bit for each fixed counter.
    pub fixed: u32,
}

/// Where one counter is.
#[derive(Clone, Copy, Debug)]
pub struct CounterMsrs {
    /// It takes all 48 bits.
    pub value: u32,
    /// The counter's own, or the one that the fixed counters share.
    pub control: u32,
    /// Its bit in the global registers.
    pub global_bit: u64,
    /// Its number among the fixed counters, if it is one.
    pub fixed: Option<usize>,
}

/// One vCPU's. Its methods take a function that reads one of that vCPU's MSRs.
pub struct Onlooker {
    layout: Layout,
    events: Translator,
    filter: Option<EventFilter>,
    /// Its global control enables everything: a counter that is off adds nothing anyway.
    controls: Controls,
    /// Each with the value that its tally has come to.
    tallies: Vec<(Tally, u64)>,
    has_pebs: bool,
    incidents: IncidentLog,
}

impl Onlooker {
    /// Gives `None` for a plan without counters.
    pub fn new(plan: &Plan) -> Option<Self> {
        let counters = plan.counters.as_ref()?;
        let layout = Layout::of(plan.identity, counters);
        let events = Translator::new(plan.identity, counters);
        let code = |name: &EventName| match *name {
            EventName::Portable(event) => events.code(event),
            EventName::Raw(code) => code & FILTERED_BITS,
        };
        let filter = match &counters.events {
            EventSelection::All => None,
            EventSelection::Only(names) => Some(EventFilter {
                codes: (names.iter().map(code))
                    .chain((!layout.is_intel()).then_some(amd::MERGE_EVENT))
                    .collect(),
                fixed: (0..layout.fixed)
                    .map(|number| u32::from(events.fixed(number, false).is_ok()) << number)
                    .sum(),
            }),
        };
        Some(Self {
            controls: Controls {
                global_control: layout.counter_bits(),
                ..Controls::at_power_on(counters, &layout, &events)
            },
            tallies: layout.counters().map(|_| (Tally::new(), 0)).collect(),
            has_pebs: counters.registers.pebs() != 0,
            incidents: IncidentLog::new(),
            layout,
            events,
            filter,
        })
    }

    /// `None` if every event is allowed.
    pub fn filter(&self) -> Option<&EventFilter> {
        self.filter.as_ref()
    }

    /// The general counters, and then the fixed ones.
    pub fn counters(&self) -> Vec<CounterMsrs> {
        self.layout.counters().map(|id| self.msrs_of(id)).collect()
    }

    /// The global status and the global control, if the guest has them.
    pub fn global_msrs(&self) -> Option<[u32; 2]> {
        (self.layout.has_global_registers()).then_some(match self.layout.is_intel() {
            true => [intel::PERF_GLOBAL_STATUS, intel::PERF_GLOBAL_CTRL],
            false => [amd::GLOBAL_STATUS, amd::GLOBAL_CTL],
        })
    }

    /// The MSRs whose writes [`Self::write`] must get: for the totals, or only for the filter.
    pub fn followed_msrs(&self, for_totals: bool) -> Vec<u32> {
        let is_followed = |&msr: &u32| match self.layout.register(msr) {
            Some(Register::Select(_) | Register::FixedControl) => {
                for_totals || self.filter.is_some()
            }
            Some(Register::Value(_)) => for_totals,
            _ => false,
        };
        COUNTER_MSRS
            .iter()
            .cloned()
            .flatten()
            .filter(is_followed)
            .collect()
    }

    /// Has `pass_on` make the guest's write, and returns whether that was accepted.
    pub fn write(
        &mut self,
        msr: u32,
        value: u64,
        read: Option<impl Fn(u32) -> u64>,
        pass_on: impl FnOnce(u64) -> bool,
    ) -> bool {
        let layout = self.layout;
        let affected = match layout.register(msr) {
            Some(Register::Select(id) | Register::Value(id)) => id.0..id.0 + 1,
            _ => layout.general..layout.general + layout.fixed,
        };
        for (id, read) in affected.clone().map(CounterId).zip(read.iter().cycle()) {
            self.catch_up(id, read);
        }
        // KVM extends the sign only of a write that the guest makes itself.
        let stored = layout
            .write(msr, value)
            .filter(|_| intel::PMC.contains(&msr));
        let value = stored.map_or(value, |it| it.1);
        if !pass_on(value) {
            return false;
        }
        match layout.register(msr) {
            Some(Register::Select(id)) => self.controls.selects[id.0] = value,
            Some(Register::Value(id)) => self.tallies[id.0].1 = value,
            Some(Register::FixedControl) => self.controls.fixed_control = value,
            _ => {}
        }
        affected.for_each(|id| self.note_program(CounterId(id)));
        true
    }

    /// For registers that have changed without a write from the guest.
    pub fn start_afresh(&mut self, read: impl Fn(u32) -> u64) {
        for id in self.layout.counters() {
            let msrs = self.msrs_of(id);
            self.tallies[id.0].1 = read(msrs.value);
            match msrs.fixed {
                Some(_) => self.controls.fixed_control = read(msrs.control),
                None => self.controls.selects[id.0] = read(msrs.control),
            }
            self.note_program(id);
        }
    }

    /// The totals of two inspections differ by the truth if all writes between them were followed.
    pub fn inspect(&mut self, read: impl Fn(u32) -> u64) -> Inspection {
        self.layout
            .counters()
            .for_each(|id| self.catch_up(id, &read));
        self.start_afresh(&read);
        let enabled = self
            .global_msrs()
            .map_or(u64::MAX, |[_, control]| read(control));
        let counters = self.layout.counters().map(|id| {
            let program = self
                .program(id)
                .filter(|_| enabled & self.layout.global_bit(id) != 0);
            let is_counting = program.is_some_and(|it| self.allows(id, it));
            (&self.tallies[id.0].0, program, is_counting)
        });
        Inspection::of(&self.layout, &self.events, counters, 0)
    }

    /// Each names an event that the filter stops.
    pub fn take_incident(&mut self) -> Option<Incident> {
        self.incidents.take()
    }

    fn catch_up(&mut self, id: CounterId, read: impl Fn(u32) -> u64) {
        let now = read(self.msrs_of(id).value);
        let is_precise =
            self.has_pebs && read(intel::PEBS_ENABLE) & self.layout.global_bit(id) != 0;
        let (tally, last) = &mut self.tallies[id.0];
        let events = now.wrapping_sub(std::mem::replace(last, now)) & self.layout.value_mask;
        match is_precise {
            // The processor reloads it with no write.
            true => tally.forgotten += 1,
            false => tally.events = tally.events.wrapping_add(events),
        }
    }

    fn note_program(&mut self, id: CounterId) {
        if let Some(program) = self.program(id) {
            self.tallies[id.0].0.switch_to(program);
            if !self.allows(id, program) {
                let (code, reason) = (program.code, Refusal::NotSelected);
                self.incidents.report(Cause::Refused { code, reason });
            }
        }
    }

    fn program(&self, id: CounterId) -> Option<Program> {
        self.controls.program(id, &self.layout, &self.events, false)
    }

    fn allows(&self, id: CounterId, program: Program) -> bool {
        self.filter
            .as_ref()
            .is_none_or(|filter| match self.layout.fixed_number(id) {
                Some(number) => filter.fixed >> number & 1 == 1,
                None => filter.codes.contains(&(program.code & FILTERED_BITS)),
            })
    }

    fn msrs_of(&self, id: CounterId) -> CounterMsrs {
        let fixed = self.layout.fixed_number(id);
        let number = u32::from(fixed.unwrap_or(id.0).to_le_bytes()[0]);
        let (value, control) = match self.layout.registers {
            _ if fixed.is_some() => (intel::FIXED_CTR.start + number, intel::FIXED_CTR_CTRL),
            Registers::Intel { .. } | Registers::IntelWithRecords { .. } => (
                intel::A_PMC.start + number,
                intel::PERFEVTSEL.start + number,
            ),
            Registers::Amd(AmdInterface::Legacy) => (
                amd::LEGACY_CTR.start + number,
                amd::LEGACY_CTL.start + number,
            ),
            Registers::Amd(_) => {
                let select = amd::CORE_PAIRS.start + 2 * number;
                (select + 1, select)
            }
        };
        let global_bit = self.layout.global_bit(id);
        CounterMsrs {
            value,
            control,
            global_bit,
            fixed,
        }
    }
}

#[cfg(test)]
#[path = "onlooker_test.rs"]
mod tests;
