//! Overflow status and interrupts.

use std::time::Duration;

use super::test_rig::*;
use crate::backend::fake::Place;
use crate::incident::Cause;

const BRANCHES: u64 = 0xc4 | USR | EN;

#[test]
fn the_interrupt_comes_at_the_wrap_and_only_if_asked_for() {
    for (interrupt, expected) in [(INT, 1), (0, 0)] {
        let mut rig = Rig::intel("");
        rig.write(VALUE + 1, WRAP - 100);
        rig.write(SELECT + 1, BRANCHES | interrupt);
        rig.run(Place::GuestUser, 99);
        assert_eq!((rig.interrupts, rig.read(STATUS)), (0, 0));
        rig.run(Place::GuestUser, 1);
        assert_eq!((rig.interrupts, rig.read(STATUS)), (expected, 2));
        rig.write(STATUS_CLEAR, 1);
        assert_eq!(rig.read(STATUS), 2);
        rig.write(STATUS_CLEAR, 2);
        rig.run(Place::GuestUser, 1000);
        assert_eq!(
            (rig.interrupts, rig.read(STATUS), rig.read(VALUE + 1)),
            (expected, 0, 1000)
        );
    }
}

#[test]
fn a_fixed_counter_overflows_into_its_own_status_bit() {
    let mut rig = Rig::intel("");
    rig.write(FIXED_VALUE, WRAP - 2);
    rig.write(FIXED_CONTROL, 0x9);
    rig.write(GLOBAL_CONTROL, 1 << 32);
    assert_eq!(rig.interrupts, 0);
    // The write above and this read are the two instructions.
    assert_eq!(rig.read(STATUS), 0);
    assert_eq!((rig.interrupts, rig.read(STATUS)), (1, 1 << 32));
}

#[test]
fn an_overflow_is_found_even_if_the_hosts_signal_never_comes() {
    let mut rig = Rig::intel("");
    rig.write(VALUE, WRAP - 10);
    rig.write(SELECT, BRANCHES | INT);
    rig.host.run(Place::GuestUser, 15);
    rig.host.take_signal();
    rig.write(SELECT, 0);
    assert_eq!(
        (rig.interrupts, rig.read(STATUS), rig.read(VALUE)),
        (1, 1, 5)
    );
}

#[test]
fn sampling_with_a_fixed_period_and_any_skid_needs_no_system_call() {
    const PERIOD: u64 = 10_000;
    let mut rig = Rig::intel("");
    rig.write(VALUE, WRAP - PERIOD);
    rig.write(SELECT, BRANCHES | INT);
    let (calls, mut skid) = (rig.host.system_calls(), 0);
    for sample in 1..=50 {
        let next_skid = sample * 37 % 1000;
        rig.run(Place::GuestUser, PERIOD - skid + next_skid);
        assert_eq!(rig.interrupts as u64, sample);
        rig.write(GLOBAL_CONTROL, 0);
        rig.write(STATUS_CLEAR, 1);
        skid = rig.read(VALUE);
        assert_eq!(skid, next_skid);
        rig.write(VALUE, WRAP - PERIOD + skid);
        rig.write(GLOBAL_CONTROL, 1);
    }
    assert_eq!(rig.host.system_calls(), calls);
}

#[test]
fn a_fixed_period_that_starts_part_way_soon_needs_no_system_call_either() {
    const PERIOD: u64 = 10_000;
    const SKID: u64 = 30;
    let mut rig = Rig::amd("");
    rig.write(AMD_VALUE, WRAP - PERIOD / 3);
    rig.write(AMD_SELECT, 0xc2 | USR | EN | INT);
    let mut calls = Vec::new();
    for sample in 1..=20 {
        let signalled = (0..2 * PERIOD).any(|_| {
            rig.host.run(Place::GuestUser, 1);
            rig.host.take_signal()
        });
        assert!(signalled);
        rig.host.run(Place::GuestUser, SKID);
        rig.pmu.wake();
        let late = rig.read(AMD_VALUE);
        assert!(rig.interrupts == sample && late <= 2 * SKID, "{late}");
        rig.write(AMD_VALUE, WRAP - PERIOD + late);
        calls.push(rig.host.system_calls());
    }
    assert_eq!(calls[2], calls[19]);

    // A debugger that then asks for an earlier point gets exactly that.
    rig.write(AMD_VALUE, WRAP - PERIOD + 100);
    rig.run(Place::GuestUser, PERIOD - 100);
    assert_eq!(rig.interrupts, 21);

    // So it does if its own code has run past the point that it last asked for.
    rig.write(AMD_VALUE, WRAP - 100);
    rig.write(AMD_SELECT, 0);
    rig.run(Place::GuestUser, 150);
    rig.write(AMD_VALUE, WRAP - PERIOD);
    rig.write(AMD_SELECT, 0xc2 | USR | EN | INT);
    rig.run(Place::GuestUser, PERIOD);
    assert_eq!(rig.interrupts, 22);
}

