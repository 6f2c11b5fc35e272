//! A PCI function's configuration registers (PCI Local Bus 3.0, chapter 6).

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::devices::{read_from, write_to};

const SIZE: usize = 256;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const HEADER_TYPE: usize = 0x0e;
const BAR: usize = 0x10;
const SUBSYSTEM: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
const INTERRUPT_PIN: usize = 0x3d;
/// Where the standard header ends.
pub const DEVICE_SPECIFIC: usize = 0x40;

const DECODES_MEMORY: u16 = 1 << 1;
const INTX_DISABLED: u16 = 1 << 10;
/// Those two, I/O decoding and bus mastering.
const COMMAND_BITS: u16 = DECODES_MEMORY | INTX_DISABLED | 0b101;
const INTERRUPT_STATUS: u8 = 1 << 3;
const HAS_CAPABILITIES: u8 = 1 << 4;
const MULTIFUNCTION: u8 = 1 << 7;

/// SeaBIOS uses fw_cfg only if the host bridge has this subsystem, and virtio asks for its range.
const VIRTUAL_MACHINE: [u16; 2] = [0x1af4, 0x1100];

#[derive(Clone)]
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that the guest can change.
    writable: [u8; SIZE],
    /// Where the next capability goes, and the pointer that must lead to it.
    free: usize,
    last_link: usize,
}

#[derive(Deserialize, Serialize)]
pub struct SavedConfig(#[serde(with = "hex")] Vec<u8>);

impl ConfigSpace {
    /// `class` is the base class, the subclass and the programming interface.
    pub fn new(vendor: u16, device: u16, class: u32, revision: u8) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            free: DEVICE_SPECIFIC,
            last_link: CAPABILITIES,
        };
        space.set(0, [vendor, device].map(u16::to_le_bytes).as_flattened());
        space.set(8, &(class << 8 | u32::from(revision)).to_le_bytes());
        space.set(
            SUBSYSTEM,
            VIRTUAL_MACHINE.map(u16::to_le_bytes).as_flattened(),
        );
        space.let_guest_write(COMMAND, &COMMAND_BITS.to_le_bytes());
        space
    }

    pub fn multifunction(mut self) -> Self {
        self.bytes[HEADER_TYPE] |= MULTIFUNCTION;
        self
    }

    /// With INTA#.
    pub fn with_interrupt_pin(mut self) -> Self {
        self.bytes[INTERRUPT_PIN] = 1;
        self.writable[INTERRUPT_LINE] = 0xff;
        self
    }

    /// With one movable window of 32-bit memory. `size` is a power of two.
    pub fn with_bar(mut self, address: u32, size: u32) -> Self {
        self.set(BAR, &address.to_le_bytes());
        self.let_guest_write(BAR, &size.wrapping_neg().to_le_bytes());
        self
    }

    /// `body` is what follows the link. Returns where the capability starts.
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let start = self.free;
        self.set(start, &[&[id, 0], body].concat());
        self.bytes[self.last_link] = start.to_le_bytes()[0];
        self.bytes[STATUS] |= HAS_CAPABILITIES;
        self.last_link = start + 1;
        self.free = (start + 2 + body.len()).next_multiple_of(4);
        start
    }

    pub fn set(&mut self, offset: usize, bytes: &[u8]) {
        write_to(&mut self.bytes, offset as u64, bytes);
    }

    pub fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }

    pub fn let_guest_write(&mut self, offset: usize, mask: &[u8]) {
        write_to(&mut self.writable, offset as u64, mask);
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_from(&self.bytes, offset as u64, data);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let registers = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), new) in registers.zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }

    /// Where the window is, while the function answers there.
    pub fn bar(&self) -> Option<u64> {
        (self.command() & DECODES_MEMORY != 0).then(|| u32::from_le_bytes(self.get(BAR)).into())
    }

    pub fn may_use_interrupt_pin(&self) -> bool {
        self.command() & INTX_DISABLED == 0
    }

    pub fn set_interrupt_status(&mut self, is_pending: bool) {
        self.bytes[STATUS] &= !INTERRUPT_STATUS;
        self.bytes[STATUS] |= if is_pending { INTERRUPT_STATUS } else { 0 };
    }

    fn command(&self) -> u16 {
        u16::from_le_bytes(self.get(COMMAND))
    }

    pub fn save(&self) -> SavedConfig {
        SavedConfig(self.bytes.into())
    }

    /// Takes only what a guest could have written.
    pub fn restore(&mut self, saved: &SavedConfig) -> Result<()> {
        ensure!(
            saved.0.len() == SIZE && saved.0[..COMMAND] == self.bytes[..COMMAND],
            "a PCI device's state is that of another device"
        );
        self.write(0, &saved.0);
        Ok(())
    }
}
