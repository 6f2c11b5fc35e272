//! The parts of the host that no guest may see: its processes, devices, sockets and kernel settings.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::sys::statfs::{self, FsType};

use crate::devices::lock;

pub const PRIVATE_DIRECTORIES: [&str; 4] = ["/proc", "/sys", "/dev", "/run"];

/// A chroot or a container mounts these a second time, anywhere.
const KERNEL_FILE_SYSTEMS: [FsType; 7] = [
    statfs::PROC_SUPER_MAGIC,
    statfs::SYSFS_MAGIC,
    statfs::DEVPTS_SUPER_MAGIC,
    statfs::DEBUGFS_MAGIC,
    statfs::TRACEFS_MAGIC,
    statfs::CGROUP_SUPER_MAGIC,
    statfs::CGROUP2_SUPER_MAGIC,
];

/// Knows private files by their identity, so that no other path to them helps.
pub struct Private {
    /// Device and inode numbers.
    directories: Vec<(u64, u64)>,
    /// For each file system met so far, whether all of it is private.
    devices: Mutex<HashMap<u64, bool>>,
}

impl Private {
    pub fn new(directories: &[impl AsRef<Path>]) -> Self {
        let found = directories
            .iter()
            .filter_map(|path| path.as_ref().metadata().ok());
        Self {
            directories: found.map(|it| (it.dev(), it.ino())).collect(),
            devices: Mutex::default(),
        }
    }

    /// `path` is asked for only on the first visit to a file system. On an overlay, that can be a
    /// visit to a symbolic link.
    pub fn contains(
        &self,
        (device, inode): (u64, u64),
        path: impl FnOnce() -> io::Result<PathBuf>,
    ) -> io::Result<bool> {
        if self.directories.contains(&(device, inode)) {
            return Ok(true);
        }
        let mut devices = lock(&self.devices);
        if let Some(&private) = devices.get(&device) {
            return Ok(private);
        }
        let kind = statfs::fstatfs(super::open_itself(&path()?)?)?.filesystem_type();
        let private = KERNEL_FILE_SYSTEMS.contains(&kind);
        devices.insert(device, private);
        Ok(private)
    }
}
