//! What the guest's pseudo-terminal copies from the user's terminal.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::termios::{self, OutputFlags};
use nix::unistd;
use pmcvm_protocol::job::{Terminal, WindowSize};

/// The kernel's `struct termios` has fewer control characters than the C library's.
const KERNEL_CONTROL_CHARACTERS: usize = 19;

/// A job in the background would be stopped for reading its terminal.
pub fn input_is_out_of_reach() -> bool {
    unistd::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != unistd::getpgrp())
}

/// The command gets the keyboard only if it also has the screen. In `pmcvm run -- app | less`, the
/// terminal's modes are for `less` to set.
pub fn describe() -> Option<Terminal> {
    let (output, error) = (io::stdout().is_terminal(), io::stderr().is_terminal());
    let input = output && io::stdin().is_terminal() && !input_is_out_of_reach();
    let mut modes = on_screen(|screen| termios::tcgetattr(screen).ok())?;
    if !input {
        // The user's terminal stays as it is, and so still does this itself.
        modes.output_flags.remove(OutputFlags::OPOST);
    }
    let modes = libc::termios::from(modes);
    let flags = [modes.c_iflag, modes.c_oflag, modes.c_cflag, modes.c_lflag].map(u32::to_le_bytes);
    let characters = &modes.c_cc[..KERNEL_CONTROL_CHARACTERS];
    Some(Terminal {
        input,
        output,
        error,
        size: size().unwrap_or_default(),
        modes: [flags.as_flattened(), &[modes.c_line], characters].concat(),
    })
}

pub fn size() -> Option<WindowSize> {
    let (columns, rows) = on_screen(|screen| terminal_size::terminal_size_of(screen))?;
    let (rows, columns) = (rows.0, columns.0);
    Some(WindowSize { rows, columns })
}

fn on_screen<T>(ask: impl Fn(BorrowedFd) -> Option<T>) -> Option<T> {
    ask(io::stdout().as_fd()).or_else(|| ask(io::stderr().as_fd()))
}
