//! The signal that brings a vCPU out of the guest.
//!
//! A signal ends `KVM_RUN` by itself. One that comes just before that call would be missed, so the
//! handler also sets the flag that makes the call return at once.
#![allow(unsafe_code, reason = "a signal handler writes to the vCPU's run page")]

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::Duration;

use kvm_bindings::kvm_run;
use kvm_ioctls::{KvmRunWrapper, VcpuFd};
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use crate::error::{Context, Error, Result};

/// Not a real-time signal: those queue, and one look at the counters serves any number of kicks.
pub(crate) const SIGNAL: Signal = Signal::SIGIO;

/// The signal that the counters send to a vCPU's thread. Send it there yourself, with
/// `pthread_kill`, to have [`VcpuCounters::run`](crate::VcpuCounters::run) return.
pub const KICK_SIGNAL: i32 = SIGNAL as i32;

thread_local! {
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
}

pub(crate) fn install_handler() -> Result<()> {
    let handler = SigHandler::Handler(on_kick);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler touches only a thread-local without a destructor, and the run page.
    unsafe { sigaction(SIGNAL, &action) }.context("cannot handle SIGIO")?;
    Ok(())
}

extern "C" fn on_kick(_: i32) {
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: the pointer is set only while this thread's `KickFlag` keeps the page mapped.
        unsafe { flag.write_volatile(1) };
    }
}

/// While it lives, [`KICK_SIGNAL`] to this thread interrupts the vCPU.
pub(crate) struct KickFlag {
    /// A mapping of our own, since the VMM may close the vCPU first.
    _page: KvmRunWrapper,
    flag: *mut u8,
}

impl KickFlag {
    /// It starts set, for a kick that came earlier.
    pub fn new(vcpu: &VcpuFd) -> Result<Self> {
        if !IMMEDIATE_EXIT.get().is_null() {
            return Err(Error::ThreadInUse);
        }
        // The process's parent may have left it blocked.
        (SigSet::from(SIGNAL).thread_unblock()).context("cannot unblock SIGIO")?;
        let mut page = KvmRunWrapper::mmap_from_fd(vcpu, size_of::<kvm_run>())?;
        let flag = &raw mut page.as_mut_ref().immediate_exit;
        IMMEDIATE_EXIT.set(flag);
        on_kick(KICK_SIGNAL);
        Ok(Self { _page: page, flag })
    }

    /// Call this before looking for the reason, so that a second kick is not lost.
    pub fn acknowledge(&mut self) {
        // SAFETY: the page is mapped for as long as `self` lives.
        unsafe { self.flag.write_volatile(0) };
        compiler_fence(Ordering::SeqCst);
    }
}

impl Drop for KickFlag {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.set(ptr::null_mut());
        compiler_fence(Ordering::SeqCst);
        // The vCPU may go on without us.
        self.acknowledge();
    }
}

/// Sends [`KICK_SIGNAL`] to the thread that made it at a steady rate, until it is dropped.
pub struct KickTimer {
    timer: Timer,
}

impl KickTimer {
    /// Kicks whether the thread runs or sleeps.
    ///
    /// # Errors
    ///
    /// If the process may have no more timers.
    pub fn every(period: Duration) -> Result<Self> {
        Self::new(period, ClockId::CLOCK_MONOTONIC)
    }

    /// Kicks after each `period` of the thread's running time, so a halted vCPU is left alone.
    ///
    /// # Errors
    ///
    /// If the process may have no more timers.
    pub fn while_running(period: Duration) -> Result<Self> {
        Self::new(period, ClockId::CLOCK_THREAD_CPUTIME_ID)
    }

    fn new(period: Duration, clock: ClockId) -> Result<Self> {
        let event = SigEvent::new(SigevNotify::SigevThreadId {
            signal: SIGNAL,
            thread_id: nix::unistd::gettid().as_raw(),
            si_value: 0,
        });
        let timer = Timer::new(clock, event)
            .context("cannot make a timer; raise the limit on pending signals (ulimit -i)")?;
        let mut timer = Self { timer };
        timer.restart(period)?;
        Ok(timer)
    }

    pub(crate) fn restart(&mut self, period: Duration) -> Result<()> {
        let period = Expiration::Interval(period.into());
        (self.timer.set(period, TimerSetTimeFlags::empty())).context("cannot start a timer")
    }
}
