//! The monitor: a control socket through which commands reach a running VM.
//!
//! A connection carries one request and its replies, each a line of JSON. The command opens every
//! file and transport and passes the descriptors along, so the VM opens no path and starts no program.

mod client;
mod commands;
mod console;
mod directory;
mod outcome;
mod server;

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vpmc::FreezeMode;

pub use client::{Client, list};
pub use commands::{migrate, shut_down, snapshot};
pub use console::attach_console;
pub use directory::{Claim, Directory};
pub use outcome::{Outcome, Recorder, wait};
pub use server::Server;

use crate::base::Format;
use crate::migration::{Manifest, send};
use crate::profiler::protocol::About;

/// A VM may outlive the release that started it, so requests carry a version.
#[derive(Deserialize, Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Status,
    Manifest,
    Pause,
    Resume,
    Stop,
    /// Comes with the two files. With `stop`, the VM then waits paused for one more byte, which says
    /// that the snapshot has its name, and carries on if the connection ends instead.
    Snapshot {
        stop: bool,
    },
    /// Comes with a connected socket. Closing the connection calls it off.
    Migrate(send::Options),
    /// After the reply, the connection carries the queries of `profiler::protocol`.
    Watch,
    /// Comes with standard output, if that is a file. After the reply, the connection carries one
    /// command's messages, in this version of `pmcvm_protocol`.
    Exec {
        protocol: u32,
    },
    /// After the reply, the connection carries the serial port's bytes.
    Console {
        is_typed: bool,
    },
    /// Is answered as soon as the guest has been asked.
    Shutdown,
}

/// What a guest on the host's files can do besides.
pub trait Commands: Send + Sync {
    fn workspace(&self) -> Workspace;
    /// Returns when the caller has left.
    fn serve(&self, connection: &UnixStream, output: Option<File>) -> Result<()>;
    /// Call it before a paused guest runs again.
    fn note_resumption(&self);
    fn power_off(&self);
}

/// What a command's caller must know of its VM.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Workspace {
    /// The host's directory that is the guest's root, unless that is its own root.
    pub root: Option<OsString>,
    /// The `--rw` directories, by their real paths on the host.
    pub writable: Vec<OsString>,
    /// Who runs a command unless it says otherwise.
    pub user: Option<String>,
    /// Whether a command's output can be a regular file.
    pub has_outputs: bool,
}

impl Format for Request {
    const KIND: &str = "pmcvm-control";
    const VERSION: u32 = 1;
    const DESCRIPTION: &str = "a request from a pmcvm command";
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Status(Status),
    Manifest(Box<Manifest>),
    Saved {
        memory_bytes: u64,
    },
    Progress(send::Progress),
    #[serde(rename = "moved")]
    Migrated(send::Summary),
    Watching(Box<About>),
    Executing(Workspace),
    Failed {
        reason: String,
        incompatible: bool,
    },
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Status {
    pub name: String,
    pub state: State,
    pub pid: u32,
    pub vcpus: u8,
    pub memory_mib: u64,
    /// `None` when counters are off.
    pub freeze_mode: Option<FreezeMode>,
    /// Where its messages go, if not to the terminal that started it.
    pub log: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Paused,
    Saving,
    Migrating,
    #[serde(rename = "arriving")]
    Incoming,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}
