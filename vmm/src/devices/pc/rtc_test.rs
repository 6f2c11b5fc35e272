use std::cell::Cell;

use super::*;
use crate::devices::chipset::FakeChipset;

/// Friday, 13 February 2009, 23:31:30 UTC.
const START: Duration = Duration::from_secs(1_234_567_890);

thread_local! {
    static NOW: Cell<Duration> = const { Cell::new(START) };
}

struct Bench(Rtc, Arc<FakeChipset>);

impl Bench {
    fn new() -> Self {
        let chipset = Arc::new(FakeChipset::default());
        let pin = IrqPin::new(chipset.clone(), IRQ);
        Self(
            Rtc::with_clock(pin, &[(0x34, 7)], || NOW.get()).unwrap(),
            chipset,
        )
    }

    fn get(&mut self, index: u8) -> u8 {
        let mut byte = [0];
        self.0.write(0, &[index]);
        self.0.read(1, &mut byte);
        byte[0]
    }

    fn set(&mut self, index: u8, value: u8) {
        self.0.write(0, &[index]);
        self.0.write(1, &[value]);
    }

    /// From the century down to the second.
    fn date(&mut self) -> [u8; 7] {
        [0x32, 9, 8, 7, 4, 2, 0].map(|index| self.get(index))
    }

    /// Returns whether it then interrupts.
    fn wait(&mut self, micros: u64) -> bool {
        NOW.set(NOW.get() + Duration::from_micros(micros));
        self.0.tick();
        lock(&self.1.high_lines).contains(&8)
    }
}

#[test]
fn it_shows_the_hosts_time_in_each_notation() {
    let mut rtc = Bench::new();
    assert_eq!(rtc.date(), [0x20, 0x09, 0x02, 0x13, 0x23, 0x31, 0x30]);
    assert_eq!(
        [6, 0x0d, 0x80 | 0x34].map(|index| rtc.get(index)),
        [6, 0x80, 7]
    );
    rtc.set(0x0b, 0b110);
    assert_eq!(rtc.date(), [20, 9, 2, 13, 23, 31, 30]);
    rtc.set(0x0b, 0);
    assert_eq!(rtc.get(4), 0x80 | 0x11);
    rtc.wait(30 * 60 * 1_000_000);
    assert_eq!([rtc.get(7), rtc.get(4)], [0x14, 0x12]);
}

#[test]
fn a_time_that_the_guest_sets_runs_on_and_outlasts_a_restart_and_a_migration() {
    let mut rtc = Bench::new();
    rtc.set(0x0b, 0x82);
    // On the way it shows 31 February.
    for (index, value) in [
        (7, 0x31),
        (8, 0x12),
        (9, 0x99),
        (0x32, 0x19),
        (2, 0x59),
        (0, 0x58),
    ] {
        rtc.set(index, value);
        rtc.wait(1_000_000);
    }
    rtc.set(0x0b, 0x02);
    rtc.0.reset();
    let mut moved = Bench::new();
    moved.0.restore(rtc.0.save()).unwrap();
    moved.wait(3_000_000);
    assert_eq!(moved.date(), [0x20, 0, 1, 1, 0, 0, 1]);
}

#[test]
fn an_update_is_announced() {
    let mut rtc = Bench::new();
    let announced = [999_700, 100, 300].map(|micros| {
        rtc.wait(micros);
        rtc.get(0x0a)
    });
    assert_eq!(announced, [0x26, 0xa6, 0x26]);
}

#[test]
fn each_enabled_event_interrupts_until_it_is_read() {
    // With an alarm at second 33 of any minute, and the power-on rate of 1024 Hz.
    for (enable, due, events) in [
        (0x40, 977, 0xc0),
        (0x10, 1_000_000, 0xd0),
        (0x20, 3_000_000, 0xf0),
    ] {
        NOW.set(START + Duration::from_nanos(1));
        let mut rtc = Bench::new();
        for (index, value) in [(1, 0x33), (3, 0xff), (5, 0xc0), (0x0b, enable | 2)] {
            rtc.set(index, value);
        }
        assert_eq!(
            [rtc.wait(due - 2), rtc.wait(2), rtc.wait(1)],
            [false, true, true]
        );
        assert_eq!(rtc.get(0x0c), events);
        assert!(!rtc.wait(1));
    }
}

#[test]
fn with_no_event_enabled_it_wakes_nobody() {
    let mut rtc = Bench::new();
    assert!(!rtc.wait(5_000_000) && !rtc.0.timer.is_armed().unwrap());
}
