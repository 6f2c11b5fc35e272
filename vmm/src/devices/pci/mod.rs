//! One PCI bus: the chipset that firmware looks for, and a slot for each device.

mod bridges;
mod config_space;
pub mod msix;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use acpi_tables::{Aml, aml};
use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use config_space::{ConfigSpace, SavedConfig};

use super::{Bus, Device, DeviceState, Stateful, wrong_device};
use crate::base::{lock, shared};
use crate::hv::memory::layout;

/// An address is written here, and its register is then at the port four above.
const ADDRESS_PORT: u16 = 0xcf8;
const PORT_COUNT: u8 = 8;
const DATA: u64 = 4;
const ADDRESS_ENABLED: u32 = 1 << 31;
/// The slots before it hold the chipset.
const FIRST_SLOT: usize = 2;
/// All devices share it, and only a driver that does not use MSI-X.
pub const IRQ: u32 = 16;
/// Firmware puts no window lower, however little RAM there is.
const LOWEST_WINDOW: u64 = 2 << 30;

/// A device on the bus. As a [`Device`], it is its window of memory.
pub trait Function: Device {
    fn read_config(&mut self, offset: usize, data: &mut [u8]);
    fn write_config(&mut self, offset: usize, data: &[u8]);
    /// Where it answers now. The guest can move that.
    fn window(&self) -> Option<Range<u64>>;
}

pub type SharedFunction = Arc<Mutex<dyn Function>>;

/// The configuration ports, and what is behind them.
pub struct Root {
    address: u32,
    /// Each by its slot and function.
    bridges: Vec<([usize; 2], ConfigSpace)>,
    has_south_bridge: bool,
    functions: Vec<SharedFunction>,
}

#[derive(Deserialize, Serialize)]
pub struct State {
    address: u32,
    bridges: Vec<SavedConfig>,
}

enum Addressed<'a> {
    Bridge(&'a mut ConfigSpace),
    Function(&'a SharedFunction),
}

impl Root {
    /// Only firmware needs the south bridge.
    pub fn new(functions: Vec<SharedFunction>, has_south_bridge: bool) -> Self {
        Self {
            address: 0,
            bridges: bridges::at_power_on(has_south_bridge),
            has_south_bridge,
            functions,
        }
    }

    /// `low_ram_end` is where the addresses for windows may start.
    pub fn attach(
        self,
        ports: &mut Bus,
        mmio: &mut Bus,
        low_ram_end: u64,
        table: &mut Vec<u8>,
    ) -> Result<Arc<Mutex<Self>>> {
        let start = u32::try_from(low_ram_end.max(LOWEST_WINDOW))?;
        let windows = Windows {
            start: start.into(),
            functions: self.functions.clone(),
        };
        mmio.attach(start, (layout::IO_APIC - start).into(), shared(windows));
        self.describe(start..layout::IO_APIC, table);
        let root = shared(self);
        ports.attach(ADDRESS_PORT, PORT_COUNT.into(), root.clone());
        Ok(root)
    }

    fn describe(&self, memory: Range<u32>, table: &mut Vec<u8>) {
        let mut routes = aml::PackageBuilder::new();
        for slot in (FIRST_SLOT..).take(self.functions.len()) {
            // Any function of the slot, INTA#, and no link device.
            let address = slot << 16 | 0xffff;
            routes.add_element(&aml::Package::new(vec![
                &address,
                &aml::ZERO,
                &aml::ZERO,
                &IRQ,
            ]));
        }
        let uncached = aml::AddressSpaceCacheable::NotCacheable;
        aml::Device::new(
            "_SB_.PCI0".into(),
            vec![
                &aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0A03")),
                &aml::Name::new("_UID".into(), &aml::ZERO),
                &aml::Name::new(
                    "_CRS".into(),
                    &aml::ResourceTemplate::new(vec![
                        &aml::AddressSpace::new_bus_number(0u16, 0),
                        &aml::IO::new(ADDRESS_PORT, ADDRESS_PORT, 1, PORT_COUNT),
                        &aml::AddressSpace::new_io(0, ADDRESS_PORT - 1, None),
                        &aml::AddressSpace::new_io(
                            ADDRESS_PORT + u16::from(PORT_COUNT),
                            u16::MAX,
                            None,
                        ),
                        &aml::AddressSpace::new_memory(
                            uncached,
                            true,
                            memory.start,
                            memory.end - 1,
                            None,
                        ),
                    ]),
                ),
                &aml::Name::new("_PRT".into(), &routes),
            ],
        )
        .to_aml_bytes(table);
    }

    /// What an access at this offset among the ports reaches, and at which register.
    fn addressed(&mut self, offset: u64) -> Option<(Addressed<'_>, usize)> {
        let [register, place, bus, _] = self.address.to_le_bytes().map(usize::from);
        if self.address & ADDRESS_ENABLED == 0 || bus != 0 {
            return None;
        }
        let register = register & !3 | usize::try_from(offset.checked_sub(DATA)?).ok()?;
        let found = match [place >> 3, place & 7] {
            [slot, 0] if slot >= FIRST_SLOT => {
                Addressed::Function(self.functions.get(slot - FIRST_SLOT)?)
            }
            place => Addressed::Bridge(&mut self.bridges.iter_mut().find(|it| it.0 == place)?.1),
        };
        Some((found, register))
    }
}

impl Device for Root {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        if (offset, data.len()) == (0, 4) {
            return data.copy_from_slice(&self.address.to_le_bytes());
        }
        match self.addressed(offset) {
            Some((Addressed::Bridge(space), register)) => space.read(register, data),
            Some((Addressed::Function(it), register)) => lock(it).read_config(register, data),
            None => {}
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        if let (0, Ok(address)) = (offset, data.try_into()) {
            self.address = u32::from_le_bytes(address);
        }
        match self.addressed(offset) {
            Some((Addressed::Bridge(space), register)) => space.write(register, data),
            Some((Addressed::Function(it), register)) => lock(it).write_config(register, data),
            None => {}
        }
    }
}

impl Stateful for Root {
    fn save(&self) -> DeviceState {
        DeviceState::PciRoot(State {
            address: self.address,
            bridges: self.bridges.iter().map(|(_, space)| space.save()).collect(),
        })
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        match state {
            DeviceState::PciRoot(state) if state.bridges.len() == self.bridges.len() => {
                self.address = state.address;
                (self.bridges.iter_mut().zip(&state.bridges))
                    .try_for_each(|((_, space), saved)| space.restore(saved))
            }
            _ => Err(wrong_device()),
        }
    }

    fn reset(&mut self) {
        (self.address, self.bridges) = (0, bridges::at_power_on(self.has_south_bridge));
    }
}

/// The addresses among which the guest places the functions' windows.
struct Windows {
    start: u64,
    functions: Vec<SharedFunction>,
}

impl Windows {
    fn access(&self, offset: u64, access: impl FnOnce(&mut dyn Function, u64)) {
        let address = self.start + offset;
        for function in &self.functions {
            let mut function = lock(function);
            if let Some(window) = function.window().filter(|it| it.contains(&address)) {
                return access(&mut *function, address - window.start);
            }
        }
    }
}

impl Device for Windows {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        self.access(offset, |function, offset| function.read(offset, data));
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        self.access(offset, |function, offset| function.write(offset, data));
    }
}
