//! Call stacks from ORC, the tables with which x86-64 Linux unwinds without frame pointers.
//!
//! An entry says, for the code from one address on, how to find the caller's stack pointer and
//! frame pointer. The tables are searched where they lie in the guest. Code that has none, such as
//! BPF programs or a whole kernel that was built with frame pointers, is unwound by those.

use std::ops::Range;

use kvm_bindings::kvm_regs;
use serde::{Deserialize, Serialize};

use super::{IMAGE_AREA, Memory};

pub const DEEPEST_STACK: usize = 127;
const ENTRY_BYTES: usize = 6;
const CACHED_RULES: usize = 4096;

// What an entry's offsets are added to.
const UNCHANGED: u8 = 0;
const CALLERS_SP: u8 = 1;
const DX: u8 = 2;
const DI: u8 = 3;
const BP: u8 = 4;
const SP: u8 = 5;
const R10: u8 = 6;
const R13: u8 = 7;
const BP_INDIRECT: u8 = 8;
const SP_INDIRECT: u8 = 9;
const AX: u8 = 10;
/// Linux 7.1 gave them other numbers, which are the places in this list.
#[rustfmt::skip]
const RENUMBERED: [u8; 11] = [
    UNCHANGED, AX, DX, SP, BP, DI, R10, R13, CALLERS_SP, SP_INDIRECT, BP_INDIRECT,
];

/// The registers that entry code uses as a base, each with its word in `pt_regs`.
const SCRATCH: [(u8, u64); 5] = [(DX, 12), (DI, 14), (R10, 7), (R13, 2), (AX, 10)];
const SAVED_BP: u64 = 4;
/// From here on `pt_regs` is the frame that the processor pushes: RIP, CS, RFLAGS, RSP and SS.
const SAVED_IP: u64 = 16;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Table {
    pub code: Range<u64>,
    /// Sorted 32-bit distances, each from its own place to the code.
    pub addresses: u64,
    pub entries: u64,
    pub count: u32,
}

impl Table {
    pub fn address(&self, memory: &impl Memory, number: u64) -> Option<u64> {
        let place = self.addresses.wrapping_add(4 * number);
        Some(place.wrapping_add_signed(memory.half_field(place, 0)?.cast_signed().into()))
    }

    /// With the code that it is for.
    fn entry_for(
        &self,
        memory: &impl Memory,
        address: u64,
    ) -> Option<(Range<u64>, [u8; ENTRY_BYTES])> {
        let (mut low, mut high, mut code) = (0, u64::from(self.count), self.code.clone());
        while low < high {
            let middle = low.midpoint(high);
            match self.address(memory, middle)? {
                start if start <= address => (low, code.start) = (middle + 1, start),
                end => (high, code.end) = (middle, end),
            }
        }
        let place = (self.entries).wrapping_add(ENTRY_BYTES as u64 * low.checked_sub(1)?);
        // A module's table also has entries for code that is gone, whose place another can take.
        let code = code.start.max(self.code.start)..code.end.min(self.code.end);
        Some((code, memory.array(place)?))
    }
}

/// How an entry's last two bytes give its bases and its kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum Format {
    Before6_4,
    #[default]
    Since6_4,
    Since7_1,
}

impl Format {
    /// Goes by the commonest entry, which is an ordinary call that is found from the stack pointer.
    pub fn of(memory: &impl Memory, table: &Table) -> Option<Self> {
        let middle = u64::from(table.count / 2) * ENTRY_BYTES as u64;
        let length = (table.count as usize / 2).min(1024) * ENTRY_BYTES;
        let entries = memory.up_to(table.entries.wrapping_add(middle), length);
        let entries = entries.as_chunks().0;
        [Self::Before6_4, Self::Since6_4, Self::Since7_1]
            .into_iter()
            .find(|format| {
                let rules = entries.iter().filter_map(|&entry| format.decode(entry));
                let ordinary = rules.filter(|rule| (rule.kind, rule.sp_base) == (Kind::Call, SP));
                ordinary.count() > entries.len() / 3
            })
    }

