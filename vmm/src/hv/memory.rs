//! Guest memory, and where everything lies in it.

use anyhow::{Context, Result};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MmapRegion,
};

/// The bitmap records what the VMM writes, which KVM's dirty log does not see.
pub type GuestRam = GuestMemoryMmap<AtomicBitmap>;

pub const MIB: u64 = 1 << 20;
pub const PAGE_SIZE: u64 = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// Guest-physical addresses.
pub mod layout {
    use super::MIB;

    /// The BIOS data area's word that says what kind of reboot is under way.
    pub const REBOOT_FLAG: u64 = 0x472;
    pub const GDT: u64 = 0x500;
    /// Linux's zero page, or the Multiboot information.
    pub const BOOT_INFORMATION: u64 = 0x7000;
    pub const BOOT_STACK_TOP: u64 = 0x9000;
    pub const PAGE_TABLES: u64 = 0x9000;
    pub const COMMAND_LINE: u64 = 0x2_0000;
    pub const CONVENTIONAL_END: u64 = 0x9_fc00;
    /// Kernels search for the root pointer from here.
    pub const ACPI_TABLES: u64 = 0xe_0000;
    pub const RESET_VECTOR: u64 = 0xf_fff0;
    pub const EXTENDED_START: u64 = MIB;
    /// From here to 4 GiB there are devices and no RAM.
    pub const DEVICE_GAP: u64 = 3072 * MIB;
    pub const VIRTIO: u32 = 0xd000_0000;
    pub const IO_APIC: u32 = 0xfec0_0000;
    pub const LOCAL_APIC: u32 = 0xfee0_0000;
    /// Four pages that KVM needs on older Intel processors: a page table, and then a task state segment.
    pub const KVM_PAGES: u32 = 0xfeff_c000;
    pub const KVM_PAGES_SIZE: u32 = 0x4000;
    /// Firmware ends here, with UEFI's variables just below it.
    pub const HIGH_RAM: u64 = 4096 * MIB;
}

pub fn allocate(mib: u64) -> Result<GuestRam> {
    let low = (mib * MIB).min(layout::DEVICE_GAP);
    let regions = [(0, low), (layout::HIGH_RAM, mib * MIB - low)]
        .into_iter()
        .filter(|&(_, size)| size > 0)
        .map(|(start, size)| {
            let mapping = map_aligned(size.try_into()?)?;
            advise(&mapping);
            GuestRegionMmap::new(mapping, GuestAddress(start)).context("the size is too large")
        })
        .collect::<Result<_>>()
        .with_context(|| {
            format!("cannot reserve {mib} MiB for the guest; lower --memory or memsize")
        })?;
    Ok(GuestRam::from_regions(regions)?)
}

/// KVM can give the guest a huge page only where our address is aligned as the guest's is. Linux
/// sees to that by itself only from 6.7, and only for a whole number of huge pages.
#[allow(unsafe_code, reason = "vm-memory cannot be told where to map")]
fn map_aligned(size: usize) -> Result<MmapRegion<AtomicBitmap>> {
    let first_try = MmapRegion::new(size)?;
    if size < HUGE_PAGE || first_try.as_ptr().addr().is_multiple_of(HUGE_PAGE) {
        return Ok(first_try);
    }
    // The first try stays, so that an aligned hole in a wider mapping is the first place that fits.
    let frame = std::mem::ManuallyDrop::new(MmapRegion::<()>::new(size + HUGE_PAGE)?);
    let unmap = |from: usize, to: usize| {
        // SAFETY: nothing refers to the frame, and each of its three parts is unmapped once.
        unsafe { libc::munmap(frame.as_ptr().add(from).cast(), to - from) };
    };
    let start = frame.as_ptr().align_offset(HUGE_PAGE);
    unmap(start, start + size);
    let second_try = MmapRegion::new(size);
    unmap(0, start);
    unmap(start + size, frame.size());
    Ok(second_try?)
}

/// Small pages would add the host's TLB misses and page walks to the guest's. Keeping the guest out
/// of our core dumps also keeps it apart from our other mappings in `/proc/PID/smaps`.
#[allow(unsafe_code, reason = "vm-memory has no madvise")]
fn advise(mapping: &MmapRegion<AtomicBitmap>) {
    for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTDUMP] {
        // SAFETY: the range is one whole mapping, and this advice changes none of its contents.
        unsafe { libc::madvise(mapping.as_ptr().cast(), mapping.size(), advice) };
    }
}

/// The end of the RAM that starts at address 0.
pub fn low_end(ram: &GuestRam) -> u64 {
    ram.iter().next().map_or(0, GuestMemoryRegion::len)
}

/// The start and size of each range that a kernel may use as it likes.
pub fn usable_ranges(ram: &GuestRam) -> Vec<(u64, u64)> {
    let extended = low_end(ram).saturating_sub(layout::EXTENDED_START);
    let high = ram.iter().skip(1);
    [
        (0, layout::CONVENTIONAL_END),
        (layout::EXTENDED_START, extended),
    ]
    .into_iter()
    .chain(high.map(|region| (region.start_addr().0, region.len())))
    .collect()
}

/// Gives `ram` to the guest. Whatever runs one of its vCPUs must hold a clone of `ram`.
pub fn attach(vm: &VmFd, ram: &GuestRam) -> Result<()> {
    log_writes(vm, ram, false)
}

/// Attaches `ram` with KVM's dirty log on or off. A region's slot is its place in `ram`.
#[allow(unsafe_code, reason = "KVM takes guest memory by its raw address")]
pub fn log_writes(vm: &VmFd, ram: &GuestRam, on: bool) -> Result<()> {
    for (slot, region) in (0..).zip(ram.iter()) {
        let description = kvm_userspace_memory_region {
            slot,
            flags: if on { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr().expose_provenance() as u64,
        };
        // SAFETY: the regions do not overlap, and stay mapped for as long as a vCPU can run.
        unsafe { vm.set_user_memory_region(description) }
            .context("KVM will not take this much guest memory; lower --memory or memsize")?;
    }
    Ok(())
}
