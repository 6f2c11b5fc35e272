//! A byte stream between a host socket and a guest's `/dev/vportNp0` (virtio 1.2, section 5.3).
//!
//! It is a console device with one port that is not a console, which keeps Linux's terminal layer and
//! its 16-byte writes out of the way.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
use virtio_queue::{Reader, Writer};

use super::{BrokenQueue, Description, Device, Queues};

const FEATURE_MULTIPORT: u64 = 1 << 1;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const CONTROL_RECEIVE: usize = 2;
const CONTROL_TRANSMIT: usize = 3;

const DEVICE_READY: u16 = 0;
const DEVICE_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;

const PIECE_SIZE: usize = 32 * 1024;

pub struct Channel {
    socket: UnixStream,
    /// Control events that wait for a buffer.
    announcements: VecDeque<u16>,
    /// How much of the first request in the transmit queue the socket has taken.
    transmitted: usize,
    is_congested: bool,
    buffer: Vec<u8>,
}

impl Channel {
    /// The device, and the host's end of the stream.
    pub fn new() -> io::Result<(Self, UnixStream)> {
        let (socket, other_end) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let channel = Self {
            socket,
            announcements: VecDeque::new(),
            transmitted: 0,
            is_congested: false,
            buffer: vec![0; PIECE_SIZE],
        };
        Ok((channel, other_end))
    }

    /// A control message is a 32-bit port, a 16-bit event and a 16-bit value.
    fn serve_control(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        let memory = queues.memory;
        queues.drain(CONTROL_TRANSMIT, |chain| {
            let answer = match Reader::new(memory, chain)?.read_obj::<[u16; 4]>() {
                Ok([_, _, DEVICE_READY, 1]) => Some(DEVICE_ADD),
                Ok([0, 0, PORT_READY, 1]) => Some(PORT_OPEN),
                _ => None,
            };
            let answer = answer.filter(|event| !self.announcements.contains(event));
            self.announcements.extend(answer);
            Ok(Some(0))
        })?;
        queues.drain(CONTROL_RECEIVE, |chain| {
            let Some(event) = self.announcements.pop_front() else {
                return Ok(None);
            };
            let mut message = Writer::new(memory, chain)?;
            (message.write_obj([0, 0, event, 1])).map_err(|_| BrokenQueue::Request)?;
            Ok(Some(message.bytes_written()))
        })
    }
}

impl Device for Channel {
    fn describe(&self) -> Description {
        let (no_window_size, ports) = (0u32, 1u32);
        Description {
            kind: VIRTIO_ID_CONSOLE,
            features: FEATURE_MULTIPORT,
            queue_count: 4,
            queue_size: 64,
            config: [no_window_size, ports].map(u32::to_le_bytes).concat(),
        }
    }

    fn serve(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        self.serve_control(queues)?;
        let memory = queues.memory;
        self.is_congested = false;
        queues.drain(TRANSMIT, |chain| {
            let mut data = Reader::new(memory, chain)?.split_at(self.transmitted)?;
            while let Ok(count @ 1..) = data.read(&mut self.buffer) {
                let mut piece = &self.buffer[..count];
                while !piece.is_empty() {
                    let taken = match self.socket.write(piece) {
                        Ok(taken) => taken,
                        Err(error) if error.kind() == ErrorKind::WouldBlock => {
                            self.is_congested = true;
                            return Ok(None);
                        }
                        // The host has stopped listening.
                        Err(_) => piece.len(),
                    };
                    self.transmitted += taken;
                    piece = &piece[taken..];
                }
            }
            self.transmitted = 0;
            Ok(Some(0))
        })?;
        queues.drain(RECEIVE, |chain| {
            let mut room = Writer::new(memory, chain)?;
            let piece = &mut self.buffer[..room.available_bytes().min(PIECE_SIZE)];
            let Ok(count @ 1..) = self.socket.read(piece) else {
                return Ok(None);
            };
            (room.write_all(&piece[..count])).map_err(|_| BrokenQueue::Request)?;
            Ok(Some(count))
        })
    }

    fn reset(&mut self) {
        self.announcements.clear();
        self.transmitted = 0;
    }

    fn backend(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn is_congested(&self) -> bool {
        self.is_congested
    }
}

#[cfg(test)]
#[path = "channel_test.rs"]
mod tests;
