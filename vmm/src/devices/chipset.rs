//! What devices ask of KVM while the guest runs: interrupts, and doorbells that cause no return.

use std::sync::{Arc, Mutex};

use kvm_bindings::kvm_msi;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use vmm_sys_util::eventfd::EventFd;

use crate::base::lock;

pub trait Chipset: Send + Sync {
    /// Delivers a message-signalled interrupt. One that reaches no processor is lost, as on a PC.
    fn send_message(&self, address: u64, data: u32);
    fn set_line(&self, irq: u32, level: bool);
    /// Has each write to `address` signal `bell`. Where that fails, the writes reach the bus.
    fn add_doorbell(&self, bell: &EventFd, address: u64);
    fn remove_doorbell(&self, bell: &EventFd, address: u64);
}

impl Chipset for VmFd {
    fn send_message(&self, address: u64, data: u32) {
        _ = self.signal_msi(kvm_msi {
            address_lo: (address & 0xffff_ffff) as u32,
            address_hi: (address >> 32) as u32,
            data,
            ..Default::default()
        });
    }

    fn set_line(&self, irq: u32, level: bool) {
        _ = self.set_irq_line(irq, level);
    }

    fn add_doorbell(&self, bell: &EventFd, address: u64) {
        _ = self.register_ioevent(bell, &IoEventAddress::Mmio(address), NoDatamatch);
    }

    fn remove_doorbell(&self, bell: &EventFd, address: u64) {
        _ = self.unregister_ioevent(bell, &IoEventAddress::Mmio(address), NoDatamatch);
    }
}

/// A device's connection to an interrupt line, which is high while any of its devices asserts it.
pub struct IrqPin {
    chipset: Arc<dyn Chipset>,
    irq: u32,
    /// How many pins assert the line.
    asserting: Arc<Mutex<usize>>,
    level: bool,
}

impl IrqPin {
    pub fn new(chipset: Arc<dyn Chipset>, irq: u32) -> Self {
        Self {
            chipset,
            irq,
            asserting: Arc::default(),
            level: false,
        }
    }

    /// Another pin on the same line.
    pub fn share(&self) -> Self {
        Self {
            asserting: Arc::clone(&self.asserting),
            ..Self::new(Arc::clone(&self.chipset), self.irq)
        }
    }

    pub fn set(&mut self, level: bool) {
        if std::mem::replace(&mut self.level, level) != level {
            let mut asserting = lock(&self.asserting);
            *asserting = if level {
                *asserting + 1
            } else {
                *asserting - 1
            };
            self.chipset.set_line(self.irq, *asserting > 0);
        }
    }
}

/// Remembers what it is asked.
#[cfg(any(test, fuzzing))]
#[derive(Default)]
pub struct FakeChipset {
    pub messages: Mutex<Vec<(u64, u32)>>,
    pub high_lines: Mutex<std::collections::BTreeSet<u32>>,
    pub doorbells: Mutex<Vec<u64>>,
}

#[cfg(any(test, fuzzing))]
impl Chipset for FakeChipset {
    fn send_message(&self, address: u64, data: u32) {
        lock(&self.messages).push((address, data));
    }

    fn set_line(&self, irq: u32, level: bool) {
        let mut lines = lock(&self.high_lines);
        _ = if level {
            lines.insert(irq)
        } else {
            lines.remove(&irq)
        };
    }

    fn add_doorbell(&self, _: &EventFd, address: u64) {
        lock(&self.doorbells).push(address);
    }

    fn remove_doorbell(&self, _: &EventFd, address: u64) {
        let mut doorbells = lock(&self.doorbells);
        let known = doorbells.iter().position(|&it| it == address);
        doorbells.remove(known.expect("a doorbell that was added"));
    }
}
