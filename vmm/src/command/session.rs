//! Stands in for one command on the host: its streams, signals, terminal and status. `run` and `exec`
//! differ only in where the other end of its link is.

use std::ffi::{OsStr, OsString};
use std::io::BufReader;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nix::sys::signal::Signal;
use pmcvm_protocol::command::Command;
use pmcvm_protocol::frame::MAX_PAYLOAD;
use pmcvm_protocol::message::ToGuest;

use super::conclusion::Setting;
use super::outbox::Outbox;
use super::stream_kinds::window_size;
use super::streams::{self, Report, Streams};
use crate::base::{lock, shared};
use crate::devices::console::RawTerminal;
use crate::monitor::Workspace;

const STOPPED_EARLY: u8 = 123;
/// How many requests to end the command it may ignore before the next one ends us. It takes two,
/// because `timeout` signals both its child and its group.
const PATIENCE: u32 = 2;

pub struct Session {
    pub command: Command,
    pub streams: Streams,
}

/// The part of a session that stays with the thread that takes the signals. Dropping it restores
/// the terminal.
pub struct Control {
    pub setting: Setting,
    outbox: Outbox,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    started: bool,
    is_over: bool,
    raw_terminal: Option<RawTerminal>,
}

/// The part that needs a thread of its own.
pub struct Relay {
    session: Session,
    link: BufReader<UnixStream>,
    outbox: Outbox,
    progress: Arc<Mutex<Progress>>,
}

impl Session {
    /// Signals must be blocked by now.
    pub fn open(
        self,
        link: BufReader<UnixStream>,
        workspace: &Workspace,
    ) -> Result<(Control, Relay)> {
        let ((outbox, _), command) = (Outbox::new(link.get_ref())?, &self.command);
        for piece in command.encode().chunks(MAX_PAYLOAD).chain([&[][..]]) {
            outbox.send(ToGuest::Describe(piece));
        }
        let text = |it: &std::ffi::CString| OsString::from(OsStr::from_bytes(it.to_bytes()));
        let command_line = Vec::from_iter(command.arguments.iter().map(text)).join(" ".as_ref());
        let control = Control {
            setting: Setting {
                command_line: command_line.to_string_lossy().into(),
                working_directory: text(&command.directory).into(),
                has_hosts_root: workspace.root.is_none(),
                is_last: command.is_last,
            },
            outbox: outbox.clone(),
            progress: shared(Progress::default()),
        };
        let relay = Relay {
            session: self,
            link,
            outbox,
            progress: Arc::clone(&control.progress),
        };
        Ok((control, relay))
    }
}

impl Relay {
    /// Gives `None` if the VM ends first. The command waits for `may_start`.
    pub fn run(self, may_start: impl FnOnce() -> bool) -> Result<Option<Report>> {
        let Session { command, streams } = self.session;
        let on_start = || {
            let may_start = may_start();
            let mut progress = lock(&self.progress);
            progress.started = may_start && !progress.is_over;
            // Until now Ctrl-C was ours, to give up on a guest that does not boot.
            if progress.started && command.terminal.is_some_and(|it| it.interactive) {
                match RawTerminal::enter_transparent() {
                    Ok(terminal) => progress.raw_terminal = terminal,
                    Err(error) => log::warn!("{error:#}"),
                }
            }
            progress.started
        };
        streams::relay(self.link, &self.outbox, streams, on_start)
    }
}

impl Control {
    /// Passes our signals to the command. Returns false for one that should end us instead.
    pub fn signal_forwarder(&self) -> impl FnMut(Signal) -> bool + use<> {
        let (outbox, progress) = (self.outbox.clone(), Arc::clone(&self.progress));
        let mut requests_to_end = 0;
        move |signal| {
            if !lock(&progress).started {
                return false;
            }
            match signal {
                Signal::SIGWINCH => {
                    _ = window_size().map(|size| outbox.send(ToGuest::Resize(size)))
                }
                Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP
                    if requests_to_end == PATIENCE =>
                {
                    return false;
                }
                Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP => {
                    requests_to_end += 1;
                    outbox.send(ToGuest::Signal(signal as u8));
                }
                Signal::SIGQUIT | Signal::SIGUSR1 | Signal::SIGUSR2 => {
                    outbox.send(ToGuest::Signal(signal as u8));
                }
                _ => return false,
            }
            true
        }
    }

    /// Restores the terminal, and returns whether the command had started.
    pub fn finish(&self) -> bool {
        let mut progress = lock(&self.progress);
        (progress.is_over, progress.raw_terminal) = (true, None);
        progress.started
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.finish();
    }
}

pub fn stopped_early() -> u8 {
    log::error!("the VM stopped before the command had ended");
    STOPPED_EARLY
}
