//! Intel's 440FX chipset, by which SeaBIOS and OVMF recognise the machine.
//!
//! Firmware writes their own registers and reads them back, but none of them has an effect: the
//! memory below 1 MiB is always RAM, and ACPI's registers answer wherever firmware puts them.

use super::config_space::{ConfigSpace, DEVICE_SPECIFIC};

const INTEL: u16 = 0x8086;
const HOST_BRIDGE: u32 = 0x06_00_00;
const ISA_BRIDGE: u32 = 0x06_01_00;
const OTHER_BRIDGE: u32 = 0x06_80_00;
/// With this bit of DEVACTB set, SeaBIOS takes system management mode to be set up, and never enters it.
const APMC_ENABLED: (usize, u8) = (0x5b, 1 << 1);

/// Each with its slot and function.
pub fn at_power_on(has_south_bridge: bool) -> Vec<([usize; 2], ConfigSpace)> {
    let bridge = |device, class, revision| {
        let mut space = ConfigSpace::new(INTEL, device, class, revision);
        space.let_guest_write(DEVICE_SPECIFIC, &[0xff; 256]);
        space
    };
    let mut bridges = vec![([0, 0], bridge(0x1237, HOST_BRIDGE, 2))];
    if has_south_bridge {
        let mut power_management = bridge(0x7113, OTHER_BRIDGE, 3);
        power_management.set(APMC_ENABLED.0, &[APMC_ENABLED.1]);
        bridges.push(([1, 0], bridge(0x7000, ISA_BRIDGE, 0).multifunction()));
        bridges.push(([1, 3], power_management));
    }
    bridges
}
