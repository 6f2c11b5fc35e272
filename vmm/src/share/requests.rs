//! The FUSE requests that a share serves. Any other gets ENOSYS, after which Linux does without it.

use std::ffi::CStr;
use std::io::{ErrorKind, Result};
use std::os::fd::AsRawFd;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, stat64, statvfs64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use rustix::fs::{self, AtFlags, CWD, FallocateFlags, FileType, OFlags, RenameFlags, SeekFrom};
use rustix::io::Errno;

use super::creation::host_flags;
use super::nodes::{Identity, status};
use super::{Access, Share, attributes, check_name, reopen};
use crate::base::input::path_to;
use crate::share::Files;

type Opened = (Option<u64>, OpenOptions, Option<u32>);

impl Files for Share {
    fn tmpfile(&self, maker: &Context, parent: u64, asked: CreateIn) -> Result<(Entry, u64)> {
        self.create_file(maker, parent, None, asked)
    }
}

impl FileSystem for Share {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> Result<FsOptions> {
        let common = FsOptions::ASYNC_READ
            | FsOptions::BIG_WRITES
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::DO_READDIRPLUS
            | FsOptions::READDIRPLUS_AUTO;
        let particular = match self.access {
            // Opening and closing a file then cost no request.
            Access::ReadOnly => FsOptions::ZERO_MESSAGE_OPEN | FsOptions::CACHE_SYMLINKS,
            Access::ReadWrite => FsOptions::ATOMIC_O_TRUNC | FsOptions::AUTO_INVAL_DATA,
        };
        Ok(common | particular)
    }

    fn lookup(&self, _: &Context, parent: u64, name: &CStr) -> Result<Entry> {
        check_name(name)?;
        let state = &mut *self.state();
        let found = self.look_up(state, parent, name);
        if self.access == Access::ReadWrite
            && found
                .as_ref()
                .is_err_and(|it| it.kind() == ErrorKind::NotFound)
        {
            state.nodes.file_if_in_place(parent)?;
        }
        found
    }

    fn forget(&self, _: &Context, inode: u64, count: u64) {
        self.state().nodes.forget(inode, count);
    }

    fn getattr(&self, guest: &Context, inode: u64, _: Option<u64>) -> Result<(stat64, Duration)> {
        let state = &mut *self.state();
        state.nodes.tell(inode, guest.pid.cast_unsigned())?;
        let file = state.nodes.file(inode)?;
        Ok((
            state.attributes.of(&file, &status(&file, c"")?),
            self.timeout(),
        ))
    }

