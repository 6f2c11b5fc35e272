//! Makes KVM turn a counter's overflow into the guest's interrupt, without running the guest.
//!
//! KVM notes an overflow as a request to itself, which no saved state has. It serves its requests on
//! the way into the guest, and only then looks for a signal. `immediate_exit` would return too soon.
#![allow(
    unsafe_code,
    reason = "kvm-ioctls runs only a vCPU that is borrowed mutably"
)]

use std::os::fd::AsRawFd;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;
use nix::errno::Errno;
use nix::request_code_none;
use nix::sys::signal::raise;

use crate::error::{Context, Result};
use crate::held_kick::HeldKick;
use crate::kick::{KickFlag, SIGNAL};

pub fn collect(vcpu: &VcpuFd, kick: &mut KickFlag) -> Result<()> {
    let (fd, mut held) = (vcpu.as_raw_fd(), HeldKick::new());
    // SAFETY: with a signal waiting, KVM writes only its reason to the run page, which nobody borrows.
    let run = || match Errno::result(unsafe { libc::ioctl(fd, request_code_none!(KVMIO, 0x80), 0) })
    {
        Ok(_) | Err(Errno::EINTR | Errno::EAGAIN) => Ok(()),
        Err(error) => Err(error),
    };

    held.hold(vcpu)?;
    kick.acknowledge();
    // The first run may only wake a halted vCPU.
    let outcome = raise(SIGNAL).and_then(|()| run()).and_then(|()| run());
    // The handler now sets the flag again.
    held.release(vcpu)?;
    outcome.context("cannot collect the overflows of KVM's counters")
}
