//! A host directory as a guest may use it.
//!
//! fuse-backend-rs does the file operations, on descriptors and one name at a time, and never follows a
//! symbolic link. It trusts its client in other ways, so every request passes through [`Share`] first:
//!
//! | The guest tries | What stops it |
//! |---|---|
//! | Any change to a read-only share | [`Share::check_writable`]; requests not listed in `requests.rs` are not served |
//! | `..`, or a name with a slash | [`check_name`] |
//! | The host's `/proc`, `/sys`, `/dev` or `/run` | [`Private`] |
//! | Another user's identity | Requests run as the VMM's user, whoever they claim to be from |
//! | A device, a pipe or a socket of the host | Only files and directories are opened, and no device node is made |

mod creation;
mod listing;
mod nodes;
mod private;
mod requests;

use std::collections::HashSet;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use fuse_backend_rs::api::filesystem::{Context, Entry, FileSystem};
use fuse_backend_rs::passthrough::{CachePolicy, Config, PassthroughFs};
use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};

use nodes::Nodes;
pub use private::PRIVATE_DIRECTORIES;
use private::Private;

use crate::devices::lock;

/// The server switches to a request's user unless that is 0.
const AS_OURSELVES: &Context = &Context {
    uid: 0,
    gid: 0,
    pid: 0,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The guest may cache everything for good, as a layer under its overlay must not change.
    ReadOnly,
    /// Writes go through at once, and the host's own changes show within a second.
    ReadWrite,
}

pub struct Share {
    files: PassthroughFs,
    nodes: Mutex<Nodes>,
    access: Access,
    private: Private,
    /// The permissions that the process's umask takes from new files.
    umask: u32,
    /// The handles whose writes go to the end of the file.
    appending: Mutex<HashSet<u64>>,
}

impl Share {
    /// It holds about this many `descriptors`, besides those of open files.
    ///
    /// Clears the process's umask for a moment, so no other thread may be creating files.
    pub fn new(directory: &Path, access: Access, descriptors: usize) -> Result<Self> {
        Self::hiding(
            directory,
            access,
            descriptors,
            Private::new(&PRIVATE_DIRECTORIES),
        )
        .with_context(|| format!("cannot share {}", directory.display()))
    }

    fn hiding(
        directory: &Path,
        access: Access,
        descriptors: usize,
        private: Private,
    ) -> Result<Self> {
        let root = File::options()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_DIRECTORY)
            .open(directory)?;
        let identity = root.metadata().map(|it| (it.dev(), it.ino()))?;
        ensure!(
            !private.contains(identity, || directory.canonicalize())?,
            "it belongs to the host's kernel or services"
        );
        let (cache_policy, timeout) = match access {
            Access::ReadOnly => (CachePolicy::Always, Duration::from_secs(365 * 24 * 3600)),
            Access::ReadWrite => (CachePolicy::Auto, Duration::from_secs(1)),
        };
        let files = PassthroughFs::new(Config {
            // The server takes only UTF-8 here.
            root_dir: format!("/proc/self/fd/{}/.", root.as_raw_fd()),
            do_import: false,
            use_host_ino: true,
            cache_policy,
            entry_timeout: timeout,
            attr_timeout: timeout,
            ..Config::default()
        })?;
        static UMASK_IN_USE: Mutex<()> = Mutex::new(());
        let _alone = UMASK_IN_USE.lock();
        let process_umask = umask(Mode::empty());
        let imported = files.import();
        umask(process_umask);
        imported?;
        Ok(Self {
            files,
            nodes: Mutex::new(Nodes::new(descriptors)),
            access,
            private,
            umask: process_umask.bits(),
            appending: Mutex::default(),
        })
    }

    pub fn umask(&self) -> u32 {
        self.umask
    }

    fn check_writable(&self) -> io::Result<()> {
        match self.access {
            Access::ReadOnly => Err(Errno::EROFS.into()),
            Access::ReadWrite => Ok(()),
        }
    }

    /// For requests that add or remove the name.
    fn begin_change(&self, inodes: &[u64], name: &CStr) -> io::Result<()> {
        self.check_writable()?;
        check_name(name)?;
        self.hold(inodes)
    }

    /// Every request that names a file starts with this.
    fn hold(&self, inodes: &[u64]) -> io::Result<()> {
        lock(&self.nodes).hold(&self.files, inodes)
    }

    /// Lets the guest learn of a file that the server has just looked up, unless it is private.
    fn admit(&self, mut entry: Entry, parent: u64, name: &CStr) -> io::Result<Entry> {
        if self.is_private(&entry) {
            self.files.forget(AS_OURSELVES, entry.inode, 1);
            return Err(Errno::ENOENT.into());
        }
        lock(&self.nodes).add(&self.files, entry.inode, parent, name);
        // The guest sees one file system, so inode numbers must be unique across the host's.
        entry.attr.st_ino = entry.inode;
        Ok(entry)
    }

    fn is_private(&self, entry: &Entry) -> bool {
        let identity = (entry.attr.st_dev, entry.attr.st_ino);
        let path = || self.files.readlinkat_proc_file(entry.inode);
        self.private.contains(identity, path).unwrap_or(true)
    }

    /// A descriptor of our own for a file that the server holds, since it does not lend its own.
    ///
    /// Its path may lead elsewhere. A removed file's ends in " (deleted)", a name that the guest can
    /// give to a link, and another VM that shares the directory can change any path at any time.
    fn reopen(&self, inode: u64, open: impl Fn(&Path) -> io::Result<File>) -> io::Result<File> {
        let file = open(&self.files.readlinkat_proc_file(inode)?)?;
        let (wanted, _) = self.files.getattr(AS_OURSELVES, inode, None)?;
        let found = file.metadata()?;
        if (found.dev(), found.ino()) != (wanted.st_dev, wanted.st_ino) {
            return Err(Errno::ENOENT.into());
        }
        Ok(file)
    }
}

/// A descriptor for what has this path, even if that is a symbolic link.
fn open_itself(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
        .open(path)
}

/// Only the name of an entry in a directory will do. Linux resolves `.` and `..` by itself.
fn check_name(name: &CStr) -> io::Result<()> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(Errno::EINVAL.into()),
        name if name.contains(&b'/') => Err(Errno::EINVAL.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
#[path = "share_test.rs"]
mod tests;
