//! Turns a vendor's register numbers and write rules into operations that are the same for both.

mod amd;
mod intel;

use std::ops::Range;

use crate::registers::intel::GLOBAL_FIRST_FIXED;
use crate::{AmdInterface, CounterPlan, Registers};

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
    /// Reads as this, and no write changes it.
    Constant(u64),
}

/// The registers that one plan offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub registers: Registers,
    pub general: usize,
    pub fixed: usize,
    pub value_mask: u64,
}

impl Layout {
    pub fn of(plan: &CounterPlan) -> Self {
        Self {
            registers: plan.registers,
            general: plan.general.len(),
            fixed: plan.fixed.len(),
            value_mask: (1 << plan.width) - 1,
        }
    }

    /// The register at `msr`, or `None` if touching it faults.
    pub fn register(&self, msr: u32) -> Option<Register> {
        match self.registers {
            Registers::Intel { .. } => intel::register(self, msr),
            Registers::Amd(interface) => amd::register(self, interface, msr),
        }
    }

    /// The register at `msr` and what a write of `value` stores there, or `None` for a fault.
    pub fn write(&self, msr: u32, value: u64) -> Option<(Register, u64)> {
        let register = self.register(msr)?;
        let stored = match self.registers {
            Registers::Intel { .. } => intel::accept(self, msr, register, value)?,
            Registers::Amd(_) => amd::accept(self, register, value),
        };
        Some((register, stored))
    }

    /// The counter that RDPMC reads for `operand`, or `None` for a fault.
    pub fn rdpmc_counter(&self, operand: u32) -> Option<CounterId> {
        match self.registers {
            Registers::Intel { .. } => intel::rdpmc_counter(self, operand),
            Registers::Amd(_) => self.general_counter(operand as usize),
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
