//! A function's MSI-X table and pending bits (PCI Local Bus 3.0, section 6.8.2).

use serde::{Deserialize, Serialize};

use crate::devices::chipset::Chipset;
use crate::devices::{read_from, write_to};

pub const CAPABILITY: u8 = 0x11;
/// In the capability's message control.
pub const ENABLED: u16 = 1 << 15;
pub const ALL_MASKED: u16 = 1 << 14;

const ENTRY_SIZE: u64 = 16;

#[derive(Clone, Deserialize, Serialize)]
pub struct Msix {
    vectors: Vec<Vector>,
    /// A copy from the configuration space.
    #[serde(skip)]
    control: u16,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
struct Vector {
    address: u64,
    data: u32,
    masked: bool,
    pending: bool,
}

impl Msix {
    /// The pending bits of up to 64 vectors fit one word.
    pub fn new(vectors: usize) -> Self {
        let unused = Vector {
            address: 0,
            data: 0,
            masked: true,
            pending: false,
        };
        Self {
            vectors: vec![unused; vectors],
            control: 0,
        }
    }

    pub fn vector_count(&self) -> usize {
        self.vectors.len()
    }

    pub fn is_enabled(&self) -> bool {
        self.control & ENABLED != 0
    }

    pub fn set_control(&mut self, control: u16, chipset: &dyn Chipset) {
        self.control = control;
        self.send_pending(chipset);
    }

    /// Does nothing for a vector that does not exist.
    pub fn raise(&mut self, vector: u16, chipset: &dyn Chipset) {
        if let Some(vector) = self.vectors.get_mut(usize::from(vector)) {
            vector.pending = true;
            self.send_pending(chipset);
        }
    }

    pub fn forget_pending(&mut self) {
        self.vectors.iter_mut().for_each(|it| it.pending = false);
    }

    pub fn read_table(&self, offset: u64, data: &mut [u8]) {
        if let Some(vector) = self.vectors.get(index(offset)) {
            read_from(&vector.entry(), offset % ENTRY_SIZE, data);
        }
    }

    pub fn write_table(&mut self, offset: u64, data: &[u8], chipset: &dyn Chipset) {
        if let Some(vector) = self.vectors.get_mut(index(offset)) {
            let mut entry = vector.entry();
            write_to(&mut entry, offset % ENTRY_SIZE, data);
            let [address @ .., a, b, c, d, control, _, _, _] = entry;
            vector.address = u64::from_le_bytes(address);
            vector.data = u32::from_le_bytes([a, b, c, d]);
            vector.masked = control & 1 == 1;
            self.send_pending(chipset);
        }
    }

    pub fn read_pending(&self, offset: u64, data: &mut [u8]) {
        let bits =
            (self.vectors.iter().rev()).fold(0, |bits, it| bits << 1 | u64::from(it.pending));
        read_from(&bits.to_le_bytes(), offset, data);
    }

    fn send_pending(&mut self, chipset: &dyn Chipset) {
        if self.control & (ENABLED | ALL_MASKED) != ENABLED {
            return;
        }
        for vector in self
            .vectors
            .iter_mut()
            .filter(|it| it.pending && !it.masked)
        {
            vector.pending = false;
            chipset.send_message(vector.address, vector.data);
        }
    }
}

impl Vector {
    fn entry(&self) -> [u8; 16] {
        let high = u64::from(self.masked) << 32 | u64::from(self.data);
        (u128::from(high) << 64 | u128::from(self.address)).to_le_bytes()
    }
}

fn index(offset: u64) -> usize {
    usize::try_from(offset / ENTRY_SIZE).unwrap_or(usize::MAX)
}
