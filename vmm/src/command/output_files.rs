//! A share with a file for each command, whose writes go to its caller's standard output.
//!
//! It serves an output that is redirected to a file. A pipe in its place would change what programs
//! do, and a socket cannot be opened again as `/dev/stdout`.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::File;
use std::io::Result;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::stat64;
use fuse_backend_rs::api::filesystem::{
    Context, Entry, FileSystem, FsOptions, OpenOptions, ROOT_ID, SetattrValid, ZeroCopyReader,
};
use rustix::io::Errno;

use super::streams::write_all;
use crate::base::lock;
use crate::share::Files;

/// Each write is a round trip, so the C library should buffer this much.
const BLOCK_SIZE: u32 = 64 * 1024;
const LARGEST_WRITE: u32 = 1 << 20;

/// By inode, which follows from the command's number.
#[derive(Default)]
pub struct OutputFiles(Mutex<HashMap<u64, Arc<File>>>);

impl OutputFiles {
    pub fn add(&self, command: u32, file: File) {
        lock(&self.0).insert(inode_of(command), file.into());
    }

    pub fn remove(&self, command: u32) {
        lock(&self.0).remove(&inode_of(command));
    }
}

fn inode_of(command: u32) -> u64 {
    ROOT_ID + 1 + u64::from(command)
}

fn describe(inode: u64) -> Entry {
    let mut entry = Entry {
        inode,
        attr_timeout: Duration::from_secs(u32::MAX.into()),
        entry_timeout: Duration::from_secs(u32::MAX.into()),
        ..Entry::default()
    };
    entry.attr.st_ino = inode;
    entry.attr.st_nlink = 1;
    entry.attr.st_blksize = BLOCK_SIZE.into();
    entry.attr.st_mode = match inode {
        ROOT_ID => libc::S_IFDIR | 0o555,
        _ => libc::S_IFREG | 0o222,
    };
    entry
}

impl Files for OutputFiles {}

impl FileSystem for OutputFiles {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> Result<FsOptions> {
        Ok(FsOptions::BIG_WRITES | FsOptions::MAX_PAGES)
    }

    fn lookup(&self, _: &Context, _: u64, name: &CStr) -> Result<Entry> {
        let command = name.to_string_lossy().parse().map_err(|_| Errno::NOENT)?;
        Ok(describe(inode_of(command)))
    }

    fn getattr(&self, _: &Context, inode: u64, _: Option<u64>) -> Result<(stat64, Duration)> {
        let entry = describe(inode);
        Ok((entry.attr, entry.attr_timeout))
    }

    /// As with a pipe, `>/dev/stdout` succeeds and truncates nothing.
    fn setattr(
        &self,
        context: &Context,
        inode: u64,
        _: stat64,
        _: Option<u64>,
        _: SetattrValid,
    ) -> Result<(stat64, Duration)> {
        self.getattr(context, inode, None)
    }

    fn open(
        &self,
        _: &Context,
        _: u64,
        _: u32,
        _: u32,
    ) -> Result<(Option<u64>, OpenOptions, Option<u32>)> {
        Ok((
            None,
            OpenOptions::DIRECT_IO | OpenOptions::NONSEEKABLE,
            None,
        ))
    }

    fn write(
        &self,
        _: &Context,
        inode: u64,
        _: u64,
        from: &mut dyn ZeroCopyReader,
        size: u32,
        _: u64,
        _: Option<u64>,
        _: bool,
        _: u32,
        _: u32,
    ) -> Result<usize> {
        // A process may outlive the command that started it.
        let file = lock(&self.0).get(&inode).cloned().ok_or(Errno::PIPE)?;
        let mut data = vec![0; size.min(LARGEST_WRITE) as usize];
        from.read_exact(&mut data)?;
        write_all(&file, &data).map(|()| data.len())
    }
}
