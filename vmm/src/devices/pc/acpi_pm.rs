//! ACPI's fixed hardware as the PIIX4 has it: the power button and switch, and a timer (ACPI 6.5, section 4.8).

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::{ExitHandle, ExitReason};
use crate::devices::chipset::IrqPin;
use crate::devices::power::PowerButton;
use crate::devices::{Device, DeviceState, Stateful, read_from, write_to, wrong_device};

/// SeaBIOS puts the registers at the first, and OVMF at the second. They answer at both, so the ACPI
/// tables can name the first whatever the firmware.
pub const PORTS: [u16; 2] = [0x600, 0xb000];
pub const PORT_COUNT: u8 = 12;
/// Offsets. The events have a status word and then an enable word.
pub const EVENTS: u16 = 0;
pub const CONTROL: u16 = 4;
pub const TIMER: u16 = 8;
pub const SCI_IRQ: u8 = 9;
pub const SLEEP_TYPE_OFF: u8 = 0;

/// The only event that is ever raised.
const POWER_BUTTON: u16 = 1 << 8;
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
    sci: IrqPin,
    exit: ExitHandle,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct State {
    #[serde(default)]
    events: u16,
    enabled_events: u16,
    control: u16,
    timer: Duration,
}

impl AcpiPm {
    pub fn new(sci: IrqPin, exit: ExitHandle) -> Self {
        Self {
            state: State::default(),
            running_since: Some(Instant::now()),
            sci,
            exit,
        }
    }

    fn update_sci(&mut self) {
        self.sci
            .set(self.state.events & self.state.enabled_events != 0);
    }

    fn time(&self) -> Duration {
        let since = self.running_since.map(|start| start.elapsed());
        self.state.timer.saturating_add(since.unwrap_or_default())
    }

    fn registers(&self) -> [u8; 16] {
        let ticks = (self.time().as_nanos() * TIMER_HZ / 1_000_000_000) & TIMER_MASK;
        let [enabled, control] = [self.state.enabled_events, self.state.control | SCI_ENABLED];
        let events = u128::from(enabled) << 16 | u128::from(self.state.events);
        (ticks << 64 | u128::from(control) << 32 | events).to_le_bytes()
    }
}

impl Device for AcpiPm {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        read_from(&self.registers(), offset, data);
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        let mut registers = self.registers();
        // Writing a one clears an event.
        registers[..2].fill(0);
        write_to(&mut registers, offset, data);
        let word = |at: u16| u16::from_le_bytes(registers.as_chunks().0[usize::from(at / 2)]);
        self.state.events &= !word(EVENTS);
        self.state.enabled_events = word(EVENTS + 2);
        self.update_sci();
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
        self.update_sci();
        Ok(())
    }

    fn reset(&mut self) {
        self.state = State {
            timer: self.state.timer,
            ..State::default()
        };
        self.update_sci();
    }
}

impl PowerButton for AcpiPm {
    fn press(&mut self) {
        self.state.events |= POWER_BUTTON;
        self.update_sci();
    }
}

#[test]
fn a_press_interrupts_while_it_is_enabled_and_until_it_is_acknowledged() {
    let chipset = std::sync::Arc::new(crate::devices::chipset::FakeChipset::default());
    let mut device = AcpiPm::new(IrqPin::new(chipset.clone(), 9), ExitHandle::new().unwrap());
    let is_high = || crate::base::lock(&chipset.high_lines).contains(&9);
    device.press();
    assert!(!is_high());
    device.write(2, &[0, 1]);
    let mut status = [0; 2];
    device.read(0, &mut status);
    assert!(is_high() && status == [0, 1]);

    let pressed = device.save();
    device.write(1, &[1]);
    assert!(!is_high());
    device.restore(pressed).unwrap();
    assert!(is_high());
}
