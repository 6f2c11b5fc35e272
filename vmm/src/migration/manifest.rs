//! The stored description of a VM, from which another host builds its `VmSpec`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vpmc::Plan;

use crate::base::compression::deflated;
use crate::block::Disk;
use crate::boot::firmware::Firmware;
use crate::devices::virtio::Transport;
use crate::machine::{MEMORY_MIB, MOST_VIRTIO_DEVICES, Processor, VCPUS};
use crate::network::PublishedPort;

/// What a VM is made of. It stays the same for the VM's life, apart from the name and the ports.
#[derive(Clone, Deserialize, Serialize)]
pub struct Manifest {
    pub name: String,
    pub memory_mib: u64,
    pub vcpus: u8,
    pub strict: bool,
    /// Whether it has the devices of a Multiboot guest.
    pub test_bench: bool,
    #[serde(default, skip_serializing_if = "is_mmio")]
    pub transport: Transport,
    /// A PC's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub firmware: Option<FirmwareEntry>,
    pub disks: Vec<DiskEntry>,
    /// The names of its standard virtio devices, which follow the disks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// Its card is the last virtio device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkEntry>,
    pub plan: Plan,
    #[serde(flatten)]
    pub processor: Processor,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct DiskEntry {
    #[serde(with = "crate::base::text::exact_path")]
    pub path: PathBuf,
    pub bytes: u64,
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub write_through: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct NetworkEntry {
    pub published: Vec<PublishedPort>,
}

/// The image goes along, since the guest may be running in it, and runs it again at a reboot.
#[derive(Clone, Deserialize, Serialize)]
pub struct FirmwareEntry {
    #[serde(with = "deflated")]
    pub code: Arc<[u8]>,
    /// Their contents are part of the machine's state.
    pub variables: Option<VariablesEntry>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct VariablesEntry {
    pub bytes: usize,
    /// Whether they are stored beside the first disk.
    pub is_kept: bool,
}

fn is_mmio(transport: &Transport) -> bool {
    *transport == Transport::Mmio
}

impl Manifest {
    /// Checks one that came from a file or a peer.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            MEMORY_MIB.contains(&self.memory_mib) && VCPUS.contains(&self.vcpus),
            "no VM has {} MiB of memory and {} vCPUs",
            self.memory_mib,
            self.vcpus
        );
        ensure!(
            self.disks.len() <= MOST_VIRTIO_DEVICES,
            "no VM has {} disks",
            self.disks.len()
        );
        ensure!(
            self.devices.len() <= MOST_VIRTIO_DEVICES,
            "no VM has {} devices",
            self.devices.len()
        );
        if let Some(FirmwareEntry { code, variables }) = &self.firmware {
            let mut sizes = variables.iter().map(|it| it.bytes).chain([code.len()]);
            ensure!(
                sizes.all(Firmware::is_possible_size),
                "no firmware has its size"
            );
        }
        (self.network.iter()).try_for_each(|it| PublishedPort::check_all(&it.published))?;
        Ok(self.plan.validate()?)
    }
}

impl DiskEntry {
    pub fn of(disk: &Disk) -> Result<Self> {
        Ok(Self {
            path: std::path::absolute(disk.path())?,
            bytes: disk.size(),
            read_only: disk.is_read_only(),
            write_through: disk.write_through,
        })
    }
}

impl FirmwareEntry {
    pub fn of(firmware: &Firmware) -> Self {
        Self {
            code: Arc::clone(&firmware.code),
            variables: firmware.variables.as_ref().map(|it| VariablesEntry {
                bytes: it.contents.len(),
                is_kept: it.file.is_some(),
            }),
        }
    }
}
