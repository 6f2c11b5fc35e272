//! New files and new names, where the server's own way will not do.

use std::ffi::CStr;
use std::io::Result;

use fuse_backend_rs::abi::fuse_abi::CreateIn;
use fuse_backend_rs::api::filesystem::{Entry, FileSystem, OpenOptions, SetattrValid};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;

use super::requests::HOST_FLAGS;
use super::{AS_OURSELVES, Share, open_itself};
use crate::input::path_to;

const EXCLUSIVE: u32 = libc::O_EXCL.cast_unsigned();

impl Share {
    pub(super) fn create_or_open(
        &self,
        parent: u64,
        name: &CStr,
        asked: CreateIn,
    ) -> Result<(Entry, Option<u64>, OpenOptions)> {
        // Exclusive, because a file that exists must be admitted before it is opened.
        let exclusive = CreateIn {
            flags: asked.flags & HOST_FLAGS | EXCLUSIVE,
            fuse_flags: 0,
            ..asked
        };
        match self.files.create(AS_OURSELVES, parent, name, exclusive) {
            Ok((entry, handle, options, _)) => {
                let entry = self.admit(
                    self.with_mode(entry, asked.mode & !asked.umask),
                    parent,
                    name,
                )?;
                self.note_opened(entry.inode, handle, asked.flags);
                Ok((entry, handle, options))
            }
            Err(error)
                if error.raw_os_error() == Some(libc::EEXIST) && asked.flags & EXCLUSIVE == 0 =>
            {
                let entry = self.lookup(AS_OURSELVES, parent, name)?;
                let (handle, options, _) = self
                    .open(AS_OURSELVES, entry.inode, asked.flags, 0)
                    .inspect_err(|_| self.forget(AS_OURSELVES, entry.inode, 1))?;
                Ok((entry, handle, options))
            }
            Err(error) => Err(error),
        }
    }

    /// Gives a new file the permissions that the guest's umask left it, whatever ours is.
    pub(super) fn with_mode(&self, mut entry: Entry, mode: u32) -> Entry {
        if mode & self.umask != 0 {
            let mut wanted = entry.attr;
            wanted.st_mode |= mode & self.umask;
            let change = SetattrValid::MODE;
            // Some file systems have no permissions to set.
            if let Ok((attr, _)) =
                (self.files).setattr(AS_OURSELVES, entry.inode, wanted, None, change)
            {
                entry.attr = attr;
            }
        }
        entry
    }

    /// The server links straight from a descriptor, which needs a privilege before Linux 6.10.
    pub(super) fn make_link(&self, inode: u64, parent: u64, name: &CStr) -> Result<()> {
        let file = self.reopen(inode, open_itself)?;
        let directory = self.reopen(parent, open_itself)?;
        // This follows the link in /proc, and stops there even if the file is a symbolic link.
        let follow = AtFlags::AT_SYMLINK_FOLLOW;
        Ok(linkat(AT_FDCWD, &path_to(&file), directory, name, follow)?)
    }
}
