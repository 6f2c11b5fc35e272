//! A command, with what it inherits from its caller.

use alloc::ffi::CString;
use alloc::vec::Vec;

use crate::wire::{Wire, wire_struct};

wire_struct! {
    Command {
        arguments: Vec<CString>,
        environment: Vec<CString>,
        directory: CString,
        user: u32,
        group: u32,
        other_groups: Vec<u32>,
        umask: u32,
        limits: Vec<Limit>,
        /// Folders in which a file that does not reach the host is not worth a warning.
        unreported: Vec<CString>,
        input: StreamKind,
        output: StreamKind,
        error: StreamKind,
        terminal: Option<Terminal>,
        /// The VM ends with it, so every other process is killed and all writes are flushed.
        is_last: bool,
    }
}

impl Command {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.put(&mut out);
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).filter(|command| !command.arguments.is_empty())
    }
}

/// What a standard stream is in the guest. Programs look: `perf record` writes its data to a standard
/// output that is a pipe, and `perf report` reads it from a standard input that is one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum StreamKind {
    #[default]
    Pipe,
    Terminal,
    Null,
    /// For the output only: a regular file, whose writes bypass the channel.
    File,
    /// For the error stream only, which so keeps its place in the output.
    SameAsOutput,
    Socket,
}

impl Wire for StreamKind {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let kinds = [
            Self::Pipe,
            Self::Terminal,
            Self::Null,
            Self::File,
            Self::SameAsOutput,
            Self::Socket,
        ];
        kinds.get(usize::from(u8::take(input)?)).copied()
    }
}

wire_struct! {
    /// The arguments of `setrlimit`.
    Limit {
        resource: u32,
        soft: u64,
        hard: u64,
    }
}

wire_struct! {
    Terminal {
        /// It gets the keys as they are typed, and is the command's controlling terminal.
        interactive: bool,
        size: WindowSize,
        /// The kernel's `struct termios`.
        modes: Vec<u8>,
    }
}

wire_struct! {
    #[derive(Copy)]
    WindowSize {
        rows: u16,
        columns: u16,
    }
}
