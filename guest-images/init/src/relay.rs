//! Carries a command's streams and signals between it and the host.

use alloc::collections::VecDeque;
use alloc::vec;

use pmcvm_protocol::frame::{HEADER, Inbox, MAX_PAYLOAD};
use pmcvm_protocol::message::{INPUT_WINDOW, OUTPUT_WINDOW, Stream, ToGuest, ToHost};

use crate::channel::Channel;
use crate::child::{self, Child};
use crate::failure::{Context, Result};
use crate::sys::{self, Errno, Fd, POLLIN, POLLOUT};

const CONTROL_D: u8 = 4;
/// More than a stream holds. A process that the command has left behind may write for ever.
const MOST_OUTPUT_AFTER_END: usize = 4 << 20;

/// A keeper's connection to the command's caller.
pub struct Link<'a> {
    pub number: u32,
    /// From the init.
    pub messages: Fd,
    pub inbox: Inbox,
    pub channel: &'a mut Channel,
}

impl Link<'_> {
    pub fn send(&mut self, message: ToHost) -> Result {
        self.channel.send(self.number, message)
    }

    /// Returns false if the caller leaves before a message `is_awaited`.
    pub fn wait_for(&mut self, mut is_awaited: impl FnMut(ToGuest) -> bool) -> Result<bool> {
        loop {
            while let Some(message) = self.inbox.take()? {
                if is_awaited(message) {
                    return Ok(true);
                }
            }
            if !self.read()? {
                return Ok(false);
            }
        }
    }

    /// Returns false if the caller has left.
    fn read(&mut self) -> Result<bool> {
        let count = self.inbox.fill(|space| self.messages.read(space));
        Ok(count.context("read", c"the host's messages")? > 0)
    }
}

/// Input on its way to the command.
struct Input {
    sink: Option<Fd>,
    pending: VecDeque<u8>,
    ended: bool,
}

impl Input {
    /// Passes on what the command will take, and returns how much that was.
    fn deliver(&mut self) -> usize {
        let (data, _) = self.pending.as_slices();
        let sink = self.sink.as_ref().filter(|_| !data.is_empty());
        let taken = match sink.map(|sink| sink.write(data)) {
            Some(Ok(count)) => count,
            None | Some(Err(Errno::AGAIN)) => 0,
            Some(Err(_)) => {
                self.sink = None;
                0
            }
        };
        self.pending.drain(..taken);
        if self.ended && self.pending.is_empty() {
            self.sink = None;
        }
        taken
    }
}

/// Runs until the command has ended and all its output is on its way. Returns its status, or `None`
/// if the caller leaves while it runs.
pub fn relay(link: &mut Link, child: Child, is_last: bool) -> Result<Option<u8>> {
    let deaths = Fd::for_signal(sys::SIGCHLD).context("watch", c"the command")?;
    let mut input = Input {
        sink: child.input,
        pending: VecDeque::with_capacity(INPUT_WINDOW),
        ended: false,
    };
    let (mut outputs, mut buffer) = ([child.output, child.error], vec![0; MAX_PAYLOAD]);
    let (mut status, mut input_taken) = (None, 0);
    let (mut in_flight, mut after_end) = (0usize, 0);

    loop {
        while let Some(message) = link.inbox.take()? {
            match message {
                ToGuest::Input(data) => input.pending.extend(data),
                ToGuest::InputEnded if child.input_is_terminal => {
                    input.pending.push_back(CONTROL_D)
                }
                ToGuest::InputEnded => input.ended = true,
                ToGuest::OutputTaken(count) => in_flight = in_flight.saturating_sub(count),
                ToGuest::Signal(number) => sys::signal_group(child.id, number),
                ToGuest::Close(stream) => outputs[stream as usize] = None,
                ToGuest::Resize(size) => {
                    _ = child.terminal.as_ref().map(|it| child::resize(it, &size))
                }
                ToGuest::Describe(_) | ToGuest::Go => {}
            }
        }
        input_taken += input.deliver();
        if input_taken >= MAX_PAYLOAD {
            link.send(ToHost::InputTaken(core::mem::take(&mut input_taken)))?;
        }
        if status.is_some()
            && (matches!(outputs, [None, None]) || after_end > MOST_OUTPUT_AFTER_END)
        {
            return Ok(status);
        }

        // While the host takes no more, the command's output stays in its pipes and holds it back.
        let has_room = in_flight < OUTPUT_WINDOW;
        let is_draining = status.is_some() && has_room;
        let feeding = !input.pending.is_empty();
        let sources = [
            (outputs[0].as_ref().filter(|_| has_room), POLLIN),
            (outputs[1].as_ref().filter(|_| has_room), POLLIN),
            (Some(&link.messages), POLLIN),
            (Some(&deaths), POLLIN),
            (input.sink.as_ref().filter(|_| feeding), POLLOUT),
        ];
        let [output_ready, error_ready, message_ready, someone_ended, _] = match is_draining {
            true => [true, true, false, false, false],
            false => sys::poll(sources, None).context("wait for", c"the command")?,
        };

        for (stream, ready) in [(Stream::Output, output_ready), (Stream::Error, error_ready)] {
            let source = &mut outputs[stream as usize];
            match source
                .as_ref()
                .filter(|_| ready)
                .map(|it| it.read(&mut buffer))
            {
                Some(Ok(count @ 1..)) => {
                    link.send(ToHost::Data(stream, &buffer[..count]))?;
                    in_flight += HEADER + count;
                    after_end += if is_draining { count } else { 0 };
                }
                None => {}
                Some(Err(Errno::AGAIN)) if !is_draining => {}
                // A pipe ends with 0, a terminal with an error.
                Some(_) => *source = None,
            }
        }
        if message_ready && !link.read()? {
            return Ok(status);
        }
        if someone_ended {
            _ = deaths.read(&mut buffer);
            while let Ok(Some((id, ended))) = sys::reap() {
                status = status.or((id == child.id).then_some(ended));
            }
            if status.is_some() && is_last {
                sys::signal_all_others(sys::SIGKILL);
                while sys::wait_for_a_child() {}
            }
        }
    }
}
