//! Memory that the guest can only read. Its writes there reach the MMIO bus.

use std::sync::Arc;

use anyhow::{Context, Result};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

pub struct Rom {
    vm: Arc<VmFd>,
    slot: u32,
    address: u64,
    memory: MmapRegion,
}

impl Rom {
    /// `contents` is whole pages, and `slot` is one of KVM's that nothing else uses.
    pub fn new(vm: Arc<VmFd>, slot: u32, address: u64, contents: &[u8]) -> Result<Self> {
        let rom = Self {
            memory: MmapRegion::new(contents.len())?,
            vm,
            slot,
            address,
        };
        rom.write(0, contents);
        rom.set_mapped(true)
            .context("KVM cannot map the firmware")?;
        Ok(rom)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        _ = self.memory.as_volatile_slice().write(bytes, offset);
    }

    #[allow(unsafe_code, reason = "KVM takes guest memory by its raw address")]
    pub fn set_mapped(&self, is_mapped: bool) -> Result<(), kvm_ioctls::Error> {
        let description = kvm_userspace_memory_region {
            slot: self.slot,
            flags: KVM_MEM_READONLY,
            guest_phys_addr: self.address,
            memory_size: if is_mapped {
                self.memory.size() as u64
            } else {
                0
            },
            userspace_addr: self.memory.as_ptr().expose_provenance() as u64,
        };
        // SAFETY: the memory is ours alone, and `drop` takes it from the guest before it is unmapped.
        unsafe { self.vm.set_user_memory_region(description) }
    }
}

impl Drop for Rom {
    fn drop(&mut self) {
        _ = self.set_mapped(false);
    }
}
