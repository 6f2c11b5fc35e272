//! The caller's end of a command's messages.
//!
//! Our standard streams are shared with other processes and must stay blocking, so each direction has
//! a thread.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pmcvm_protocol::frame::{HEADER, Inbox, MAX_PAYLOAD};
use pmcvm_protocol::message::{INPUT_WINDOW, OUTPUT_WINDOW, Stream, ToGuest, ToHost};

use super::outbox::Outbox;
use super::storage::Findings;
use super::stream_kinds::window_size;

/// Of each kind. It is more than our own init names.
const MOST_NAMED: usize = 256;

pub struct Streams {
    /// With none, the command's input is empty.
    pub input: Option<File>,
    pub output: File,
    pub error: File,
}

/// How the command ended.
#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub status: u8,
    pub out_of_memory: bool,
    /// Why some of its output could not be written.
    pub output_lost: Option<String>,
    /// The first few of the files that it wrote only in the guest's memory.
    pub discarded: Vec<PathBuf>,
    /// Files that the host has changed, and of which the guest keeps its own version.
    pub stale: Vec<PathBuf>,
    pub findings: Findings,
}

/// Returns false at the end of the stream, which is a reset if its peer leaves input unread.
pub fn fill(inbox: &mut Inbox, source: &mut impl Read) -> bool {
    loop {
        match inbox.fill(|space| source.read(space)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            count => return matches!(count, Ok(1..)),
        }
    }
}

/// Carries the streams until the command ends, or, giving `None`, until the link closes first.
/// The command starts, and input is read, only once `on_start` has returned true.
pub fn relay(
    mut link: impl Read,
    outbox: &Outbox,
    streams: Streams,
    on_start: impl FnOnce() -> bool,
) -> Result<Option<Report>> {
    let (credit, credits) = mpsc::sync_channel(INPUT_WINDOW / MAX_PAYLOAD + 2);
    let input_outbox = outbox.clone();
    let feed = move || feed(streams.input, &input_outbox, &credits);
    thread::Builder::new().name("input".into()).spawn(feed)?;

    let mut sinks = [Some(streams.output), Some(streams.error)];
    let (mut inbox, mut report, mut on_start) =
        (Inbox::default(), Report::default(), Some(on_start));
    let (mut output_taken, mut has_ended) = (0, false);
    while fill(&mut inbox, &mut link) {
        let garbled = |_| anyhow!("something in the guest wrote nonsense to the command's channel");
        while let Some(message) = inbox.take().map_err(garbled)? {
            match message {
                ToHost::Started => {
                    if on_start.take().is_some_and(|on_start| on_start()) {
                        outbox.send(ToGuest::Go);
                        // The terminal may have changed during the boot.
                        _ = window_size().map(|size| outbox.send(ToGuest::Resize(size)));
                        _ = credit.try_send(INPUT_WINDOW);
                    }
                }
                ToHost::InputTaken(count) => _ = credit.try_send(count),
                ToHost::Data(stream, data) => {
                    let sink = &mut sinks[stream as usize];
                    if let Some(Err(error)) = sink.as_ref().map(|sink| write_all(sink, data)) {
                        // The command's next write then fails as it would have on the host.
                        *sink = None;
                        outbox.send(ToGuest::Close(stream));
                        if error.kind() != ErrorKind::BrokenPipe {
                            let name = match stream {
                                Stream::Output => "output",
                                Stream::Error => "error",
                            };
                            report.output_lost = Some(format!("standard {name}: {error}"));
                        }
                    }
                    output_taken += HEADER + data.len();
                    if output_taken >= OUTPUT_WINDOW / 4 {
                        outbox.send(ToGuest::OutputTaken(std::mem::take(&mut output_taken)));
                    }
                }
                ToHost::Ended(status) if !has_ended => {
                    (report.status, has_ended) = (status, true);
                    // The VM answers that with its findings, and closes the link.
                    outbox.close();
                }
                ToHost::Notice(level, text) => {
                    let level = log::Level::iter().find(|it| *it as usize == usize::from(level));
                    log::log!(
                        level.unwrap_or(log::Level::Warn),
                        "{}",
                        String::from_utf8_lossy(text)
                    );
                }
                other => report.note(other),
            }
        }
    }
    Ok(has_ended.then_some(report))
}

impl Report {
    fn note(&mut self, message: ToHost) {
        fn add<T>(list: &mut Vec<T>, item: impl Into<T>) {
            list.extend((list.len() < MOST_NAMED).then(|| item.into()));
        }
        match message {
            ToHost::OutOfMemory => self.out_of_memory = true,
            ToHost::Discarded(path) => add(&mut self.discarded, OsStr::from_bytes(path)),
            ToHost::Stale(path) => add(&mut self.stale, OsStr::from_bytes(path)),
            ToHost::Hidden(path) => add(&mut self.findings.hidden, OsStr::from_bytes(path)),
            ToHost::Lost(text) => add(&mut self.findings.lost, String::from_utf8_lossy(text)),
            _ => {}
        }
    }
}

/// Sends no more input than the guest has given credit for.
fn feed(mut input: Option<File>, outbox: &Outbox, credits: &Receiver<usize>) {
    let (mut buffer, mut credit) = (vec![0; MAX_PAYLOAD], 0usize);
    loop {
        if credit == 0 {
            let Ok(more) = credits.recv() else { return };
            credit = more.min(INPUT_WINDOW);
            continue;
        }
        let space = &mut buffer[..credit.min(MAX_PAYLOAD)];
        let read = input
            .as_mut()
            .map(|input| patiently(input, PollFlags::POLLIN, |it| it.read(space)));
        match read {
            Some(Ok(count @ 1..)) => {
                outbox.send(ToGuest::Input(&buffer[..count]));
                credit -= count;
            }
            ended => {
                if let Some(Err(error)) = ended {
                    log::warn!("cannot read standard input, so the command's ends here: {error}");
                }
                outbox.send(ToGuest::InputEnded);
                return;
            }
        }
    }
}

pub fn write_all(mut sink: &File, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        match patiently(&mut sink, PollFlags::POLLOUT, |sink| sink.write(data))? {
            0 => return Err(ErrorKind::WriteZero.into()),
            count => data = &data[count..],
        }
    }
    Ok(())
}

/// Blocks even on a stream that another process has made non-blocking.
fn patiently<F: AsFd>(
    file: &mut F,
    readiness: PollFlags,
    mut transfer: impl FnMut(&mut F) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer(file) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                _ = poll(
                    &mut [PollFd::new(file.as_fd(), readiness)],
                    PollTimeout::NONE,
                );
            }
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
#[path = "streams_test.rs"]
mod tests;
