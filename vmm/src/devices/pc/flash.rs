//! The flash chip that holds UEFI's variables, with the few of Intel's commands that OVMF gives.
//!
//! The guest reads the array as memory, and only its writes come here. Every command is done at
//! once, so the array is out of sight only after one that asks for the status.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::base::compression::deflated;
use crate::devices::{Device, DeviceState, Stateful, read_from, wrong_device};
use crate::hv::rom::Rom;

const BLOCK_SIZE: usize = 4096;
const PROGRAM: [u8; 2] = [0x10, 0x40];
const ERASE: u8 = 0x20;
const CLEAR_STATUS: u8 = 0x50;
const READ_STATUS: u8 = 0x70;
const CONFIRM: u8 = 0xd0;
const READY: u8 = 0x80;

/// The guest's view of the array.
pub trait View: Send {
    fn update(&self, offset: usize, bytes: &[u8]);
    /// While it is hidden, reads come to the chip.
    fn show(&mut self, is_shown: bool);
}

impl View for Rom {
    fn update(&self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    fn show(&mut self, is_shown: bool) {
        // If KVM refuses, reads still come here.
        _ = self.set_mapped(is_shown);
    }
}

/// For tests: what the guest sees, and whether it is hidden.
#[cfg(any(test, fuzzing))]
pub type FakeView = std::sync::Arc<std::sync::Mutex<(Vec<u8>, bool)>>;

#[cfg(any(test, fuzzing))]
impl View for FakeView {
    fn update(&self, offset: usize, bytes: &[u8]) {
        crate::base::lock(self).0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn show(&mut self, is_shown: bool) {
        crate::base::lock(self).1 = !is_shown;
    }
}

pub struct Flash<V> {
    state: State,
    view: V,
    file: Option<File>,
    /// A restored array may differ anywhere from the file, which is not ours until the guest runs.
    is_file_current: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct State {
    #[serde(with = "deflated")]
    array: Vec<u8>,
    mode: Mode,
    status: u8,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Array,
    Status,
    /// The next write is data.
    Program,
    /// The next write confirms that its block is to be erased.
    Erase,
}

impl<V: View> Flash<V> {
    /// `view` shows `array`, and `file` holds it. Each change goes to both.
    pub fn new(array: Vec<u8>, view: V, file: Option<File>) -> Self {
        Self {
            state: State {
                array,
                mode: Mode::Array,
                status: READY,
            },
            view,
            file,
            is_file_current: true,
        }
    }

    fn set_mode(&mut self, mode: Mode) {
        let before = std::mem::replace(&mut self.state.mode, mode);
        if (before == Mode::Status) != (mode == Mode::Status) {
            self.view.show(mode != Mode::Status);
        }
    }

    /// `change` is given each byte of the range, as far as the array goes.
    fn change(&mut self, range: Range<usize>, mut change: impl FnMut(u8) -> u8) {
        let array = &mut self.state.array;
        let mut range = range.start.min(array.len())..range.end.min(array.len());
        array[range.clone()]
            .iter_mut()
            .for_each(|byte| *byte = change(*byte));
        self.view.update(range.start, &array[range.clone()]);
        self.state.status |= READY;

        if !std::mem::replace(&mut self.is_file_current, true) {
            range = 0..array.len();
        }
        let offset = range.start as u64;
        if let Some(Err(error)) =
            (self.file.as_ref()).map(|it| it.write_all_at(&array[range], offset))
        {
            log::warn!(
                "cannot store the guest's UEFI variables: {error}. They last until the VM ends."
            );
            self.file = None;
        }
    }
}

impl<V: View> Device for Flash<V> {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        match self.state.mode {
            Mode::Status => data.fill(self.state.status),
            _ => read_from(&self.state.array, offset, data),
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        let (Ok(at), Some(&command)) = (usize::try_from(offset), data.first()) else {
            return;
        };
        let mut next = Mode::Array;
        match (self.state.mode, command) {
            // Unlike a real chip's, a bit can be set again without an erasure, as in QEMU's.
            (Mode::Program, _) => {
                let mut new = data.iter().copied();
                self.change(at..at.saturating_add(data.len()), |old| {
                    new.next().unwrap_or(old)
                });
            }
            (Mode::Erase, CONFIRM) => {
                let start = at - at % BLOCK_SIZE;
                self.change(start..start.saturating_add(BLOCK_SIZE), |_| 0xff);
            }
            (Mode::Erase, _) => {}
            (_, ERASE) => next = Mode::Erase,
            (_, READ_STATUS) => next = Mode::Status,
            // OVMF knows flash by this, although a real chip would stay ready.
            (_, CLEAR_STATUS) => self.state.status = 0,
            _ if PROGRAM.contains(&command) => next = Mode::Program,
            _ => {}
        }
        self.set_mode(next);
    }
}

impl<V: View> Stateful for Flash<V> {
    fn save(&self) -> DeviceState {
        DeviceState::Flash(self.state.clone())
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::Flash(State {
            array,
            mode,
            status,
        }) = state
        else {
            return Err(wrong_device());
        };
        ensure!(
            array.len() == self.state.array.len(),
            "the UEFI variables have another size than the firmware's"
        );
        self.view.update(0, &array);
        self.set_mode(mode);
        (self.state.array, self.state.status, self.is_file_current) = (array, status, false);
        Ok(())
    }

    fn reset(&mut self) {
        self.set_mode(Mode::Array);
        self.state.status = READY;
    }
}

#[cfg(test)]
#[path = "flash_test.rs"]
mod tests;
