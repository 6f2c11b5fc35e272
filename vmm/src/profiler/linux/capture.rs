//! Takes from a stopped CPU all that the watcher needs to unwind its program later, when the
//! process may be gone.

use std::collections::HashMap;
use std::ops::Range;

use kvm_bindings::{kvm_regs, kvm_sregs};

use super::files::Files;
use super::layout::Layout;
use super::task::{self, Cpu};
use super::{IMAGE_AREA, Memory, PAGE, areas};
use crate::profiler::sample::{Backing, GuestFile, Inode, Mapping, Program, SP, Stretch, Task};

/// The processes whose mappings one vCPU remembers.
const SLOTS: u8 = 32;
const MOST_MAPPINGS: usize = 1024;
const MOST_FILES: u16 = 4096;
/// An epilogue's unwind rules point at registers that it has popped already.
const RED_ZONE: u64 = 128;
/// A large buffer on the stack may never have been touched.
const MOST_ABSENT_PAGES: usize = 64;
const EXECUTABLE: u64 = 4;
const WRITER_HOLDS_LOCK: u64 = 1;

/// The kernel's memory, from which a process's can be reached.
pub trait Spaces: Memory {
    /// `root` is the physical address of its top page table.
    fn of_process(&self, root: u64) -> impl Memory;
}

/// What was last sent of a process.
#[derive(Clone, Default)]
struct Known {
    /// It changes whenever code is mapped, or code that has run is unmapped.
    stamp: Option<[u64; 4]>,
    code: Vec<Mapping>,
    /// Of the mappings that a stack may be in.
    ends: Vec<u64>,
}

/// For one vCPU.
pub struct Capturer {
    layout: Layout,
    apic_id: u8,
    stack_bytes: usize,
    /// This CPU's area, and the direct map. Neither moves once the CPU has an area.
    places: Option<(u64, u64)>,
    known: Vec<Known>,
    files: HashMap<Inode, u16>,
    next_file: u16,
}

impl Capturer {
    pub fn new(layout: Layout, apic_id: u8, stack_bytes: usize) -> Self {
        Self {
            layout,
            apic_id,
            stack_bytes,
            places: None,
            known: vec![Known::default(); SLOTS.into()],
            files: HashMap::new(),
            next_file: 0,
        }
    }

    pub fn direct_map(&self) -> Option<u64> {
        Some(self.places?.1)
    }

    /// The ring of a CPU in 64-bit mode, if these registers leave no doubt and no others are needed.
    pub fn plain_ring(&self, general: &kvm_regs) -> Option<u8> {
        let is_users = |address| (0..1 << 56).contains(&address);
        match general.rip {
            _ if self.places.is_none() || self.layout.system_call[0].contains(&general.rip) => None,
            rip if rip >= IMAGE_AREA.start && !is_users(general.rsp) => Some(0),
            rip if is_users(rip) && is_users(general.rsp) && general.rsp >> 32 != 0 => Some(3),
            _ => None,
        }
    }

    /// The program has only what has changed since the last, so each must reach the watcher.
    pub fn capture(
        &mut self,
        memory: &impl Spaces,
        general: &kvm_regs,
        special: &kvm_sregs,
    ) -> Option<(Task, Option<Program>)> {
        let layout = &self.layout;
        let find = || task::area_of(memory, layout, self.apic_id).zip(layout.direct_map(memory));
        self.places = self.places.or_else(find);
        let cpu = Cpu {
            memory,
            layout,
            area: self.places?.0,
            general,
            special,
        };
        let (address, task) = cpu.task()?;
        let found = (cpu.mm(address)).and_then(|mm| Some((mm, cpu.user_registers(address)?)));
        let program = found.and_then(|(mm, registers)| {
            let mut program = Program {
                registers,
                ..Program::default()
            };
            self.note_mappings(memory, mm, &mut program)?;
            self.copy_stack(memory, mm, &mut program);
            Some(program)
        });
        Some((task, program))
    }

