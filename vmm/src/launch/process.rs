//! The process that a VM runs in: detaching it, its log and its exit status.

use std::fs::{File, OpenOptions};
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};

use super::logout;
use crate::base::{ExitReason, logging};
use crate::monitor::{Directory, Outcome, Recorder};

const KILLED_BY_SIGNAL: u8 = 128;
/// Ends the messages that a detached VM passes to the command that started it. Its name follows.
const STARTED: char = '\0';

pub struct Options {
    pub timeout: Option<Duration>,
    pub detach: bool,
    pub log: Option<PathBuf>,
    pub confined: bool,
}

pub enum Launched {
    /// With this exit status.
    Ended(u8),
    /// It goes on in the background. Its name is empty if that is not known yet.
    Detached(String),
}

/// The process in which a VM runs.
#[derive(Clone)]
pub struct Process {
    /// Where messages go if it is detached.
    pub log: Option<PathBuf>,
    /// Whether the VM is to run under a seccomp filter.
    pub confined: bool,
    pub timeout: Option<Duration>,
    /// For `pmcvm wait`, if it is detached.
    pub recorder: Option<Recorder>,
}

impl Process {
    pub fn record_name(&self, name: &str) {
        self.recorder.iter().for_each(|it| it.record_name(name));
    }

    /// Lets the command that detached us return, and print `name`. Only the first call counts.
    pub fn report_start(&self, name: &str) {
        if let Some(mut starter) = logging::divert(None) {
            let _ = write!(starter, "{STARTED}{name}");
        }
    }
}

impl Options {
    /// Runs `vm` in this process or a detached one, which `detach` demands whatever the user said.
    /// Call it before any thread is started.
    pub(super) fn launch(
        &self,
        detach: bool,
        vm: impl FnOnce(Process) -> Result<ExitReason>,
    ) -> Result<Launched> {
        let log = self.log.as_deref().map(append_to).transpose()?;
        let process = |log, recorder| Process {
            log,
            recorder,
            confined: self.confined,
            timeout: self.timeout,
        };
        if !(detach || self.detach) {
            log.map(unistd::dup2_stdout).transpose()?;
            return status_of(vm(process(None, None))?).map(Launched::Ended);
        }

        if !detach && let Err(risk) = logout::ensure_survival(None) {
            log::warn!("{risk}");
        }
        let directory = Directory::open()?;
        let (messages, starter) = io::pipe()?;
        #[allow(unsafe_code, reason = "std cannot fork")]
        // SAFETY: this process has only one thread.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            drop(starter);
            return wait_for_start(child, messages);
        }
        drop(messages);
        unistd::setsid()?;
        let nothing = File::options().read(true).write(true).open("/dev/null")?;
        unistd::dup2_stdin(&nothing)?;
        unistd::dup2_stdout(log.as_ref().unwrap_or(&nothing))?;
        // A warning about a count must not be lost for want of --log.
        let (path, messages) = match self.log.as_ref().zip(log) {
            Some((path, file)) => (std::path::absolute(path)?, file),
            None => directory.spare_log()?,
        };
        unistd::dup2_stderr(messages)?;
        logging::divert(Some(starter));

        let recorder = Recorder::new(&directory)?;
        let reason = vm(process(Some(path), Some(recorder)));
        let was_cut_off = matches!(
            reason,
            Ok(ExitReason::Signalled(_) | ExitReason::TimedOut(_))
        );
        let status = reason.and_then(status_of);
        recorder.record_end(&Outcome {
            was_cut_off,
            status: *status.as_ref().unwrap_or(&ExitReason::FAILED),
            failure: status.as_ref().err().map(|error| format!("{error:#}")),
        });
        status.map(Launched::Ended)
    }
}

fn append_to(path: &Path) -> Result<File> {
    (OpenOptions::new().append(true).create(true).mode(0o600))
        .open(path)
        .with_context(|| format!("cannot open the log {}", path.display()))
}

/// Shows the child's messages until it has started, or else ends as it does.
fn wait_for_start(child: Pid, mut pipe: PipeReader) -> Result<Launched> {
    let mut text = String::new();
    pipe.read_to_string(&mut text)?;
    let started = text.split_once(STARTED);
    let messages = started.map_or(text.as_str(), |(messages, _)| messages);
    let _ = io::stderr().write_all(messages.as_bytes());
    match started {
        Some((_, name)) => Ok(Launched::Detached(name.into())),
        None => match waitpid(child, None)? {
            WaitStatus::Exited(_, status) => Ok(Launched::Ended(status.try_into()?)),
            other => bail!("the VM's process died before it had started: {other:?}"),
        },
    }
}

pub fn status_of(reason: ExitReason) -> Result<u8> {
    Ok(match reason {
        ExitReason::PoweredOff | ExitReason::Rebooted | ExitReason::Stopped => 0,
        ExitReason::Exited(status) => status,
        ExitReason::Panicked => bail!("the guest's kernel panicked; its console says why"),
        ExitReason::Crashed => bail!(
            "the guest crashed with a triple fault; \
             try more --memory, or `--append earlyprintk=ttyS0` to see its last words"
        ),
        ExitReason::TimedOut(limit) => {
            log::error!(
                "the guest was still running after --timeout {}",
                limit.as_secs_f64()
            );
            ExitReason::TIMED_OUT
        }
        ExitReason::Signalled(signal) => KILLED_BY_SIGNAL + u8::try_from(signal)?,
    })
}
