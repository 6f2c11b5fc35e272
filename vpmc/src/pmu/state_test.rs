use super::super::test_rig::*;
use super::SavedCounters;
use crate::backend::fake::Place;

const BRANCHES: u64 = 0xc2;
const CYCLES: u64 = 0x76;

fn moved(from: &mut Rig, mut to: Rig) -> Rig {
    to.pmu.restore(&from.pmu.save()).unwrap();
    to.run_everywhere();
    to.pmu.thaw();
    to.enter();
    to
}

#[test]
fn frozen_counters_count_nothing_and_go_on() {
    let mut rig = Rig::amd("freezeMode=vcpu");
    rig.write(AMD_SELECT, CYCLES | ALL);
    rig.host.run(Place::GuestUser, 5);
    rig.pmu.freeze();
    rig.run_everywhere();
    rig.pmu.thaw();
    rig.run_everywhere();
    assert_eq!(rig.read(AMD_VALUE), 5 + 1111);
    assert_eq!(rig.read(AMD_SELECT), CYCLES | ALL);
}

#[test]
fn a_moved_counter_overflows_where_it_would_have() {
    let mut rig = Rig::amd("");
    rig.write(AMD_VALUE, WRAP - 100_000);
    rig.write(AMD_SELECT, BRANCHES | USR | INT | EN);
    rig.host.run(Place::GuestUser, 60_000);
    let mut rig = moved(&mut rig, Rig::amd(""));
    rig.run(Place::GuestUser, 39_999);
    assert_eq!(rig.interrupts, 0);
    rig.run(Place::GuestUser, 1);
    assert_eq!((rig.interrupts, rig.read(AMD_VALUE)), (1, 0));
}

#[test]
fn an_overflow_that_nobody_has_seen_is_delivered_once_after_the_move() {
    let mut source = Rig::intel("");
    source.write(GLOBAL_CONTROL, 1 << 32);
    source.write(FIXED_VALUE, WRAP - 1000);
    source.write(FIXED_CONTROL, 0b1010);
    source.host.run(Place::GuestUser, 1007);
    let mut target = moved(&mut source, Rig::intel(""));
    assert_eq!((source.interrupts, target.interrupts), (0, 1));
    assert_eq!(target.read(STATUS), 1 << 32);
    assert_eq!(target.read(FIXED_VALUE), 7);
    assert_eq!(moved(&mut target, Rig::intel("")).interrupts, 0);
}

#[test]
fn a_state_that_no_guest_can_reach_is_refused_and_changes_nothing() {
    type Damage = fn(&mut SavedCounters);
    let cases: [(Damage, &str); 9] = [
        (|saved| saved.version = 2, "version"),
        (|saved| saved.values.push(0), "number of counters"),
        (|saved| saved.selects.clear(), "number of counters"),
        (|saved| saved.values[0] = WRAP, "wider"),
        (|saved| saved.selects[1] = 1 << 63, "reserved"),
        (|saved| saved.fixed_control = 1 << 12, "reserved"),
        (|saved| saved.global_control = 1 << 20, "reserved"),
        (|saved| saved.global_status = 1 << 20, "does not exist"),
        (|saved| saved.interrupt_due = 1 << 40, "does not exist"),
    ];
    for mut rig in [Rig::amd(""), Rig::intel("")] {
        let good = rig.pmu.save();
        for (damage, cause) in cases {
            let mut bad = good.clone();
            damage(&mut bad);
            let refusal = rig.pmu.restore(&bad).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
            assert_eq!(rig.pmu.save(), good);
        }
    }
}

#[test]
fn the_offcore_selectors_move_too() {
    let mut source = Rig::intel("");
    source.write(0x1a7, 0x22);
    assert_eq!(moved(&mut source, Rig::intel("")).read(0x1a7), 0x22);
}

#[test]
fn a_reset_leaves_the_power_on_state() {
    let rigs = [
        (Rig::amd as fn(&str) -> Rig, AMD_SELECT, AMD_VALUE, BRANCHES),
        (Rig::intel, 0x186, 0xc1, 0xc4),
    ];
    for (new, select, value, branches) in rigs {
        let mut rig = new("");
        rig.write(value, WRAP - 10);
        rig.write(select, branches | USR | INT | EN);
        rig.host.run(Place::GuestUser, 60_000);
        rig.pmu.reset();
        rig.pmu.thaw();
        rig.run_everywhere();
        assert_eq!(rig.pmu.save(), new("").pmu.save());
    }
}
