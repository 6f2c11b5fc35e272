//! Each request, from its start to its end, as a command makes it.

use std::io::BufReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Client, Directory, Outcome, Reply, Request, Workspace};
use crate::base::json_lines::misunderstanding;
use crate::base::{Incompatible, pidfd};
use crate::migration::Manifest;
use crate::migration::draft::Draft;
use crate::migration::send::{Options, Progress, Summary};
use crate::migration::transport::Destination;
use crate::profiler::target::Connection;

/// A guest that is still booting misses a press of its power button.
const PRESS_INTERVAL: Duration = Duration::from_secs(5);

impl Client {
    /// For a request whose reply says nothing. Returns once it has been done.
    pub fn tell(mut self, request: &Request) -> Result<()> {
        self.ask(request, &[])?;
        self.finish();
        Ok(())
    }

    pub fn manifest(mut self) -> Result<Manifest> {
        match self.ask(&Request::Manifest, &[])? {
            Reply::Manifest(manifest) => Ok(*manifest),
            _ => Err(misunderstanding()),
        }
    }

    /// Hands the connection over to a command.
    pub fn exec(
        mut self,
        output: Option<BorrowedFd>,
    ) -> Result<(Workspace, BufReader<UnixStream>)> {
        let protocol = pmcvm_protocol::VERSION;
        match self.ask(&Request::Exec { protocol }, output.as_slice())? {
            Reply::Executing(workspace) => Ok((workspace, self.into_reader())),
            _ => Err(misunderstanding()),
        }
    }

    /// Hands the connection over to the profiler.
    pub fn watch(mut self) -> Result<Connection> {
        let Reply::Watching(about) = self.ask(&Request::Watch, &[])? else {
            return Err(misunderstanding());
        };
        Ok(Connection {
            about: *about,
            pid: self.pid()?,
            link: self.stream().try_clone()?,
        })
    }
}

/// Returns once the guest has powered off and the VM's process is gone.
pub fn shut_down(name: &str, timeout: Duration) -> Result<()> {
    let (deadline, vm) = (Instant::now() + timeout, Client::connect(name)?);
    let pid = vm.pid()?;
    let process =
        pidfd(pid).with_context(|| format!("{name}'s process cannot be seen from here"))?;
    let ask = |vm: Client| vm.within(PRESS_INTERVAL)?.ask(&Request::Shutdown, &[]);
    ask(vm)?;
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let wait = PollTimeout::try_from(left.min(PRESS_INTERVAL))?;
        if poll(&mut [PollFd::new(process.as_fd(), PollFlags::POLLIN)], wait)? > 0 {
            break;
        }
        if left <= PRESS_INTERVAL {
            bail!(
                "{name} has not powered off within --timeout {}, and runs on. A guest needs \
                 systemd-logind or acpid to hear its power button. Wait longer, or end it with \
                 `pmcvm stop {name}`",
                timeout.as_secs_f64()
            );
        }
        if let Some(vm) = Client::connect(name)
            .ok()
            .filter(|it| it.pid().ok() == Some(pid))
        {
            _ = ask(vm);
        }
    }
    Directory::open()?.release(name, pid);
    match Outcome::of_process(name, pid).map(|it| (it.failure, it.was_cut_off)) {
        Some((Some(failure), _)) => bail!("{name} has ended, but not in good order: {failure}"),
        Some((None, true)) => {
            bail!("a signal or its --timeout ended {name} before it had powered off")
        }
        _ => Ok(()),
    }
}

/// Returns how many bytes of memory were stored.
pub fn snapshot(name: &str, folder: &Path, stop: bool) -> Result<u64> {
    let mut vm = Client::connect(name)?;
    vm.cancel_on_interrupt()?;
    let (draft, [state, memory]) = Draft::new(folder)?;
    let files = [state.as_fd(), memory.as_fd()];
    let Reply::Saved { memory_bytes } = vm.ask(&Request::Snapshot { stop }, &files)? else {
        return Err(misunderstanding());
    };
    draft.publish()?;
    if stop {
        (vm.confirm().and_then(|()| vm.next_reply()))
            .context("the snapshot is complete, but the VM was not stopped")?;
        vm.wait_for_exit(name);
    } else {
        vm.finish();
    }
    Ok(memory_bytes)
}

/// Fails with [`Incompatible`] if the destination cannot run the VM.
pub fn migrate(
    name: &str,
    destination: &Destination,
    options: Options,
    mut show: impl FnMut(Progress),
) -> Result<Summary> {
    let mut vm = Client::connect(name)?;
    let (socket, carrier) = destination.connect()?;
    vm.cancel_on_interrupt()?;
    let mut reply = vm.ask(&Request::Migrate(options), &[socket.as_fd()]);
    drop(socket);
    while let Ok(Reply::Progress(progress)) = reply {
        show(progress);
        reply = vm.next_reply();
    }
    // A progress bar makes way for the carrier's last words.
    drop(show);
    drop(carrier);
    match reply {
        Ok(Reply::Migrated(summary)) => {
            match options.dry_run {
                true => vm.finish(),
                false => vm.wait_for_exit(name),
            }
            Ok(summary)
        }
        Ok(_) => Err(misunderstanding()),
        Err(error) => {
            if error.is::<Incompatible>() {
                vm.finish();
            }
            Err(error)
        }
    }
}
