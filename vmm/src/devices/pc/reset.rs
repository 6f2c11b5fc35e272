//! The reset line, and the two ports that pull it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use crate::base::shared;
use crate::devices::{Bus, Device, power};

/// The chipset's reset control register, which ACPI names too.
pub const CONTROL_PORT: u16 = 0xcf9;
pub const FULL_RESET: u8 = 0b110;
const RESET_CPU: u8 = 0b100;

/// It stays pulled until the machine has restarted.
#[derive(Clone)]
pub struct ResetLine {
    is_pulled: Arc<AtomicBool>,
    wake: mpsc::Sender<()>,
}

impl ResetLine {
    /// The receiver gets a message whenever the line is pulled.
    pub fn new() -> (Self, mpsc::Receiver<()>) {
        let ((wake, pulls), is_pulled) = (mpsc::channel(), Arc::default());
        (Self { is_pulled, wake }, pulls)
    }

    pub fn pull(&self) {
        if !self.is_pulled.swap(true, SeqCst) {
            _ = self.wake.send(());
        }
    }

    pub fn is_pulled(&self) -> bool {
        self.is_pulled.load(SeqCst)
    }

    pub fn release(&self) {
        self.is_pulled.store(false, SeqCst);
    }

    /// Call this before the PCI bus is attached, whose ports lie around the first of these.
    pub fn attach(&self, ports: &mut Bus) {
        let port = |pulls| shared(ResetPort(self.clone(), pulls));
        ports.attach(CONTROL_PORT, 1, port(|value| value & RESET_CPU != 0));
        // It reads as all ones, which tells firmware at once that there is no keyboard.
        ports.attach(
            power::RESET_PORT,
            1,
            port(|value| value == power::RESET_COMMAND),
        );
    }
}

/// With the values that pull the line.
struct ResetPort(ResetLine, fn(u8) -> bool);

impl Device for ResetPort {
    fn write(&mut self, _: u64, data: &[u8]) {
        if data.first().copied().is_some_and(self.1) {
            self.0.pull();
        }
    }
}
