//! The power button, power-off and reset, and how a reset after a panic is told from any other.
//!
//! Just before it resets the machine, Linux tells the BIOS whether the reboot is warm or cold,
//! through a word in low memory. `reboot=panic_warm` makes only a panic's reboot warm. This works
//! with any stock kernel, and needs neither a driver nor a search of the console's text.

use acpi_tables::{Aml, aml};
use anyhow::Result;
use vm_memory::{Bytes, GuestAddress};

use super::chipset::IrqPin;
use super::{Bus, Device};
use crate::base::shared;
use crate::base::{ExitHandle, ExitReason};
use crate::hv::memory::{GuestRam, layout};

/// ACPI's sleep control and status register.
pub const SLEEP_PORT: u16 = 0x600;
pub const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_ENABLE: u8 = 1 << 5;
/// The keyboard controller's command port, which ACPI's reset register names too.
pub const RESET_PORT: u8 = 0x64;
pub const RESET_COMMAND: u8 = 0xfe;
/// Linux reads this after an NMI, and takes its top bits for hardware errors.
const NMI_STATUS_PORT: u16 = 0x61;

const WARM_REBOOT: u16 = 0x1234;
const NO_REBOOT: u16 = 0xffff;

pub trait PowerButton: Send {
    fn press(&mut self);
}

/// A hardware-reduced machine's, behind a Generic Event Device (ACPI 6.5, section 5.6.9). Its
/// interrupt is an edge and means nothing else, so it has no registers and no state.
pub struct EventButton(pub IrqPin);

impl EventButton {
    pub const IRQ: u32 = 3;

    pub fn describe(table: &mut Vec<u8>) {
        let (button, pressed) = (aml::Path::new("\\_SB_.PWRB"), 0x80u8);
        let id = aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0C0C"));
        aml::Device::new("_SB_.PWRB".into(), vec![&id]).to_aml_bytes(table);
        let interrupt = aml::Interrupt::new(true, true, false, false, Self::IRQ);
        aml::Device::new(
            "_SB_.GED_".into(),
            vec![
                &aml::Name::new("_HID".into(), &"ACPI0013"),
                &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&interrupt])),
                &aml::Method::new(
                    "_EVT".into(),
                    1,
                    true,
                    vec![&aml::Notify::new(&button, &pressed)],
                ),
            ],
        )
        .to_aml_bytes(table);
    }
}

impl PowerButton for EventButton {
    fn press(&mut self) {
        self.0.set(true);
        self.0.set(false);
    }
}

pub fn attach(ports: &mut Bus, ram: &GuestRam, exit: &ExitHandle) -> Result<()> {
    ram.write_obj(NO_REBOOT, GuestAddress(layout::REBOOT_FLAG))?;
    // For a kernel that reboots by calling the BIOS: mov al, RESET_COMMAND; out RESET_PORT, al
    let reset_code = [0xb0, RESET_COMMAND, 0xe6, RESET_PORT];
    ram.write_slice(&reset_code, GuestAddress(layout::RESET_VECTOR))?;

    ports.attach(SLEEP_PORT, 1, shared(Sleep(exit.clone())));
    ports.attach(RESET_PORT, 1, shared(Reset(exit.clone(), ram.clone())));
    ports.attach(NMI_STATUS_PORT, 1, shared(NoErrors));
    Ok(())
}

/// A triple fault is one way to reboot, if the kernel has said that it means to.
pub fn after_triple_fault(ram: &GuestRam) -> ExitReason {
    announced_reboot(ram).unwrap_or(ExitReason::Crashed)
}

fn announced_reboot(ram: &GuestRam) -> Option<ExitReason> {
    match ram.read_obj(GuestAddress(layout::REBOOT_FLAG)).ok()? {
        NO_REBOOT => None,
        WARM_REBOOT => Some(ExitReason::Panicked),
        _ => Some(ExitReason::Rebooted),
    }
}

struct Sleep(ExitHandle);

impl Device for Sleep {
    fn read(&mut self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&mut self, _: u64, data: &[u8]) {
        if data == [SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE] {
            self.0.finish(Ok(ExitReason::PoweredOff));
        }
    }
}

struct Reset(ExitHandle, GuestRam);

impl Device for Reset {
    fn read(&mut self, _: u64, data: &mut [u8]) {
        // Ready for a command, yet with output that never drains: drivers see no keyboard.
        data.fill(1);
    }

    fn write(&mut self, _: u64, data: &[u8]) {
        if data == [RESET_COMMAND] {
            let reason = announced_reboot(&self.1).unwrap_or(ExitReason::Rebooted);
            self.0.finish(Ok(reason));
        }
    }
}

struct NoErrors;

impl Device for NoErrors {
    fn read(&mut self, _: u64, data: &mut [u8]) {
        data.fill(0);
    }
}
