//! How a VM's run ends. Any thread may end it, and the first to do so decides the result.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use event_manager::{EventOps, EventSet, Events};
use vmm_sys_util::eventfd::EventFd;

use crate::base::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitReason {
    PoweredOff,
    Rebooted,
    Panicked,
    /// A triple fault.
    Crashed,
    /// The guest gave this status.
    Exited(u8),
    /// The user asked for it.
    Stopped,
    TimedOut(Duration),
    /// We were sent this signal.
    Signalled(i32),
}

impl ExitReason {
    /// Our exit status when pmcvm itself, or its guest, has failed.
    pub const FAILED: u8 = 125;
    pub const TIMED_OUT: u8 = 124;
}

#[derive(Clone)]
pub struct ExitHandle(Arc<Shared>);

struct Shared {
    over: AtomicBool,
    result: Mutex<Option<Result<ExitReason>>>,
    wake_main_thread: EventFd,
}

impl ExitHandle {
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            over: AtomicBool::new(false),
            result: Mutex::new(None),
            wake_main_thread: EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?,
        })))
    }

    pub fn finish(&self, result: Result<ExitReason>) {
        let mut slot = lock(&self.0.result);
        if !self.0.over.swap(true, Ordering::SeqCst) {
            *slot = Some(result);
            let _ = self.0.wake_main_thread.write(1);
        }
    }

    pub fn is_over(&self) -> bool {
        self.0.over.load(Ordering::SeqCst)
    }

    /// Subscribes to `source`. A VM that cannot hear its events is ended.
    pub fn watch(&self, ops: &mut EventOps, source: &impl AsRawFd) {
        if let Err(error) = ops.add(Events::new(source, EventSet::IN)) {
            self.finish(Err(anyhow!("cannot wait for events: {error}")));
        }
    }

    /// It is signalled when the VM is over.
    pub fn event(&self) -> &EventFd {
        &self.0.wake_main_thread
    }

    pub fn take_result(&self) -> Option<Result<ExitReason>> {
        lock(&self.0.result).take()
    }
}
