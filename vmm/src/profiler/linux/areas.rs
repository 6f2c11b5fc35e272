//! A process's mappings, which Linux calls virtual memory areas.

use super::Memory;
use super::layout::{Areas, Layout};

/// This bounds the time for which a walk holds up a vCPU.
const MOST_AREAS: usize = 16_384;
const MOST_NODES: usize = 4096;
const DEEPEST_TREE: u32 = 16;
const NODE_WORDS: usize = 32;

// The kinds of node in a maple tree.
const LEAF: u64 = 1;
const INNER: u64 = 2;
const INNER_WITH_GAPS: u64 = 3;

/// The address of each `vm_area_struct`, from the lowest mapping up, as far as they can be read.
pub fn of(memory: &impl Memory, layout: &Layout, mm: u64) -> Vec<u64> {
    let first = memory.field(mm, layout.at.mm_areas);
    match layout.areas {
        Areas::List { next } => std::iter::successors(first, |&area| memory.field(area, next))
            .take_while(|&area| area != 0)
            .take(MOST_AREAS)
            .collect(),
        Areas::MapleTree { plain, with_gaps } => {
            let mut walk = Walk {
                memory,
                slots: [plain, with_gaps].map(|offset| (offset / 8 % 32) as usize),
                nodes_left: MOST_NODES,
                areas: Vec::new(),
            };
            first.and_then(|root| walk.visit(root, u64::MAX, DEEPEST_TREE));
            walk.areas
        }
    }
}

struct Walk<'a, M> {
    memory: &'a M,
    /// The first slot's word, in a plain node and in one with gaps.
    slots: [usize; 2],
    nodes_left: usize,
    areas: Vec<u64>,
}

impl<M: Memory> Walk<'_, M> {
    /// A node has its parent, the last address of each slot but the final one, and then the slots.
    fn visit(&mut self, tagged: u64, highest: u64, depth: u32) -> Option<()> {
        self.nodes_left = self.nodes_left.checked_sub(1)?;
        let kind = tagged >> 3 & 0xf;
        let slots = match kind {
            LEAF | INNER => self.slots[0],
            INNER_WITH_GAPS => self.slots[1],
            _ => return None,
        };
        let words = self.memory.words(tagged & !0xff, NODE_WORDS);
        let lasts = words.get(1..slots)?.iter().chain([&highest]);
        for (number, (&last, &slot)) in lasts.zip(&words[slots..]).enumerate() {
            if number > 0 && last == 0 {
                break;
            }
            if kind != LEAF {
                self.visit(slot, last, depth.checked_sub(1)?)?;
            } else if slot.cast_signed() < 0 {
                (self.areas.len() < MOST_AREAS).then(|| self.areas.push(slot))?;
            }
            if last >= highest {
                break;
            }
        }
        Some(())
    }
}