    /// Gives `None` where the stack ends, or cannot be followed.
    fn decode(self, [sp0, sp1, bp0, bp1, bases, kind]: [u8; ENTRY_BYTES]) -> Option<Rule> {
        let kind = match self {
            Self::Before6_4 => kind & 3,
            Self::Since6_4 | Self::Since7_1 => (kind & 7).checked_sub(2)?,
        };
        let base = |number: u8| match self {
            Self::Since7_1 => RENUMBERED.get(usize::from(number)).copied(),
            _ => Some(number),
        };
        Some(Rule {
            kind: *[Kind::Call, Kind::Registers, Kind::Interrupt].get(usize::from(kind))?,
            sp_base: base(bases & 0xf)?,
            sp_offset: i16::from_le_bytes([sp0, sp1]),
            bp_base: base(bases >> 4)?,
            bp_offset: i16::from_le_bytes([bp0, bp1]),
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Tables {
    pub format: Format,
    pub tables: Vec<Table>,
}

/// What lies at the caller's stack pointer.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Just below it, a return address.
    Call,
    /// All of `pt_regs`.
    Registers,
    /// Only what the processor pushed.
    Interrupt,
}

#[derive(Clone, Copy, PartialEq)]
struct Rule {
    kind: Kind,
    sp_base: u8,
    sp_offset: i16,
    bp_base: u8,
    bp_offset: i16,
}

const FRAME_POINTER: Rule = Rule {
    kind: Kind::Call,
    sp_base: BP,
    sp_offset: 16,
    bp_base: CALLERS_SP,
    bp_offset: -16,
};
/// Entry code that was built with frame pointers leaves one that points to `pt_regs`, plus one.
const TAGGED_FRAME_POINTER: Rule = Rule {
    kind: Kind::Registers,
    sp_base: BP,
    sp_offset: -1,
    bp_base: UNCHANGED,
    bp_offset: 0,
};

#[derive(Clone, Copy)]
struct Frame {
    /// Within the instruction that is running, or within the call.
    ip: u64,
    sp: u64,
    bp: u64,
    scratch: Scratch,
}

#[derive(Clone, Copy)]
enum Scratch {
    Live([u64; SCRATCH.len()]),
    SavedAt(u64),
    Lost,
}

pub struct Unwinder {
    tables: Tables,
    /// A search reads some twenty places in the guest. So each 64 bytes of code have a place here, for
    /// the last two rules found there.
    cache: Vec<[(Range<u64>, Option<Rule>); 2]>,
}

impl Unwinder {
    pub fn new(tables: Tables) -> Self {
        Self {
            tables,
            cache: vec![Default::default(); CACHED_RULES],
        }
    }

    /// Appends an address in each caller of the code that `registers` are at, innermost first.
    pub fn callers(&mut self, memory: &impl Memory, registers: &kvm_regs, stack: &mut Vec<u64>) {
        let r = registers;
        let mut frame = Frame {
            ip: r.rip,
            sp: r.rsp,
            bp: r.rbp,
            scratch: Scratch::Live([r.rdx, r.rdi, r.r10, r.r13, r.rax]),
        };
        for _ in 1..DEEPEST_STACK {
            let rule = match self.rule_for(memory, frame.ip) {
                Some(FRAME_POINTER) if frame.bp & 1 != 0 => Some(TAGGED_FRAME_POINTER),
                rule => rule,
            };
            match rule.and_then(|rule| frame.caller(memory, rule)) {
                Some(caller) if caller.ip >= IMAGE_AREA.start && caller.sp != frame.sp => {
                    stack.push(caller.ip);
                    frame = caller;
                }
                _ => break,
            }
        }
    }

    fn rule_for(&mut self, memory: &impl Memory, address: u64) -> Option<Rule> {
        let hash = ((address >> 6 ^ address >> 18) & 0xffff_ffff) as usize;
        let known = &mut self.cache[hash % CACHED_RULES];
        if let Some((_, rule)) = known.iter().find(|(code, _)| code.contains(&address)) {
            return *rule;
        }
        let Tables { format, tables } = &self.tables;
        let Some(table) = tables.iter().find(|table| table.code.contains(&address)) else {
            return Some(FRAME_POINTER);
        };
        let (code, entry) = table.entry_for(memory, address)?;
        known.swap(0, 1);
        known[0] = (code, format.decode(entry));
        known[0].1
    }
}

impl Frame {
    fn caller(&self, memory: &impl Memory, rule: Rule) -> Option<Self> {
        let word = |start: u64, number: u64| memory.word(start.wrapping_add(8 * number));
        let offset = |base: u64| base.wrapping_add_signed(rule.sp_offset.into());
        let top = match rule.sp_base {
            SP => offset(self.sp),
            BP => offset(self.bp),
            // This is how an interrupt's stack leads back to the task's.
            SP_INDIRECT => offset(memory.word(self.sp)?),
            BP_INDIRECT => memory.word(offset(self.bp))?,
            base => {
                let place = SCRATCH.iter().position(|&(it, _)| it == base)?;
                match self.scratch {
                    Scratch::Live(values) => values[place],
                    Scratch::SavedAt(saved) => word(saved, SCRATCH[place].1)?,
                    Scratch::Lost => return None,
                }
            }
        };
        let interrupted = |pushed| {
            let was_in_kernel = word(pushed, 1)? & 3 == 0;
            was_in_kernel.then_some((word(pushed, 0)?, word(pushed, 3)?))
        };
        let ((ip, sp), scratch) = match rule.kind {
            // A call can be a function's last instruction.
            Kind::Call => {
                let after_call = memory.word(top.wrapping_sub(8))?;
                ((after_call.checked_sub(1)?, top), Scratch::Lost)
            }
            Kind::Registers => {
                let pushed = top.wrapping_add(8 * SAVED_IP);
                (interrupted(pushed)?, Scratch::SavedAt(top))
            }
            Kind::Interrupt => (interrupted(top)?, self.scratch),
        };
        let saved = |base: u64| memory.word(base.wrapping_add_signed(rule.bp_offset.into()));
        let bp = match rule.bp_base {
            UNCHANGED if rule.kind == Kind::Registers => word(top, SAVED_BP)?,
            UNCHANGED => self.bp,
            CALLERS_SP => saved(top)?,
            BP => saved(self.bp)?,
            _ => return None,
        };
        Some(Self {
            ip,
            sp,
            bp,
            scratch,
        })
    }
}

#[cfg(test)]
#[path = "orc_test.rs"]
mod tests;
