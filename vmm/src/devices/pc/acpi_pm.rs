//! ACPI's fixed hardware as the PIIX4 has it: the power switch, and a timer (ACPI 6.5, section 4.8).

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::{ExitHandle, ExitReason};
use crate::devices::{Device, DeviceState, Stateful, read_from, write_to, wrong_device};

/// SeaBIOS puts the registers at the first, and OVMF at the second. They answer at both, so the ACPI
/// tables can name the first whatever the firmware.
pub const PORTS: [u16; 2] = [0x600, 0xb000];
pub const PORT_COUNT: u8 = 12;
/// Offsets. The events have a status word and then an enable word.
pub const EVENTS: u16 = 0;
pub const CONTROL: u16 = 4;
pub const TIMER: u16 = 8;
/// No event is ever raised on it.
pub const SCI_IRQ: u8 = 9;
pub const SLEEP_TYPE_OFF: u8 = 0;

/// The machine is always in ACPI mode.
const SCI_ENABLED: u16 = 1 << 0;
const SLEEP_TYPE: u16 = 7 << 10;
const SLEEP_ENABLE: u16 = 1 << 13;
const TIMER_HZ: u128 = 3_579_545;
const TIMER_MASK: u128 = (1 << 24) - 1;

pub struct AcpiPm {
    state: State,
    /// Since when the timer has run without a pause. Like the guest's other clocks, it stops in one.
    running_since: Option<Instant>,
    exit: ExitHandle,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct State {
    enabled_events: u16,
    control: u16,
    timer: Duration,
}

impl AcpiPm {
    pub fn new(exit: ExitHandle) -> Self {
        Self {
            state: State::default(),
            running_since: Some(Instant::now()),
            exit,
        }
    }

    fn time(&self) -> Duration {
        let since = self.running_since.map(|start| start.elapsed());
        self.state.timer.saturating_add(since.unwrap_or_default())
    }

    fn registers(&self) -> [u8; 16] {
        let ticks = (self.time().as_nanos() * TIMER_HZ / 1_000_000_000) & TIMER_MASK;
        let [enabled, control] = [self.state.enabled_events, self.state.control | SCI_ENABLED];
        (ticks << 64 | u128::from(control) << 32 | u128::from(enabled) << 16).to_le_bytes()
    }
}

impl Device for AcpiPm {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        read_from(&self.registers(), offset, data);
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        let mut registers = self.registers();
        write_to(&mut registers, offset, data);
        let word = |at: u16| u16::from_le_bytes(registers.as_chunks().0[usize::from(at / 2)]);
        self.state.enabled_events = word(EVENTS + 2);
        self.state.control = word(CONTROL) & !SLEEP_ENABLE;
        if word(CONTROL) & (SLEEP_ENABLE | SLEEP_TYPE)
            == SLEEP_ENABLE | u16::from(SLEEP_TYPE_OFF) << 10
        {
            self.exit.finish(Ok(ExitReason::PoweredOff));
        }
    }
}

impl Stateful for AcpiPm {
    fn hold(&mut self, held: bool) {
        self.state.timer = self.time();
        self.running_since = (!held).then(Instant::now);
    }

    fn save(&self) -> DeviceState {
        DeviceState::AcpiPm(self.state.clone())
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::AcpiPm(state) = state else {
            return Err(wrong_device());
        };
        (self.state, self.running_since) = (state, None);
        Ok(())
    }

    fn reset(&mut self) {
        (self.state.enabled_events, self.state.control) = (0, 0);
    }
}
