//! How a virtio device on PCI interrupts: with an MSI-X vector, or else on its pin.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::base::lock;
use crate::devices::chipset::{Chipset, IrqPin};
use crate::devices::pci::msix::Msix;
use crate::devices::virtio::worker::{CONFIG_CHANGED, Interrupts, QUEUE_USED};

pub const NO_VECTOR: u16 = 0xffff;

pub struct Signals {
    pub chipset: Arc<dyn Chipset>,
    pub routing: Routing,
    pin: IrqPin,
    may_use_pin: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Routing {
    pub msix: Msix,
    /// That of a change of the configuration, and then each queue's.
    vectors: Vec<u16>,
    /// The causes that the driver has yet to read.
    status: u8,
}

impl Routing {
    pub fn new(queues: usize) -> Self {
        Self {
            msix: Msix::new(1 + queues),
            vectors: vec![NO_VECTOR; 1 + queues],
            status: 0,
        }
    }
}

impl Signals {
    pub fn new(chipset: Arc<dyn Chipset>, pin: IrqPin, queues: usize) -> Self {
        Self {
            chipset,
            routing: Routing::new(queues),
            pin,
            may_use_pin: true,
        }
    }

    /// `queue` is `None` for the configuration's vector.
    pub fn vector(&self, queue: Option<usize>) -> u16 {
        let vector = self.routing.vectors.get(source(queue));
        vector.copied().unwrap_or(NO_VECTOR)
    }

    /// The driver reads the vector back, to learn whether it exists.
    pub fn set_vector(&mut self, queue: Option<usize>, vector: u16) {
        let exists = usize::from(vector) < self.routing.msix.vector_count();
        if let Some(slot) = self.routing.vectors.get_mut(source(queue)) {
            *slot = if exists { vector } else { NO_VECTOR };
        }
    }

    /// Follows the configuration space.
    pub fn configure(&mut self, msix_control: u16, may_use_pin: bool) {
        self.routing.msix.set_control(msix_control, &*self.chipset);
        self.may_use_pin = may_use_pin;
        self.drive_pin();
    }

    pub fn take_status(&mut self) -> u8 {
        let status = std::mem::take(&mut self.routing.status);
        self.drive_pin();
        status
    }

    /// [`Self::configure`] must follow.
    pub fn restore(&mut self, saved: Routing) -> Result<()> {
        let counts = [saved.vectors.len(), saved.msix.vector_count()];
        ensure!(
            counts == [self.routing.vectors.len(); 2],
            "a virtio device has other interrupts than its state"
        );
        self.routing = saved;
        Ok(())
    }

    fn raise(&mut self, queue: Option<usize>, cause: u8) {
        let uses_msix = self.routing.msix.is_enabled();
        if !uses_msix || cause == CONFIG_CHANGED {
            self.routing.status |= cause;
        }
        match uses_msix {
            true => self.routing.msix.raise(self.vector(queue), &*self.chipset),
            false => self.drive_pin(),
        }
    }

    /// Whether it asserts its pin, or would if that were allowed.
    pub fn wants_pin(&self) -> bool {
        self.routing.status != 0 && !self.routing.msix.is_enabled()
    }

    fn drive_pin(&mut self) {
        self.pin.set(self.may_use_pin && self.wants_pin());
    }
}

fn source(queue: Option<usize>) -> usize {
    queue.map_or(0, |queue| queue.saturating_add(1))
}

impl Interrupts for Mutex<Signals> {
    fn queue_used(&self, queue: usize) {
        lock(self).raise(Some(queue), QUEUE_USED);
    }

    fn config_changed(&self) {
        lock(self).raise(None, CONFIG_CHANGED);
    }

    fn clear(&self) {
        let mut signals = lock(self);
        signals.routing.vectors.fill(NO_VECTOR);
        signals.routing.msix.forget_pending();
        signals.take_status();
    }
}
