//! The PCI transport (virtio 1.2, section 4.1), without the legacy interface.

mod interrupts;
mod layout;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use interrupts::{Routing, Signals};
pub use layout::WINDOW_SIZE;
use layout::*;

use super::Device;
use super::registers::{Register, SavedRegisters};
use super::worker::Worker;
use crate::base::lock;
use crate::devices::chipset::{Chipset, IrqPin};
use crate::devices::pci::{ConfigSpace, Function, SavedConfig};
use crate::devices::{self, Device as _, DeviceState, Stateful, read_from, write_to};
use crate::hv::memory::GuestRam;

pub struct Pci {
    pub worker: Worker<Mutex<Signals>>,
    config: ConfigSpace,
    layout: Layout,
    /// Where KVM rings the doorbell for us.
    doorbell_at: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct State {
    #[serde(flatten)]
    registers: SavedRegisters,
    config: SavedConfig,
    interrupts: Routing,
}

impl Pci {
    /// The window is at `address` until the guest moves it.
    pub fn new(
        device: Box<dyn Device>,
        memory: GuestRam,
        address: u32,
        chipset: Arc<dyn Chipset>,
        pin: IrqPin,
    ) -> io::Result<Self> {
        let description = device.describe();
        let signals = Signals::new(chipset, pin, description.queue_count);
        let layout = Layout::new(&description, address);
        Ok(Self {
            worker: Worker::new(device, memory, Mutex::new(signals))?,
            config: layout.space.clone(),
            layout,
            doorbell_at: None,
        })
    }

    fn signals(&self) -> MutexGuard<'_, Signals> {
        lock(self.worker.interrupts())
    }

    fn selected_queue(&self) -> Option<usize> {
        Some(self.worker.read(Register::SelectedQueue) as usize)
    }

    fn read_common(&self, offset: u32, data: &mut [u8]) {
        let value = match common_field(offset, data.len()) {
            Some(Field::Shared(register)) => self.worker.read(register),
            Some(Field::ConfigVector) => self.signals().vector(None).into(),
            Some(Field::QueueVector) => {
                let queue = self.selected_queue();
                self.signals().vector(queue).into()
            }
            Some(Field::QueueCount) => self
                .worker
                .description()
                .queue_count
                .try_into()
                .unwrap_or(0),
            None => 0,
        };
        read_from(&value.to_le_bytes(), 0, data);
    }

    fn write_common(&mut self, offset: u32, data: &[u8]) {
        let mut value = [0; 4];
        write_to(&mut value, 0, data);
        let vector = u16::from_le_bytes([value[0], value[1]]);
        match common_field(offset, data.len()) {
            Some(Field::Shared(register)) => {
                self.worker.write(register, u32::from_le_bytes(value));
                self.place_doorbell();
            }
            Some(Field::ConfigVector) => self.signals().set_vector(None, vector),
            Some(Field::QueueVector) => {
                let queue = self.selected_queue();
                self.signals().set_vector(queue, vector);
            }
            Some(Field::QueueCount) | None => {}
        }
    }

    /// Carries out what the configuration space says.
    fn configure(&mut self) {
        let control = u16::from_le_bytes(self.config.get(self.layout.msix_control));
        (self.signals()).configure(control, self.config.may_use_interrupt_pin());
        self.place_doorbell();
    }

    /// KVM takes long over each change, so the doorbell waits until the driver has set the device up.
    fn place_doorbell(&mut self) {
        let window = self.config.bar().filter(|_| self.worker.is_live());
        let wanted = window.map(|start| start + u64::from(DOORBELL));
        let had = std::mem::replace(&mut self.doorbell_at, wanted);
        if had != wanted {
            let (chipset, bell) = (Arc::clone(&self.signals().chipset), self.worker.doorbell());
            had.inspect(|&address| chipset.remove_doorbell(bell, address));
            wanted.inspect(|&address| chipset.add_doorbell(bell, address));
        }
    }

    /// The offset and length of the access that one to this register of the configuration stands for.
    fn through_peephole(&self, register: usize) -> Option<(u64, usize)> {
        let [offset, length, data] = self.layout.peephole;
        let [offset, length] = [offset, length].map(|at| u32::from_le_bytes(self.config.get(at)));
        (register == data && length <= 4).then_some((offset.into(), length as usize))
    }
}

/// The part of the window that an offset lies in, and the offset in that part.
fn split(offset: u64) -> (u32, u32) {
    let offset = u32::try_from(offset).unwrap_or(u32::MAX);
    (offset - offset % PART_SIZE, offset % PART_SIZE)
}

impl devices::Device for Pci {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match split(offset) {
            // A driver may take an address whole, or in halves.
            (COMMON, at) => (data.chunks_mut(4).zip((at..).step_by(4)))
                .for_each(|(data, at)| self.read_common(at, data)),
            (INTERRUPT_STATUS, 0) => read_from(&[self.signals().take_status()], 0, data),
            (DEVICE_CONFIG, at) => read_from(&self.worker.description().config, at.into(), data),
            (MSIX_TABLE, at) => self.signals().routing.msix.read_table(at.into(), data),
            (MSIX_PENDING, at) => self.signals().routing.msix.read_pending(at.into(), data),
            _ => {}
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        match split(offset) {
            (COMMON, at) => (data.chunks(4).zip((at..).step_by(4)))
                .for_each(|(data, at)| self.write_common(at, data)),
            (DOORBELL, _) => self.worker.wake(),
            (MSIX_TABLE, at) => {
                let Signals {
                    routing, chipset, ..
                } = &mut *self.signals();
                routing.msix.write_table(at.into(), data, &**chipset);
            }
            _ => {}
        }
    }
}

impl Function for Pci {
    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        if let Some((at, length)) = self.through_peephole(offset) {
            let mut found = [0; 4];
            self.read(at, &mut found[..length]);
            self.config.set(offset, &found);
        }
        let wants_pin = self.signals().wants_pin();
        self.config.set_interrupt_status(wants_pin);
        self.config.read(offset, data);
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.config.write(offset, data);
        match self.through_peephole(offset) {
            Some((at, length)) => self.write(at, &self.config.get::<4>(offset)[..length]),
            None => self.configure(),
        }
    }

    fn window(&self) -> Option<Range<u64>> {
        (self.config.bar()).map(|start| start..start + u64::from(WINDOW_SIZE))
    }
}

impl Stateful for Pci {
    fn hold(&mut self, held: bool) {
        self.worker.hold(held);
    }

    fn save(&self) -> DeviceState {
        let registers = self.worker.save();
        DeviceState::VirtioPci(State {
            registers,
            config: self.config.save(),
            interrupts: self.signals().routing.clone(),
        })
    }

    fn restore(&mut self, state: DeviceState) -> anyhow::Result<()> {
        let DeviceState::VirtioPci(state) = state else {
            return Err(devices::wrong_device());
        };
        self.worker.restore(state.registers)?;
        self.config.restore(&state.config)?;
        self.signals().restore(state.interrupts)?;
        self.configure();
        Ok(())
    }

    fn reset(&mut self) {
        self.worker.write(Register::Status, 0);
        self.config = self.layout.space.clone();
        self.signals().routing = Routing::new(self.worker.description().queue_count);
        self.configure();
    }
}

#[cfg(test)]
#[path = "pci_test.rs"]
mod tests;
