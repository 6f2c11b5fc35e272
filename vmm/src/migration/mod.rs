//! Snapshots and live migration.
//!
//! Both carry the same three things: a [`Manifest`], from which the other side decides whether it
//! can run the VM and builds an empty one; the pages of memory that are not zero; and the state of
//! the paused machine.

mod allowed;
mod disks;
pub mod draft;
mod manifest;
mod pages;
pub mod receive;
mod round;
pub mod send;
mod shared_storage;
pub mod snapshot;
pub mod stream;
pub mod transport;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use self::disks::Disks;
pub use self::manifest::{DiskEntry, FirmwareEntry, Manifest, NetworkEntry};
use crate::base::{ExitReason, Incompatible};
use crate::block::Disk;
use crate::machine::MachineHandle;

/// A VM in this process.
pub struct Vm {
    pub machine: MachineHandle,
    pub manifest: Manifest,
    disks: Disks,
    on_host_files: bool,
}

impl Vm {
    pub fn new(
        machine: MachineHandle,
        manifest: Manifest,
        disks: Vec<Arc<Disk>>,
        on_host_files: bool,
    ) -> Self {
        Self {
            machine,
            manifest,
            disks: Disks::new(disks),
            on_host_files,
        }
    }

    /// Fails if the VM can be neither saved nor migrated.
    pub fn ensure_savable(&self) -> Result<()> {
        if self.on_host_files {
            bail!(
                "the guest runs on the host's files, so it cannot be saved or moved; \
                 boot it from an --initrd or a --disk, with no command"
            );
        }
        if let Some(disk) = self.disks.all.iter().find(|disk| disk.is_ephemeral()) {
            bail!(
                "the guest's writes to {} are thrown away (--ephemeral, or the disk's mode), so it \
                 cannot be saved or moved; run it on a copy of the disk that keeps them",
                disk.path().display()
            );
        }
        // The other side builds its devices from the manifest, and would lack any other.
        ensure!(
            self.machine.virtio_devices()
                == self.manifest.disks.len()
                    + self.manifest.devices.len()
                    + self.manifest.network.iter().len(),
            "the VM has a device that cannot be saved or migrated; restart it without that device"
        );
        Ok(())
    }

    /// The guest runs only while it holds its disks' locks.
    pub fn resume(&mut self) -> Result<()> {
        self.disks.lock()?;
        self.machine.resume()
    }

    /// Ends the VM. Its disks are free for another at once, if it can be paused first.
    pub fn release(&mut self) {
        if !self.on_host_files && self.machine.pause().is_ok() {
            self.disks.unlock();
        }
    }

    pub fn end(&self) {
        self.machine.exit_handle().finish(Ok(ExitReason::Stopped));
    }

    /// Runs `work`, which may pause the VM. If that fails, the VM is left as it was found.
    fn or_carry_on<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let was_paused = self.machine.is_paused();
        work(self).map_err(|error| {
            let (back, how) = match was_paused {
                true => (self.disks.lock(), "is still paused"),
                false => (self.resume(), "keeps running"),
            };
            let name = &self.manifest.name;
            let outcome = match back {
                Ok(()) => format!("{name} {how} here"),
                Err(cause) => format!("{name} is paused here, and cannot resume: {cause:#}"),
            };
            let text = format!("{error:#}\n{outcome}");
            match error.is::<Incompatible>() {
                true => Incompatible(text).into(),
                false => anyhow::Error::msg(text),
            }
        })
    }
}
