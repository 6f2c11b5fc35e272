//! Gives a profiler its VM: a running one, or a new one for a command.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, ForkResult};

use super::boot::{Watcher, boot};
use super::process::{Options, Process, status_of};
use crate::command;
use crate::config::Config;
use crate::monitor::Client;
use crate::profiler::barrier;
use crate::profiler::target::{LONGEST_WAIT_FOR_ANSWER, Target};

pub fn attach(name: &str) -> Result<Target> {
    let client = Client::connect(name)?.within(LONGEST_WAIT_FOR_ANSWER)?;
    Target::until_interrupted(client.watch()?)
}

/// Runs the command in this process, just as `run` does, and `watch` in a child. Returns the exit
/// status. Call it before any thread is started.
pub fn run_profiled(
    options: &Options,
    config: &Config,
    command: &command::Args,
    watch: impl FnOnce(Target) -> Result<()>,
) -> Result<u8> {
    let ((barrier, control), (link, far_end)) = (barrier::pair()?, UnixStream::pair()?);
    #[allow(unsafe_code, reason = "std cannot fork")]
    // SAFETY: this process has only one thread.
    if let ForkResult::Child = unsafe { unistd::fork() }? {
        drop((barrier, link));
        // Signals to our group are for the command. The child ends when the VM does.
        let for_the_command = [
            Signal::SIGHUP,
            Signal::SIGINT,
            Signal::SIGQUIT,
            Signal::SIGTERM,
            Signal::SIGUSR1,
            Signal::SIGUSR2,
        ];
        let _ = SigSet::from_iter(for_the_command).thread_block();
        let connection = Client::on(far_end).watch().ok();
        let target = connection.and_then(|it| Target::before_command(it, control.clone()));
        let result = target.map_or(Ok(()), watch);
        control.finish_with(result);
        std::process::exit(0);
    }
    drop((control, far_end));
    let watcher = Watcher {
        link: link.try_clone()?,
        barrier: barrier.clone(),
    };
    let process = Process {
        log: None,
        recorder: None,
        confined: options.confined,
        timeout: options.timeout,
    };
    let reason = boot(config, command, process, Some(watcher));
    let _ = link.shutdown(Shutdown::Both);
    let reported = barrier.close();
    let status = status_of(reason?)?;
    reported.map(|()| status)
}
