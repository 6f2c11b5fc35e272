//! The port through which a guest's kernel reports its panic, as in QEMU's `pvpanic`.

use acpi_tables::{Aml, aml};

use crate::base::{ExitHandle, ExitReason, shared};
use crate::devices::{Bus, Device};

const PORT: u16 = 0x505;
const PANICKED: u8 = 1 << 0;
/// The guest has panicked and goes on into its crash kernel, which saves a dump and reboots.
const CRASH_KERNEL_LOADED: u8 = 1 << 1;

pub fn attach(ports: &mut Bus, exit: &ExitHandle, table: &mut Vec<u8>) {
    ports.attach(PORT, 1, shared(PanicPort(exit.clone())));
    let port = aml::IO::new(PORT, PORT, 1, 1);
    aml::Device::new(
        "_SB_.PEVT".into(),
        vec![
            &aml::Name::new("_HID".into(), &"QEMU0001"),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&port])),
        ],
    )
    .to_aml_bytes(table);
}

struct PanicPort(ExitHandle);

impl Device for PanicPort {
    /// The events that it knows.
    fn read(&mut self, _: u64, data: &mut [u8]) {
        data.fill(PANICKED | CRASH_KERNEL_LOADED);
    }

    fn write(&mut self, _: u64, data: &[u8]) {
        if data == [PANICKED] {
            self.0.finish(Ok(ExitReason::Panicked));
        }
    }
}
