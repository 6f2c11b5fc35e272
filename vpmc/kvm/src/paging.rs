//! Guest memory by virtual address. `KVM_TRANSLATE` will not do: it is a system call for each page,
//! and SMAP can make it refuse user pages.

use std::sync::atomic::{AtomicU64, Ordering};

use kvm_bindings::kvm_sregs;
use vm_memory::{Bytes, GuestAddress, GuestMemory, VolatileMemory};

use crate::x86::{self, PAGE_SIZE};

const OFFSET_BITS: u32 = 12;
const INDEX_BITS: u32 = 9;
const TOP_LEVELS: u32 = 3;

/// What one vCPU in 64-bit mode can address. The guest controls every table, so any step may fail.
pub struct AddressSpace<'a, M> {
    ram: &'a M,
    root: u64,
    levels: u32,
}

impl<'a, M: GuestMemory> AddressSpace<'a, M> {
    /// `None` outside long mode.
    pub fn of(ram: &'a M, special: &kvm_sregs) -> Option<Self> {
        (special.efer & x86::EFER_LONG_MODE_ACTIVE != 0).then_some(Self {
            ram,
            root: special.cr3 & x86::PAGE_ADDRESS,
            levels: if special.cr4 & x86::CR4_FIVE_LEVEL_PAGING == 0 {
                4
            } else {
                5
            },
        })
    }

    /// Another of the same guest, whose top page table is at this physical address.
    #[must_use]
    pub fn with_root(&self, root: u64) -> Self {
        Self {
            root: root & x86::PAGE_ADDRESS,
            ..*self
        }
    }

    pub(crate) fn is_canonical(&self, address: u64) -> bool {
        let top = address.cast_signed() >> (OFFSET_BITS + INDEX_BITS * self.levels - 1);
        top == 0 || top == -1
    }

    /// The physical address, whatever the page's protection. `None` if it is not mapped.
    pub fn translate(&self, address: u64) -> Option<GuestAddress> {
        if !self.is_canonical(address) {
            return None;
        }
        let mut table = self.root;
        for level in (0..self.levels).rev() {
            let shift = OFFSET_BITS + INDEX_BITS * level;
            let index = address >> shift & ((1 << INDEX_BITS) - 1);
            let entry = self.entry(table, index)?;
            if entry & x86::PAGE_PRESENT == 0 {
                return None;
            }
            table = entry & x86::PAGE_ADDRESS;
            if level == 0 || (level <= 2 && entry & x86::PAGE_LARGE != 0) {
                let within = (1 << shift) - 1;
                return Some(GuestAddress(table & !within | address & within));
            }
        }
        None
    }

    /// `Bytes::load` would take several times as long.
    #[inline]
    fn entry(&self, table: u64, index: u64) -> Option<u64> {
        let slice = (self.ram.get_slice(GuestAddress(table + 8 * index), 8)).ok()?;
        Some(
            slice
                .get_atomic_ref::<AtomicU64>(0)
                .ok()?
                .load(Ordering::Relaxed),
        )
    }

    /// Fills as much of `bytes` as is mapped, and returns how much that was.
    pub fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let address = address.wrapping_add(done as u64);
            let end = (done + to_page_end(address)).min(bytes.len());
            let read = |at| self.ram.read_slice(&mut bytes[done..end], at).ok();
            if self.translate(address).and_then(read).is_none() {
                break;
            }
            done = end;
        }
        done
    }

    /// The table for the last 512 GiB, where Linux keeps its image and its modules. All its processes
    /// share that table, so it outlives this address space.
    pub fn top_table(&self) -> Option<TopTable> {
        const LAST: u64 = (1 << INDEX_BITS) - 1;
        let next = |table: u64, index: u64| {
            let entry = self.entry(table, index)?;
            (entry & x86::PAGE_PRESENT != 0).then_some(entry & x86::PAGE_ADDRESS)
        };
        // Under page-table isolation, ring 3 has a root that maps little of the kernel. The full
        // one is the page before, and has the same lower half.
        let twin = self.root & !PAGE_SIZE;
        let is_isolated = next(twin, LAST).is_some()
            && (0..=LAST / 2).all(|index| next(twin, index) == next(self.root, index));
        let root = if is_isolated { twin } else { self.root };
        ((TOP_LEVELS..self.levels).try_fold(root, |table, _| next(table, LAST))).map(TopTable)
    }

    pub(crate) fn read_words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        let complete = self.read_some(address, words.as_flattened_mut()) == 8 * N;
        complete.then(|| words.map(u64::from_le_bytes))
    }

    /// Writes within one page, whatever its protection.
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        let physical = self
            .translate(address)
            .filter(|_| bytes.len() <= to_page_end(address))?;
        self.ram.write_slice(bytes, physical).ok()
    }
}

/// See [`AddressSpace::top_table`].
#[derive(Clone, Copy)]
pub struct TopTable(u64);

impl TopTable {
    /// As [`AddressSpace::read_some`]. Only the last 256 GiB are within reach.
    pub fn read_some(self, ram: &impl GuestMemory, address: u64, bytes: &mut [u8]) -> usize {
        let space = AddressSpace {
            ram,
            root: self.0,
            levels: TOP_LEVELS,
        };
        match address.cast_signed() {
            ..0 => space.read_some(address, bytes),
            0.. => 0,
        }
    }
}

fn to_page_end(address: u64) -> usize {
    usize::try_from(PAGE_SIZE - address % PAGE_SIZE).unwrap_or(usize::MAX)
}
