//! Turns a vendor's register numbers and write rules into operations that are the same for both.

mod amd;
mod intel;

use std::ops::Range;

use crate::registers::intel::{
    FIXED_SLOTS, GLOBAL_FIRST_FIXED, GLOBAL_TOPDOWN_METRICS, SELECT_ANY_THREAD, SELECT_EXTENSIONS,
    STATUS_BUFFER_OVERFLOW, STATUS_COUNTERS_FROZEN, STATUS_OTHER_UNITS,
};
use crate::{AmdInterface, CounterPlan, Identity, Registers};

/// A counter's place in the core: the general counters, and then the fixed ones. It is neither an
/// MSR number nor an RDPMC operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CounterId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Register {
    Select(CounterId),
    Value(CounterId),
    OffcoreResponse(usize),
    FixedControl,
    GlobalControl,
    GlobalStatus,
    StatusClear,
    StatusSet,
}

/// The registers that one plan offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub registers: Registers,
    pub general: usize,
    pub fixed: usize,
    pub value_mask: u64,
    /// The bytes of PERF_METRICS. A plan that has any has all of Intel's version 5.
    pub metrics: usize,
    /// The bits that Intel's select registers have beyond version 2.
    pub extra_select_bits: u64,
}

impl Layout {
    pub fn of(identity: Identity, plan: &CounterPlan) -> Self {
        let design = plan.design(identity);
        Self {
            registers: plan.registers.without_records(),
            general: plan.general.len(),
            fixed: plan.fixed.len(),
            value_mask: (1 << plan.width) - 1,
            metrics: design.metrics,
            extra_select_bits: bits_if(design.metrics > 0, SELECT_ANY_THREAD)
                | bits_if(design.extended_selects, SELECT_EXTENSIONS),
        }
    }

    /// The register at `msr`, or `None` if it is not among those decoded here.
    ///
    /// Inlined, the decoding merges with the caller's `match` on its result.
    #[inline(always)]
    pub fn register(&self, msr: u32) -> Option<Register> {
        match self.registers {
            Registers::Amd(interface) => amd::register(self, interface, msr),
            _ => intel::register(self, msr),
        }
    }

    /// The register at `msr` and what a write of `value` stores there, or `None` for a fault.
    #[inline(always)]
    pub fn write(&self, msr: u32, value: u64) -> Option<(Register, u64)> {
        let register = self.register(msr)?;
        let stored = match self.registers {
            Registers::Amd(_) => amd::accept(self, register, value),
            _ => intel::accept(self, msr, register, value)?,
        };
        Some((register, stored))
    }

    /// The counter that RDPMC reads for `operand`, or `None` for a fault.
    pub fn rdpmc_counter(&self, operand: u32) -> Option<CounterId> {
        match self.registers {
            Registers::Amd(_) => self.general_counter(operand as usize),
            _ => intel::rdpmc_counter(self, operand),
        }
    }

    pub fn is_intel(&self) -> bool {
        matches!(self.registers, Registers::Intel { .. })
    }

    pub fn has_global_registers(&self) -> bool {
        self.is_intel() || self.registers == Registers::Amd(AmdInterface::PerfMonV2)
    }

    pub fn counters(&self) -> impl Iterator<Item = CounterId> + use<> {
        (0..self.general + self.fixed).map(CounterId)
    }

    /// Which fixed counter this is, if it is one.
    pub fn fixed_number(&self, counter: CounterId) -> Option<usize> {
        counter.0.checked_sub(self.general)
    }

    /// The counter's bit in the global registers.
    pub fn global_bit(&self, counter: CounterId) -> u64 {
        1 << self
            .fixed_number(counter)
            .map_or(counter.0, |number| GLOBAL_FIRST_FIXED + number)
    }

    pub fn general_bits(&self) -> u64 {
        (1 << self.general) - 1
    }

    pub fn counter_bits(&self) -> u64 {
        self.general_bits() | ((1 << self.fixed) - 1) << GLOBAL_FIRST_FIXED
    }

    /// The bits that the global status can hold.
    pub fn status_bits(&self) -> u64 {
        let version_5 = GLOBAL_TOPDOWN_METRICS
            | STATUS_COUNTERS_FROZEN
            | STATUS_OTHER_UNITS
            | STATUS_BUFFER_OVERFLOW;
        bits_if(self.has_global_registers(), self.counter_bits())
            | bits_if(self.metrics > 0, version_5)
    }

    /// The counter of top-down slots.
    pub fn slots(&self) -> Option<CounterId> {
        self.fixed_counter(FIXED_SLOTS)
    }

    fn general_counter(&self, number: usize) -> Option<CounterId> {
        (number < self.general).then_some(CounterId(number))
    }

    fn fixed_counter(&self, number: usize) -> Option<CounterId> {
        (number < self.fixed).then(|| CounterId(self.general + number))
    }
}

fn offset_in(range: Range<u32>, msr: u32) -> Option<usize> {
    range.contains(&msr).then(|| (msr - range.start) as usize)
}

pub(crate) fn bits_if(condition: bool, bits: u64) -> u64 {
    if condition { bits } else { 0 }
}
