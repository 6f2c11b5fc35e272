//! Joins each command's caller to the guest's one channel. It runs in the VM's process.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow, ensure};
use log::{Level, Record};
use pmcvm_protocol::frame::{Frame, Inbox, MAX_PAYLOAD, Message, NO_COMMAND};
use pmcvm_protocol::message::{OUTPUT_WINDOW, ToHost, ToInit};

use super::outbox::Outbox;
use super::output_files::OutputFiles;
use super::storage::{Findings, Storage};
use super::streams::fill;
use crate::base::{lock, logging};
use crate::monitor::{Commands, Workspace};

/// A guest that keeps to its window stays far below this.
const MOST_QUEUED: usize = 4 * OUTPUT_WINDOW;
const MOST_WARNINGS: usize = 8;
const LONGEST_PATH: usize = 4096;

pub struct Hub {
    channel: Mutex<UnixStream>,
    /// Whether the guest has come to take commands. It drops what it is sent before.
    is_ready: OnceLock<bool>,
    state: Mutex<State>,
    caller_has_left: Condvar,
    workspace: Workspace,
    storage: Storage,
    /// Held while the guest is told of changes, so that no command overtakes them.
    telling: Mutex<()>,
    /// Held until findings have reached every command, so that none ends without them.
    gathering: Mutex<()>,
    outputs: Option<Arc<OutputFiles>>,
}

#[derive(Default)]
struct State {
    /// The latest of those that the VM does not repeat.
    warnings: Vec<String>,
    callers: HashMap<u32, Caller>,
    last_number: u32,
    /// Of the VM's whole life.
    findings: Findings,
    is_over: bool,
}

struct Caller {
    outbox: Outbox,
    /// It is another process, which does not see our messages.
    is_remote: bool,
    has_ended: bool,
    /// Nothing tells whose write was lost, so every command that was running hears of it.
    findings: Findings,
}

impl Hub {
    pub fn new(
        channel: UnixStream,
        workspace: Workspace,
        storage: Storage,
        outputs: Option<Arc<OutputFiles>>,
    ) -> Self {
        Self {
            channel: Mutex::new(channel),
            is_ready: OnceLock::new(),
            state: Mutex::default(),
            workspace,
            caller_has_left: Condvar::new(),
            storage,
            telling: Mutex::default(),
            gathering: Mutex::default(),
            outputs,
        }
    }

    pub fn has_been_ready(&self) -> bool {
        self.is_ready.get() == Some(&true)
    }

    /// Passes the guest's messages on. Returns true when it has powered off, and false if the
    /// channel closes first.
    pub fn distribute(&self, on_ready: impl FnOnce()) -> Result<bool> {
        let channel = lock(&self.channel).try_clone();
        let outcome = channel
            .map_err(Into::into)
            .and_then(|it| self.read_guest(it, on_ready));
        _ = self.is_ready.set(false);
        let mut state = lock(&self.state);
        state.is_over = true;
        (state.callers.values().filter(|it| !it.has_ended)).for_each(|it| it.outbox.close());
        outcome
    }

    fn read_guest(&self, mut channel: UnixStream, on_ready: impl FnOnce()) -> Result<bool> {
        let (mut inbox, mut on_ready) = (Inbox::default(), Some(on_ready));
        let nonsense = || anyhow!("something in the guest wrote nonsense to the commands' channel");
        while fill(&mut inbox, &mut channel) {
            while let Some(frame) = inbox.take::<Frame>().map_err(|_| nonsense())? {
                match (frame.command, ToHost::decode(frame).ok_or_else(nonsense)?) {
                    (NO_COMMAND, ToHost::Ready) => {
                        _ = self.is_ready.set(true);
                        on_ready.take().into_iter().for_each(|it| it());
                    }
                    (NO_COMMAND, ToHost::Ended(_)) => return Ok(true),
                    (number, message) => {
                        if let Some(caller) = lock(&self.state).callers.get_mut(&number) {
                            caller.has_ended |= matches!(message, ToHost::Ended(_));
                            ensure!(caller.outbox.send(frame) < MOST_QUEUED, nonsense());
                        }
                    }
                }
            }
        }
        Ok(false)
    }

    /// Carries one command's messages, and returns when its caller has left.
    pub fn carry(
        &self,
        connection: &UnixStream,
        output: Option<File>,
        is_remote: bool,
    ) -> Result<()> {
        if !self.is_ready.wait() {
            return Ok(());
        }
        let (outbox, sending) = Outbox::new(connection)?;
        // What was lost before now is not this command's.
        self.gather_findings();
        let number = self.admit(outbox.clone(), is_remote);
        if let Some((outputs, file)) = self.outputs.as_ref().zip(output) {
            outputs.add(number, file);
        }
        self.tell_of_changes(number);
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        self.send(number, ToInit::Time(now.try_into().unwrap_or(0)));
        self.send(number, ToInit::Open);
        self.read_caller(number, connection);
        self.outputs.iter().for_each(|it| it.remove(number));
        self.send(number, ToInit::Hangup);

        self.tell_of_findings(number, &outbox);
        outbox.close();
        _ = sending.join();
        lock(&self.state).callers.remove(&number);
        self.caller_has_left.notify_all();
        Ok(())
    }

