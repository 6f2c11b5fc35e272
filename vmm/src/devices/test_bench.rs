//! The two QEMU devices that bare-metal test suites expect. Only Multiboot guests get them.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::pc::fw_cfg::{self, KEY_CPUS, KEY_MAX_CPUS, KEY_RAM_SIZE};
use super::{Bus, Device, DeviceState, Stateful, wrong_device};
use crate::base::shared;
use crate::base::{ExitHandle, ExitReason};

const EXIT_PORT: u16 = 0xf4;

pub fn attach(
    ports: &mut Bus,
    ram_size: u64,
    vcpus: u8,
    exit: &ExitHandle,
) -> Arc<Mutex<dyn Stateful>> {
    ports.attach(EXIT_PORT, 1, shared(Exit(exit.clone())));
    let config = shared(FirmwareConfig {
        ram_size,
        vcpus,
        unread: 0,
    });
    ports.attach(fw_cfg::PORT, fw_cfg::PORT_COUNT.into(), config.clone());
    config
}

struct Exit(ExitHandle);

impl Device for Exit {
    fn write(&mut self, _: u64, data: &[u8]) {
        if let [status, high @ ..] = data {
            // A failure must not turn into success by losing its high bits.
            let fits = high.iter().all(|&byte| byte == 0);
            let status = if fits { *status } else { u8::MAX };
            self.0.finish(Ok(ExitReason::Exited(status)));
        }
    }
}

/// The three numbers of fw_cfg that they read.
struct FirmwareConfig {
    ram_size: u64,
    vcpus: u8,
    unread: u64,
}

impl Stateful for FirmwareConfig {
    fn save(&self) -> DeviceState {
        let unread = self.unread;
        DeviceState::FirmwareConfig { unread }
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::FirmwareConfig { unread } = state else {
            return Err(wrong_device());
        };
        self.unread = unread;
        Ok(())
    }

    fn reset(&mut self) {
        self.unread = 0;
    }
}

impl Device for FirmwareConfig {
    fn read(&mut self, _: u64, data: &mut [u8]) {
        for byte in data {
            *byte = self.unread.to_le_bytes()[0];
            self.unread >>= 8;
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        if let (0, &[low, high]) = (offset, data) {
            self.unread = match u16::from_le_bytes([low, high]) {
                KEY_RAM_SIZE => self.ram_size,
                KEY_CPUS | KEY_MAX_CPUS => self.vcpus.into(),
                _ => 0,
            };
        }
    }
}
