//! The FUSE requests that a share serves. Any other gets ENOSYS, after which Linux does without it.

use std::ffi::CStr;
use std::io::Result;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, stat64, statvfs64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use nix::errno::Errno;

use super::{AS_OURSELVES, Access, Share, check_name};
use crate::devices::lock;

const APPEND: u32 = libc::O_APPEND.cast_unsigned();
/// Other flags are for the guest's own kernel, or, like O_NOATIME, need a privilege on the host.
pub(super) const HOST_FLAGS: u32 = (libc::O_ACCMODE | libc::O_TRUNC).cast_unsigned();

type Opened = (Option<u64>, OpenOptions, Option<u32>);

impl Share {
    pub(super) fn note_opened(&self, inode: u64, handle: Option<u64>, flags: u32) {
        lock(&self.nodes).count_handles(inode, 1);
        let writes = flags.cast_signed() & libc::O_ACCMODE != libc::O_RDONLY;
        lock(&self.appending).extend(handle.filter(|_| writes && flags & APPEND != 0));
    }
}

impl FileSystem for Share {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, capable: FsOptions) -> Result<FsOptions> {
        let common = FsOptions::ASYNC_READ
            | FsOptions::BIG_WRITES
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::DO_READDIRPLUS
            | FsOptions::READDIRPLUS_AUTO;
        let particular = match self.access {
            // Opening and closing then cost no request.
            Access::ReadOnly => {
                FsOptions::ZERO_MESSAGE_OPEN
                    | FsOptions::ZERO_MESSAGE_OPENDIR
                    | FsOptions::CACHE_SYMLINKS
            }
            Access::ReadWrite => FsOptions::ATOMIC_O_TRUNC | FsOptions::AUTO_INVAL_DATA,
        };
        let options = capable & (common | particular);
        self.files.init(options).map(|_| options)
    }

    fn lookup(&self, _: &Context, parent: u64, name: &CStr) -> Result<Entry> {
        check_name(name)?;
        self.hold(&[parent])?;
        self.admit(self.files.lookup(AS_OURSELVES, parent, name)?, parent, name)
    }

    fn forget(&self, _: &Context, inode: u64, count: u64) {
        lock(&self.nodes).forget(&self.files, inode, count);
    }

    fn getattr(&self, _: &Context, inode: u64, _: Option<u64>) -> Result<(stat64, Duration)> {
        self.hold(&[inode])?;
        let (mut attr, timeout) = self.files.getattr(AS_OURSELVES, inode, None)?;
        attr.st_ino = inode;
        Ok((attr, timeout))
    }

    fn readlink(&self, _: &Context, inode: u64) -> Result<Vec<u8>> {
        self.hold(&[inode])?;
        self.files.readlink(AS_OURSELVES, inode)
    }

    fn statfs(&self, _: &Context, inode: u64) -> Result<statvfs64> {
        self.hold(&[inode])?;
        self.files.statfs(AS_OURSELVES, inode)
    }

    fn open(&self, _: &Context, inode: u64, flags: u32, _: u32) -> Result<Opened> {
        self.hold(&[inode])?;
        if flags & HOST_FLAGS != 0 {
            self.check_writable()?;
        }
        let opened = self
            .files
            .open(AS_OURSELVES, inode, flags & HOST_FLAGS, 0)?;
        self.note_opened(inode, opened.0, flags);
        Ok(opened)
    }

    fn read(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        to: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> Result<usize> {
        self.hold(&[inode])?;
        self.files
            .read(AS_OURSELVES, inode, handle, to, size, offset, None, 0)
    }

    fn release(
        &self,
        _: &Context,
        inode: u64,
        _: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> Result<()> {
        lock(&self.appending).remove(&handle);
        lock(&self.nodes).count_handles(inode, -1);
        self.files
            .release(AS_OURSELVES, inode, 0, handle, false, false, None)
    }

    fn lseek(&self, _: &Context, inode: u64, handle: u64, at: u64, whence: u32) -> Result<u64> {
        match self.access {
            // It has no handles to seek in.
            Access::ReadOnly => Err(Errno::ENOSYS.into()),
            Access::ReadWrite => self.files.lseek(AS_OURSELVES, inode, handle, at, whence),
        }
    }

    fn opendir(&self, _: &Context, inode: u64, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        self.hold(&[inode])?;
        let opened = self.files.opendir(AS_OURSELVES, inode, 0)?;
        self.note_opened(inode, None, 0);
        Ok(opened)
    }

    fn readdir(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        size: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> Result<usize>,
    ) -> Result<()> {
        self.list(inode, handle, size, offset, add)
    }

    fn readdirplus(
        &self,
        _: &Context,
        parent: u64,
        handle: u64,
        size: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> Result<usize>,
    ) -> Result<()> {
        self.list_with_attributes(parent, handle, size, offset, add)
    }

    fn releasedir(&self, _: &Context, inode: u64, _: u32, handle: u64) -> Result<()> {
        lock(&self.nodes).count_handles(inode, -1);
        self.files.releasedir(AS_OURSELVES, inode, 0, handle)
    }

    fn write(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        from: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _: Option<u64>,
        from_page_cache: bool,
        flags: u32,
        _: u32,
    ) -> Result<usize> {
        self.check_writable()?;
        // The host appends, because the guest's idea of the file's size may be out of date.
        let appends = !from_page_cache && lock(&self.appending).contains(&handle);
        let flags = if appends { flags & APPEND } else { 0 };
        (self.files).write(
            AS_OURSELVES,
            inode,
            handle,
            from,
            size,
            offset,
            None,
            false,
            flags,
            0,
        )
    }

    fn fallocate(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        self.check_writable()?;
        self.files
            .fallocate(AS_OURSELVES, inode, handle, mode, offset, length)
    }

    fn fsync(&self, _: &Context, inode: u64, only_data: bool, handle: u64) -> Result<()> {
        self.files.fsync(AS_OURSELVES, inode, only_data, handle)
    }

    fn fsyncdir(&self, _: &Context, inode: u64, only_data: bool, handle: u64) -> Result<()> {
        self.files.fsyncdir(AS_OURSELVES, inode, only_data, handle)
    }

    fn setattr(
        &self,
        _: &Context,
        inode: u64,
        attr: stat64,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> Result<(stat64, Duration)> {
        self.hold(&[inode])?;
        self.check_writable()?;
        let (mut attr, timeout) = self
            .files
            .setattr(AS_OURSELVES, inode, attr, handle, valid)?;
        attr.st_ino = inode;
        Ok((attr, timeout))
    }

    fn create(
        &self,
        _: &Context,
        parent: u64,
        name: &CStr,
        asked: CreateIn,
    ) -> Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        self.begin_change(&[parent], name)?;
        let (entry, handle, options) = self.create_or_open(parent, name, asked)?;
        Ok((entry, handle, options, None))
    }

    fn mkdir(&self, _: &Context, parent: u64, name: &CStr, mode: u32, umask: u32) -> Result<Entry> {
        self.begin_change(&[parent], name)?;
        let entry = self.files.mkdir(AS_OURSELVES, parent, name, mode, umask)?;
        self.admit(self.with_mode(entry, mode & !umask), parent, name)
    }

    fn mknod(
        &self,
        _: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        umask: u32,
    ) -> Result<Entry> {
        self.begin_change(&[parent], name)?;
        let mode = mode & !umask;
        if ![libc::S_IFREG, libc::S_IFIFO, libc::S_IFSOCK].contains(&(mode & libc::S_IFMT)) {
            return Err(Errno::EPERM.into());
        }
        let entry = self.files.mknod(AS_OURSELVES, parent, name, mode, 0, 0)?;
        self.admit(self.with_mode(entry, mode), parent, name)
    }

    fn symlink(&self, _: &Context, target: &CStr, parent: u64, name: &CStr) -> Result<Entry> {
        self.begin_change(&[parent], name)?;
        let entry = self.files.symlink(AS_OURSELVES, target, parent, name)?;
        self.admit(entry, parent, name)
    }

    fn link(&self, _: &Context, inode: u64, parent: u64, name: &CStr) -> Result<Entry> {
        self.begin_change(&[inode, parent], name)?;
        self.make_link(inode, parent, name)?;
        self.lookup(AS_OURSELVES, parent, name)
    }

    fn rename(
        &self,
        _: &Context,
        from: u64,
        old_name: &CStr,
        to: u64,
        new_name: &CStr,
        flags: u32,
    ) -> Result<()> {
        self.begin_change(&[from, to], old_name)?;
        check_name(new_name)?;
        // A whiteout is a device node.
        if flags & libc::RENAME_WHITEOUT != 0 {
            return Err(Errno::EINVAL.into());
        }
        self.files
            .rename(AS_OURSELVES, from, old_name, to, new_name, flags)?;
        // After an exchange both names exist.
        for (parent, name) in [(to, new_name), (from, old_name)] {
            if let Ok(Entry { inode, .. }) = self.files.lookup(AS_OURSELVES, parent, name) {
                lock(&self.nodes).place(&self.files, inode, parent, name);
                self.files.forget(AS_OURSELVES, inode, 1);
            }
        }
        Ok(())
    }

    fn unlink(&self, _: &Context, parent: u64, name: &CStr) -> Result<()> {
        self.begin_change(&[parent], name)?;
        self.files.unlink(AS_OURSELVES, parent, name)
    }

    fn rmdir(&self, _: &Context, parent: u64, name: &CStr) -> Result<()> {
        self.begin_change(&[parent], name)?;
        self.files.rmdir(AS_OURSELVES, parent, name)
    }
}