    /// Returns when the caller leaves, or writes nonsense.
    fn read_caller(&self, number: u32, mut connection: &UnixStream) {
        let mut inbox = Inbox::default();
        while fill(&mut inbox, &mut connection) {
            while let Some(frame) = inbox.take::<Frame>().transpose() {
                let Ok(frame) = frame else { return };
                self.send(number, frame);
            }
        }
    }

    fn tell_of_findings(&self, number: u32, outbox: &Outbox) {
        self.gather_findings();
        let findings = (lock(&self.state).callers.get(&number)).map(|it| it.findings.clone());
        let Findings { lost, hidden } = findings.unwrap_or_default();
        for text in &lost {
            outbox.send(ToHost::Lost(cut(text.as_bytes())));
        }
        for path in &hidden {
            outbox.send(ToHost::Hidden(cut(path.as_os_str().as_bytes())));
        }
    }

    fn admit(&self, outbox: Outbox, is_remote: bool) -> u32 {
        let mut state = lock(&self.state);
        for warning in state.warnings.iter().filter(|_| is_remote) {
            outbox.send(notice(
                Level::Warn,
                &format!("earlier in this VM: {warning}"),
            ));
        }
        if state.is_over {
            outbox.close();
        }
        state.last_number = state.last_number.wrapping_add(1).max(1);
        let caller = Caller {
            outbox,
            is_remote,
            has_ended: false,
            findings: Findings::default(),
        };
        let number = state.last_number;
        state.callers.insert(number, caller);
        number
    }

    fn send<'a>(&self, number: u32, message: impl Message<'a>) {
        let mut frame = Vec::new();
        message.encode(number, &mut frame);
        // The guest may have gone, which `distribute` learns too.
        _ = lock(&self.channel).write_all(&frame);
    }

    fn tell_of_changes(&self, number: u32) {
        let _alone = lock(&self.telling);
        for (tag, share) in &self.storage.shares {
            let changes = share.take_changes().into_iter();
            let paths =
                changes.filter_map(|path| CString::new(path.into_os_string().into_vec()).ok());
            let paths = Vec::from_iter(paths.filter(|path| path.count_bytes() < LONGEST_PATH));
            if !paths.is_empty() {
                self.send(number, ToInit::DropNames);
                paths
                    .iter()
                    .for_each(|path| self.send(number, ToInit::Changed(tag, path)));
                self.send(number, ToInit::DropNames);
            }
        }
    }

    fn gather_findings(&self) {
        let _alone = lock(&self.gathering);
        let news = self.storage.take_findings();
        let state = &mut *lock(&self.state);
        state.findings.add(&news);
        (state.callers.values_mut()).for_each(|caller| caller.findings.add(&news));
    }

    /// Of the VM's whole life.
    pub fn findings(&self) -> Findings {
        self.gather_findings();
        lock(&self.state).findings.clone()
    }

    /// Lets them hear how their commands have ended.
    pub fn wait_for_callers(&self, limit: Duration) {
        drop(
            (self.caller_has_left)
                .wait_timeout_while(lock(&self.state), limit, |it| !it.callers.is_empty()),
        );
    }

    /// A warning about a count must reach whoever reads that count, and not only the VM's log.
    pub fn pass_on(&self, record: &Record) {
        // These are about this process's own command.
        if record.target().starts_with("pmcvm::command") {
            return;
        }
        let (text, state) = (record.args().to_string(), &mut *lock(&self.state));
        for caller in state.callers.values().filter(|it| it.is_remote) {
            caller.outbox.send(notice(record.level(), &text));
        }
        if record.target() == logging::LASTING {
            let warnings = &mut state.warnings;
            warnings.retain(|earlier| *earlier != text);
            warnings.push(text);
            warnings.drain(..warnings.len().saturating_sub(MOST_WARNINGS));
        }
    }
}

fn notice(level: Level, text: &str) -> ToHost<'_> {
    ToHost::Notice((level as usize).to_le_bytes()[0], cut(text.as_bytes()))
}

fn cut(text: &[u8]) -> &[u8] {
    &text[..text.len().min(MAX_PAYLOAD - 1)]
}

impl Commands for Hub {
    fn workspace(&self) -> Workspace {
        self.workspace.clone()
    }

    fn serve(&self, connection: &UnixStream, output: Option<File>) -> Result<()> {
        self.carry(connection, output, true)
    }

    fn note_resumption(&self) {
        (self.storage.shares.iter()).for_each(|(_, share)| share.note_resumption());
    }

    fn power_off(&self) {
        if *self.is_ready.wait() {
            self.send(NO_COMMAND, ToInit::PowerOff);
        }
    }
}

#[cfg(test)]
#[path = "hub_test.rs"]
mod tests;
