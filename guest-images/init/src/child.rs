//! Starts the command as its caller would have: same user, directory, limits and kinds of stream.

use alloc::format;
use alloc::vec::Vec;
use core::ffi::CStr;

use pmcvm_protocol::command::{Command, StreamKind, Terminal, WindowSize};

use crate::failure::{Context, Result};
use crate::sys::{self, Errno, Fd, O_NOCTTY, O_RDWR, Request};

pub const COULD_NOT_START: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

/// The running command, and the keeper's ends of its streams. None of them blocks.
pub struct Child {
    pub id: usize,
    pub input: Option<Fd>,
    pub input_is_terminal: bool,
    pub output: Option<Fd>,
    pub error: Option<Fd>,
    pub terminal: Option<Fd>,
}

/// The two ends of a stream. One that needs no relaying has only the command's.
struct Ends {
    ours: Option<Fd>,
    theirs: Fd,
}

pub fn spawn(command: &Command, output_file: Option<Fd>) -> Result<Child> {
    let terminal = command.terminal.as_ref().map(open_terminal).transpose();
    let terminal = terminal.context("open", c"a pseudo-terminal")?;
    let connect = |kind, is_input, file: Option<&Fd>| {
        let ends = match (kind, &terminal, file) {
            (StreamKind::Terminal, Some((ours, theirs)), _) => {
                (ours.duplicate()).and_then(|ours| relayed(ours, theirs.duplicate()?, command))
            }
            (StreamKind::File | StreamKind::SameAsOutput, _, Some(file)) => {
                file.duplicate().map(direct)
            }
            (StreamKind::Null, ..) => Fd::open(c"/dev/null", O_RDWR).map(direct),
            (StreamKind::Socket, ..) => {
                Fd::socket_pair().and_then(|(ours, theirs)| relayed(ours, theirs, command))
            }
            _ if is_input => Fd::pipe().and_then(|(theirs, ours)| relayed(ours, theirs, command)),
            _ => Fd::pipe().and_then(|(ours, theirs)| relayed(ours, theirs, command)),
        };
        ends.context("create", c"the command's streams")
    };
    let input = connect(command.input, true, None)?;
    let output = connect(command.output, false, output_file.as_ref())?;
    let error = connect(command.error, false, Some(&output.theirs))?;

    let id = sys::fork().context("start", c"the command")?;
    if id == 0 {
        let streams = [&input.theirs, &output.theirs, &error.theirs];
        let interactive = command.terminal.as_ref().is_some_and(|it| it.interactive);
        let controlling = interactive.then_some(&input.theirs);
        if let Err(failure) = inherit(command, streams, controlling) {
            sys::print_error(&format!("pmcvm: {}\n", failure.0));
            sys::exit(COULD_NOT_START);
        }
        sys::exit(execute(command));
    }
    Ok(Child {
        id,
        input: input.ours,
        input_is_terminal: command.input == StreamKind::Terminal,
        output: output.ours,
        error: error.ours,
        terminal: terminal.map(|(ours, _)| ours),
    })
}

pub fn resize(terminal: &Fd, size: &WindowSize) -> sys::Result {
    let size = [size.rows.to_le_bytes(), size.columns.to_le_bytes()];
    terminal.control(Request::SetWindowSize, size.as_flattened())
}

fn open_terminal(wanted: &Terminal) -> sys::Result<(Fd, Fd)> {
    let ours = Fd::open(c"/dev/ptmx", O_RDWR | O_NOCTTY)?;
    ours.control(Request::LockTerminalPeer, &[0])?;
    let theirs = ours.terminal_peer()?;
    theirs.control(Request::SetTerminalModes, &wanted.modes)?;
    resize(&ours, &wanted.size)?;
    Ok((ours, theirs))
}

fn direct(theirs: Fd) -> Ends {
    Ends { ours: None, theirs }
}

fn relayed(ours: Fd, theirs: Fd, command: &Command) -> sys::Result<Ends> {
    ours.control(Request::SetNonBlocking, &[1])?;
    // Opening /dev/stdout checks the permissions again.
    theirs.set_owner(command.user, command.group)?;
    Ok(Ends {
        ours: Some(ours),
        theirs,
    })
}

fn inherit(command: &Command, streams: [&Fd; 3], controlling: Option<&Fd>) -> Result {
    for (number, stream) in streams.into_iter().enumerate() {
        stream.install_as(number).context("connect", c"a stream")?;
    }
    sys::block_signals(false);
    sys::start_session().context("start", c"a session")?;
    if let Some(terminal) = controlling {
        let taken = terminal.control(Request::TakeTerminal, &[]);
        taken.context("take", c"the terminal")?;
    }
    for limit in &command.limits {
        // A kernel without /proc/sys keeps its own bound on open files.
        _ = sys::set_limit(limit.resource, limit.soft, limit.hard);
    }
    sys::set_umask(command.umask);
    sys::change_directory(&command.directory).context("enter", &command.directory)?;
    sys::become_user(command.user, command.group, &command.other_groups)
        .context("become", c"the command's user")
}

/// Looks for the program as a shell does. Returns the status for one that could not be started.
fn execute(command: &Command) -> u8 {
    let [arguments, environment] = [&command.arguments, &command.environment]
        .map(|list| list.iter().map(AsRef::as_ref).collect::<Vec<&CStr>>());
    let name = arguments[0].to_bytes();
    let attempt = |program: &CStr| match sys::execute(program, &arguments, &environment) {
        Errno::NOT_A_PROGRAM if is_text(program) => {
            let script = [&[c"/bin/sh", program], &arguments[1..]].concat();
            sys::execute(c"/bin/sh", &script, &environment)
        }
        cause => cause,
    };

    let shown = arguments[0]
        .to_string_lossy()
        .replace(char::is_control, "?");
    let cause = if name.is_empty() || name.contains(&b'/') {
        attempt(arguments[0])
    } else {
        let path = environment
            .iter()
            .find_map(|entry| entry.to_bytes().strip_prefix(b"PATH="));
        let mut refusal = None;
        for directory in path.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':') {
            let separator: &[u8] = if directory.is_empty() { b"" } else { b"/" };
            let program = sys::join(&[directory, separator, name]);
            // A directory that the user cannot search does not make the command unexecutable.
            if Fd::open(&program, sys::O_PATH).is_ok() {
                refusal = refusal.or(Some(attempt(&program)));
            }
        }
        let Some(cause) = refusal else {
            sys::print_error(&format!("pmcvm: {shown}: command not found\n"));
            return NOT_FOUND;
        };
        cause
    };
    sys::print_error(&format!("pmcvm: {shown}: {cause}\n"));
    match cause {
        Errno::NOT_FOUND | Errno::NOT_A_DIRECTORY => NOT_FOUND,
        _ => NOT_EXECUTABLE,
    }
}

/// A script with no `#!` line, as opposed to a program for another processor.
fn is_text(path: &CStr) -> bool {
    let mut start = [0; 80];
    let count = Fd::open(path, sys::O_RDONLY).and_then(|file| file.read(&mut start));
    count.is_ok_and(|count| !start[..count].contains(&0))
}
