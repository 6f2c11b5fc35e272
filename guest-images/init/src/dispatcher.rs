//! The init's work once the guest is set up: it gives each command a keeper, passes the host's
//! messages on, and at last ends every process.

use alloc::vec::Vec;
use core::convert::Infallible;
use core::time::Duration;

use pmcvm_protocol::frame::{Frame, Inbox, MAX_FRAME, Message, NO_COMMAND};
use pmcvm_protocol::message::{INPUT_WINDOW, ToHost, ToInit};

use crate::channel::{Channel, PORT};
use crate::failure::{Context, Failure, Result};
use crate::host_files::Files;
use crate::refresh::StaleFiles;
use crate::sys::{self, Clock, Errno, Fd, POLLIN};
use crate::{keeper, refresh, writes};

/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

struct Dispatcher {
    channel: Channel,
    files: Files,
    keepers: Vec<Keeper>,
    frame: Vec<u8>,
    stale_files: StaleFiles,
    phase: Phase,
}

struct Keeper {
    command: u32,
    process: usize,
    /// Closing it tells the keeper that the caller has gone.
    pipe: Fd,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    TerminatingUntil(Duration),
    Killing,
    Off,
}

pub fn serve(channel: Channel, files: Files) -> Result<Infallible> {
    // Keepers inherit this, and so outlive the signals that are meant for commands.
    sys::block_signals(true);
    let deaths = Fd::for_signal(sys::SIGCHLD).context("watch", c"the commands")?;
    let mut inbox = Inbox::default();
    let mut dispatcher = Dispatcher {
        channel,
        files,
        keepers: Vec::new(),
        frame: Vec::with_capacity(MAX_FRAME),
        stale_files: StaleFiles::default(),
        phase: Phase::Serving,
    };
    loop {
        let sources = [&dispatcher.channel.port, &deaths].map(|it| (Some(it), POLLIN));
        let [has_messages, has_deaths] =
            sys::poll(sources, dispatcher.time_left()).context("wait for", PORT)?;
        if has_messages {
            dispatcher.read_messages(&mut inbox)?;
        }
        if has_deaths {
            _ = deaths.read(&mut [0; 128]);
        }
        if has_deaths || dispatcher.phase != Phase::Serving {
            dispatcher.reap()?;
        }
    }
}

impl Dispatcher {
    fn read_messages(&mut self, inbox: &mut Inbox) -> Result {
        // The port gives one page at a time.
        for _ in 0..64 {
            match inbox.fill(|space| self.channel.port.read(space)) {
                Err(Errno::AGAIN) => break,
                read => read.context("read from", PORT)?,
            };
            while let Some(frame) = inbox.take()? {
                self.dispatch(frame)?;
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, frame: Frame) -> Result {
        let command = frame.command;
        match ToInit::decode(frame) {
            Some(ToInit::Open) => {
                if let Err(failure) = self.open(command) {
                    self.channel.refuse(command, &failure)?;
                }
            }
            Some(ToInit::Time(nanoseconds)) => {
                refresh::catch_up_with_clock(Duration::from_nanos(nanoseconds))
            }
            Some(ToInit::Hangup) => self.keepers.retain(|it| it.command != command),
            Some(ToInit::DropNames) => refresh::drop_names(&self.files),
            // No later command starts before this is done.
            Some(ToInit::Changed(tag, path)) => self.stale_files.catch_up(&self.files, tag, path),
            Some(ToInit::PowerOff) if self.phase == Phase::Serving => {
                sys::signal_all_others(sys::SIGTERM);
                sys::signal_all_others(sys::SIGCONT);
                self.phase = Phase::TerminatingUntil(sys::now(Clock::Monotonic) + GRACE);
            }
            Some(ToInit::PowerOff) => {}
            None => {
                if let Some(keeper) = self.keepers.iter().find(|it| it.command == command) {
                    self.frame.clear();
                    frame.encode(command, &mut self.frame);
                    // It may have ended.
                    _ = keeper.pipe.write(&self.frame);
                }
            }
        }
        Ok(())
    }

    fn open(&mut self, command: u32) -> Result {
        if self.phase != Phase::Serving {
            return Err(Failure("the VM is shutting down".into()));
        }
        (self.stale_files).name_each(&self.files, |path| {
            _ = self.channel.send(command, ToHost::Stale(path));
        });
        let (messages, pipe) = Fd::pipe().context("start", c"another command")?;
        // A keeper that is held up must not hold up the init.
        _ = pipe.set_pipe_size(2 * INPUT_WINDOW);
        let process = sys::fork().context("start", c"another command")?;
        if process == 0 {
            drop(pipe);
            self.keepers.clear();
            if let Err(failure) = keeper::keep(command, messages, &mut self.channel, &self.files) {
                _ = self.channel.refuse(command, &failure);
            }
            sys::exit(0);
        }
        self.keepers.push(Keeper {
            command,
            process,
            pipe,
        });
        Ok(())
    }

    fn time_left(&self) -> Option<Duration> {
        match self.phase {
            Phase::TerminatingUntil(end) => Some(end.saturating_sub(sys::now(Clock::Monotonic))),
            _ => None,
        }
    }

    fn reap(&mut self) -> Result {
        if self.time_left() == Some(Duration::ZERO) {
            sys::signal_all_others(sys::SIGKILL);
            self.phase = Phase::Killing;
        }
        loop {
            match sys::reap() {
                // A keeper that was killed has not spoken.
                Ok(Some((process, status @ 1..))) => {
                    if let Some(keeper) = self.keepers.iter().find(|it| it.process == process) {
                        writes::flush_all();
                        self.channel.send(keeper.command, ToHost::Ended(status))?;
                    }
                }
                Ok(Some((process, 0))) => self.keepers.retain(|it| it.process != process),
                Err(Errno::NO_CHILD) if !matches!(self.phase, Phase::Serving | Phase::Off) => {
                    self.phase = Phase::Off;
                    writes::flush_all();
                    return self.channel.send(NO_COMMAND, ToHost::Ended(0));
                }
                _ => return Ok(()),
            }
        }
    }
}
