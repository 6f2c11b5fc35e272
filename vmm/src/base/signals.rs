//! Turns the signals that would end the process into bytes on a pipe.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::thread;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};

/// The signals that would kill us without a chance to restore the terminal.
pub const TERMINATING: [Signal; 11] = [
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

/// Waits until `source` can be read, and offers `take` each signal meanwhile. Gives one that it
/// declines, if that ends the wait.
pub fn wait_for(
    source: &impl AsFd,
    mut take: impl FnMut(Signal) -> bool,
) -> Result<Option<Signal>> {
    let signals = pipe()?;
    loop {
        let mut both =
            [signals.as_fd(), source.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut both, PollTimeout::NONE)?;
        if both[0].any() != Some(true) {
            return Ok(None);
        }
        if let Some(signal) = next(signals).filter(|&it| !take(it) && TERMINATING.contains(&it)) {
            return Ok(Some(signal));
        }
    }
}

pub fn next(mut pipe: &PipeReader) -> Option<Signal> {
    let mut number = [0];
    pipe.read_exact(&mut number).ok()?;
    Signal::try_from(i32::from(number[0])).ok()
}

/// Gives the number of each signal that the process gets, as one byte. Call it before any thread
/// is started, so that they all inherit the blocked signals.
///
/// A signalfd would be simpler, but it wakes its reader at every signal to any thread, and so
/// would add two context switches to each counter overflow.
pub fn pipe() -> Result<&'static PipeReader> {
    static PIPE: OnceLock<PipeReader> = OnceLock::new();
    if let Some(reader) = PIPE.get() {
        return Ok(reader);
    }
    let watched: SigSet = (TERMINATING.into_iter().chain([Signal::SIGWINCH]))
        .filter(|&signal| !is_ignored(signal))
        .collect();
    watched.thread_block()?;
    let (reader, mut writer) = io::pipe()?;
    thread::Builder::new()
        .name("signals".into())
        .spawn(move || {
            while let Ok(signal) = watched.wait()
                && writer.write_all(&[signal as u8]).is_ok()
            {}
        })?;
    Ok(PIPE.get_or_init(|| reader))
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
