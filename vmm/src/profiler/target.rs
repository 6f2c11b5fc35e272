//! The VM that a command watches, and the moments at which the watching begins and ends.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};

use super::barrier::BarrierControl;
use super::linux::Memory;
use super::protocol::{About, Answer, LONGEST_LINE, LONGEST_PEEK, MOST_QUEUED_BYTES, Query};
use super::sample::Inode;
use super::user::contents::PageCache;
use crate::base::json_lines::{misunderstanding, write_line};

pub const LONGEST_WAIT_FOR_ANSWER: Duration = Duration::from_secs(30);
/// Each vCPU may add a sample, with new files, to a queue that has just filled.
const LONGEST_ANSWER: usize = 16 * MOST_QUEUED_BYTES;

/// The VM ended, or migrated away, while it was being watched.
#[derive(Debug, thiserror::Error)]
#[error("the VM has ended")]
pub struct Gone;

/// Turns [`Gone`] into `None`.
pub fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<Gone>() => Ok(None),
        result => result.map(Some),
    }
}

enum Until {
    /// This ends at Ctrl-C.
    Interrupted(PipeReader),
    CommandEnds(BarrierControl),
}

/// To a VM's agent.
pub struct Connection {
    pub about: About,
    pub pid: u32,
    pub link: UnixStream,
}

pub struct Target {
    pub about: About,
    pub pid: u32,
    link: RefCell<BufReader<UnixStream>>,
    /// What went wrong in a read of guest memory, which has no way to say so.
    failure: RefCell<Option<anyhow::Error>>,
    until: Until,
}

impl Target {
    /// From now on Ctrl-C ends the watching, and a second one this process.
    pub fn until_interrupted(connection: Connection) -> Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        let (interrupted, notice) = io::pipe()?;
        let target = Self::new(connection, Until::Interrupted(interrupted))?;
        signals.thread_block()?;
        thread::Builder::new().spawn(move || {
            let _ = signals.wait();
            drop(notice);
            let _ = signals.thread_unblock();
            loop {
                thread::park();
            }
        })?;
        Ok(target)
    }

    /// Returns once the guest is about to start its command, or gives `None` if it never will.
    pub fn before_command(connection: Connection, control: BarrierControl) -> Option<Self> {
        let target = Self::new(connection, Until::CommandEnds(control.clone())).ok()?;
        control.wait_for_arrival().then_some(target)
    }

    fn new(Connection { about, pid, link }: Connection, until: Until) -> Result<Self> {
        link.set_read_timeout(Some(LONGEST_WAIT_FOR_ANSWER))?;
        Ok(Self {
            about,
            pid,
            link: BufReader::new(link).into(),
            failure: RefCell::default(),
            until,
        })
    }

    pub fn runs_our_command(&self) -> bool {
        matches!(self.until, Until::CommandEnds(_))
    }

    /// Lets the guest start its command, if it is waiting to.
    pub fn begin(&self) {
        if let Until::CommandEnds(control) = &self.until {
            control.let_through();
        }
    }

    /// Returns false, at once, if the watching is over. The VM may still answer then.
    pub fn wait_until(&self, deadline: Option<Instant>) -> Result<bool> {
        let link = self.link.borrow();
        let end = match &self.until {
            Until::Interrupted(pipe) => pipe.as_fd(),
            Until::CommandEnds(control) => control.as_fd(),
        };
        loop {
            let mut either =
                [end, link.get_ref().as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()).into());
            match ppoll(&mut either, left, None) {
                Err(Errno::EINTR) => {}
                ready => return Ok(ready? == 0),
            }
        }
    }

    /// Returns when a report may be printed: after any command, with the terminal as it was.
    pub fn leave(self) {
        drop(self.link);
        if let Until::CommandEnds(control) = self.until {
            while control.wait_for_arrival() {
                control.let_through();
            }
        }
    }

    pub fn ask(&self, query: &Query) -> Result<Answer> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let (mut link, mut line) = (self.link.borrow_mut(), String::new());
        write_line(link.get_ref(), query).map_err(|_| Gone)?;
        let read = (&mut *link).take(LONGEST_LINE).read_line(&mut line);
        if read.map_err(silence)? == 0 || !line.ends_with('\n') {
            bail!(Gone);
        }
        match serde_json::from_str(&line).map_err(|_| misunderstanding())? {
            Answer::Failed(reason) => Err(anyhow!(reason)),
            answer => Ok(answer),
        }
    }

    pub fn take_samples(&self) -> Result<Vec<u8>> {
        self.ask_for_all(&Query::TakeSamples)
    }

    fn ask_for_all(&self, query: &Query) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.ask_for_bytes(query, LONGEST_ANSWER)?];
        self.link
            .borrow_mut()
            .read_exact(&mut bytes)
            .map_err(silence)?;
        Ok(bytes)
    }

    /// Returns how many follow.
    fn ask_for_bytes(&self, query: &Query, most: usize) -> Result<usize> {
        match self.ask(query)? {
            Answer::Bytes(length) if length <= most => Ok(length),
            _ => Err(misunderstanding()),
        }
    }

    fn peek(&self, address: u64, bytes: &mut [u8]) -> Result<usize> {
        let length = bytes.len();
        let mapped = self.ask_for_bytes(&Query::Peek { address, length }, length)?;
        self.link
            .borrow_mut()
            .read_exact(&mut bytes[..mapped])
            .map_err(silence)?;
        Ok(mapped)
    }
}

fn silence(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => anyhow!(
            "the VM has not answered for {LONGEST_WAIT_FOR_ANSWER:?}; check that its process is not suspended"
        ),
        _ => Gone.into(),
    }
}

/// The kernel's memory. A failure reads as unmapped memory, and fails the next query.
impl Memory for Target {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        for chunk in bytes.chunks_mut(LONGEST_PEEK) {
            let mapped = self.peek(address.wrapping_add(done as u64), chunk);
            let mapped = mapped.unwrap_or_else(|failure| {
                self.failure.replace(Some(failure));
                0
            });
            done += mapped;
            if mapped < chunk.len() {
                break;
            }
        }
        done
    }
}

/// A failure reads as an absent file, and fails the next query.
impl PageCache for Target {
    fn pages(&self, inode: Inode, first_page: u64, pages: u16) -> Vec<u8> {
        let answer = self.ask_for_all(&Query::ReadFile {
            inode,
            first_page,
            pages,
        });
        answer.unwrap_or_else(|failure| {
            self.failure.replace(Some(failure));
            Vec::new()
        })
    }
}
