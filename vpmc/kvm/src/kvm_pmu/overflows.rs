//! Makes KVM turn a counter's overflow into the guest's interrupt, without running the guest.
//!
//! KVM notes an overflow as a request to itself, which no saved state has. It serves its requests on
//! the way into the guest, and only then looks for a signal. `immediate_exit` would return too soon.
#![allow(unsafe_code, reason = "kvm-ioctls lacks KVM_SET_SIGNAL_MASK")]

use std::os::fd::AsRawFd;
use std::ptr;

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuFd;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, raise};
use nix::{request_code_none, request_code_write};

use crate::error::{Context, Result};
use crate::kick::{KICK_SIGNAL, KickFlag, SIGNAL};

/// A `kvm_signal_mask` with its set.
#[repr(C)]
struct SignalMask(u32, [u8; 8]);

pub fn collect(vcpu: &VcpuFd, kick: &mut KickFlag) -> Result<()> {
    const ACTION: &str = "cannot collect the overflows of KVM's counters";
    let (fd, only_kick) = (vcpu.as_raw_fd(), SigSet::from(SIGNAL));
    let set_mask = |mask: *const SignalMask| {
        let request = request_code_write!(KVMIO, 0x8b, size_of::<kvm_signal_mask>());
        // SAFETY: KVM reads the length and that many bytes, or nothing from a null pointer.
        Errno::result(unsafe { libc::ioctl(fd, request, mask) })
    };
    // SAFETY: with a signal waiting, KVM writes only its reason to the run page, which nobody borrows.
    let run = || match Errno::result(unsafe { libc::ioctl(fd, request_code_none!(KVMIO, 0x80), 0) })
    {
        Ok(_) | Err(Errno::EINTR | Errno::EAGAIN) => Ok(()),
        Err(error) => Err(error),
    };

    only_kick.thread_block().context(ACTION)?;
    kick.acknowledge();
    let all_others = SignalMask(8, (!(1u64 << (KICK_SIGNAL - 1))).to_le_bytes());
    // The first run may only wake a halted vCPU.
    let outcome = (raise(SIGNAL).and_then(|()| set_mask(&all_others)))
        .and_then(|_| run().and_then(|()| run()));
    let outcome = outcome.and(set_mask(ptr::null()));
    // The handler now sets the flag again.
    outcome.and(only_kick.thread_unblock()).context(ACTION)
}
