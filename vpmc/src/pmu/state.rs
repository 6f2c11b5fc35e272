//! Pausing a vCPU's counters, and carrying them to another thread, process or host.
//!
//! Only what the guest can see is saved. Host events are opened afresh from the control registers,
//! and since a value is a base plus what has been counted since, no count is lost or made up.

use serde::{Deserialize, Serialize};

use super::VirtualPmu;
use super::controls::Controls;
use super::metrics::Metrics;
use crate::decode::Register;
use crate::{COUNTER_MSRS, Invalid};

const VERSION: u32 = 1;

/// All that one vCPU's counters hold. It has a version of its own, and any serde format can store it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct SavedCounters {
    version: u32,
    /// The general counters, the fixed ones, and then the slots of each top-down metric while those
    /// are valid. A field of their own would shut out old states in formats without field names.
    values: Vec<u64>,
    /// Any register that is added goes after these, as its number and its value, and only while it
    /// differs from its power-on value. Every older state then loads, and an older reader refuses
    /// what it would lose.
    selects: Vec<u64>,
    offcore_response: [u64; 2],
    fixed_control: u64,
    global_control: u64,
    global_status: u64,
    /// The global bits of the counters whose overflow interrupt has not been delivered.
    interrupt_due: u64,
}

impl VirtualPmu {
    /// Stops every counter, unseen by the guest, so that the thread's next work is not counted.
    /// The guest must not run until [`thaw`](Self::thaw).
    pub fn freeze(&mut self) {
        self.settle_all();
        for counter in &mut self.counters {
            counter.stop(&mut self.host);
        }
        self.instruction_counters = [0; 2];
    }

    /// Lets frozen counters go on. An interrupt may be due afterwards.
    pub fn thaw(&mut self) {
        self.line.restart(self.line.due());
        self.reprogram_all();
    }

    /// Freezes the counters, and returns their state.
    pub fn save(&mut self) -> SavedCounters {
        self.freeze();
        let Controls {
            selects,
            offcore_response,
            fixed_control,
            global_control,
        } = self.controls.clone();
        let mut values = Vec::from_iter(self.counters.iter().map(|each| each.value()));
        for metrics in self
            .counters
            .iter()
            .filter_map(|each| each.metrics.as_ref())
        {
            values.extend(&metrics.totals[..self.layout.metrics]);
        }
        SavedCounters {
            version: VERSION,
            values,
            selects,
            offcore_response,
            fixed_control,
            global_control,
            global_status: self.status,
            interrupt_due: self.line.due(),
        }
    }

    /// Takes on a state that was saved under the same plan, and leaves the counters frozen.
    ///
    /// # Errors
    ///
    /// If no guest with this plan can have reached that state. Nothing has changed then.
    pub fn restore(&mut self, saved: &SavedCounters) -> Result<(), Invalid> {
        let controls = self.validate(saved)?;
        self.load(
            controls,
            &saved.values,
            saved.global_status,
            saved.interrupt_due,
        );
        Ok(())
    }

    /// Puts the counters back in their power-on state, as a processor's reset does, and leaves them
    /// frozen.
    pub fn reset(&mut self) {
        let metrics = self.layout.slots().map_or(0, |_| self.layout.metrics);
        let zeros = vec![0; self.counters.len() + metrics];
        self.load(self.controls_at_power_on.clone(), &zeros, 0, 0);
    }

    fn load(&mut self, controls: Controls, values: &[u64], status: u64, interrupt_due: u64) {
        self.controls = controls;
        // Opening the host events is slow, and at the thaw each would count the opening of the next.
        self.reprogram_all();
        self.freeze();
        for (counter, &value) in self.counters.iter_mut().zip(values) {
            counter.set_value(value, &mut self.host);
        }
        if let Some(slots) = self.layout.slots() {
            let totals = &values[self.counters.len()..];
            self.counters[slots.0].metrics = (!totals.is_empty()).then(|| {
                let mut metrics = Box::<Metrics>::default();
                metrics.totals[..totals.len()].copy_from_slice(totals);
                metrics
            });
        }
        self.status = status;
        self.line.restart(interrupt_due);
    }

    fn validate(&self, saved: &SavedCounters) -> Result<Controls, Invalid> {
        let (layout, counters) = (&self.layout, self.counters.len());
        Invalid::unless(&[
            (
                saved.version == VERSION,
                "the counters were saved in an unknown version",
            ),
            (
                [counters, counters + layout.metrics].contains(&saved.values.len())
                    && saved.selects.len() == layout.general,
                "the number of counters differs from the plan's",
            ),
        ])?;
        let wanted = Controls {
            selects: saved.selects.clone(),
            offcore_response: saved.offcore_response,
            fixed_control: saved.fixed_control,
            global_control: saved.global_control,
        };
        Invalid::unless(&[
            (
                saved.values[..counters]
                    .iter()
                    .all(|value| *value <= layout.value_mask),
                "a counter's value is wider than the counter",
            ),
            (
                self.as_written_by_a_guest(&wanted) == wanted,
                "a counter's control register has a reserved bit set",
            ),
            (
                saved.global_status & !layout.status_bits() == 0
                    && saved.interrupt_due & !layout.counter_bits() == 0,
                "a counter that does not exist has overflowed",
            ),
        ])?;
        Ok(wanted)
    }

    /// What the control registers would hold if the guest wrote `wanted` to all that it has.
    fn as_written_by_a_guest(&self, wanted: &Controls) -> Controls {
        let mut controls = self.controls.clone();
        for msr in COUNTER_MSRS.iter().cloned().flatten() {
            let (slot, value) = match self.layout.register(msr) {
                Some(Register::Select(id)) => (&mut controls.selects[id.0], wanted.selects[id.0]),
                Some(Register::OffcoreResponse(number)) => (
                    &mut controls.offcore_response[number],
                    wanted.offcore_response[number],
                ),
                Some(Register::FixedControl) => (&mut controls.fixed_control, wanted.fixed_control),
                Some(Register::GlobalControl) => {
                    (&mut controls.global_control, wanted.global_control)
                }
                _ => continue,
            };
            if let Some((_, stored)) = self.layout.write(msr, value) {
                *slot = stored;
            }
        }
        controls
    }
}

#[cfg(test)]
#[path = "state_test.rs"]
mod tests;
