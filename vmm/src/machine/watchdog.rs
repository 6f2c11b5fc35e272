//! Ends the VM from outside: on a signal, or when its time is up.

use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use event_manager::{EventOps, Events, MutEventSubscriber};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use vmm_sys_util::timerfd::TimerFd;

use super::{Ending, Outcome};

/// The signals that would kill us without a chance to restore the terminal.
const TERMINATING: [Signal; 11] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGALRM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGPROF,
    Signal::SIGVTALRM,
    Signal::SIGXCPU,
    Signal::SIGPWR,
];

pub struct Watchdog {
    signals: SignalFd,
    timer: TimerFd,
    limit: Duration,
    ending: Ending,
    pub interceptor: Box<dyn FnMut(Signal) -> bool>,
}

impl Watchdog {
    /// Call this before any thread is started, so that they all inherit the blocked signals.
    pub fn new(limit: Option<Duration>, ending: Ending) -> Result<Self> {
        let watched: SigSet = TERMINATING
            .into_iter()
            .chain([Signal::SIGWINCH])
            .filter(|&signal| !is_ignored(signal))
            .collect();
        watched.thread_block()?;
        let mut timer = TimerFd::new()?;
        if let Some(limit) = limit {
            timer.reset(limit, None)?;
        }
        Ok(Self {
            signals: SignalFd::with_flags(
                &watched,
                SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC,
            )?,
            timer,
            limit: limit.unwrap_or_default(),
            ending,
            interceptor: Box::new(|_| false),
        })
    }
}

/// A blocked signal is queued even if it is ignored, which would defeat `nohup`.
#[allow(
    unsafe_code,
    reason = "nix can read a signal's action only by replacing it"
)]
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: `sigaction` is plain data, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

impl MutEventSubscriber for Watchdog {
    fn init(&mut self, ops: &mut EventOps) {
        self.ending.watch(ops, &self.signals);
        self.ending.watch(ops, &self.timer);
        self.ending.watch(ops, self.ending.event());
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if events.fd() == self.timer.as_raw_fd() {
            self.ending.finish(Ok(Outcome::TimedOut(self.limit)));
        } else if let Ok(Some(received)) = self.signals.read_signal()
            && let Ok(signal) = Signal::try_from(received.ssi_signo.cast_signed())
            && !(self.interceptor)(signal)
            && TERMINATING.contains(&signal)
        {
            self.ending.finish(Ok(Outcome::Signalled(signal as i32)));
        }
    }
}
