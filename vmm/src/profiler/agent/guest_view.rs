//! Guest memory by virtual address, for one look at it.

use std::cell::Cell;

use vm_memory::bitmap::MS;
use vm_memory::{
    ByteValued, GuestAddress, GuestMemory, GuestMemoryRegion, VolatileMemory, VolatileSlice,
    WriteVolatile,
};
use vpmc_kvm::AddressSpace;

use crate::hv::memory::GuestRam;
use crate::profiler::linux::capture::Spaces;
use crate::profiler::linux::{Memory, PAGE};

const REMEMBERED_PAGES: usize = 8;

type Slice<'a> = VolatileSlice<'a, MS<'a, GuestRam>>;

/// It remembers where pages are, so it must not outlive a change of the guest's page tables.
pub struct GuestView<'a> {
    space: AddressSpace<'a, GuestRam>,
    ram: &'a GuestRam,
    /// The region at address 0. Looking for a region takes longer than most reads.
    low: Option<Slice<'a>>,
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
            low: (ram.find_region(GuestAddress(0))).and_then(|it| it.as_volatile_slice().ok()),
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

    /// As much of `length` as lies in the page of `address`.
    #[inline(always)]
    fn within_page(&self, address: u64, length: usize) -> Option<Slice<'a>> {
        let length = length.min(4096 - (address % PAGE) as usize);
        let physical = self.translate(address)?;
        let in_low = |low: &Slice<'a>| low.subslice(physical.0.try_into().ok()?, length).ok();
        (self.low.as_ref().and_then(in_low)).or_else(|| self.ram.get_slice(physical, length).ok())
    }

    /// One load will do unless it crosses a page's end, as an entry in a module's tables can.
    fn value<T: ByteValued + Default>(&self, address: u64) -> Option<T> {
        let size = size_of::<T>();
        if address % PAGE > PAGE - size as u64 {
            let mut value = T::default();
            return (self.read_some(address, value.as_mut_slice()) == size).then_some(value);
        }
        Some(self.within_page(address, size)?.get_ref(0).ok()?.load())
    }
}

impl Memory for GuestView<'_> {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while let rest @ [_, ..] = &mut bytes[done..]
            && let Some(slice) = self.within_page(address.wrapping_add(done as u64), rest.len())
        {
            done += slice.copy_to(rest);
        }
        done
    }

    /// Zeroing the room first would cost more than the copy, as a stack often has only its start.
    fn up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length);
        while let left @ 1.. = length - bytes.len()
            && let Some(slice) = self.within_page(address.wrapping_add(bytes.len() as u64), left)
            && bytes.write_volatile(&slice).is_ok()
        {}
        bytes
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

#[test]
fn a_read_may_be_unaligned_or_cross_into_another_region_and_ends_at_an_absent_page() {
    use vm_memory::Bytes;

    const LONG_MODE: u64 = 1 << 10;
    let (low, high) = (0x9000, 4 << 30);
    let ram = crate::hv::memory::allocate(4096).unwrap();
    let put = |address, word: u64| ram.write_obj(word, GuestAddress(address)).unwrap();
    for (place, entry) in [
        (0x1000, 0x2000),
        (0x2000, 0x3000),
        (0x3000, 0x4000),
        (0x4000, low),
        (0x4008, high),
    ] {
        put(place, entry | 1);
    }
    put(low + PAGE - 8, 0x0807_0605_0403_0201);
    put(high, 0x0c0b_0a09);
    let special = kvm_bindings::kvm_sregs {
        cr3: 0x1000,
        efer: LONG_MODE,
        ..Default::default()
    };
    let view = GuestView::new(AddressSpace::of(&ram, &special).unwrap(), &ram, None);

    assert_eq!(view.half_field(PAGE - 8, 1), Some(0x0504_0302));
    assert_eq!(view.word(PAGE - 5), Some(0x0b0a_0908_0706_0504));
    assert_eq!(view.word(2 * PAGE - 5), None);
    let bytes = view.up_to(PAGE - 2, 10_000);
    assert_eq!((bytes.len(), &bytes[..4]), (4098, &[7, 8, 9, 10][..]));
}
