//! Raises the overflow interrupt as the local APIC would. KVM has no call that does it.

use kvm_bindings::{Msrs, kvm_msi, kvm_msr_entry};
use kvm_ioctls::{VcpuFd, VmFd};

use crate::error::{Context, Result};
use crate::vm::one_msr;

const MSI_ADDRESS: u32 = 0xfee0_0000;
const ICR_MSR: u32 = 0x830;
const LVTPC_MSR: u32 = 0x834;
const APIC_ID_OFFSET: usize = 0x20;
const LVTPC_OFFSET: usize = 0x340;
const VECTOR: u32 = 0xff;
const DELIVERY_MODE: u32 = 0x700;
const FIXED: u32 = 0x000;
const NMI: u32 = 0x400;
const ASSERT: u32 = 1 << 14;
const MASKED: u32 = 1 << 16;

pub struct OverflowInterrupt {
    /// Kept to save an allocation at each interrupt.
    lvtpc: Msrs,
    lvtpc_and_icr: Msrs,
    x2apic_id: u8,
    masks_itself: bool,
    pub sent: u64,
}

impl OverflowInterrupt {
    /// Intel's APIC masks the entry at each delivery. AMD's does not, and Linux relies on both.
    pub fn new(x2apic_id: u8, masks_itself: bool) -> Self {
        let entries = [LVTPC_MSR, ICR_MSR].map(|index| kvm_msr_entry {
            index,
            ..Default::default()
        });
        Self {
            lvtpc: one_msr(LVTPC_MSR, 0),
            lvtpc_and_icr: Msrs::from_entries(&entries).expect("a list may have two entries"),
            x2apic_id,
            masks_itself,
            sent: 0,
        }
    }

    /// Returns false if the guest has the interrupt masked.
    #[inline(never)]
    pub fn send(&mut self, vm: &VmFd, vcpu: &VcpuFd) -> Result<bool> {
        // The guest's writes to the entry never leave KVM, so it is read every time.
        let x2apic = vcpu.get_msrs(&mut self.lvtpc)? == 1;
        let (entry, apic_id) = if x2apic {
            (
                (self.lvtpc.as_slice()[0].data & 0xffff_ffff) as u32,
                self.x2apic_id,
            )
        } else {
            let page = vcpu.get_lapic()?.regs;
            let bytes = |offset: usize| std::array::from_fn(|i| page[offset + i].cast_unsigned());
            (
                u32::from_le_bytes(bytes(LVTPC_OFFSET)),
                bytes(APIC_ID_OFFSET)[3],
            )
        };
        if entry & MASKED != 0 {
            return Ok(false);
        }

        let (is_sent, what) = (
            matches!(entry & DELIVERY_MODE, FIXED | NMI),
            entry & (DELIVERY_MODE | VECTOR),
        );
        self.sent += u64::from(is_sent);
        // In xAPIC mode the bit could be set only by replacing the whole APIC, which would lose
        // interrupts. Linux never reads it.
        if self.masks_itself && x2apic {
            // An IPI to itself saves a system call. Intel's x2APIC does not promise that the ICR
            // reads as it was last written.
            let list = &mut self.lvtpc_and_icr;
            list.as_mut_slice()[0].data = (entry | MASKED).into();
            list.as_mut_slice()[1].data = u64::from(apic_id) << 32 | u64::from(what | ASSERT);
            self.lvtpc.as_mut_slice()[0].data = (entry | MASKED).into();
            vcpu.set_msrs(if is_sent { list } else { &self.lvtpc })?;
        } else if is_sent {
            let message = kvm_msi {
                address_lo: MSI_ADDRESS | u32::from(apic_id) << 12,
                data: what,
                ..Default::default()
            };
            match vm.signal_msi(message) {
                // No APIC took it, which is the guest's business.
                Err(error) if error.errno() == libc::EPERM => {}
                result => _ = result.context("cannot interrupt the guest")?,
            }
        }
        Ok(true)
    }
}
