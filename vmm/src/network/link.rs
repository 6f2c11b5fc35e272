//! Ethernet frames on the socket to passt, each after its length in 32 big-endian bits.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use super::handshake::Handshakes;
use super::{Filter, arp};

const PREFIX: usize = 4;
const FRAME_SIZES: std::ops::RangeInclusive<usize> = 14..=65_535;
/// Linux queues a write of up to this size whole, and a longer one in two parts. Debian 12's passt
/// waits only once for the rest of a frame, and after that would take the guest's data for frames
/// that we have not seen. So only a lone frame may make a longer write.
const LARGEST_BATCH: usize = 32 * 1024;
const READ_SIZE: usize = 256 * 1024;

fn prefix(size: usize) -> [u8; PREFIX] {
    u32::try_from(size).unwrap_or(u32::MAX).to_be_bytes()
}

/// For a socket that still blocks, because it is not yet in a [`Link`].
pub fn write_frame(mut socket: &UnixStream, frame: &[u8]) -> io::Result<()> {
    socket.write_all(&[&prefix(frame.len()), frame].concat())
}

/// Likewise.
pub fn skip_frame(mut socket: &UnixStream) -> io::Result<()> {
    let mut size = [0; PREFIX];
    socket.read_exact(&mut size)?;
    let mut frame = socket.take(u32::from_be_bytes(size).into());
    io::copy(&mut frame, &mut io::sink()).map(drop)
}

pub struct Link {
    socket: UnixStream,
    filter: Filter,
    outgoing: Buffer,
    incoming: Buffer,
    handshakes: Handshakes,
    /// The socket has had nothing more to read since [`Self::wake`].
    is_drained: bool,
}

struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    fn new(size: usize) -> Self {
        Self {
            bytes: vec![0; size],
            start: 0,
            end: 0,
        }
    }

    fn held(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// For the next frame.
    fn room(&mut self, size: usize) -> &mut [u8] {
        &mut self.bytes[self.end + PREFIX..][..size]
    }

    /// Adds the frame that is in the room.
    fn add(&mut self, size: usize) {
        self.bytes[self.end..][..PREFIX].copy_from_slice(&prefix(size));
        self.end += PREFIX + size;
    }
}

impl Link {
    pub fn new(socket: UnixStream, filter: Filter) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            filter,
            outgoing: Buffer::new(PREFIX + FRAME_SIZES.end()),
            incoming: Buffer::new(READ_SIZE),
            handshakes: Handshakes::default(),
            is_drained: false,
        })
    }

    /// A cable with nothing at its other end.
    pub fn unplugged() -> io::Result<Self> {
        Self::new(UnixStream::pair()?.0, Filter::new(&[], false))
    }

    /// Has `fill` write a frame of this size, unless it returns false for want of room. The filter
    /// judges that copy, which the guest cannot change.
    pub fn send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if !FRAME_SIZES.contains(&size) {
            return true;
        }
        let most = 2 * PREFIX + size + arp::REQUEST_SIZE;
        if self.outgoing.end + most > LARGEST_BATCH && !self.flush() {
            return false;
        }
        let frame = self.outgoing.room(size);
        fill(frame);
        if self.filter.admits(frame) {
            let request = self.handshakes.begin(frame);
            self.outgoing.add(size);
            if let Some(request) = request.filter(|_| most <= LARGEST_BATCH) {
                self.outgoing.room(request.len()).copy_from_slice(&request);
                self.outgoing.add(request.len());
            }
        }
        true
    }

    /// Returns whether all that was sent has left.
    pub fn flush(&mut self) -> bool {
        while self.is_congested() {
            match self.socket.write(self.outgoing.held()) {
                Ok(count) => self.outgoing.start += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                // passt has ended.
                Err(_) => break,
            }
        }
        (self.outgoing.start, self.outgoing.end) = (0, 0);
        true
    }

    pub fn is_congested(&self) -> bool {
        !self.outgoing.held().is_empty()
    }

    /// Call this when the socket may have become readable.
    pub fn wake(&mut self) {
        self.is_drained = false;
    }

    /// Offers `take` the next frame, which stays if it returns false. Returns whether one was taken.
    pub fn receive<E>(&mut self, take: impl FnOnce(&[u8]) -> Result<bool, E>) -> Result<bool, E> {
        let Some(size) = self.next_size() else {
            return Ok(false);
        };
        let frame = &self.incoming.held()[PREFIX..][..size];
        let is_taken = take(self.handshakes.finish(frame))?;
        if is_taken {
            self.filter.note_incoming(frame);
            self.incoming.start += PREFIX + size;
        }
        Ok(is_taken)
    }

    /// Reads until it has a whole frame.
    fn next_size(&mut self) -> Option<usize> {
        let incoming = &mut self.incoming;
        loop {
            if let Some((prefix, rest)) = incoming.held().split_first_chunk() {
                match u32::from_be_bytes(*prefix) as usize {
                    // passt has cut a frame short on a full socket. Its next write starts a new one.
                    size if !FRAME_SIZES.contains(&size) => incoming.start = incoming.end,
                    size if size <= rest.len() => return Some(size),
                    _ => {}
                }
            }
            if self.is_drained {
                return None;
            }
            incoming.bytes.copy_within(incoming.start..incoming.end, 0);
            (incoming.start, incoming.end) = (0, incoming.end - incoming.start);
            incoming.end += self
                .socket
                .read(&mut incoming.bytes[incoming.end..])
                .unwrap_or(0);
            self.is_drained = incoming.end < READ_SIZE;
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
