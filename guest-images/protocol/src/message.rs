//! The messages on the guest's channel, which all its commands share.
//!
//! ```text
//! host                                      guest
//!                             <----    Ready
//! Open, Describe…             ---->    forks a keeper for the command
//!                             <----    Started
//! Go, Input…, Signal…         <--->    Data…
//!                             <----    Ended
//! Hangup                      ---->
//! ```
//!
//! Each command's input and output are held back by windows, and never by the channel. So one that
//! reads nothing still gets its signals, and one whose output nobody reads holds up no other.

use alloc::vec::Vec;
use core::ffi::CStr;

use crate::command::WindowSize;
use crate::frame::{Frame, Message, put};
use crate::wire::Wire;

/// The host may have sent this much input that the command has not taken.
pub const INPUT_WINDOW: usize = 256 * 1024;
/// The guest sends no output while this much, with its headers, has not been taken.
pub const OUTPUT_WINDOW: usize = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Output,
    Error,
}

/// For the init itself, which passes any other message to the command's keeper.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToInit<'a> {
    Open,
    /// The host's time of day, in nanoseconds. It comes before each [`Self::Open`].
    Time(u64),
    /// The caller has gone. A command that still runs is killed.
    Hangup,
    /// Comes before and after each series of [`Self::Changed`].
    DropNames,
    /// The host has changed the file at this path in the share with this tag.
    Changed(&'a CStr, &'a CStr),
    /// Ends every process, flushes all writes, and is answered with [`ToHost::Ended`].
    PowerOff,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToGuest<'a> {
    /// A piece of the encoded command. An empty one ends it.
    Describe(&'a [u8]),
    /// Whatever measures the command from outside is ready.
    Go,
    Input(&'a [u8]),
    InputEnded,
    OutputTaken(usize),
    Resize(WindowSize),
    /// For the command's process group.
    Signal(u8),
    /// Nobody reads this stream any more.
    Close(Stream),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToHost<'a> {
    /// The guest takes commands.
    Ready,
    Started,
    Data(Stream, &'a [u8]),
    InputTaken(usize),
    /// The guest's kernel killed a process for want of memory.
    OutOfMemory,
    /// The path of a file that was written, and is only in the guest's memory.
    Discarded(&'a [u8]),
    /// The path of a file that the host has changed, and of which the guest keeps its own version.
    Stale(&'a [u8]),
    /// The status as a shell reports it. All output has been sent, and all writes are on the host.
    Ended(u8),
    /// The VM's process adds the rest. This is one of its own messages, with the number of its level.
    Notice(u8, &'a [u8]),
    /// Says which write did not reach the host. It follows the end, like the next.
    Lost(&'a [u8]),
    /// The path of a file that was looked for, and that the host has but does not show.
    Hidden(&'a [u8]),
}

impl<'a> Message<'a> for ToInit<'a> {
    fn encode(&self, command: u32, out: &mut Vec<u8>) {
        let mut frame = |kind, parts: &[&[u8]]| put(out, command, kind, parts);
        match *self {
            Self::Open => frame(128, &[]),
            Self::Hangup => frame(129, &[]),
            Self::DropNames => frame(130, &[]),
            Self::Changed(tag, path) => frame(131, &[tag, path].map(CStr::to_bytes_with_nul)),
            Self::PowerOff => frame(132, &[]),
            Self::Time(nanoseconds) => frame(133, &[&nanoseconds.to_le_bytes()]),
        }
    }

    fn decode(Frame { kind, payload, .. }: Frame<'a>) -> Option<Self> {
        Some(match kind {
            128 => Self::Open,
            129 => Self::Hangup,
            130 => Self::DropNames,
            131 => {
                let tag = CStr::from_bytes_until_nul(payload).ok()?;
                let path = CStr::from_bytes_with_nul(&payload[tag.count_bytes() + 1..]);
                Self::Changed(tag, path.ok()?)
            }
            132 => Self::PowerOff,
            133 => Self::Time(Wire::take(&mut &*payload)?),
            _ => return None,
        })
    }
}

impl<'a> Message<'a> for ToGuest<'a> {
    fn encode(&self, command: u32, out: &mut Vec<u8>) {
        let mut frame = |kind, parts: &[&[u8]]| put(out, command, kind, parts);
        match *self {
            Self::Input(data) => frame(0, &[data]),
            Self::InputEnded => frame(1, &[]),
            Self::Resize(size) => {
                frame(2, &[&size.rows.to_le_bytes(), &size.columns.to_le_bytes()]);
            }
            Self::Signal(number) => frame(3, &[&[number]]),
            Self::Close(Stream::Output) => frame(4, &[]),
            Self::Close(Stream::Error) => frame(5, &[]),
            Self::Describe(piece) => frame(6, &[piece]),
            Self::Go => frame(7, &[]),
            Self::OutputTaken(count) => frame(8, &[&count.to_le_bytes()]),
        }
    }

    fn decode(frame: Frame<'a>) -> Option<Self> {
        let mut payload = frame.payload;
        Some(match frame.kind {
            0 => Self::Input(payload),
            1 => Self::InputEnded,
            2 => Self::Resize(Wire::take(&mut payload)?),
            3 => Self::Signal(Wire::take(&mut payload)?),
            4 => Self::Close(Stream::Output),
            5 => Self::Close(Stream::Error),
            6 => Self::Describe(payload),
            7 => Self::Go,
            8 => Self::OutputTaken(Wire::take(&mut payload)?),
            _ => return None,
        })
    }
}

impl<'a> Message<'a> for ToHost<'a> {
    fn encode(&self, command: u32, out: &mut Vec<u8>) {
        let mut frame = |kind, parts: &[&[u8]]| put(out, command, kind, parts);
        match *self {
            Self::Started => frame(0, &[]),
            Self::Data(Stream::Output, data) => frame(1, &[data]),
            Self::Data(Stream::Error, data) => frame(2, &[data]),
            Self::InputTaken(count) => frame(3, &[&count.to_le_bytes()]),
            Self::OutOfMemory => frame(4, &[]),
            Self::Discarded(path) => frame(5, &[path]),
            Self::Ended(status) => frame(6, &[&[status]]),
            Self::Ready => frame(7, &[]),
            Self::Stale(path) => frame(8, &[path]),
            Self::Notice(level, text) => frame(9, &[&[level], text]),
            Self::Lost(text) => frame(10, &[text]),
            Self::Hidden(path) => frame(11, &[path]),
        }
    }

    fn decode(frame: Frame<'a>) -> Option<Self> {
        let mut payload = frame.payload;
        Some(match frame.kind {
            0 => Self::Started,
            1 => Self::Data(Stream::Output, payload),
            2 => Self::Data(Stream::Error, payload),
            3 => Self::InputTaken(Wire::take(&mut payload)?),
            4 => Self::OutOfMemory,
            5 => Self::Discarded(payload),
            6 => Self::Ended(Wire::take(&mut payload)?),
            7 => Self::Ready,
            8 => Self::Stale(payload),
            9 => Self::Notice(Wire::take(&mut payload)?, payload),
            10 => Self::Lost(payload),
            11 => Self::Hidden(payload),
            _ => return None,
        })
    }
}

#[cfg(test)]
#[path = "message_test.rs"]
mod tests;
