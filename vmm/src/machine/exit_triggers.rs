//! Ends the VM from outside: on a signal, or when its time is up.

use std::io::PipeReader;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use event_manager::{EventOps, Events, MutEventSubscriber};
use nix::sys::signal::Signal;
use vmm_sys_util::timerfd::TimerFd;

use crate::base::signals::{self, TERMINATING};
use crate::base::{ExitHandle, ExitReason};

pub struct ExitTriggers {
    signals: &'static PipeReader,
    timer: TimerFd,
    limit: Duration,
    exit: ExitHandle,
    pub interceptor: Box<dyn FnMut(Signal) -> bool>,
}

impl ExitTriggers {
    /// Call this before any thread is started, so that they all inherit the blocked signals.
    pub fn new(limit: Option<Duration>, exit: ExitHandle) -> Result<Self> {
        let signals = signals::pipe()?;
        let mut timer = TimerFd::new()?;
        if let Some(limit) = limit {
            timer.reset(limit, None)?;
        }
        Ok(Self {
            signals,
            timer,
            limit: limit.unwrap_or_default(),
            exit,
            interceptor: Box::new(|_| false),
        })
    }
}

impl MutEventSubscriber for ExitTriggers {
    fn init(&mut self, ops: &mut EventOps) {
        self.exit.watch(ops, self.signals);
        self.exit.watch(ops, &self.timer);
        self.exit.watch(ops, self.exit.event());
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if events.fd() == self.timer.as_raw_fd() {
            self.exit.finish(Ok(ExitReason::TimedOut(self.limit)));
        } else if events.fd() == self.signals.as_raw_fd()
            && let Some(signal) = signals::next(self.signals)
            && !(self.interceptor)(signal)
            && TERMINATING.contains(&signal)
        {
            self.exit.finish(Ok(ExitReason::Signalled(signal as i32)));
        }
    }
}
