//! Starts passt, and sees to its end.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::socket::{setsockopt, sockopt};

use super::{
    Filter, GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC, Link, MTU, NETMASK, Protocol, PublishedPort,
    Resolvers, arp, link,
};
use crate::base::logging::LASTING;
use crate::base::{pidfd, signals};

const LONGEST_WAIT_TO_START: Duration = Duration::from_secs(30);
const LONGEST_WAIT_TO_END: Duration = Duration::from_secs(1);
/// passt drops what the socket cannot take. The host's `net.core.wmem_max` bounds this.
const PASSTS_BUFFER: usize = 4 << 20;
/// Far below the 8 MB that Debian 12's passt reads at once, at which it may lose track of the frames.
const OUR_BUFFER: usize = 208 << 10;
const KEPT_LINES: usize = 3;

/// Dropping it ends passt, and frees its ports. So does the end of this process.
pub struct Passt {
    socket: UnixStream,
    is_ending: Arc<AtomicBool>,
    ended: mpsc::Receiver<()>,
}

impl Passt {
    /// Call it before any thread is started. `predecessor` is a process that has some of the ports
    /// until it exits, with those ports.
    pub fn start(
        ports: &[PublishedPort],
        resolvers: &Resolvers,
        predecessor: Option<(u32, &[PublishedPort])>,
    ) -> Result<(Self, Link)> {
        let is_taken =
            |port| predecessor.is_some_and(|it| it.1.iter().any(|it| it.clashes_with(port)));
        (ports.iter().filter(|port| !is_taken(*port))).try_for_each(PublishedPort::ensure_free)?;
        let predecessor = predecessor.filter(|_| ports.iter().any(is_taken));
        let predecessor = predecessor.map(|(pid, _)| pidfd(pid)).transpose()?;

        let (socket, theirs) = UnixStream::pair()?;
        setsockopt(&socket, sockopt::SndBuf, &OUR_BUFFER)?;
        setsockopt(&theirs, sockopt::SndBuf, &PASSTS_BUFFER)?;
        // passt learns the guest's MAC address from this, and answers once it works.
        link::write_frame(&socket, &arp::request(&GUEST_MAC, GUEST_MAC))?;
        let mut child = spawn(ports, theirs, predecessor.is_some())?;
        if predecessor.is_none() {
            wait_for_answer(&socket, &mut child)?;
        }

        signals::pipe()?;
        if let Some((predecessor, mut gate)) = predecessor.zip(child.stdin.take()) {
            let watched = socket.try_clone()?;
            thread::Builder::new().name("passt".into()).spawn(move || {
                // The socket hangs up if we give the VM up first.
                let mut both = [
                    PollFd::new(predecessor.as_fd(), PollFlags::POLLIN),
                    PollFd::new(watched.as_fd(), PollFlags::empty()),
                ];
                if poll(&mut both, PollTimeout::NONE).is_ok() && both[1].any() == Some(false) {
                    _ = gate.write_all(b"\n");
                }
            })?;
        }
        let (is_ending, (alive, ended)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let is_expected = Arc::clone(&is_ending);
        thread::Builder::new().name("passt".into()).spawn(move || {
            let (_alive, last_words) = (alive, last_words(&mut child));
            if !is_expected.load(SeqCst) {
                log::error!(
                    target: LASTING,
                    "the guest has lost its network, because passt has ended ({last_words}); restart \
                     the VM, or restore it from a snapshot, to get it back"
                );
            }
        })?;
        let link = Link::new(
            socket.try_clone()?,
            Filter::new(ports, resolvers.has_gateway),
        )?;
        Ok((
            Self {
                socket,
                is_ending,
                ended,
            },
            link,
        ))
    }
}

impl Drop for Passt {
    fn drop(&mut self) {
        self.is_ending.store(true, SeqCst);
        _ = self.socket.shutdown(Shutdown::Both);
        _ = self.ended.recv_timeout(LONGEST_WAIT_TO_END);
    }
}

/// With `is_gated`, it starts at a line on its standard input: by then we can start no program.
fn spawn(ports: &[PublishedPort], socket: UnixStream, is_gated: bool) -> Result<Child> {
    let mut command = Command::new(if is_gated { "/bin/sh" } else { "passt" });
    if is_gated {
        command.args(["-c", r#"read -r _ && exec passt "$@""#, "passt"]);
    }
    // Without an interface and all its addresses, passt needs a default route to copy them from.
    let settings = format!(
        "--foreground --quiet --fd {} --ipv4-only --interface lo --address {GUEST} --netmask {NETMASK} \
         --gateway {GATEWAY} --mac-addr {GATEWAY_MAC} --mtu {MTU} --dns-forward {GATEWAY}",
        socket.as_raw_fd()
    );
    command.args(settings.split(' '));
    for port in ports {
        command.arg(if port.protocol == Protocol::Udp {
            "-u"
        } else {
            "-t"
        });
        command.arg(format!("{}/{}:{}", port.address, port.host, port.guest));
    }
    command.stdin(if is_gated {
        Stdio::piped()
    } else {
        Stdio::null()
    });
    // Ctrl-C is for the guest's command, which may want its network to the end.
    command
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .process_group(0);
    fcntl(&socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
    let mask = SigSet::empty().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let child = command.spawn();
    mask.thread_set_mask()?;
    match child {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            "the VM's network needs the program passt, which is not in PATH. Install it (Debian: apt \
             install passt), or do without a network"
        ),
        child => child.context("cannot start passt"),
    }
}

fn wait_for_answer(socket: &UnixStream, child: &mut Child) -> Result<()> {
    socket.set_read_timeout(Some(LONGEST_WAIT_TO_START))?;
    match link::skip_frame(socket) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            _ = child.kill().and_then(|()| child.wait());
            bail!(
                "passt did not answer within {LONGEST_WAIT_TO_START:?}; check that it is the real one"
            )
        }
        Err(_) => bail!(
            "passt could not start ({}). It needs unprivileged user namespaces, which a chroot and \
             many containers lack, and a release from March 2023 or later",
            last_words(child)
        ),
    }
}

/// Waits for its end.
fn last_words(child: &mut Child) -> String {
    let mut lines = Vec::new();
    let errors = child.stderr.take().map(BufReader::new);
    for line in errors
        .into_iter()
        .flat_map(BufRead::lines)
        .map_while(Result::ok)
    {
        // It says the first whenever root starts it, and the second on a host with no syslog.
        if !(line.trim().is_empty() || line.contains("nobody") || line.contains("to syslog")) {
            lines.push(line);
            lines.drain(..lines.len().saturating_sub(KEPT_LINES));
        }
    }
    lines.extend(child.wait().map(|status| status.to_string()));
    lines.join("; ")
}
