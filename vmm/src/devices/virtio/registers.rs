//! The registers that a driver sets a device up with. Each transport has its own places for them.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};

use super::Description;

const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

#[derive(Clone, Copy, PartialEq)]
pub enum Register {
    DeviceFeaturesPage,
    DeviceFeatures,
    DriverFeaturesPage,
    DriverFeatures,
    Status,
    SelectedQueue,
    QueueMaxSize,
    QueueSize,
    QueueReady,
    /// The low half of a ring's address, or with `true` its high half.
    QueueAddress(Ring, bool),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ring {
    Descriptors,
    Available,
    Used,
}

/// All that the driver can change, apart from the interrupt status.
pub struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    pub driver_features: u64,
    selected_queue: u32,
    pub queues: Vec<Queue>,
}

#[derive(Deserialize, Serialize)]
pub struct SavedRegisters {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    queues: Vec<SavedQueue>,
}

#[derive(Deserialize, Serialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Deserialize, Serialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Registers {
    pub fn new(device: &Description) -> Self {
        let queue = |_| Queue::new(device.queue_size).expect("a power of two");
        Self {
            status: 0,
            device_features_page: 0,
            driver_features_page: 0,
            driver_features: 0,
            selected_queue: 0,
            queues: (0..device.queue_count).map(queue).collect(),
        }
    }

    pub fn save(&self) -> SavedRegisters {
        SavedRegisters {
            status: self.status,
            device_features_page: self.device_features_page,
            driver_features_page: self.driver_features_page,
            driver_features: self.driver_features,
            selected_queue: self.selected_queue,
            queues: (self.queues.iter().map(|queue| SavedQueue(queue.state()))).collect(),
        }
    }

    /// Addresses need no check here, as a driver may give any.
    pub fn restore(device: &Description, saved: SavedRegisters) -> Result<Self> {
        ensure!(
            saved.queues.len() == device.queue_count
                && (saved.queues.iter()).all(|queue| queue.0.max_size == device.queue_size),
            "a virtio device has other queues than its state"
        );
        let queues = saved.queues.into_iter().map(|queue| queue.0.try_into());
        Ok(Self {
            status: saved.status,
            device_features_page: saved.device_features_page,
            driver_features_page: saved.driver_features_page,
            driver_features: saved.driver_features,
            selected_queue: saved.selected_queue,
            queues: (queues.collect::<Result<_, _>>()).context("a virtio queue is impossible")?,
        })
    }

    /// Whether the device may touch its queues.
    pub fn is_live(&self) -> bool {
        let set_up = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        self.status & (set_up | VIRTIO_CONFIG_S_NEEDS_RESET) == set_up
    }

    pub fn demand_reset(&mut self) {
        self.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
    }

    pub fn read(&self, device: &Description, register: Register) -> u32 {
        let queue = self.queues.get(self.selected_queue as usize);
        match register {
            Register::DeviceFeaturesPage => self.device_features_page,
            Register::DeviceFeatures => half(
                device.features | TRANSPORT_FEATURES,
                self.device_features_page,
            ),
            Register::DriverFeaturesPage => self.driver_features_page,
            Register::DriverFeatures => half(self.driver_features, self.driver_features_page),
            Register::Status => self.status,
            Register::SelectedQueue => self.selected_queue,
            Register::QueueMaxSize => queue.map_or(0, |queue| queue.max_size().into()),
            Register::QueueSize => queue.map_or(0, |queue| queue.size().into()),
            Register::QueueReady => queue.is_some_and(Queue::ready).into(),
            Register::QueueAddress(ring, is_high) => {
                let address = queue.map_or(0, |queue| match ring {
                    Ring::Descriptors => queue.desc_table(),
                    Ring::Available => queue.avail_ring(),
                    Ring::Used => queue.used_ring(),
                });
                half(address, is_high.into())
            }
        }
    }

    pub fn write(&mut self, device: &Description, register: Register, value: u32) {
        let negotiating = self.status & VIRTIO_CONFIG_S_FEATURES_OK == 0;
        match register {
            Register::DeviceFeaturesPage => self.device_features_page = value,
            Register::DriverFeaturesPage => self.driver_features_page = value,
            Register::DriverFeatures if negotiating && self.driver_features_page < 2 => {
                let shift = 32 * self.driver_features_page;
                self.driver_features &= !(u64::from(u32::MAX) << shift);
                self.driver_features |= u64::from(value) << shift;
            }
            Register::SelectedQueue => self.selected_queue = value,
            Register::Status if value == 0 => *self = Self::new(device),
            Register::Status => {
                let acceptable = self.driver_features & 1 << VIRTIO_F_VERSION_1 != 0
                    && self.driver_features & !(device.features | TRANSPORT_FEATURES) == 0;
                self.status |= value;
                if !acceptable {
                    self.status &= !VIRTIO_CONFIG_S_FEATURES_OK;
                }
            }
            _ => self.write_queue(register, value),
        }
    }

    fn write_queue(&mut self, register: Register, value: u32) {
        let Some(queue) = self.queues.get_mut(self.selected_queue as usize) else {
            return;
        };
        match register {
            Register::QueueReady => {
                queue.set_event_idx(self.driver_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
                queue.set_ready(value == 1);
            }
            _ if queue.ready() => {}
            Register::QueueSize => _ = queue.try_set_size(value.try_into().unwrap_or(0)),
            Register::QueueAddress(ring, is_high) => {
                let (low, high) = ((!is_high).then_some(value), is_high.then_some(value));
                match ring {
                    Ring::Descriptors => queue.set_desc_table_address(low, high),
                    Ring::Available => queue.set_avail_ring_address(low, high),
                    Ring::Used => queue.set_used_ring_address(low, high),
                }
            }
            _ => {}
        }
    }
}

/// The 32 bits of `value` on this page. All but the first two are zero.
fn half(value: u64, page: u32) -> u32 {
    let bytes = value.to_le_bytes();
    (bytes.as_chunks().0.get(page as usize).copied()).map_or(0, u32::from_le_bytes)
}
