//! Makes KVM hand us every access to a counter register.

use std::collections::BTreeMap;

use kvm_bindings::{KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};
use vpmc::{COUNTER_MSRS, RDPMC_OPERANDS};

use crate::error::{Context, Error, Result};
use crate::vm::enable;

/// KVM searches its ranges in order at every access, so a few wide ones beat many narrow ones.
const MSRS_PER_RANGE: u32 = 2048;

pub fn install(vm: &VmFd) -> Result<()> {
    // RDPMC's operands are MSR numbers at rewritten sites.
    let msrs = COUNTER_MSRS.iter().chain(RDPMC_OPERANDS).cloned().flatten();
    pass_to_us(
        vm,
        msrs,
        MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
    )
}

/// Replaces the VM's filter.
pub fn pass_to_us(
    vm: &VmFd,
    msrs: impl Iterator<Item = u32>,
    flags: MsrFilterRangeFlags,
) -> Result<()> {
    // Without this first, a filtered access is a fault in the guest.
    enable(
        vm,
        KVM_CAP_X86_USER_SPACE_MSR,
        KVM_MSR_EXIT_REASON_FILTER.into(),
    )
    .map_err(Error::NoUserSpaceMsrs)?;

    // A clear bit sends the access to us.
    let mut bitmaps = BTreeMap::new();
    for msr in msrs {
        let offset = msr % MSRS_PER_RANGE;
        let bitmap =
            (bitmaps.entry(msr - offset)).or_insert([0xff_u8; MSRS_PER_RANGE as usize / 8]);
        bitmap[offset as usize / 8] &= !(1 << (offset % 8));
    }
    // AMD's come first, as its guests make the most accesses.
    let ranges: Vec<_> = (bitmaps.iter().rev())
        .map(|(&base, bitmap)| MsrFilterRange {
            flags,
            base,
            msr_count: MSRS_PER_RANGE,
            bitmap,
        })
        .collect();
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges)
        .context("cannot set KVM's MSR filter")
}
