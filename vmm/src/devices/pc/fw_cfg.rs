//! The port from which firmware learns about the machine, as QEMU's `docs/specs/fw_cfg.rst` has it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::devices::{Device, DeviceState, Stateful, read_from, wrong_device};

/// A 16-bit key is written here, and its value is read byte by byte from the next port.
pub const PORT: u16 = 0x510;
pub const PORT_COUNT: u8 = 2;
pub const KEY_RAM_SIZE: u16 = 0x03;
pub const KEY_CPUS: u16 = 0x05;
pub const KEY_MAX_CPUS: u16 = 0x0f;
const KEY_SIGNATURE: u16 = 0x00;
const KEY_INTERFACES: u16 = 0x01;
const KEY_DIRECTORY: u16 = 0x19;
const FIRST_FILE: u16 = 0x20;
/// And not DMA.
const PORT_INTERFACE: u32 = 1;

/// A name and its contents.
pub type File = (&'static str, Vec<u8>);

pub struct FwCfg {
    items: BTreeMap<u16, Vec<u8>>,
    state: State,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct State {
    key: u16,
    offset: u64,
}

impl FwCfg {
    pub fn new(vcpus: u8, files: Vec<File>) -> Result<Self> {
        let mut items = BTreeMap::from([
            (KEY_SIGNATURE, b"QEMU".into()),
            (KEY_INTERFACES, PORT_INTERFACE.to_le_bytes().into()),
            (KEY_CPUS, vec![vcpus, 0]),
            (KEY_MAX_CPUS, vec![vcpus, 0]),
        ]);
        let mut directory = Vec::from(u32::try_from(files.len())?.to_be_bytes());
        for (key, (name, contents)) in (FIRST_FILE..).zip(files) {
            directory.extend(u32::try_from(contents.len())?.to_be_bytes());
            directory.extend([key, 0].map(u16::to_be_bytes).as_flattened());
            directory.extend(padded(name));
            items.insert(key, contents);
        }
        items.insert(KEY_DIRECTORY, directory);
        let state = State::default();
        Ok(Self { items, state })
    }
}

/// A file's name, as the directory and the table loader's commands hold it.
pub fn padded(name: &str) -> Vec<u8> {
    format!("{name:\0<56}").into()
}

impl Device for FwCfg {
    fn read(&mut self, _: u64, data: &mut [u8]) {
        let State { key, offset } = &mut self.state;
        data.fill(0);
        read_from(
            self.items.get(key).map_or(&[], Vec::as_slice),
            *offset,
            data,
        );
        *offset = offset.saturating_add(data.len() as u64);
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        if let (0, Ok(key)) = (offset, data.try_into()) {
            let key = u16::from_le_bytes(key);
            self.state = State { key, offset: 0 };
        }
    }
}

impl Stateful for FwCfg {
    fn save(&self) -> DeviceState {
        DeviceState::FwCfg(self.state.clone())
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::FwCfg(state) = state else {
            return Err(wrong_device());
        };
        self.state = state;
        Ok(())
    }

    fn reset(&mut self) {
        self.state = State::default();
    }
}
