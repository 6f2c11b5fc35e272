//! Directory listings.
//!
//! The server looks up each name that it lists, and stops at the first that fails, such as another
//! user's FUSE mount. An empty answer would tell the guest that the directory ends there. So when
//! the server has nothing to say, the directory is read here.

use std::ffi::CString;
use std::fs::File;
use std::io::Result;
use std::os::unix::fs::OpenOptionsExt;

use fuse_backend_rs::api::filesystem::{DirEntry, Entry, FileSystem};
use rustix::fs::{Dir, FileType};

use super::{AS_OURSELVES, Share, check_name};
use crate::devices::lock;

/// Bounds the buffer that the server allocates, and the descriptors that one listing opens.
const LARGEST_LISTING: u32 = 8192;

/// Gives 0 if the answer has no room for the entry.
type Add<'a> = &'a mut dyn FnMut(DirEntry) -> Result<usize>;

impl Share {
    pub(super) fn list(
        &self,
        inode: u64,
        handle: u64,
        size: u32,
        offset: u64,
        add: Add,
    ) -> Result<()> {
        self.hold(&[inode])?;
        let (size, mut is_empty) = (size.min(LARGEST_LISTING), true);
        let note = &mut |listed: DirEntry| {
            is_empty = false;
            add(listed)
        };
        let listed = (self.files).readdir(AS_OURSELVES, inode, handle, size, offset, note);
        match is_empty.then(|| self.open_directory(inode)).flatten() {
            Some(directory) => self.list_names(inode, directory, offset, add),
            None => listed,
        }
    }

    pub(super) fn list_with_attributes(
        &self,
        parent: u64,
        handle: u64,
        size: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> Result<usize>,
    ) -> Result<()> {
        self.hold(&[parent])?;
        let (size, mut is_empty) = (size.min(LARGEST_LISTING), true);
        let unless_private = &mut |listed: DirEntry, mut entry: Entry| {
            if self.is_private(&entry) {
                self.files.forget(AS_OURSELVES, entry.inode, 1);
                // Nothing added would mean that the listing is full.
                return Ok(1);
            }
            is_empty = false;
            let ino = entry.inode;
            entry.attr.st_ino = ino;
            let added = add(DirEntry { ino, ..listed }, entry)?;
            if added > 0 {
                lock(&self.nodes).add(&self.files, ino, parent, &CString::new(listed.name)?);
            }
            Ok(added)
        };
        let listed =
            (self.files).readdirplus(AS_OURSELVES, parent, handle, size, offset, unless_private);
        match is_empty.then(|| self.open_directory(parent)).flatten() {
            // An entry with inode 0 has no attributes, and takes no reference.
            Some(directory) => self.list_names(parent, directory, offset, &mut |listed| {
                add(listed, Entry::default())
            }),
            None => listed,
        }
    }

    fn open_directory(&self, inode: u64) -> Option<File> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_DIRECTORY);
        self.reopen(inode, |path| options.open(path)).ok()
    }

    fn list_names(&self, parent: u64, directory: File, offset: u64, add: Add) -> Result<()> {
        let mut directory = Dir::new(directory)?;
        directory.seek(offset.cast_signed())?;
        for found in directory {
            let found = found?;
            let name = found.file_name();
            if check_name(name).is_err() {
                continue;
            }
            let ino = match self.files.lookup(AS_OURSELVES, parent, name) {
                Ok(entry) => {
                    let is_private = self.is_private(&entry);
                    self.files.forget(AS_OURSELVES, entry.inode, 1);
                    if is_private {
                        continue;
                    }
                    entry.inode
                }
                Err(_) => found.ino(),
            };
            let listed = DirEntry {
                ino,
                offset: found.offset().cast_unsigned(),
                type_: match found.file_type() {
                    FileType::Unknown => libc::DT_UNKNOWN.into(),
                    known => known.as_raw_mode() >> libc::S_IFMT.trailing_zeros(),
                },
                name: name.to_bytes(),
            };
            if add(listed)? == 0 {
                break;
            }
        }
        Ok(())
    }
}