    fn setattr(
        &self,
        guest: &Context,
        inode: u64,
        to: stat64,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> Result<(stat64, Duration)> {
        self.check_writable()?;
        {
            let state = &mut *self.state();
            // `fchmod` comes with no handle, and is not tried again.
            let node = match state.nodes.is_open(inode) {
                true => state.nodes.file(inode)?,
                false => state.nodes.file_if_in_place(inode)?,
            };
            let opened = handle.map(|it| state.handles.get(inode, it)).transpose()?;
            let is_file = state.nodes.kind(inode).is_file();
            attributes::change(&node, opened.map(|it| &it.file), is_file, &to, valid)?;
        }
        self.getattr(guest, inode, None)
    }

    fn readlink(&self, _: &Context, inode: u64) -> Result<Vec<u8>> {
        let link = self.state().nodes.file(inode)?;
        Ok(fs::readlinkat(link, c"", [])?.into_bytes())
    }

    #[allow(unsafe_code, reason = "the answer is the C library's structure")]
    fn statfs(&self, _: &Context, inode: u64) -> Result<statvfs64> {
        let file = self.state().nodes.file(inode)?;
        // SAFETY: the structure holds only integers, and the call writes no more than it.
        unsafe {
            let mut answer = std::mem::zeroed();
            nix::errno::Errno::result(libc::fstatvfs64(file.as_raw_fd(), &mut answer))?;
            Ok(answer)
        }
    }

    fn open(&self, _: &Context, inode: u64, flags: u32, _: u32) -> Result<Opened> {
        let flags = host_flags(flags);
        if flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
            self.check_writable()?;
        }
        if self.access == Access::ReadOnly {
            return Err(Errno::NOSYS.into());
        }
        let state = &mut *self.state();
        state.nodes.file_if_in_place(inode)?;
        Ok((Some(state.open(inode, flags)?), OpenOptions::empty(), None))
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
        let state = &mut *self.state();
        let file = match self.access {
            Access::ReadWrite => &mut state.handles.get(inode, handle)?.file,
            Access::ReadOnly if state.nodes.kind(inode).is_file() => {
                &mut reopen(&*state.nodes.file(inode)?, OFlags::RDONLY)?
            }
            Access::ReadOnly => return Err(Errno::BADF.into()),
        };
        // Linux takes a short answer for the end of the file.
        let mut done = 0;
        while done < size as usize {
            match to.write_from(
                file,
                size as usize - done,
                offset.saturating_add(done as u64),
            )? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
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
        let (state, size) = (&mut *self.state(), size as usize);
        let opened = state.handles.get(inode, handle)?;
        if !from_page_cache {
            return opened.write(
                from,
                size,
                offset,
                host_flags(flags).contains(OFlags::APPEND),
            );
        }
        // A mapped page's writer has moved on. It hears of no error, and does not finish a short write.
        let mut done = 0;
        while done < size {
            let error =
                match opened.write(from, size - done, offset.saturating_add(done as u64), false) {
                    Ok(0) => ErrorKind::WriteZero.into(),
                    Ok(count) => {
                        done += count;
                        continue;
                    }
                    Err(error) => error,
                };
            self.note_loss(state, inode, &error);
            return Err(error);
        }
        Ok(size)
    }

    fn flush(&self, _: &Context, inode: u64, handle: u64, _: u64) -> Result<()> {
        if self.access == Access::ReadOnly {
            return Err(Errno::NOSYS.into());
        }
        let state = &mut *self.state();
        let flushed = state.handles.get(inode, handle)?.flush();
        flushed.inspect_err(|error| self.note_loss(state, inode, error))
    }

    fn fsync(&self, _: &Context, inode: u64, only_data: bool, handle: u64) -> Result<()> {
        if self.access == Access::ReadOnly {
            return Ok(());
        }
        let state = &mut *self.state();
        let file = &state.handles.get(inode, handle)?.file;
        let synced = if only_data {
            file.sync_data()
        } else {
            file.sync_all()
        };
        // EINVAL says that the file system has no such thing.
        if let Err(error) = &synced
            && error.kind() != ErrorKind::InvalidInput
        {
            self.note_loss(state, inode, error);
        }
        synced
    }

    fn fsyncdir(&self, guest: &Context, inode: u64, only_data: bool, handle: u64) -> Result<()> {
        self.fsync(guest, inode, only_data, handle)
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
        let state = &mut *self.state();
        let mut closing = state.handles.remove(inode, handle)?;
        // Mapped pages may have been written since the guest closed the file.
        if let Err(error) = closing.flush() {
            self.note_loss(state, inode, &error);
        }
        state.nodes.count_handles(inode, -1);
        if let Some(nameless) = status(&closing.file, c"")
            .ok()
            .filter(|it| it.stx_nlink == 0)
        {
            state.nodes.let_go_unless_open(&nameless);
            state.nodes.note_removal(&nameless);
        }
        Ok(())
    }

    fn lseek(&self, _: &Context, inode: u64, handle: u64, at: u64, whence: u32) -> Result<u64> {
        let place = match (self.access, whence.cast_signed()) {
            (Access::ReadWrite, libc::SEEK_DATA) => SeekFrom::Data(at),
            (Access::ReadWrite, libc::SEEK_HOLE) => SeekFrom::Hole(at),
            // A read-only share has no handles to seek in.
            _ => return Err(Errno::NOSYS.into()),
        };
        Ok(fs::seek(
            &self.state().handles.get(inode, handle)?.file,
            place,
        )?)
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
        let (state, mode) = (&mut *self.state(), FallocateFlags::from_bits_retain(mode));
        Ok(fs::fallocate(
            &state.handles.get(inode, handle)?.file,
            mode,
            offset,
            length,
        )?)
    }

    fn opendir(&self, _: &Context, inode: u64, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        let state = &mut *self.state();
        let options = match self.access {
            Access::ReadOnly => OpenOptions::CACHE_DIR | OpenOptions::KEEP_CACHE,
            Access::ReadWrite => state
                .nodes
                .file_if_in_place(inode)
                .map(|_| OpenOptions::empty())?,
        };
        Ok((Some(state.open(inode, OFlags::DIRECTORY)?), options))
    }

    fn readdir(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> Result<usize>,
    ) -> Result<()> {
        self.list(inode, handle, offset, false, &mut |listed, _| add(listed))
    }

    fn readdirplus(
        &self,
        _: &Context,
        inode: u64,
        handle: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> Result<usize>,
    ) -> Result<()> {
        self.list(inode, handle, offset, true, add)
    }

    fn releasedir(&self, guest: &Context, inode: u64, _: u32, handle: u64) -> Result<()> {
        self.release(guest, inode, 0, handle, false, false, None)
    }

    fn create(
        &self,
        maker: &Context,
        parent: u64,
        name: &CStr,
        asked: CreateIn,
    ) -> Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        let (entry, handle) = self.create_file(maker, parent, Some(name), asked)?;
        Ok((entry, Some(handle), OpenOptions::empty(), None))
    }

