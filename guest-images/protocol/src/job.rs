//! The init's instructions.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;

use crate::wire::{Wire, wire_struct};

/// Where the initramfs holds the encoded job.
pub const JOB_PATH: &CStr = c"/job";
/// The virtio-fs tag of the host's root directory.
pub const ROOT_TAG: &CStr = c"root";
/// The virtio-fs tag of what the guest sees of the host's `/run`.
pub const RUN_TAG: &CStr = c"run";
/// The virtio-fs tag of the share that has a file for each command whose output is one. The file's
/// name is the command's number.
pub const OUTPUT_TAG: &CStr = c"stdout";

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    /// The kernel's.
    pub release: CString,
    /// Files in the initramfs, in the order of loading.
    pub modules: Vec<CString>,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Serve(HostFiles),
    Boot(RootDisk),
}

wire_struct! {
    /// A guest that takes commands, and runs them on the host's files.
    HostFiles {
        /// Who owns the disks and the kernel's tracing files.
        user: u32,
        group: u32,
        host_name: CString,
        writable: Vec<Share>,
        /// Whether there is a share for [`RUN_TAG`].
        has_run: bool,
        /// Whether there is a share for [`OUTPUT_TAG`].
        has_outputs: bool,
        /// The folder with the kernel's modules, if they are not installed.
        modules: Option<CString>,
        disks: Vec<CString>,
        network: Option<Network>,
    }
}

wire_struct! {
    /// The settings of the guest's one network card.
    Network {
        address: u32,
        netmask: u32,
        gateway: u32,
        /// The contents of `/etc/resolv.conf`.
        resolvers: Vec<u8>,
    }
}

wire_struct! {
    /// A virtio-fs device and where to mount it.
    Share {
        tag: CString,
        path: CString,
    }
}

wire_struct! {
    /// A system on a disk, as the kernel's `root`, `rootfstype`, `rootflags`, `ro` and `init` name it.
    RootDisk {
        /// With none, the first disk or partition that holds `init`.
        device: Option<CString>,
        file_system: CString,
        options: CString,
        read_only: bool,
        init: CString,
    }
}

impl Job {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.release.put(&mut out);
        self.modules.put(&mut out);
        matches!(self.task, Task::Serve(_)).put(&mut out);
        match &self.task {
            Task::Serve(files) => files.put(&mut out),
            Task::Boot(disk) => disk.put(&mut out),
        }
        out
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let input = &mut bytes;
        let (release, modules) = (Wire::take(input)?, Wire::take(input)?);
        let task = if bool::take(input)? {
            Task::Serve(Wire::take(input)?)
        } else {
            Task::Boot(Wire::take(input)?)
        };
        Some(Self {
            release,
            modules,
            task,
        })
    }
}

#[cfg(test)]
#[path = "job_test.rs"]
mod tests;
