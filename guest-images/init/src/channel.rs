//! The virtio port that leads to the host. Only the init reads it, and every keeper writes to it.

use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;

use pmcvm_protocol::frame::{Garbled, MAX_FRAME, Message, NO_COMMAND};
use pmcvm_protocol::message::{Stream, ToHost};

use crate::child::COULD_NOT_START;
use crate::failure::{Context, Failure, Result};
use crate::sys::{self, Errno, Fd, POLLOUT};

/// Port 0 of virtio device 0: the host attaches the channel first.
pub const PORT: &CStr = c"/dev/vport0p0";
const PORT_WAIT_MILLISECONDS: u32 = 20_000;

pub struct Channel {
    pub port: Fd,
    frame: Vec<u8>,
}

impl Channel {
    pub fn open() -> Result<Self> {
        // The driver creates the port from a work queue, some time after it has loaded.
        // Its node comes first, and cannot be opened until the rest is there.
        let open = || Fd::open(PORT, sys::O_RDWR | sys::O_NONBLOCK);
        let mut port = open();
        for _ in 0..PORT_WAIT_MILLISECONDS {
            if port.is_ok() {
                break;
            }
            sys::sleep_a_millisecond();
            port = open();
        }
        let mut channel = Self {
            port: port.context("open the virtio-console port", PORT)?,
            frame: Vec::with_capacity(MAX_FRAME),
        };
        // This also waits for the host's end to be open, until when the port polls as hung up.
        ToHost::Ready.encode(NO_COMMAND, &mut channel.frame);
        while !channel.try_to_write()? {
            sys::sleep_a_millisecond();
        }
        Ok(channel)
    }

    /// The host always reads, so this does not wait for long.
    pub fn send(&mut self, command: u32, message: ToHost) -> Result {
        self.frame.clear();
        message.encode(command, &mut self.frame);
        while !self.try_to_write()? {
            sys::poll([(Some(&self.port), POLLOUT)], None).context("wait for", PORT)?;
        }
        Ok(())
    }

    /// Ends a command that could not be run.
    pub fn refuse(&mut self, command: u32, Failure(cause): &Failure) -> Result {
        let text = format!("pmcvm: {cause}\n");
        self.send(command, ToHost::Data(Stream::Error, text.as_bytes()))?;
        self.send(command, ToHost::Ended(COULD_NOT_START))
    }

    fn try_to_write(&self) -> Result<bool> {
        match self.port.write(&self.frame) {
            // Another process has taken the last place in the queue.
            Err(Errno::AGAIN) | Ok(0) => Ok(false),
            written => written.map(|_| true).context("write to", PORT),
        }
    }
}

impl From<Garbled> for Failure {
    fn from(_: Garbled) -> Self {
        Self(format!("garbled message on {PORT:?}"))
    }
}
