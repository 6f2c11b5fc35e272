//! The real-time clock and its CMOS memory, after Motorola's MC146818.
//!
//! It follows the host's clock, in UTC unless the guest sets it otherwise, and runs on through a pause.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use acpi_tables::{Aml, aml};
use anyhow::Result;
use event_manager::{EventOps, Events, MutEventSubscriber};
use serde::{Deserialize, Serialize};
use time::{Date, UtcDateTime};
use vmm_sys_util::timerfd::TimerFd;

use crate::base::{ExitHandle, lock};
use crate::devices::chipset::IrqPin;
use crate::devices::{Device, DeviceState, Stateful, wrong_device};

/// An index is written here, and its byte is then at the next port.
pub const PORT: u16 = 0x70;
pub const PORT_COUNT: u8 = 2;
pub const IRQ: u32 = 8;
pub const CENTURY: u8 = 0x32;

const SECONDS: usize = 0;
const MINUTES: usize = 2;
const HOURS: usize = 4;
const WEEKDAY: usize = 6;
const DAY: usize = 7;
const MONTH: usize = 8;
const YEAR: usize = 9;
const A: usize = 10;
const B: usize = 11;
const C: usize = 12;
const D: usize = 13;

const A_UPDATING: u8 = 1 << 7;
const A_RATE: u8 = 0x0f;
const B_SETTING: u8 = 1 << 7;
const B_BINARY: u8 = 1 << 2;
const B_24_HOURS: u8 = 1 << 1;
/// These three enable an interrupt in B, and report it in C.
const PERIODIC: u8 = 1 << 6;
const ALARM: u8 = 1 << 5;
const UPDATED: u8 = 1 << 4;
const EVENTS: u8 = PERIODIC | ALARM | UPDATED;
const C_INTERRUPTING: u8 = 1 << 7;
const D_BATTERY_GOOD: u8 = 1 << 7;
const AFTERNOON: u8 = 1 << 7;
/// From here up, a field of the alarm matches any time.
const ANY: u8 = 0xc0;

const SECOND: Duration = Duration::from_secs(1);
const SECONDS_IN_A_DAY: u64 = 86_400;
/// A reader that finds no update under way has this long before the next.
const UPDATE_WARNING: Duration = Duration::from_micros(244);

pub struct Rtc {
    state: State,
    /// The host's time since 1970.
    clock: fn() -> Duration,
    /// When, by that clock, C was last brought up to date.
    looked: Duration,
    pin: IrqPin,
    timer: TimerFd,
    held: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct State {
    index: u8,
    #[serde(with = "hex")]
    bytes: [u8; 128],
    seconds_ahead: i64,
}

impl Rtc {
    /// `memory` is what firmware should find in the CMOS, by index.
    pub fn new(pin: IrqPin, memory: &[(usize, u8)]) -> io::Result<Self> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self::with_clock(pin, memory, now)
    }

    fn with_clock(
        pin: IrqPin,
        memory: &[(usize, u8)],
        clock: fn() -> Duration,
    ) -> io::Result<Self> {
        let mut bytes = [0; 128];
        // The usual crystal, and 1024 Hz.
        for &(index, value) in [(A, 0x26), (B, B_24_HOURS)].iter().chain(memory) {
            bytes[index] = value;
        }
        Ok(Self {
            state: State {
                index: 0,
                bytes,
                seconds_ahead: 0,
            },
            clock,
            looked: clock(),
            pin,
            timer: TimerFd::new()?,
            held: false,
        })
    }

    pub fn describe(table: &mut Vec<u8>) {
        let ports = aml::IO::new(PORT, PORT, 1, PORT_COUNT);
        let interrupt = aml::Interrupt::new(true, true, false, false, IRQ);
        aml::Device::new(
            "_SB_.RTC_".into(),
            vec![
                &aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0B00")),
                &aml::Name::new(
                    "_CRS".into(),
                    &aml::ResourceTemplate::new(vec![&ports, &interrupt]),
                ),
            ],
        )
        .to_aml_bytes(table);
    }

    /// Brings the registers up to date.
    fn advance(&mut self) {
        let now = (self.clock)();
        let (then, state) = (std::mem::replace(&mut self.looked, now), &mut self.state);
        let ticks = |time: Duration| Some(ticks_by(time, state.hertz()?));
        if ticks(then) != ticks(now) {
            state.bytes[C] |= PERIODIC;
        }
        if state.bytes[B] & B_SETTING == 0 {
            let first = (then.as_secs() + 1).max(now.as_secs().saturating_sub(SECONDS_IN_A_DAY));
            for second in first..=now.as_secs() {
                state.show(second);
                state.bytes[C] |= UPDATED | if state.is_alarm_due() { ALARM } else { 0 };
            }
            state.show(now.as_secs());
        }
    }

    /// Drives the interrupt, and has the timer wake us for the next event that could change it.
    fn settle(&mut self) {
        let (enabled, is_interrupting) =
            (self.state.bytes[B] & EVENTS, self.state.is_interrupting());
        self.pin.set(is_interrupting);
        let hertz = self.state.hertz().filter(|_| enabled & PERIODIC != 0);
        let hertz = hertz.or((enabled & !PERIODIC != 0).then_some(1));
        _ = match hertz.filter(|_| !is_interrupting && !self.held) {
            Some(hertz) => {
                let next = ((ticks_by(self.looked, hertz) + 1) * SECOND.as_nanos()).div_ceil(hertz);
                let wait = (next - self.looked.as_nanos()).try_into();
                self.timer
                    .reset(wait.map_or(SECOND, Duration::from_nanos), None)
            }
            None => self.timer.clear(),
        };
    }

    fn tick(&mut self) {
        if !self.held {
            self.advance();
        }
        self.settle();
    }
}

