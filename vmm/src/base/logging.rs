//! Our own messages, on standard error.

use std::io::{IsTerminal, PipeWriter, Write};
use std::sync::{Mutex, OnceLock};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::base::lock;
use crate::base::text::printable;

/// The target of a warning that is given once, and may hold for the rest of the VM's life.
pub const LASTING: &str = "pmcvm::lasting";

type Listener = Box<dyn Fn(&Record) + Send + Sync>;

static DIVERSION: Mutex<Option<PipeWriter>> = Mutex::new(None);
static LISTENER: OnceLock<Listener> = OnceLock::new();

struct StandardError;

impl Log for StandardError {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        // Libraries log what a guest does wrong, as often as it likes.
        let is_ours = ["pmcvm", "vpmc"]
            .iter()
            .any(|name| record.target().starts_with(name));
        if !is_ours && log::max_level() < Level::Debug {
            return;
        }
        if let Some(listener) = LISTENER.get() {
            listener(record);
        }
        let label = match record.level() {
            Level::Warn => "warning: ",
            Level::Debug | Level::Trace => "debug: ",
            Level::Error | Level::Info => "",
        };
        write(&format!(
            "pmcvm: {label}{}\n",
            printable(&record.args().to_string())
        ));
    }

    fn flush(&self) {}
}

/// Puts whole lines wherever messages go.
pub fn write(lines: &str) {
    let mut stderr = std::io::stderr().lock();
    if let Some(pipe) = &mut *lock(&DIVERSION)
        && pipe.write_all(lines.as_bytes()).is_ok()
    {
        return;
    }
    // The serial console may have put the terminal in raw mode.
    let line_end = if stderr.is_terminal() { "\r\n" } else { "\n" };
    // A failure to write here has nowhere to be reported.
    let _ = stderr.write_all(lines.replace('\n', line_end).as_bytes());
}

/// Sends messages to `pipe` in place of standard error, and returns the pipe that had them.
pub fn divert(pipe: Option<PipeWriter>) -> Option<PipeWriter> {
    std::mem::replace(&mut lock(&DIVERSION), pipe)
}

/// Gives `listener` each later message too. It must not log, and a process has only one.
pub fn listen(listener: impl Fn(&Record) + Send + Sync + 'static) {
    _ = LISTENER.set(Box::new(listener));
}

/// Installs the logger. `PMCVM_LOG` names the level, which is `info` by default.
pub fn init() {
    let level = std::env::var("PMCVM_LOG")
        .ok()
        .and_then(|name| name.parse().ok());
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Info));
    }
}
