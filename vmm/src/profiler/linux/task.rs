//! The task that a stopped CPU is running, and the registers of its program.

use kvm_bindings::{kvm_regs, kvm_sregs};

use super::layout::Layout;
use super::{Memory, PAGE};
use crate::profiler::sample::{IP, Registers, SP, Task};

const KERNEL_THREAD: u32 = 0x0020_0000;
const USER_CODE_64: u64 = 0x33;
/// `pt_regs` has this many words, of which the processor pushes the last five.
const SAVED_WORDS: usize = 21;
const PUSHED_WORDS: usize = 5;
/// The word of `pt_regs` that holds each register, in DWARF's order.
const SAVED_AS: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
const SAVED_CS: usize = 17;
const LARGEST_KERNEL_STACK: u64 = 64 << 10;
/// The bits in which the two roots of an isolated process agree.
const PAIR_OF_ROOTS: u64 = 0x000f_ffff_ffff_e000;

/// One CPU of a stopped guest.
pub struct Cpu<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
    /// From [`area_of`].
    pub area: u64,
    pub general: &'a kvm_regs,
    pub special: &'a kvm_sregs,
}

/// Where the CPU with this APIC ID has its variables. Linux may have given it any number. The GS
/// base will not do, as it is the program's in parts of the entry code.
pub fn area_of(memory: &impl Memory, layout: &Layout, apic_id: u8) -> Option<u64> {
    let is_it = |area: &u64| memory.array(area.wrapping_add(layout.apic_id)) == Some([apic_id, 0]);
    layout.cpus.areas(memory).into_iter().find(is_it)
}

impl<M: Memory> Cpu<'_, M> {
    /// With the address of its `task_struct`.
    pub fn task(&self) -> Option<(u64, Task)> {
        let (memory, at) = (self.memory, &self.layout.at);
        let address = self.variable(self.layout.current_task)?;
        let name = |task: u64| {
            let mut name: [u8; 16] = memory.array(task.wrapping_add(at.task_name))?;
            let end = name.iter().position(|&byte| byte == 0).unwrap_or(15);
            name[end..].fill(0);
            Some(name)
        };
        let (leader, thread) = (memory.field(address, at.task_leader)?, name(address)?);
        let task = Task {
            pid: memory.half_field(address, at.task_pid)?,
            tid: memory.half_field(address, at.task_tid)?,
            process: if leader == address {
                thread
            } else {
                name(leader)?
            },
            thread,
        };
        Some((address, task))
    }

    /// The task's `mm_struct`, if it has a program to return to.
    pub fn mm(&self, task: u64) -> Option<u64> {
        let (memory, at) = (self.memory, &self.layout.at);
        let mm = memory.field(task, at.task_mm).filter(|&mm| mm != 0)?;
        let is_kernels = memory.half_field(task, at.task_flags)? & KERNEL_THREAD != 0;
        // In the middle of `execve`, the registers are still those of the program before.
        (!is_kernels && memory.field(mm, at.mm_code_start)? != 0).then_some(mm)
    }

    /// Those that are known. Of a 32-bit program, that is only the instruction pointer.
    pub fn user_registers(&self, task: u64) -> Option<Registers> {
        let (at, kvm_regs { rip, rsp, rcx, .. }) = (&self.layout.at, *self.general);
        if self.special.ss.dpl != 0 {
            return Some(narrowed(live(self.general), self.special.cs.l != 0));
        }
        let top = self.variable(self.layout.top_of_stack)?;
        let bottom = self.memory.field(task, at.task_stack)?;
        // For a moment in a task switch, the two are of different tasks.
        if top.wrapping_sub(bottom) > LARGEST_KERNEL_STACK {
            return None;
        }
        let saved = top.wrapping_sub(8 * SAVED_WORDS as u64);
        let [way_in, way_back] = &self.layout.system_call;
        if way_in.contains(&rip) && !(bottom..=saved).contains(&rsp) {
            // Nothing is saved yet, and RSP may be holding CR3.
            let is_moved = rsp.cast_signed() < 0 || (rsp ^ self.special.cr3) & PAIR_OF_ROOTS == 0;
            let mut registers = live(self.general);
            registers[SP] = Some(if is_moved {
                self.in_tss(at.tss_user_sp)?
            } else {
                rsp
            });
            registers[IP] = Some(rcx);
            return Some(registers);
        }
        // An interrupt arrives on a small stack of the CPU's own, and may leave from there.
        let trampoline = self.in_tss(at.tss_trampoline)?;
        match () {
            () if way_back.contains(&rip) => self.saved(top, SAVED_WORDS),
            () if trampoline.wrapping_sub(rsp) < PAGE => self.saved(trampoline, PUSHED_WORDS),
            () if rsp > saved && rsp <= top => self.saved(top, PUSHED_WORDS),
            () => self.saved(top, SAVED_WORDS),
        }
    }

    /// From the last `count` words of the `pt_regs` that ends at `top`.
    fn saved(&self, top: u64, count: usize) -> Option<Registers> {
        let words = self.memory.words(top.wrapping_sub(8 * count as u64), count);
        let word = |number: usize| {
            words
                .get((number + count).checked_sub(SAVED_WORDS)?)
                .copied()
        };
        let (registers, code) = (SAVED_AS.map(word), word(SAVED_CS)? & 0xffff);
        // A worker of io_uring belongs to a program, but has never run in it.
        (code & 3 == 3 && registers[IP]? != 0).then(|| narrowed(registers, code == USER_CODE_64))
    }

    fn variable(&self, address: u64) -> Option<u64> {
        self.memory.field(self.area, address)
    }

    fn in_tss(&self, offset: u64) -> Option<u64> {
        self.variable(self.layout.tss.wrapping_add(offset))
    }
}

#[rustfmt::skip]
fn live(r: &kvm_regs) -> Registers {
    [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp,
        r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip,
    ].map(Some)
}

fn narrowed(mut registers: Registers, is_64_bit: bool) -> Registers {
    if !is_64_bit {
        registers[..IP].fill(None);
    }
    registers
}
