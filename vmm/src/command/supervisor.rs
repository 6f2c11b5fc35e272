//! Runs the machine of a guest on the host's files, with `run`'s own command if there is one.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use pmcvm_protocol::FAILURE_PREFIX;
use pmcvm_protocol::command::StreamKind;

use super::hub::Hub;
use super::session::{self, Control, Session};
use super::streams::Report;
use crate::base::text::printable;
use crate::base::{ExitHandle, ExitReason, logging};
use crate::machine::Machine;
use crate::monitor::Commands;
use crate::profiler::barrier::Barrier;

/// For output that is on its way when the VM ends, in case nobody reads it.
const LONGEST_WAIT_FOR_OUTPUT: Duration = Duration::from_secs(1);

pub struct Supervisor {
    pub(super) hub: Arc<Hub>,
    /// The VM ends with it.
    pub(super) own: Option<Session>,
    pub(super) shows_boot_log: bool,
    /// Where the guest waits for a profiler, before its command and after it.
    pub barrier: Option<Barrier>,
    /// Is called once the guest takes commands.
    pub on_ready: Box<dyn FnOnce() + Send>,
}

impl Supervisor {
    /// For the guest's serial port.
    pub fn console(&self) -> Box<dyn Write + Send> {
        match self.shows_boot_log {
            true => Box::new(io::stderr()),
            false => Box::new(io::sink()),
        }
    }

    pub fn commands(&self) -> Arc<dyn Commands> {
        self.hub.clone()
    }

    pub fn run(self, mut machine: Machine) -> Result<ExitReason> {
        let (hub, exit, tail) = (
            self.hub,
            machine.exit_handle().clone(),
            machine.console_tail(),
        );
        let (its_hub, its_exit, has_own) = (Arc::clone(&hub), exit.clone(), self.own.is_some());
        thread::Builder::new().name("hub".into()).spawn(move || {
            match its_hub.distribute(self.on_ready) {
                Ok(true) => {
                    // The own command's status comes first.
                    its_hub.wait_for_callers(LONGEST_WAIT_FOR_OUTPUT);
                    its_exit.finish(Ok(ExitReason::Stopped));
                }
                Ok(false) => {}
                Err(error) => its_exit.finish(Err(error)),
            }
        })?;
        let its_hub = Arc::clone(&hub);
        logging::listen(move |record| its_hub.pass_on(record));
        let own = self
            .own
            .map(|it| start(it, &hub, exit, self.barrier))
            .transpose()?;
        own.iter()
            .for_each(|(control, _)| machine.intercept_signals(control.signal_forwarder()));

        let reason = machine.run();
        let report = own
            .as_ref()
            .and_then(|(_, it)| it.recv_timeout(LONGEST_WAIT_FOR_OUTPUT).ok());
        let has_begun = own
            .as_ref()
            .map_or(hub.has_been_ready(), |(it, _)| it.finish());
        hub.wait_for_callers(LONGEST_WAIT_FOR_OUTPUT);
        let reason = reason?;
        if let Some((report, (control, _))) = report.zip(own) {
            return control.setting.conclude(&report).map(ExitReason::Exited);
        }

        let has_lost_writes =
            hub.findings()
                .name_lost(if has_own { "the command" } else { "the guest" });
        let boot_log = if self.shows_boot_log {
            String::new()
        } else {
            tail.text()
        };
        if !matches!(reason, ExitReason::Signalled(_) | ExitReason::Stopped) {
            logging::write(&printable(&boot_log));
        }
        let init_failure = boot_log
            .split_once(FAILURE_PREFIX)
            .and_then(|(_, it)| it.lines().next());
        match (reason, init_failure) {
            (_, Some(cause)) => bail!("the guest could not run the command: {cause}"),
            (ExitReason::PoweredOff | ExitReason::Rebooted, _) if !has_begun => {
                bail!("the guest ended before the command began; --boot-log shows why")
            }
            (ExitReason::PoweredOff | ExitReason::Rebooted | ExitReason::Stopped, _) if has_own => {
                Ok(ExitReason::Exited(session::stopped_early()))
            }
            (ExitReason::PoweredOff | ExitReason::Rebooted | ExitReason::Stopped, _) => {
                ensure!(
                    !has_lost_writes,
                    "not all of the guest's writes have reached the host"
                );
                Ok(reason)
            }
            _ => Ok(reason),
        }
    }
}

/// Carries the command on threads that end the machine when it ends.
fn start(
    session: Session,
    hub: &Arc<Hub>,
    exit: ExitHandle,
    barrier: Option<Barrier>,
) -> Result<(Control, mpsc::Receiver<Report>)> {
    let (link, far_end) = UnixStream::pair()?;
    let is_file = session.command.output == StreamKind::File;
    let file = is_file
        .then(|| session.streams.output.try_clone())
        .transpose()?;
    let (control, relay) = session.open(BufReader::new(link), &hub.workspace())?;
    let (hub, its_exit) = (Arc::clone(hub), exit.clone());
    thread::Builder::new()
        .name("command".into())
        .spawn(move || {
            if let Err(error) = hub.carry(&far_end, file, false) {
                its_exit.finish(Err(error));
            }
        })?;

    let (reporter, reports) = mpsc::channel();
    thread::Builder::new()
        .name("output".into())
        .spawn(move || {
            let pass_barrier = || {
                if let Some(Err(error)) = barrier.as_ref().map(Barrier::pass) {
                    exit.finish(Err(error));
                }
                !exit.is_over()
            };
            match relay.run(pass_barrier) {
                Ok(Some(report)) => {
                    pass_barrier();
                    let reason = ExitReason::Exited(report.status);
                    _ = reporter.send(report);
                    exit.finish(Ok(reason));
                }
                Ok(None) => {}
                Err(error) => exit.finish(Err(error)),
            }
        })?;
    Ok((control, reports))
}
