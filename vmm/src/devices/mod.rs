//! The guest's devices, and the buses that lead to them.

pub mod chipset;
pub mod console;
pub mod pc;
pub mod pci;
pub mod power;
pub mod serial;
pub mod test_bench;
pub mod virtio;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::lock;

/// Registers that a vCPU reaches by port or by memory address.
pub trait Device: Send {
    /// `data` arrives filled with ones, which is what an absent register reads as.
    fn read(&mut self, _offset: u64, _data: &mut [u8]) {}
    fn write(&mut self, _offset: u64, _data: &[u8]) {}
}

/// A device that remembers something, which a snapshot must carry.
pub trait Stateful: Send {
    /// While it is held, it changes neither its state nor the guest's memory of its own accord.
    fn hold(&mut self, _held: bool) {}
    fn save(&self) -> DeviceState;
    /// Takes on a state from outside, raises its pending interrupt again, and is left held.
    fn restore(&mut self, state: DeviceState) -> Result<()>;
    /// The machine restarts. What a PC keeps without power stays.
    fn reset(&mut self);
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceState {
    Serial(serial::State),
    #[serde(rename = "virtio")]
    VirtioMmio(virtio::mmio::State),
    /// The test bench's.
    FirmwareConfig {
        unread: u64,
    },
    VirtioPci(virtio::pci::State),
    PciRoot(pci::State),
    AcpiPm(pc::acpi_pm::State),
    Rtc(pc::rtc::State),
    FwCfg(pc::fw_cfg::State),
    Flash(pc::flash::State),
}

fn wrong_device() -> anyhow::Error {
    anyhow::anyhow!("the state lists the VM's devices in another order")
}

/// Fills `data` from `offset` in a block of registers, as far as that goes.
fn read_from(block: &[u8], offset: u64, data: &mut [u8]) {
    let rest = usize::try_from(offset).ok().and_then(|at| block.get(at..));
    let rest = rest.unwrap_or_default();
    let length = rest.len().min(data.len());
    data[..length].copy_from_slice(&rest[..length]);
}

/// The reverse of [`read_from`].
fn write_to(block: &mut [u8], offset: u64, data: &[u8]) {
    let rest = usize::try_from(offset)
        .ok()
        .and_then(|at| block.get_mut(at..));
    read_from(data, 0, rest.unwrap_or_default());
}

type SharedDevice = Arc<Mutex<dyn Device>>;

#[derive(Default)]
pub struct Bus(Vec<(Range<u64>, SharedDevice)>);

impl Bus {
    /// Where ranges overlap, the first to be attached answers.
    pub fn attach(&mut self, start: impl Into<u64>, length: u64, device: SharedDevice) {
        let start = start.into();
        self.0.push((start..start + length, device));
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((offset, mut device)) = self.find(address) {
            device.read(offset, data);
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((offset, mut device)) = self.find(address) {
            device.write(offset, data);
        }
    }

    fn find(&self, address: u64) -> Option<(u64, MutexGuard<'_, dyn Device + 'static>)> {
        let (range, device) = self.0.iter().find(|(range, _)| range.contains(&address))?;
        Some((address - range.start, lock(device)))
    }
}