fn ticks_by(time: Duration, hertz: u128) -> u128 {
    time.as_nanos() * hertz / SECOND.as_nanos()
}

impl State {
    /// Of the periodic event.
    fn hertz(&self) -> Option<u128> {
        // The two fastest settings repeat two slower ones.
        let rate = match self.bytes[A] & A_RATE {
            0 => return None,
            rate @ (1 | 2) => rate + 7,
            rate => rate,
        };
        Some(1 << (16 - rate))
    }

    fn is_interrupting(&self) -> bool {
        self.bytes[B] & self.bytes[C] & EVENTS != 0
    }

    fn is_alarm_due(&self) -> bool {
        let matches = |field: usize| {
            self.bytes[field + 1] >= ANY || self.bytes[field + 1] == self.bytes[field]
        };
        [SECONDS, MINUTES, HOURS].into_iter().all(matches)
    }

    fn encode(&self, number: u8) -> u8 {
        match self.bytes[B] & B_BINARY {
            0 => (number / 10) << 4 | (number % 10),
            _ => number,
        }
    }

    fn decode(&self, byte: u8) -> u8 {
        match self.bytes[B] & B_BINARY {
            0 => (byte >> 4) * 10 + (byte & 0xf),
            _ => byte,
        }
    }

    /// Fills in the date and time for this second of the host's.
    fn show(&mut self, host_seconds: u64) {
        let seconds = self.seconds_ahead.saturating_add_unsigned(host_seconds);
        let now = UtcDateTime::from_unix_timestamp(seconds).unwrap_or(UtcDateTime::UNIX_EPOCH);
        let two_digits = |number: i32| number.rem_euclid(100).to_le_bytes()[0];
        for (index, number) in [
            (SECONDS, now.second()),
            (MINUTES, now.minute()),
            (HOURS, now.hour()),
            (WEEKDAY, now.weekday().number_from_sunday()),
            (DAY, now.day()),
            (MONTH, now.month().into()),
            (YEAR, two_digits(now.year())),
            (CENTURY.into(), two_digits(now.year() / 100)),
        ] {
            self.bytes[index] = self.encode(number);
        }
        if self.bytes[B] & B_24_HOURS == 0 {
            let half = if now.hour() < 12 { 0 } else { AFTERNOON };
            self.bytes[HOURS] = self.encode((now.hour() + 11) % 12 + 1) | half;
        }
    }

    /// The seconds since 1970 that the registers show, if they show a date.
    fn shown(&self) -> Option<i64> {
        let number = |index: usize| self.decode(self.bytes[index]);
        let mut hour = self.decode(self.bytes[HOURS] & !AFTERNOON);
        if self.bytes[B] & B_24_HOURS == 0 {
            hour = hour % 12
                + if self.bytes[HOURS] & AFTERNOON == 0 {
                    0
                } else {
                    12
                };
        }
        let year = 100 * i32::from(number(CENTURY.into())) + i32::from(number(YEAR));
        let date =
            Date::from_calendar_date(year, number(MONTH).try_into().ok()?, number(DAY)).ok()?;
        let time = date.with_hms(hour, number(MINUTES), number(SECONDS)).ok()?;
        Some(time.as_utc().unix_timestamp())
    }
}

impl Device for Rtc {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        let (1, [byte]) = (offset, data) else { return };
        self.advance();
        let is_updating = self.state.bytes[B] & B_SETTING == 0
            && self.looked.subsec_nanos() >= (SECOND - UPDATE_WARNING).subsec_nanos();
        *byte = match usize::from(self.state.index % 128) {
            A if is_updating => self.state.bytes[A] | A_UPDATING,
            C => {
                let summary = if self.state.is_interrupting() {
                    C_INTERRUPTING
                } else {
                    0
                };
                let events = std::mem::take(&mut self.state.bytes[C]);
                self.settle();
                events | summary
            }
            D => D_BATTERY_GOOD,
            index => self.state.bytes[index],
        };
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        let value = match (offset, data) {
            // The top bit would mask NMIs, but not those of the counters, which come by the APIC.
            (0, &[index]) => return self.state.index = index % 128,
            (1, &[value]) => value,
            _ => return,
        };
        self.advance();
        let (index, state) = (usize::from(self.state.index % 128), &mut self.state);
        let was_setting = state.bytes[B] & B_SETTING != 0;
        match index {
            A => state.bytes[A] = value & !A_UPDATING,
            C | D => {}
            _ => state.bytes[index] = value,
        }
        let may_set_time = was_setting || index < A || state.index == CENTURY;
        if may_set_time
            && state.bytes[B] & B_SETTING == 0
            && let Some(shown) = state.shown()
        {
            state.seconds_ahead = shown.saturating_sub_unsigned(self.looked.as_secs());
        }
        self.settle();
    }
}

impl Stateful for Rtc {
    fn hold(&mut self, held: bool) {
        self.held = held;
        self.tick();
    }

    fn save(&self) -> DeviceState {
        DeviceState::Rtc(self.state.clone())
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::Rtc(state) = state else {
            return Err(wrong_device());
        };
        self.state = state;
        self.hold(true);
        Ok(())
    }

    fn reset(&mut self) {
        self.state.bytes[B] &= !EVENTS;
        self.state.bytes[C] = 0;
        self.settle();
    }
}

/// Serves the clock's timer on the main thread.
pub struct Ticker(pub Arc<Mutex<Rtc>>, pub ExitHandle);

impl MutEventSubscriber for Ticker {
    fn init(&mut self, ops: &mut EventOps) {
        self.1.watch(ops, &lock(&self.0).timer);
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        lock(&self.0).tick();
    }
}

#[cfg(test)]
#[path = "rtc_test.rs"]
mod tests;
