//! Virtio 1 devices, on PCI or MMIO.
//!
//! A [`Device`] only serves queues. Its [`Transport`] gives it registers and interrupts, and a
//! thread of its own, so that a slow host file holds up neither a vCPU nor another device.

mod block;
mod buffers;
mod channel;
mod fs;
pub mod mmio;
mod net;
pub mod pci;
mod queues;
mod registers;
#[cfg(test)]
mod test_driver;
mod worker;

use std::os::fd::BorrowedFd;

pub use block::Block;
pub use channel::Channel;
pub use fs::FileSystem;
pub use net::Net;
use queues::Queues;
use serde::{Deserialize, Serialize};

/// How the guest finds its devices. Manifests store it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// There is no bus to probe, so a kernel boots sooner. Firmware cannot use it.
    #[default]
    Mmio,
    Pci,
}

/// The devices that every VM boots with, after its disks. One line here adds a device: it is wired
/// up, its driver is loaded, and it goes along in snapshots and migrations.
pub const STANDARD: &[Model] = &[];

/// A kind of device that has no settings.
pub struct Model {
    /// Manifests store it, so it never changes. A VM that was saved without the device stays so.
    pub name: &'static str,
    /// The guest's kernel module, which our init loads if the kernel has it.
    pub driver: &'static str,
    pub create: fn() -> Box<dyn Device>,
}

/// What a driver can learn about a device. It never changes.
pub struct Description {
    kind: u32,
    /// The features of this kind of device. The transport adds its own.
    features: u64,
    pub queue_count: usize,
    queue_size: u16,
    config: Vec<u8>,
}

/// Only its queues and registers are saved, so a device that can migrate remembers nothing else.
pub trait Device: Send {
    fn describe(&self) -> Description;

    /// Works on the queues, and leaves no request half done.
    fn serve(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue>;

    /// Forgets what the driver has set up.
    fn reset(&mut self) {}

    /// A host file that calls for [`Device::serve`] whenever it turns readable.
    fn backend(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Whether it also waits for the backend to turn writable, which that does at each of its peer's reads.
    fn is_congested(&self) -> bool {
        false
    }
}

/// The driver broke the rules in a way that no request's status can express.
#[derive(Debug, thiserror::Error)]
pub enum BrokenQueue {
    #[error(transparent)]
    Ring(#[from] virtio_queue::Error),
    #[error("a request's buffers are too short or outside the guest's memory")]
    Request,
}
