//! A host directory as a guest may use it.
//!
//! fuse-backend-rs decodes the requests. Each is then one or two system calls, on a descriptor and
//! at most one name, that never follow a symbolic link.
//!
//! | The guest tries | What stops it |
//! |---|---|
//! | Any change to a read-only share | [`Share::check_writable`]; requests not listed in `requests.rs` are not served |
//! | `..`, or a name with a slash | [`check_name`] |
//! | The host's `/proc`, `/sys`, `/dev` or `/run` | [`Private`] |
//! | Another user's identity | Requests run as the VMM's user, whoever they claim to be from |
//! | A device, a pipe or a socket of the host | Only files and directories are opened, and no device node is made |

mod attributes;
mod changes;
mod creation;
mod files;
mod handles;
mod listing;
mod nodes;
mod private;
mod reader;
mod requests;

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use fuse_backend_rs::api::filesystem::Entry;
use rustix::fs::{CWD, OFlags, openat};
use rustix::io::Errno;

use attributes::Attributes;
use handles::Handles;
use nodes::{Found, Nodes};
use private::Private;
pub use private::{PRIVATE_DIRECTORIES, RUN, View};
pub use reader::Reader;

pub use self::files::Files;
use crate::base::input::path_to;
use crate::base::lock;

/// Of lost writes and of hidden files, so many are kept for the user.
const MOST_NAMED: usize = 16;
const LONGEST_WAIT_FOR_REQUEST: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The guest may cache everything for good, as a layer under its overlay must not change.
    ReadOnly,
    /// Writes go through at once, and the host's own changes show within a second.
    ReadWrite,
}

pub struct Share {
    directory: PathBuf,
    access: Access,
    private: Private,
    /// The permissions that the process's umask takes from new files.
    umask: u32,
    state: Mutex<State>,
}

struct State {
    nodes: Nodes,
    handles: Handles,
    attributes: Attributes,
    report: Report,
}

/// What the guest's programs may not have learnt of.
#[derive(Clone, Default)]
pub struct Report {
    /// Files whose data the guest had been told was written, each with the cause.
    pub lost: BTreeSet<(PathBuf, String)>,
    /// What the guest looked for, and the host has but does not show.
    pub hidden: BTreeSet<PathBuf>,
}

impl Share {
    /// It holds about this many `descriptors`, besides those of open files.
    pub fn new(directory: &Path, access: Access, descriptors: usize) -> Result<Self> {
        Self::hiding(
            directory,
            access,
            descriptors,
            Private::new(&PRIVATE_DIRECTORIES),
        )
    }

    /// The parts of `/run` that are in `view`, read-only.
    pub fn of_run(view: View, descriptors: usize) -> Result<Self> {
        Self::hiding(
            Path::new(RUN),
            Access::ReadOnly,
            descriptors,
            Private::outside(view),
        )
    }

    fn hiding(
        directory: &Path,
        access: Access,
        descriptors: usize,
        private: Private,
    ) -> Result<Self> {
        let context = || format!("cannot share {}", directory.display());
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root =
            openat(CWD, directory, flags, rustix::fs::Mode::empty()).map_err(io::Error::from);
        let root = root
            .and_then(|root| Found::new(root.into()))
            .with_context(context)?;
        ensure!(
            !private.contains(&root, || directory.into()),
            "{}: it belongs to the host's kernel or services",
            context()
        );
        Ok(Self {
            directory: directory.into(),
            access,
            private,
            umask: crate::base::umask(),
            state: Mutex::new(State {
                attributes: Attributes::new(&root, access)?,
                nodes: Nodes::new(root, access, descriptors),
                handles: Handles::default(),
                report: Report::default(),
            }),
        })
    }

    /// Gives what has happened since the last call. Open files are flushed as `close` would.
    pub fn take_report(&self) -> Report {
        // A request that waits for a dead file server must not keep the process from ending.
        let give_up = Instant::now() + LONGEST_WAIT_FOR_REQUEST;
        while matches!(self.state.try_lock(), Err(TryLockError::WouldBlock)) {
            if Instant::now() > give_up {
                let cause = "the host's file system does not answer".to_owned();
                let lost =
                    (self.access == Access::ReadWrite).then(|| (self.directory.clone(), cause));
                return Report {
                    lost: lost.into_iter().collect(),
                    ..Report::default()
                };
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let state = &mut *self.state();
        for (inode, error) in state.handles.flush_all() {
            self.note_loss(state, inode, &error);
        }
        std::mem::take(&mut state.report)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn check_writable(&self) -> io::Result<()> {
        match self.access {
            Access::ReadOnly => Err(Errno::ROFS.into()),
            Access::ReadWrite => Ok(()),
        }
    }

    fn timeout(&self) -> Duration {
        match self.access {
            Access::ReadOnly => Duration::from_secs(365 * 24 * 3600),
            Access::ReadWrite => Duration::from_secs(1),
        }
    }

    fn note_loss(&self, state: &mut State, inode: u64, error: &io::Error) {
        if state.report.lost.len() < MOST_NAMED {
            let path = self.directory.join(state.nodes.path(inode));
            state.report.lost.insert((path, error.to_string()));
        }
    }

    fn path_of(&self, state: &State, parent: u64, name: &CStr) -> PathBuf {
        (self.directory.join(state.nodes.path(parent))).join(OsStr::from_bytes(name.to_bytes()))
    }

    fn is_private(&self, state: &State, found: &Found, parent: u64, name: &CStr) -> bool {
        self.private
            .contains(found, || self.path_of(state, parent, name))
    }

    /// Lets the guest learn of what has this name, unless it is private.
    fn look_up(&self, state: &mut State, parent: u64, name: &CStr) -> io::Result<Entry> {
        let found = Found::mounted(&*state.nodes.file(parent)?, name)?;
        if self.is_private(state, &found, parent, name) {
            if state.report.hidden.len() < 4 * MOST_NAMED {
                let path = self.path_of(state, parent, name);
                state.report.hidden.insert(path);
            }
            return Err(Errno::NOENT.into());
        }
        Ok(self.admit(state, found, parent, name))
    }

    fn admit(&self, state: &mut State, found: Found, parent: u64, name: &CStr) -> Entry {
        Entry {
            attr: state.attributes.of(&found.file, &found.status),
            inode: state.nodes.add(found, parent, name),
            attr_timeout: self.timeout(),
            entry_timeout: self.timeout(),
            ..Entry::default()
        }
    }
}

/// Opens the very file that `node` stands for, whatever has become of its name.
fn reopen(node: &File, flags: OFlags) -> io::Result<File> {
    Ok(openat(
        CWD,
        path_to(node),
        flags | OFlags::CLOEXEC,
        rustix::fs::Mode::empty(),
    )?
    .into())
}

/// Only the name of an entry in a directory will do. Linux resolves `.` and `..` by itself.
fn check_name(name: &CStr) -> io::Result<()> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(Errno::INVAL.into()),
        name if name.contains(&b'/') => Err(Errno::INVAL.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
#[path = "share_test.rs"]
mod tests;
