//! Messages on a stream of bytes. Each has a kind, a 16-bit length, a command's number and a payload.

use alloc::vec;
use alloc::vec::Vec;

pub const HEADER: usize = 7;
/// The most that Linux passes to a virtio port in one write. It takes that whole or not at all, so
/// several processes can share the port.
pub const MAX_FRAME: usize = 32 * 1024;
pub const MAX_PAYLOAD: usize = MAX_FRAME - HEADER;
/// The number in a message that is about the whole guest, or on a stream that has one command only.
pub const NO_COMMAND: u32 = 0;

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub command: u32,
    pub(crate) kind: u8,
    pub(crate) payload: &'a [u8],
}

pub trait Message<'a>: Sized {
    /// Appends the frame. A payload is at most [`MAX_PAYLOAD`] bytes.
    fn encode(&self, command: u32, out: &mut Vec<u8>);
    fn decode(frame: Frame<'a>) -> Option<Self>;
}

/// Appends a frame whose payload is these parts.
pub(crate) fn put(out: &mut Vec<u8>, command: u32, kind: u8, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    assert!(length <= MAX_PAYLOAD);
    out.push(kind);
    out.extend_from_slice(&length.to_le_bytes()[..2]);
    out.extend_from_slice(&command.to_le_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// To pass a message on unread.
impl<'a> Message<'a> for Frame<'a> {
    fn encode(&self, command: u32, out: &mut Vec<u8>) {
        put(out, command, self.kind, &[self.payload]);
    }

    fn decode(frame: Frame<'a>) -> Option<Self> {
        Some(frame)
    }
}

/// The bytes on the channel are not a message.
#[derive(Debug, PartialEq)]
pub struct Garbled;

/// Turns a stream of bytes, however it is cut up, back into messages.
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            buffer: vec![0; 3 * MAX_FRAME],
            start: 0,
            end: 0,
        }
    }
}

impl Inbox {
    /// Lets `read` add bytes, and returns its count. Take all whole messages first.
    pub fn fill<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.start == self.end || self.buffer.len() - self.end < MAX_FRAME {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let count = read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count)
    }

    /// The next message, if all of it has arrived.
    pub fn take<'a, M: Message<'a>>(&'a mut self) -> Result<Option<M>, Garbled> {
        let Some((&[kind, low, high, ref command @ ..], rest)) =
            self.buffer[self.start..self.end].split_first_chunk::<HEADER>()
        else {
            return Ok(None);
        };
        let length = usize::from(u16::from_le_bytes([low, high]));
        if length > MAX_PAYLOAD {
            return Err(Garbled);
        }
        let Some(payload) = rest.get(..length) else {
            return Ok(None);
        };
        self.start += HEADER + length;
        let frame = Frame {
            command: u32::from_le_bytes(*command),
            kind,
            payload,
        };
        M::decode(frame).map(Some).ok_or(Garbled)
    }
}
