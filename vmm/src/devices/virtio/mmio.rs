//! The MMIO transport (virtio 1.2, section 4.2): a fixed window of registers, and one interrupt.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use acpi_tables::{Aml, aml};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::*;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::Device;
use super::registers::{Register, Ring, SavedRegisters};
use super::worker::{CONFIG_CHANGED, Interrupts, QUEUE_USED, Worker};
use crate::devices::{self, DeviceState, Stateful, read_from};
use crate::hv::memory::GuestRam;

pub const WINDOW_SIZE: u32 = 0x1000;
/// The register that the driver writes to announce requests.
pub const DOORBELL: u32 = VIRTIO_MMIO_QUEUE_NOTIFY;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VENDOR: u32 = u32::from_le_bytes(*b"pmcv");

pub struct Mmio {
    pub worker: Worker<Irq>,
}

pub struct Irq {
    /// For an edge-triggered irqfd.
    pub event: EventFd,
    status: AtomicU32,
}

#[derive(Deserialize, Serialize)]
pub struct State {
    #[serde(flatten)]
    registers: SavedRegisters,
    interrupt_status: u32,
}

impl Mmio {
    pub fn new(device: Box<dyn Device>, memory: GuestRam) -> io::Result<Self> {
        let irq = Irq {
            event: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
            status: AtomicU32::new(0),
        };
        Worker::new(device, memory, irq).map(|worker| Self { worker })
    }

    /// Debian's kernels cannot be told of these devices on the command line.
    pub fn describe(number: u32, address: u32, irq: u32, table: &mut Vec<u8>) {
        let window = aml::Memory32Fixed::new(true, address, WINDOW_SIZE);
        let interrupt = aml::Interrupt::new(true, true, false, false, irq);
        let resources = aml::ResourceTemplate::new(vec![&window, &interrupt]);
        aml::Device::new(
            format!("_SB_.V{number:03}").as_str().into(),
            vec![
                &aml::Name::new("_HID".into(), &"LNRO0005"),
                &aml::Name::new("_UID".into(), &number),
                &aml::Name::new("_CRS".into(), &resources),
            ],
        )
        .to_aml_bytes(table);
    }
}

fn register_at(offset: u32) -> Option<Register> {
    Some(match offset {
        VIRTIO_MMIO_DEVICE_FEATURES => Register::DeviceFeatures,
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeaturesPage,
        VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeatures,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeaturesPage,
        VIRTIO_MMIO_QUEUE_SEL => Register::SelectedQueue,
        VIRTIO_MMIO_QUEUE_NUM_MAX => Register::QueueMaxSize,
        VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
        VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
        VIRTIO_MMIO_STATUS => Register::Status,
        VIRTIO_MMIO_QUEUE_DESC_LOW => Register::QueueAddress(Ring::Descriptors, false),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::QueueAddress(Ring::Descriptors, true),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::QueueAddress(Ring::Available, false),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::QueueAddress(Ring::Available, true),
        VIRTIO_MMIO_QUEUE_USED_LOW => Register::QueueAddress(Ring::Used, false),
        VIRTIO_MMIO_QUEUE_USED_HIGH => Register::QueueAddress(Ring::Used, true),
        _ => return None,
    })
}

impl devices::Device for Mmio {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        let (worker, device) = (&self.worker, self.worker.description());
        data.fill(0);
        match u32::try_from(offset) {
            Ok(offset @ VIRTIO_MMIO_CONFIG..) => {
                read_from(&device.config, (offset - VIRTIO_MMIO_CONFIG).into(), data);
            }
            Ok(offset) if data.len() == 4 => {
                let value = match offset {
                    VIRTIO_MMIO_INTERRUPT_STATUS => worker.interrupts().status.load(SeqCst),
                    VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
                    VIRTIO_MMIO_VERSION => 2,
                    VIRTIO_MMIO_DEVICE_ID => device.kind,
                    VIRTIO_MMIO_VENDOR_ID => VENDOR,
                    // A length of all ones means that there is no shared memory region.
                    VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
                    _ => register_at(offset).map_or(0, |register| worker.read(register)),
                };
                data.copy_from_slice(&value.to_le_bytes());
            }
            _ => {}
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        let (Ok(offset), Ok(value)) = (u32::try_from(offset), data.try_into()) else {
            return;
        };
        let (worker, value) = (&self.worker, u32::from_le_bytes(value));
        match offset {
            VIRTIO_MMIO_INTERRUPT_ACK => _ = worker.interrupts().status.fetch_and(!value, SeqCst),
            DOORBELL => worker.wake(),
            _ => register_at(offset).map_or((), |register| worker.write(register, value)),
        }
    }
}

impl Stateful for Mmio {
    fn hold(&mut self, held: bool) {
        self.worker.hold(held);
    }

    fn save(&self) -> DeviceState {
        DeviceState::VirtioMmio(State {
            registers: self.worker.save(),
            interrupt_status: self.worker.interrupts().status.load(SeqCst),
        })
    }

    fn restore(&mut self, state: DeviceState) -> anyhow::Result<()> {
        let DeviceState::VirtioMmio(state) = state else {
            return Err(devices::wrong_device());
        };
        self.worker.restore(state.registers)?;
        // KVM delivers an interrupt a moment after it is raised, so the saved controllers may lack it.
        if state.interrupt_status != 0 {
            self.worker.interrupts().raise(state.interrupt_status);
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.worker.write(Register::Status, 0);
    }
}

impl Irq {
    fn raise(&self, cause: u32) {
        self.status.fetch_or(cause, SeqCst);
        _ = self.event.write(1);
    }
}

impl Interrupts for Irq {
    fn queue_used(&self, _: usize) {
        self.raise(QUEUE_USED.into());
    }

    fn config_changed(&self) {
        self.raise(CONFIG_CHANGED.into());
    }

    fn clear(&self) {
        self.status.store(0, SeqCst);
    }
}

#[cfg(test)]
#[path = "mmio_test.rs"]
mod tests;
