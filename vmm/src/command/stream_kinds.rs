//! Gives the command the same kinds of standard stream as we have.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::sys::termios::{self, InputFlags, LocalFlags, OutputFlags, SpecialCharacterIndices};
use nix::unistd;
use pmcvm_protocol::command::{StreamKind, Terminal, WindowSize};

use super::streams::Streams;

/// The kernel's `struct termios` has fewer control characters than the C library's.
const KERNEL_CONTROL_CHARACTERS: usize = 19;
const NULL_DEVICE: u64 = libc::makedev(1, 3);
const CONTROL_D: u8 = 4;

pub struct Kinds {
    pub input: StreamKind,
    pub output: StreamKind,
    pub error: StreamKind,
    pub terminal: Option<Terminal>,
}

/// Our standard streams, unbuffered.
pub fn inherit() -> io::Result<(Kinds, Streams)> {
    let own = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from);
    let (input, output, error) = (own(&io::stdin())?, own(&io::stdout())?, own(&io::stderr())?);
    let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));

    // A job in the background would be stopped for reading its terminal.
    let in_background = unistd::tcgetpgrp(&input).is_ok_and(|owner| owner != unistd::getpgrp());
    let input_kind = if in_background {
        StreamKind::Null
    } else {
        kind(&input, StreamKind::Pipe)?
    };
    let output_kind = kind(&output, StreamKind::File)?;
    let error_kind =
        if identity(&output)? == identity(&error)? || output.is_terminal() && error.is_terminal() {
            StreamKind::SameAsOutput
        } else {
            kind(&error, StreamKind::Pipe)?
        };
    // In `pmcvm run -- app | less`, the terminal's modes are for `less` to set.
    let interactive = [input_kind, output_kind] == [StreamKind::Terminal; 2];
    let modes = [&output, &error, &input]
        .into_iter()
        .find_map(|stream| termios::tcgetattr(stream).ok());
    let kinds = Kinds {
        input: input_kind,
        output: output_kind,
        error: error_kind,
        terminal: modes.map(|modes| describe_terminal(modes, interactive)),
    };
    let input = (input_kind != StreamKind::Null).then_some(input);
    Ok((
        kinds,
        Streams {
            input,
            output,
            error,
        },
    ))
}

fn kind(stream: &File, otherwise: StreamKind) -> io::Result<StreamKind> {
    let metadata = stream.metadata()?;
    Ok(match metadata.file_type() {
        _ if stream.is_terminal() => StreamKind::Terminal,
        kind if kind.is_char_device() && metadata.rdev() == NULL_DEVICE => StreamKind::Null,
        kind if kind.is_fifo() => StreamKind::Pipe,
        _ => otherwise,
    })
}

fn describe_terminal(mut modes: termios::Termios, interactive: bool) -> Terminal {
    if !interactive {
        // The user's terminal stays as it is, and so does the echoing, editing and translating.
        modes.input_flags = InputFlags::empty();
        modes.output_flags = OutputFlags::empty();
        modes.local_flags = LocalFlags::ICANON;
        modes.control_chars[SpecialCharacterIndices::VEOF as usize] = CONTROL_D;
    }
    let modes = libc::termios::from(modes);
    let flags = [modes.c_iflag, modes.c_oflag, modes.c_cflag, modes.c_lflag].map(u32::to_le_bytes);
    let characters = &modes.c_cc[..KERNEL_CONTROL_CHARACTERS];
    Terminal {
        interactive,
        size: window_size().unwrap_or_default(),
        modes: [flags.as_flattened(), &[modes.c_line], characters].concat(),
    }
}

pub fn window_size() -> Option<WindowSize> {
    let (columns, rows) = terminal_size::terminal_size()?;
    let (rows, columns) = (rows.0, columns.0);
    Some(WindowSize { rows, columns })
}
