//! The vendors' registers, as the test guest's script addresses them.
//!
//! These numbers are written out again from the manuals, and not taken from `vpmc`, so that a wrong
//! one there cannot agree with itself.

use anyhow::{Result, bail};
use vpmc::{AmdInterface, Backing, CounterPlan, Registers};

pub const USER: u64 = 1 << 16;
pub const KERNEL: u64 = 1 << 17;
pub const INTERRUPT: u64 = 1 << 20;
const ENABLE: u64 = 1 << 22;

const INTEL_FIXED_CONTROL: u32 = 0x38d;
const INTEL_GLOBAL_CONTROL: u32 = 0x38f;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Instructions,
    Branches,
    Cycles,
}

#[derive(Clone, Copy)]
enum Control {
    /// An event-select register, and the codes of the events above.
    Select(u32, [u64; 3]),
    /// A field of Intel's fixed-counter control register.
    Fixed(u32),
}

#[derive(Clone)]
pub struct Counter {
    pub name: String,
    pub backing: Backing,
    pub value_msr: u32,
    pub rdpmc_operand: u32,
    control: Control,
}

impl Counter {
    pub fn can_count(&self, event: Event) -> bool {
        match (self.control, self.backing) {
            (Control::Fixed(0), Backing::Hardware) => event == Event::Instructions,
            (Control::Fixed(1), Backing::Hardware) => event == Event::Cycles,
            // An emulated fixed counter would be reported as an approximation, and rightly.
            (Control::Fixed(_), _) => false,
            (Control::Select(..), Backing::Hardware) => true,
            (Control::Select(..), backing) => backing == Backing::Clock && event == Event::Cycles,
        }
    }

    /// The command that starts the counter. `flags` are those of an event-select register.
    pub fn start(&self, event: Event, flags: u64) -> String {
        match self.control {
            Control::Select(msr, codes) => {
                format!("wrmsr {msr} {}", codes[event as usize] | flags | ENABLE)
            }
            Control::Fixed(number) => {
                let bit = |flag: u64, bit: u64| if flags & flag == 0 { 0 } else { bit };
                let field = bit(KERNEL, 1) | bit(USER, 2) | bit(INTERRUPT, 8);
                format!("wrmsr {INTEL_FIXED_CONTROL} {}", field << (4 * number))
            }
        }
    }

    pub fn stop(&self) -> String {
        match self.control {
            Control::Select(msr, _) => format!("wrmsr {msr} 0"),
            Control::Fixed(_) => format!("wrmsr {INTEL_FIXED_CONTROL} 0"),
        }
    }
}

pub struct RegisterMap {
    /// The general counters come first.
    pub counters: Vec<Counter>,
    /// The commands that let every counter run.
    pub prologue: String,
    pub absent_operand: usize,
}

impl RegisterMap {
    pub fn of(plan: &CounterPlan) -> Result<Self> {
        const INTEL_CODES: [u64; 3] = [0xc0, 0xc4, 0x3c];
        const AMD_CODES: [u64; 3] = [0xc0, 0xc2, 0x76];
        let (select, value, stride, codes) = match plan.registers {
            Registers::Intel { .. } => (0x186, 0x4c1, 1, INTEL_CODES),
            Registers::Amd(AmdInterface::Legacy) => (0xc001_0000, 0xc001_0004, 1, AMD_CODES),
            Registers::Amd(_) => (0xc001_0200, 0xc001_0201, 2, AMD_CODES),
            other => bail!("the self-test does not know the registers {other:?}"),
        };
        let general = (0..).zip(&plan.general).map(|(number, &backing)| Counter {
            name: format!("counter {number}"),
            backing,
            value_msr: value + stride * number,
            rdpmc_operand: number,
            control: Control::Select(select + stride * number, codes),
        });
        let fixed = (0..).zip(&plan.fixed).map(|(number, &backing)| Counter {
            name: format!("fixed counter {number}"),
            backing,
            value_msr: 0x309 + number,
            rdpmc_operand: 1 << 30 | number,
            control: Control::Fixed(number),
        });
        let all = ((1_u64 << plan.fixed.len()) - 1) << 32 | ((1 << plan.general.len()) - 1);
        Ok(Self {
            counters: general.chain(fixed).collect(),
            prologue: match plan.fixed.is_empty() {
                true => String::new(),
                false => format!("wrmsr {INTEL_GLOBAL_CONTROL} {all}"),
            },
            absent_operand: plan.general.len(),
        })
    }
}