    fn mkdir(
        &self,
        maker: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        umask: u32,
    ) -> Result<Entry> {
        self.make(maker, (parent, name), mode & !umask, |at, mode| {
            fs::mkdirat(at, name, mode)
        })
    }

    fn mknod(
        &self,
        maker: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        umask: u32,
    ) -> Result<Entry> {
        self.make(maker, (parent, name), mode & !umask, |at, permissions| {
            match FileType::from_raw_mode(mode) {
                kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
                    fs::mknodat(at, name, kind, permissions, 0)
                }
                _ => Err(Errno::PERM),
            }
        })
    }

    fn symlink(&self, maker: &Context, target: &CStr, parent: u64, name: &CStr) -> Result<Entry> {
        self.make(maker, (parent, name), 0, |at, _| {
            fs::symlinkat(target, at, name)
        })
    }

    fn link(&self, _: &Context, inode: u64, parent: u64, name: &CStr) -> Result<Entry> {
        let state = &mut *self.state();
        let directory = self.to_change(state, parent, name)?;
        // Linking straight from the descriptor needs a privilege before Linux 6.10.
        let file = state.nodes.file_if_in_place(inode)?;
        fs::linkat(
            CWD,
            path_to(&file),
            directory,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?;
        self.look_up(state, parent, name)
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
        let (state, flags) = (&mut *self.state(), RenameFlags::from_bits_retain(flags));
        let old = self.to_change(state, from, old_name)?;
        let new = self.to_change(state, to, new_name)?;
        let rename = || fs::renameat_with(&old, old_name, &new, new_name, flags);
        match flags {
            // A whiteout is a device node.
            _ if flags.contains(RenameFlags::WHITEOUT) => return Err(Errno::INVAL.into()),
            RenameFlags::EXCHANGE => rename()?,
            _ => state.remove(&new, new_name, rename)?,
        }
        // After an exchange both names exist.
        for (directory, parent, name) in [(&new, to, new_name), (&old, from, old_name)] {
            if let Ok(found) = status(directory, name) {
                state.nodes.place(Identity::of(&found), parent, name);
            }
        }
        Ok(())
    }

    fn unlink(&self, _: &Context, parent: u64, name: &CStr) -> Result<()> {
        let state = &mut *self.state();
        let directory = self.to_change(state, parent, name)?;
        state.remove(&directory, name, || {
            fs::unlinkat(&directory, name, AtFlags::empty())
        })
    }

    fn rmdir(&self, _: &Context, parent: u64, name: &CStr) -> Result<()> {
        let directory = self.to_change(&mut self.state(), parent, name)?;
        Ok(fs::unlinkat(directory, name, AtFlags::REMOVEDIR)?)
    }
}
