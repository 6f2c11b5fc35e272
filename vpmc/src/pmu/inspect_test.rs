use crate::PortableEvent;
use crate::backend::Source;
use crate::backend::fake::Place;
use crate::pmu::test_rig::*;

/// Each use as `counter event state total`.
fn uses(rig: &mut Rig) -> Vec<String> {
    rig.pmu.wake();
    let uses = rig.pmu.inspect().uses.into_iter();
    uses.map(|it| {
        let state = ["off", "refused", "on"][usize::from(it.is_on) + usize::from(it.is_counting)];
        format!("{} {} {state} {}", it.counter, it.event, it.total)
    })
    .collect()
}

#[test]
fn totals_follow_the_setting_and_ignore_what_the_guest_writes() {
    let mut rig = Rig::amd("");
    for (select, events) in [(0x76, 100), (0x1d1, 20), (0x76, 3), (0x76 | INT, 4000)] {
        rig.write(AMD_VALUE, 55);
        rig.write(AMD_SELECT, select | USR | EN);
        rig.run(Place::GuestUser, events);
    }
    assert_eq!(
        uses(&mut rig),
        ["pmc0 cycles:u on 4103", "pmc0 r01d1:u off 20"]
    );
    assert_eq!(rig.read(AMD_VALUE), 4055);
}

#[test]
fn fixed_counters_and_refused_events_are_shown() {
    let mut rig = Rig::intel("");
    rig.write(SELECT + 1, OS | EN);
    rig.write(FIXED_CONTROL, 0x30);
    rig.write(GLOBAL_CONTROL, 2 << 32 | 2);
    rig.run_everywhere();
    assert_eq!(
        uses(&mut rig),
        ["pmc1 r0000:k refused 0", "fixed1 cycles on 1111"]
    );
}

#[test]
fn a_guest_that_tries_every_event_fills_no_memory() {
    let mut rig = Rig::amd("");
    for code in 1..200 {
        rig.write(AMD_SELECT, code | ALL);
    }
    assert_eq!(uses(&mut rig).len(), 32);
    assert_eq!(rig.pmu.inspect().forgotten, 199 - 32);
}

#[test]
fn every_loss_is_counted_although_only_the_first_is_an_incident() {
    let mut rig = Rig::amd("");
    rig.write(AMD_SELECT, 0x10 | ALL);
    let mut losses = rig.pmu.inspect().losses;
    assert_eq!(losses, 0);
    for _ in 0..2 {
        rig.host
            .hold(&[Source::Portable(PortableEvent::Branches); 6]);
        rig.host.hold(&[]);
        rig.pmu.wake();
        assert!(std::mem::replace(&mut losses, rig.pmu.inspect().losses) < losses);
    }
}