    fn note_mappings(
        &mut self,
        memory: &impl Memory,
        mm: u64,
        program: &mut Program,
    ) -> Option<()> {
        let at = &self.layout.at;
        let stamp = [
            memory.field(mm, at.mm_id)?,
            memory.field(mm, at.mm_flushes)?,
            memory.field(mm, at.mm_code_pages)?,
            memory.half_field(mm, at.mm_area_count)?.into(),
        ];
        program.slot = stamp[0].to_le_bytes()[0] % SLOTS;
        if self.known[usize::from(program.slot)].stamp == Some(stamp) {
            return Some(());
        }
        if usize::from(MOST_FILES - self.next_file) < MOST_MAPPINGS {
            (self.files, self.next_file) = (HashMap::new(), 0);
            self.known.fill(Known::default());
        }
        let lock = self.layout.mm_lock.and_then(|it| memory.field(mm, it));
        let mut now = Known {
            // In the middle of a change, the counts may be ahead of the tree.
            stamp: Some(stamp).filter(|_| lock.unwrap_or(0) & WRITER_HOLDS_LOCK == 0),
            ..Known::default()
        };
        for area in areas::of(memory, &self.layout, mm) {
            let field = |offset| memory.field(area, offset);
            now.ends.extend(field(self.layout.at.area_end));
            let is_code = field(self.layout.at.area_flags).unwrap_or(0) & EXECUTABLE != 0;
            if is_code && now.code.len() < MOST_MAPPINGS {
                (now.code).extend(self.describe(memory, mm, area, &mut program.files));
            }
        }
        let known = &mut self.known[usize::from(program.slot)];
        if known.code != now.code || now.code.is_empty() {
            program.mappings = Some(now.code.clone());
        }
        *known = now;
        Some(())
    }

    fn describe(
        &mut self,
        memory: &impl Memory,
        mm: u64,
        area: u64,
        new_files: &mut Vec<(u16, GuestFile)>,
    ) -> Option<Mapping> {
        let (at, layout) = (&self.layout.at, &self.layout);
        let addresses = memory.field(area, at.area_start)?..memory.field(area, at.area_end)?;
        let backing = match memory.field(area, at.area_file)? {
            0 if addresses.start == memory.field(mm, at.mm_vdso)? => Backing::Vdso,
            0 => Backing::Anonymous,
            file => {
                let files = Files { memory, layout };
                let inode = files.inode_of(file)?;
                let number = self.files.get(&inode).copied().unwrap_or_else(|| {
                    let (number, head) = (self.next_file, files.page(&inode, 0));
                    self.next_file += 1;
                    // Its first page may be there the next time.
                    self.files.extend(head.as_ref().map(|_| (inode, number)));
                    let file = GuestFile {
                        inode,
                        path: files.path_of(file).unwrap_or_default(),
                        head: head.unwrap_or_default(),
                    };
                    new_files.push((number, file));
                    number
                });
                let offset = memory.field(area, at.area_page)?.wrapping_mul(PAGE);
                Backing::File { number, offset }
            }
        };
        Some(Mapping { addresses, backing })
    }

    fn copy_stack(&self, memory: &impl Spaces, mm: u64, program: &mut Program) -> Option<()> {
        let (at, sp) = (&self.layout.at, program.registers[SP]?);
        let ends = &self.known[usize::from(program.slot)].ends;
        let end = *ends.get(ends.partition_point(|&end| end <= sp))?;
        // Beyond the first thread's frames lie only its arguments and its environment.
        let arguments = memory.field(mm, at.mm_stack_start)?;
        let end = if (sp..end).contains(&arguments) {
            arguments
        } else {
            end
        };
        let root = (memory.field(mm, at.mm_root)?).wrapping_sub(self.direct_map()?);
        let wanted = sp.saturating_sub(RED_ZONE)..end;
        program.stack = present_parts(&memory.of_process(root), wanted, self.stack_bytes);
        Some(())
    }
}

/// The first `room` bytes of `wanted` that are in memory.
fn present_parts(memory: &impl Memory, mut wanted: Range<u64>, mut room: usize) -> Vec<Stretch> {
    let mut parts = Vec::new();
    for _ in 0..MOST_ABSENT_PAGES {
        let left = wanted.end.saturating_sub(wanted.start);
        let length = room.min(left.try_into().unwrap_or(room));
        let address = wanted.start;
        let bytes = match memory.word(address & !7) {
            Some(_) => memory.up_to(address, length),
            None => Vec::new(),
        };
        let is_last = bytes.len() == length;
        room -= bytes.len();
        wanted.start = ((address + bytes.len() as u64) | (PAGE - 1)).saturating_add(1);
        parts.extend((!bytes.is_empty()).then_some(Stretch { address, bytes }));
        if is_last {
            break;
        }
    }
    parts
}

#[cfg(test)]
#[path = "capture_test.rs"]
mod tests;
