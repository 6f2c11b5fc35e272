//! The commands' side of the control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::{Directory, Reply, Request, Status, directory};
use crate::base::Format;
use crate::base::Incompatible;
use crate::base::json_lines::{misunderstanding, write_line};

const LONGEST_REPLY: u64 = 32 << 20;
const LONGEST_WAIT_FOR_STATUS: Duration = Duration::from_secs(2);
const LONGEST_WAIT_TO_STOP: Duration = Duration::from_secs(5);

pub struct Client(BufReader<UnixStream>);

impl Client {
    pub fn connect(name: &str) -> Result<Self> {
        let client = Self::reach(name)?;
        if let Some(pid) = client.process().filter(|&pid| is_suspended(pid)) {
            bail!(
                "{name} cannot answer, because a signal has stopped its process; \
                 continue it with `kill -CONT {pid}`, or end it with `pmcvm stop`"
            );
        }
        Ok(client)
    }

    /// Returns once the VM's process is gone, whatever state it was in.
    pub fn stop(name: &str) -> Result<()> {
        let mut client = Self::reach(name)?;
        // It holds the other end of the connection for as long as it lives, so the ID is still its own.
        let process = client.process();
        let signal = |signal| process.is_some_and(|pid| kill(pid, signal).is_ok());
        client
            .stream()
            .set_read_timeout(Some(LONGEST_WAIT_TO_STOP))?;
        write_line(client.stream(), &Request::Stop.framed()).context("the VM has ended")?;
        if process.is_some_and(is_suspended) {
            signal(Signal::SIGCONT);
        }
        let mut reply = String::new();
        match (&mut client.0)
            .take(LONGEST_REPLY)
            .read_to_string(&mut reply)
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => ensure!(
                signal(Signal::SIGKILL),
                "{name} does not answer, and its process cannot be killed from here"
            ),
            _ if reply.is_empty() => {}
            _ => drop(Self::parse(&reply)?),
        }
        client.stream().set_read_timeout(None)?;
        client.wait_for_exit(name);
        Ok(())
    }

    /// `None` if it lies outside our PID namespace.
    fn process(&self) -> Option<Pid> {
        let pid = self.pid().ok().filter(|&pid| pid > 0)?;
        Some(Pid::from_raw(pid.cast_signed()))
    }

    fn reach(name: &str) -> Result<Self> {
        if let Some(connection) = Directory::open()?.connect(name)? {
            return Ok(Self(BufReader::new(connection)));
        }
        Err(no_such_vm(name))
    }

    /// Fails any later read that takes longer than `limit`.
    pub fn within(self, limit: Duration) -> Result<Self> {
        self.stream().set_read_timeout(Some(limit))?;
        Ok(self)
    }

    pub fn on(connection: UnixStream) -> Self {
        Self(BufReader::new(connection))
    }

    pub(super) fn stream(&self) -> &UnixStream {
        self.0.get_ref()
    }

    /// For a connection that carries something else after its reply, and may have begun to.
    pub(super) fn into_reader(self) -> BufReader<UnixStream> {
        self.0
    }

    pub fn pid(&self) -> Result<u32> {
        directory::peer(self.stream())
    }

    /// Returns the first reply.
    pub(super) fn ask(&mut self, request: &Request, files: &[BorrowedFd]) -> Result<Reply> {
        let connection = self.0.get_ref();
        for file in files {
            // A descriptor must travel with a byte, and JSON ignores this one.
            connection.send_with_fd(&b" "[..], file.as_raw_fd())?;
        }
        write_line(connection, &request.framed()).context("the VM has ended")?;
        self.next_reply()
    }

    pub(super) fn next_reply(&mut self) -> Result<Reply> {
        let mut line = String::new();
        let read = (&mut self.0).take(LONGEST_REPLY).read_line(&mut line);
        if !matches!(read, Ok(1..)) {
            bail!("the VM ended, or was stopped, before it answered");
        }
        Self::parse(&line)
    }

    fn parse(line: &str) -> Result<Reply> {
        match serde_json::from_str(line).map_err(|_| misunderstanding())? {
            Reply::Failed {
                reason,
                incompatible: true,
            } => Err(Incompatible(reason).into()),
            Reply::Failed { reason, .. } => Err(anyhow!(reason)),
            reply => Ok(reply),
        }
    }

    pub(super) fn confirm(&mut self) -> Result<()> {
        Ok(self.0.get_mut().write_all(b"\n")?)
    }

    /// Waits for the VM to finish the request.
    pub(super) fn finish(mut self) {
        let _ = io::copy(&mut self.0, &mut io::sink());
    }

    /// For a request that ends the VM, which holds the connection open until its process is gone.
    pub(super) fn wait_for_exit(self, name: &str) {
        let pid = directory::peer(self.0.get_ref());
        self.finish();
        if let (Ok(directory), Ok(pid)) = (Directory::open(), pid) {
            directory.release(name, pid);
        }
    }

    /// From now on Ctrl-C asks the VM to call off the request, and its answer is still read.
    /// A second one ends this process. Start any other program first, as it would inherit the mask.
    pub(super) fn cancel_on_interrupt(&self) -> Result<()> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        signals.thread_block()?;
        let connection = self.0.get_ref().try_clone()?;
        thread::Builder::new().spawn(move || {
            let _ = signals.wait();
            let _ = connection.shutdown(Shutdown::Write);
            let _ = signals.thread_unblock();
            loop {
                thread::park();
            }
        })?;
        Ok(())
    }
}

pub(super) fn no_such_vm(name: &str) -> anyhow::Error {
    let names = list().map(|vms| Vec::from_iter(vms.into_iter().map(|vm| vm.name)));
    match names.as_deref() {
        Err(error) => anyhow!("{error:#}"),
        Ok([]) => anyhow!("no VM is named {name}; you have none running"),
        Ok(names) => anyhow!("no VM is named {name}; you have {}", names.join(", ")),
    }
}

fn is_suspended(pid: Pid) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| status.contains("\nState:\tT"))
}

/// This user's VMs, by name.
pub fn list() -> Result<Vec<Status>> {
    let (directory, mut vms) = (Directory::open()?, Vec::new());
    directory.sweep()?;
    for socket in directory.sockets()? {
        let Some(connection) = directory.connect_to(&socket)? else {
            continue;
        };
        let pid = directory::peer(&connection)?;
        connection.set_read_timeout(Some(LONGEST_WAIT_FOR_STATUS))?;
        match Client(BufReader::new(connection)).ask(&Request::Status, &[]) {
            Ok(Reply::Status(status)) => vms.push(status),
            _ if !socket.exists() => {}
            _ => log::warn!("process {pid} does not answer on {}", socket.display()),
        }
    }
    vms.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(vms)
}
