//! Lets the kick end `KVM_RUN` without being delivered, while the guest samples.
//!
//! The thread blocks the signal, and KVM unblocks it only for the length of a run. Taking it from
//! the queue then costs less than a handler's frame and return. But each run pays for two changes of
//! mask, so it is done only while kicks come every few runs.
#![allow(
    unsafe_code,
    reason = "kvm-ioctls lacks KVM_SET_SIGNAL_MASK, and nix sigtimedwait"
)]

use std::os::fd::AsRawFd;
use std::ptr;

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuFd;
use nix::errno::Errno;
use nix::request_code_write;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::time::TimeSpec;

use crate::error::{Context, Result};
use crate::kick::{KICK_SIGNAL, SIGNAL};

/// With more runs than this for each kick, the changes of mask cost about what they save.
const MOST_RUNS: u64 = 5;
/// Enough kicks to pay for the system calls that begin and end it.
const STREAK: u32 = 8;
/// It ends after this many runs without a kick.
const PATIENCE: u32 = 40;

/// A `kvm_signal_mask` with its set.
#[repr(C, packed)]
struct SignalMask(u32, u64);

pub struct HeldKick {
    only_kick: SigSet,
    /// Zero unless the signal is held.
    runs_left: u32,
    runs_at_last_kick: u64,
    streak: u32,
}

impl HeldKick {
    pub fn new() -> Self {
        Self {
            only_kick: SIGNAL.into(),
            runs_left: 0,
            runs_at_last_kick: 0,
            streak: 0,
        }
    }

    #[inline]
    pub fn before_run(&mut self, vcpu: &VcpuFd) -> Result<()> {
        match self.runs_left {
            0 => {}
            1 => self.release(vcpu)?,
            _ => self.runs_left -= 1,
        }
        Ok(())
    }

    /// Call this before looking for the reason, so that a second kick is not lost.
    pub fn acknowledge(&mut self) {
        if self.runs_left != 0 {
            let at_once = TimeSpec::new(0, 0);
            // SAFETY: the set and the time are live. If no signal waits, there is nothing to do.
            unsafe {
                libc::sigtimedwait(self.only_kick.as_ref(), ptr::null_mut(), at_once.as_ref())
            };
            self.runs_left = PATIENCE;
        }
    }

    /// Call this for each kick that brought an overflow, with the number of runs so far.
    pub fn note_overflow(&mut self, vcpu: &VcpuFd, runs: u64) -> Result<()> {
        let is_soon = runs - std::mem::replace(&mut self.runs_at_last_kick, runs) <= MOST_RUNS;
        self.streak = if is_soon { self.streak + 1 } else { 0 }.min(STREAK);
        match self.streak == STREAK && self.runs_left == 0 {
            true => self.hold(vcpu),
            false => Ok(()),
        }
    }

    #[cold]
    pub fn hold(&mut self, vcpu: &VcpuFd) -> Result<()> {
        let blocked = (self.only_kick.thread_swap_mask(SigmaskHow::SIG_BLOCK)).context(ACTION)?;
        self.runs_left = PATIENCE;
        // SAFETY: the C library's set is aligned for, and starts with, the kernel's 64 bits.
        let blocked = unsafe { ptr::from_ref(blocked.as_ref()).cast::<u64>().read() };
        set_mask(
            vcpu,
            Some(&SignalMask(8, blocked & !(1 << (KICK_SIGNAL - 1)))),
        )
    }

    /// A kick that is waiting goes to the handler.
    #[cold]
    pub fn release(&mut self, vcpu: &VcpuFd) -> Result<()> {
        (self.runs_left, self.streak) = (0, 0);
        self.only_kick.thread_unblock().context(ACTION)?;
        set_mask(vcpu, None)
    }
}

impl Drop for HeldKick {
    fn drop(&mut self) {
        _ = self.only_kick.thread_unblock();
    }
}

const ACTION: &str = "cannot change a vCPU's signal mask";

fn set_mask(vcpu: &VcpuFd, mask: Option<&SignalMask>) -> Result<()> {
    let request = request_code_write!(KVMIO, 0x8b, size_of::<kvm_signal_mask>());
    let mask = mask.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: KVM reads the length and that many bytes, or nothing from a null pointer.
    let result = unsafe { libc::ioctl(vcpu.as_raw_fd(), request, mask) };
    Errno::result(result).map(drop).context(ACTION)
}
