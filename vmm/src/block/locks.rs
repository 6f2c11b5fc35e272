//! Keeps two writers off one image.
//!
//! An open-file-description lock ends with the process, works over NFS, and is what QEMU honours.
//! VMware's desktop products make a folder beside the image instead.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::{Disk, cannot_use};
use crate::base::lock;

impl Disk {
    /// Taking a lock that we hold does nothing.
    pub fn lock(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_locked {
            return Ok(());
        }
        let (own, backing) = self.files.split_at(self.own_files);
        (own.iter().try_for_each(|file| set(file, self.lock_kind())))
            .and_then(|()| {
                let mut locked = backing.iter().map(|file| set(file, libc::F_RDLCK));
                locked.try_for_each(|locked| locked.context("one of its backing files"))
            })
            .and_then(|()| state.reload(!self.read_only))
            .inspect_err(|_| self.release_locks())
            .with_context(|| cannot_use(&self.path))?;
        state.is_locked = true;
        Ok(())
    }

    /// If this fails, whoever wants the disk next is told that it is in use.
    pub fn unlock(&self) {
        self.write_back();
        let mut state = lock(&self.state);
        state.is_locked = false;
        // Stops all writing of tables. If it fails, so does the next lock.
        let _ = state.reload(false);
        self.release_locks();
    }

    pub(super) fn release_locks(&self) {
        for file in &self.files {
            let _ = set(file, libc::F_UNLCK);
        }
    }

    /// Shows what another process has written to a disk that we have not locked.
    pub(super) fn refresh(&self) -> Result<()> {
        let mut state = lock(&self.state);
        match state.is_locked {
            true => Ok(()),
            false => state.reload(false),
        }
    }

    /// Whether another has the locks that we would take on the image itself.
    pub fn is_locked_by_another(&self) -> bool {
        (self.own_files().iter()).all(|file| is_held(file, self.lock_kind()))
    }

    fn lock_kind(&self) -> i32 {
        match self.read_only {
            true => libc::F_RDLCK,
            false => libc::F_WRLCK,
        }
    }
}

fn whole_file(kind: i32) -> Result<libc::flock> {
    Ok(libc::flock {
        l_type: kind.try_into()?,
        l_whence: libc::SEEK_SET.try_into()?,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    })
}

fn set(file: &File, kind: i32) -> Result<()> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&whole_file(kind)?)) {
        Ok(_) => Ok(()),
        Err(Errno::EAGAIN | Errno::EACCES) => bail!(
            "it is in use by another VM or program, or is given twice. \
             Stop the other user, or give this VM a copy."
        ),
        Err(cause) => bail!("cannot lock it: {cause}. Move it to a file system that has locks."),
    }
}

/// Whether another holds a lock of this kind.
fn is_held(file: &File, kind: i32) -> bool {
    whole_file(libc::F_WRLCK).is_ok_and(|mut lock| {
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) == kind
    })
}

pub fn refuse_vmwares(image: &Path) -> Result<()> {
    let mut folder = image.as_os_str().to_owned();
    folder.push(".lck");
    let entries = Path::new(&folder).read_dir();
    ensure!(
        !entries.is_ok_and(|mut entries| entries.next().is_some()),
        "it is in use by VMware, which has made {}. Power that VM off, or remove the folder if a \
         crash left it behind.",
        folder.display()
    );
    Ok(())
}
