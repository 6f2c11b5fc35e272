//! Runs a command in a VM that another process has.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::thread;

use anyhow::{Result, anyhow, bail};
use pmcvm_protocol::command::StreamKind;

use super::session::{self, Session};
use super::{caller, stream_kinds};
use crate::base::{ExitReason, signals};
use crate::monitor::{Client, Outcome};

pub fn exec(name: &str, user: Option<&str>, arguments: &[OsString]) -> Result<ExitReason> {
    let (mut kinds, streams) = stream_kinds::inherit()?;
    // One thread writes to all the commands' files, and a socket's reader could hold it up.
    let is_socket = streams.output.metadata()?.file_type().is_socket();
    let file = (kinds.output == StreamKind::File && !is_socket).then(|| streams.output.as_fd());
    let vm = Client::connect(name)?;
    let pid = vm.pid()?;
    let (workspace, link) = vm.exec(file)?;
    if kinds.output == StreamKind::File && (is_socket || !workspace.has_outputs) {
        kinds.output = StreamKind::Socket;
    }
    let command = caller::describe(arguments, user, &workspace, kinds)?;

    signals::pipe()?;
    let (control, relay) = Session { command, streams }.open(link, &workspace)?;
    let (ended, running) = io::pipe()?;
    let relay = thread::Builder::new()
        .name("output".into())
        .spawn(move || {
            let _running = running;
            relay.run(|| true)
        })?;
    // Our end closes the link, and the VM then kills the command.
    if let Some(signal) = signals::wait_for(&ended, control.signal_forwarder())? {
        return Ok(ExitReason::Signalled(signal as i32));
    }
    control.finish();
    let status = match relay
        .join()
        .map_err(|_| anyhow!("a bug in pmcvm stopped the relay"))??
    {
        Some(report) => control.setting.conclude(&report)?,
        None => match Outcome::of_process(name, pid) {
            Some(Outcome {
                status: ExitReason::FAILED,
                failure: Some(failure),
                ..
            }) => {
                bail!("the VM failed before the command had ended: {failure}")
            }
            Some(Outcome {
                status: ExitReason::TIMED_OUT,
                ..
            }) => {
                log::error!("the VM's --timeout expired before the command had ended");
                ExitReason::TIMED_OUT
            }
            _ => session::stopped_early(),
        },
    };
    Ok(ExitReason::Exited(status))
}
