//! The guest's serial console, on our standard input and output.

mod escapes;
mod remote;
mod silence;
mod tail;
mod terminal;

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use vmm_sys_util::eventfd::EventFd;
use vmm_sys_util::timerfd::TimerFd;

pub use escapes::Escapes;
pub use remote::Remote;
pub use silence::SilenceWatch;
pub use tail::Tail;
pub use terminal::RawTerminal;

use crate::base::lock;
use crate::base::{ExitHandle, ExitReason};
use crate::devices::serial::SerialPort;

/// SeaBIOS turns off the terminal's wrapping of long lines, and nothing turns it on again.
pub const WRAP_LINES: &[u8] = b"\x1b[?7h";
const MOST_BACKLOG: usize = 64 * 1024;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Standard output, unbuffered, and patient if someone else has made it non-blocking.
pub struct Output(File);

impl Output {
    pub fn new() -> io::Result<Self> {
        Ok(Self(io::stdout().as_fd().try_clone_to_owned()?.into()))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write(bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let writable = PollFd::new(self.0.as_fd(), PollFlags::POLLOUT);
                poll(&mut [writable], PollTimeout::NONE)?;
                Err(ErrorKind::Interrupted.into())
            }
            result => result,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Passes standard input to the serial port, no faster than the guest takes it.
pub struct Input {
    /// `None` after the end of the input.
    source: Option<File>,
    watching: bool,
    port: Arc<Mutex<SerialPort>>,
    drained: EventFd,
    /// Input that found the port busy, and the timer that offers it again.
    unsent: Vec<u8>,
    retry: TimerFd,
    terminal: Option<RawTerminal>,
    escapes: Escapes,
    exit: ExitHandle,
}

impl Input {
    /// A terminal stays in raw mode until this is dropped.
    pub fn new(port: Arc<Mutex<SerialPort>>, exit: ExitHandle) -> Result<Self> {
        let terminal = RawTerminal::enter()?;
        // A background job that read its terminal would be stopped.
        let readable = terminal.is_some() || !io::stdin().is_terminal();
        if terminal.is_some() {
            log::info!("the guest's console follows; Ctrl-A x stops the VM");
        }
        let drained = lock(&port).drained_event()?;
        Ok(Self {
            source: (io::stdin().as_fd().try_clone_to_owned().ok())
                .filter(|_| readable)
                .map(File::from),
            watching: false,
            port,
            drained,
            unsent: Vec::new(),
            retry: TimerFd::new()?,
            terminal,
            escapes: Escapes::default(),
            exit,
        })
    }

    fn resume(&mut self, ops: &mut EventOps) {
        if let (Some(source), false) = (&self.source, self.watching) {
            self.watching = ops.add(Events::new(source, EventSet::IN)).is_ok();
            // epoll refuses regular files, which are always ready.
            if !self.watching {
                self.transfer(ops);
            }
        }
    }

    fn pause(&mut self, ops: &mut EventOps) {
        if let (Some(source), true) = (&self.source, std::mem::take(&mut self.watching)) {
            let _ = ops.remove(Events::empty(source));
        }
    }

    fn transfer(&mut self, ops: &mut EventOps) {
        let Some(source) = &mut self.source else {
            return;
        };
        let mut buffer = [0; 4096];
        match source.read(&mut buffer) {
            Ok(length @ 1..) => {
                let bytes = self.without_escapes(&buffer[..length]);
                self.unsent.extend(bytes);
                if self.deliver() >= MOST_BACKLOG {
                    self.pause(ops);
                }
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Ok(0) | Err(_) => {
                self.pause(ops);
                self.source = None;
            }
        }
    }

    /// Returns how much input is waiting. A vCPU holds the port for as long as our output is
    /// blocked, and this thread must still answer signals then.
    fn deliver(&mut self) -> usize {
        let Ok(mut port) = self.port.try_lock() else {
            let _ = self.retry.reset(RETRY_INTERVAL, None);
            return self.unsent.len();
        };
        port.send_to_guest(&std::mem::take(&mut self.unsent));
        port.backlog()
    }

    fn without_escapes(&mut self, typed: &[u8]) -> Vec<u8> {
        if self.terminal.is_none() {
            return typed.into();
        }
        let (bytes, stops) = self.escapes.strip(typed, b'x');
        if stops {
            self.exit.finish(Ok(ExitReason::Stopped));
        }
        bytes
    }
}

impl MutEventSubscriber for Input {
    fn init(&mut self, ops: &mut EventOps) {
        self.exit.watch(ops, &self.drained);
        self.exit.watch(ops, &self.retry);
        self.resume(ops);
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        if events.fd() == self.drained.as_raw_fd() {
            let _ = self.drained.read();
            self.resume(ops);
        } else if events.fd() == self.retry.as_raw_fd() {
            let _ = self.retry.clear();
            if self.deliver() < MOST_BACKLOG {
                self.resume(ops);
            }
        } else {
            self.transfer(ops);
        }
    }
}
