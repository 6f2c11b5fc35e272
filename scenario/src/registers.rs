//! The vendors' registers, as the test guest's script addresses them.
//!
//! These numbers are written out again from the manuals, and not taken from `vpmc`, so that a wrong
//! one there cannot agree with itself.

use std::fmt;

use vpmc::{AmdInterface, Backing, Registers};

pub const USER: u64 = 1 << 16;
pub const KERNEL: u64 = 1 << 17;
pub const INTERRUPT: u64 = 1 << 20;
const ENABLE: u64 = 1 << 22;

pub const LVTPC_AS_NMI: &str = "wrmsr 0x834 0x400";
const INTEL_FIXED_CONTROL: u32 = 0x38d;
/// The registers that enable counters, and that clear their overflow status.
const INTEL_GLOBAL: [u32; 2] = [0x38f, 0x390];
const AMD_GLOBAL: [u32; 2] = [0xc000_0301, 0xc000_0302];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Instructions,
    Branches,
    Cycles,
    BranchMisses,
    /// An event number of the host's.
    Raw(u8),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Instructions => "instructions",
            Self::Branches => "branches",
            Self::Cycles => "cycles",
            Self::BranchMisses => "branch-misses",
            Self::Raw(number) => return write!(f, "r{number:02x}"),
        })
    }
}

#[derive(Clone, Copy)]
enum Control {
    /// An event-select register, and the codes of the named events above.
    Select(u32, [u64; 4]),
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

    /// `wanted` if the counter can count that, or else the event that it is fixed to.
    pub fn choose(&self, wanted: Event) -> Option<Event> {
        let choices = [wanted, Event::Instructions, Event::Cycles];
        choices.into_iter().find(|&event| self.can_count(event))
    }

    /// The command that starts the counter. `flags` are those of an event-select register.
    pub fn start(&self, event: Event, flags: u64) -> String {
        let (msr, bits) = self.control_bits(event, flags);
        format!("wrmsr {msr} {bits}")
    }

    pub fn stop(&self) -> String {
        format!("wrmsr {} 0", self.control_msr())
    }

    /// The fixed counters share one.
    pub fn control_msr(&self) -> u32 {
        match self.control {
            Control::Select(msr, _) => msr,
            Control::Fixed(_) => INTEL_FIXED_CONTROL,
        }
    }

    /// The control register, and this counter's part of its value.
    pub fn control_bits(&self, event: Event, flags: u64) -> (u32, u64) {
        let bits = match (self.control, event) {
            (Control::Select(_, codes), _) => {
                let code = match event {
                    Event::Instructions => codes[0],
                    Event::Branches => codes[1],
                    Event::Cycles => codes[2],
                    Event::BranchMisses => codes[3],
                    Event::Raw(number) => number.into(),
                };
                code | flags | ENABLE
            }
            (Control::Fixed(number), _) => {
                let bit = |flag: u64, bit: u64| if flags & flag == 0 { 0 } else { bit };
                (bit(KERNEL, 1) | bit(USER, 2) | bit(INTERRUPT, 8)) << (4 * number)
            }
        };
        (self.control_msr(), bits)
    }
}

pub struct RegisterMap {
    /// The general counters come first.
    pub counters: Vec<Counter>,
    pub absent_operand: usize,
    /// The global registers, if there are any, and every counter's bit in them.
    global: Option<([u32; 2], u64)>,
}

impl RegisterMap {
    /// `None` for registers that are not known here.
    pub fn new(registers: Registers, general: &[Backing], fixed: &[Backing]) -> Option<Self> {
        const INTEL_CODES: [u64; 4] = [0xc0, 0xc4, 0x3c, 0xc5];
        const AMD_CODES: [u64; 4] = [0xc0, 0xc2, 0x76, 0xc3];
        let (select, value, stride, codes) = match registers {
            Registers::Intel { .. } | Registers::IntelWithRecords { .. } => {
                (0x186, 0x4c1, 1, INTEL_CODES)
            }
            Registers::Amd(AmdInterface::Legacy) => (0xc001_0000, 0xc001_0004, 1, AMD_CODES),
            Registers::Amd(_) => (0xc001_0200, 0xc001_0201, 2, AMD_CODES),
            _ => return None,
        };
        let global = match registers {
            Registers::Intel { .. } | Registers::IntelWithRecords { .. } => Some(INTEL_GLOBAL),
            Registers::Amd(AmdInterface::PerfMonV2) => Some(AMD_GLOBAL),
            _ => None,
        };
        let all = ((1_u64 << fixed.len()) - 1) << 32 | ((1 << general.len()) - 1);
        let absent_operand = general.len();
        let general = (0..).zip(general).map(|(number, &backing)| Counter {
            name: format!("counter {number}"),
            backing,
            value_msr: value + stride * number,
            rdpmc_operand: number,
            control: Control::Select(select + stride * number, codes),
        });
        let fixed = (0..).zip(fixed).map(|(number, &backing)| Counter {
            name: format!("fixed counter {number}"),
            backing,
            value_msr: 0x309 + number,
            rdpmc_operand: 1 << 30 | number,
            control: Control::Fixed(number),
        });
        Some(Self {
            counters: general.chain(fixed).collect(),
            absent_operand,
            global: global.map(|registers| (registers, all)),
        })
    }

    /// The command that counts Intel's slots and top-down metrics in ring 3 over `work`, from zero,
    /// and the commands that then read each of the two.
    pub fn topdown(&self, work: &str) -> Option<[String; 3]> {
        let ([control, _], all) = self.global.filter(|(_, all)| all >> 35 & 1 == 1)?;
        let count = format!(
            "wrmsr 0x30c 0; wrmsr 0x329 0; wrmsr {control} {}; wrmsr {INTEL_FIXED_CONTROL} 0x2000; \
             {work}; wrmsr {INTEL_FIXED_CONTROL} 0; wrmsr {control} {all}",
            all | 1 << 48
        );
        Some([count, "rdpmc 0x40000003".into(), "rdpmc 0x20000000".into()])
    }

    pub fn has_global_registers(&self) -> bool {
        self.global.is_some()
    }

    /// The command that lets every counter run, or none, if there is one.
    pub fn enable_all(&self, enable: bool) -> Option<String> {
        let ([control, _], all) = self.global?;
        Some(format!("wrmsr {control} {}", if enable { all } else { 0 }))
    }

    /// The command that reads the overflow status, if there is one.
    pub fn read_status(&self) -> Option<String> {
        // Both vendors have it just before the control register.
        let ([control, _], _) = self.global?;
        Some(format!("rdmsr {}", control - 1))
    }

    /// The command that acknowledges every overflow, if there is one.
    pub fn acknowledge_all(&self) -> Option<String> {
        let ([_, clear], all) = self.global?;
        Some(format!("wrmsr {clear} {all}"))
    }
}
