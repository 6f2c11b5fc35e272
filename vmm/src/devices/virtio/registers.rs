//! The registers that a driver sets a device up with (virtio 1.2, section 4.2.2).

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};

use super::Description;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VENDOR: u32 = u32::from_le_bytes(*b"pmcv");
const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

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

    pub fn read(&self, device: &Description, register: u32) -> u32 {
        let queue = self.queues.get(self.selected_queue as usize);
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => device.kind,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let offered = (device.features | TRANSPORT_FEATURES).to_le_bytes();
                let page = offered
                    .as_chunks()
                    .0
                    .get(self.device_features_page as usize);
                page.copied().map_or(0, u32::from_le_bytes)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => self.status,
            // A length of all ones means that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    pub fn write(&mut self, device: &Description, register: u32, value: u32) {
        let negotiating = self.status & VIRTIO_CONFIG_S_FEATURES_OK == 0;
        match register {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => self.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if negotiating && self.driver_features_page < 2 => {
                let shift = 32 * self.driver_features_page;
                self.driver_features &= !(u64::from(u32::MAX) << shift);
                self.driver_features |= u64::from(value) << shift;
            }
            VIRTIO_MMIO_QUEUE_SEL => self.selected_queue = value,
            VIRTIO_MMIO_STATUS if value == 0 => *self = Self::new(device),
            VIRTIO_MMIO_STATUS => {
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

    fn write_queue(&mut self, register: u32, value: u32) {
        let Some(queue) = self.queues.get_mut(self.selected_queue as usize) else {
            return;
        };
        match register {
            VIRTIO_MMIO_QUEUE_READY => {
                queue.set_event_idx(self.driver_features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
                queue.set_ready(value == 1);
            }
            _ if queue.ready() => {}
            VIRTIO_MMIO_QUEUE_NUM => _ = queue.try_set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }
}
