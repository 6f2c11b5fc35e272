//! Guest memory by virtual address, for one look at it.

use std::cell::Cell;

use vm_memory::{ByteValued, GuestAddress, GuestMemory, VolatileMemory};
use vpmc_kvm::AddressSpace;

use crate::hv::memory::GuestRam;
use crate::profiler::linux::capture::Spaces;
use crate::profiler::linux::{Memory, PAGE};

const REMEMBERED_PAGES: usize = 8;

/// It remembers where pages are, so it must not outlive a change of the guest's page tables.
pub struct GuestView<'a> {
    space: AddressSpace<'a, GuestRam>,
    ram: &'a GuestRam,
    /// Its start, and the last physical address. Most of a kernel's structures lie there.
    direct_map: Option<(u64, u64)>,
    /// The virtual address of each page's last byte, and the physical one of its first.
    pages: [Cell<(u64, u64)>; REMEMBERED_PAGES],
}

impl<'a> GuestView<'a> {
    pub fn new(
        space: AddressSpace<'a, GuestRam>,
        ram: &'a GuestRam,
        direct_map: Option<u64>,
    ) -> Self {
        Self {
            space,
            ram,
            direct_map: direct_map.map(|start| (start, ram.last_addr().0)),
            pages: Default::default(),
        }
    }

    #[inline]
    fn translate(&self, address: u64) -> Option<GuestAddress> {
        if let Some((start, last)) = self.direct_map
            && address.wrapping_sub(start) <= last
        {
            return Some(GuestAddress(address.wrapping_sub(start)));
        }
        let last = address | (PAGE - 1);
        let known = &self.pages[(address >> 12 & 0xff) as usize % REMEMBERED_PAGES];
        if known.get().0 != last {
            known.set((last, self.space.translate(address & !(PAGE - 1))?.0));
        }
        Some(GuestAddress(known.get().1 + address % PAGE))
    }

    /// One load will do unless it crosses a page's end, as an entry in a module's tables can.
    fn value<T: ByteValued + Default>(&self, address: u64) -> Option<T> {
        let size = size_of::<T>();
        if address % PAGE > PAGE - size as u64 {
            let mut value = T::default();
            return (self.read_some(address, value.as_mut_slice()) == size).then_some(value);
        }
        let slice = self.ram.get_slice(self.translate(address)?, size).ok()?;
        Some(slice.get_ref(0).ok()?.load())
    }
}

impl Memory for GuestView<'_> {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let address = address.wrapping_add(done as u64);
            let length = (bytes.len() - done).min(4096 - (address % PAGE) as usize);
            match (self.translate(address)).and_then(|it| self.ram.get_slice(it, length).ok()) {
                Some(slice) => done += slice.copy_to(&mut bytes[done..]),
                None => break,
            }
        }
        done
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.value(address)
    }

    fn half_field(&self, structure: u64, offset: u64) -> Option<u32> {
        self.value(structure.wrapping_add(offset))
    }
}

impl Spaces for GuestView<'_> {
    fn of_process(&self, root: u64) -> impl Memory {
        Self::new(self.space.with_root(root), self.ram, None)
    }
}