#[test]
fn a_short_period_that_nobody_reloads_stops_waking_the_thread() {
    let mut rig = Rig::intel("");
    rig.write(VALUE, WRAP - 10);
    rig.write(SELECT, BRANCHES | INT);
    rig.run(Place::GuestUser, 10);
    rig.run(Place::GuestUser, 10);
    rig.host.run(Place::GuestUser, 1_000_000);
    assert!(!rig.host.take_signal());
    assert_eq!((rig.interrupts, rig.read(VALUE)), (1, 1_000_010));
}

/// Returns whether the interrupt for a reload to minus one came without the guest getting any time.
fn overflow_at_once(rig: &mut Rig) -> bool {
    let before = rig.interrupts;
    rig.write(AMD_VALUE, WRAP - 1);
    rig.run(Place::HostKernel, 60_000);
    rig.interrupts > before
}

#[test]
fn the_guest_makes_progress_between_interrupts_that_the_hypervisor_causes() {
    let mut rig = Rig::amd("");
    rig.write(AMD_SELECT, 0x76 | ALL | INT);
    assert!(overflow_at_once(&mut rig));
    for round in 2..=120 {
        rig.host.sleep(Duration::from_micros(10));
        assert!(!overflow_at_once(&mut rig));
        rig.host.sleep(Duration::from_micros(20));
        rig.enter();
        assert_eq!(rig.interrupts, round);
        assert_eq!(
            rig.incidents().contains(&Cause::SamplingTooFast),
            round == 100
        );
    }

    // A guest that stops the counter waits for its interrupt.
    assert!(!overflow_at_once(&mut rig));
    rig.write(AMD_SELECT, 0);
    assert_eq!(rig.interrupts, 121);
}

#[test]
fn an_intel_interrupt_waits_for_the_mask_unless_the_guest_deals_with_the_overflow() {
    for acknowledged in [false, true] {
        let mut rig = Rig::intel("");
        rig.write(VALUE, WRAP - 10);
        rig.write(SELECT, BRANCHES | INT);
        rig.host.run(Place::GuestUser, 10);
        rig.host.take_signal();
        rig.pmu.wake();
        rig.pmu.deliver_interrupt(|| Ok::<_, ()>(false)).unwrap();
        if acknowledged {
            rig.write(STATUS_CLEAR, 1);
        }
        rig.host.sleep(Duration::from_micros(25));
        assert!(rig.host.take_signal());
        rig.enter();
        assert_eq!(rig.interrupts, usize::from(!acknowledged));
    }
}

#[test]
fn a_masked_amd_interrupt_is_dropped() {
    let mut rig = Rig::amd("");
    rig.write(AMD_VALUE, WRAP - 10);
    rig.write(AMD_SELECT, BRANCHES | INT);
    rig.host.run(Place::GuestUser, 10);
    rig.pmu.wake();
    rig.pmu.deliver_interrupt(|| Ok::<_, ()>(false)).unwrap();
    rig.host.sleep(Duration::from_millis(1));
    rig.enter();
    assert_eq!(rig.interrupts, 0);
}

#[test]
fn amd_keeps_an_overflow_status_only_with_the_global_registers() {
    for (settings, status) in [("numGenCtrs=5", 1), ("", 0)] {
        let mut rig = Rig::amd(settings);
        rig.write(AMD_VALUE, WRAP - 10);
        rig.write(AMD_SELECT, BRANCHES);
        rig.run(Place::GuestUser, 10);
        assert_eq!(serde_json::json!(rig.pmu.save())["global_status"], status);
    }
}

#[test]
fn a_flood_of_overflows_is_slowed_and_reported_and_changes_no_count() {
    const ROUNDS: u64 = 2000;
    let mut rig = Rig::intel("");
    rig.write(SELECT + 1, BRANCHES);
    rig.write(VALUE, WRAP - 10);
    rig.write(SELECT, BRANCHES | INT);
    let handle_overflows = |rig: &mut Rig| {
        for _ in 0..ROUNDS {
            let before = rig.interrupts;
            rig.run(Place::GuestUser, 10);
            if rig.interrupts > before {
                rig.write(VALUE, WRAP - 10);
            }
        }
    };
    handle_overflows(&mut rig);
    assert_eq!(rig.interrupts, 500);
    assert_eq!(rig.incidents(), [Cause::SamplingTooFast]);

    rig.host.sleep(Duration::from_millis(10));
    rig.enter();
    assert_eq!(rig.interrupts, 501);
    rig.write(VALUE, WRAP - 10);
    handle_overflows(&mut rig);
    assert_eq!(rig.interrupts, 1001);
    assert_eq!(rig.read(VALUE + 1), 2 * ROUNDS * 10);
}

#[test]
fn idle_wakeups_are_no_flood() {
    let mut rig = Rig::intel("");
    rig.write(VALUE, WRAP - 10);
    rig.write(SELECT, BRANCHES | INT);
    (0..10_000).for_each(|_| rig.pmu.wake());
    rig.run(Place::GuestUser, 10);
    assert_eq!((rig.interrupts, rig.incidents()), (1, vec![]));
}
