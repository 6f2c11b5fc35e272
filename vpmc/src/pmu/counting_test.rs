//! What is counted in each mode, and which events are refused.

use super::test_rig::*;
use crate::PortableEvent;
use crate::Vendor;
use crate::backend::Source;
use crate::backend::fake::{FakeHost, INVALID_CODE, Place};
use crate::capabilities::fixtures;
use crate::incident::Cause;
use crate::translate::Refusal;

/// Each decimal digit says whether one place was counted: see [`Rig::run_everywhere`].
fn places(mut rig: Rig, select_msr: u32, value_msr: u32, select: u64) -> u64 {
    rig.write(select_msr, select | EN);
    rig.write(value_msr, 0);
    let own_write = rig.pmu.rdpmc(0, 3).unwrap();
    let before = rig.pmu.rdpmc(0, 3).unwrap();
    rig.run_everywhere();
    let per_read = before - own_write;
    rig.pmu.rdpmc(0, 3).unwrap() - before - per_read
}

#[test]
fn the_modes_follow_the_counting_table() {
    const GUEST: [u64; 3] = [1, 10, 11];
    const WITH_HYPERVISOR: [u64; 3] = [1, 1110, 1111];
    let retired: [(_, &[u64]); 2] = [
        (Vendor::Intel, &[0xc0, 0x01c0, 0x02c0, 0xc4, 0x11c4]),
        (Vendor::Amd, &[0xc0, 0xc2, 0xc4, 0xc8, 0xd1]),
    ];
    let others: [(_, &[u64]); 2] = [
        (Vendor::Intel, &[0x3c, 0xc5, 0x412e, 0x1080_00c0]),
        (Vendor::Amd, &[0x76, 0xc3, 0x0964, 0x1_0000_00c0]),
    ];
    for (mode, for_retired, for_others) in [
        ("guest", GUEST, GUEST),
        ("hybrid", GUEST, WITH_HYPERVISOR),
        ("vcpu", WITH_HYPERVISOR, WITH_HYPERVISOR),
    ] {
        let settings = format!("freezeMode={mode}");
        let cases = retired.map(|case| (case, for_retired)).into_iter();
        for ((vendor, codes), expected) in cases.chain(others.map(|case| (case, for_others))) {
            for code in codes {
                let counted = [USR, OS, USR | OS].map(|rings| match vendor {
                    Vendor::Intel => places(Rig::intel(&settings), SELECT, VALUE, code | rings),
                    Vendor::Amd => places(Rig::amd(&settings), AMD_SELECT, AMD_VALUE, code | rings),
                });
                assert_eq!(counted, expected, "{vendor} {code:#x} in {mode}");
            }
        }
    }
}

#[test]
fn emulated_instructions_count_in_their_ring_from_the_write_that_starts_the_counter() {
    let mut rig = Rig::amd("");
    rig.write(AMD_SELECT + 2, 0xc0 | USR | EN);
    rig.write(AMD_SELECT + 4, 0xc2 | ALL);
    assert!(!Rig::amd("").pmu.counts_instructions());
    assert!(rig.pmu.counts_instructions());
    rig.write(AMD_SELECT, 0xc0 | OS | EN);
    rig.read(AMD_SELECT);
    rig.pmu.retire_instruction(0);
    rig.pmu.retire_instruction(3);
    rig.pmu.rdpmc(0, 3);
    rig.pmu.rdpmc(99, 3);
    rig.write(AMD_SELECT, 0);
    assert_eq!(
        [0, 2, 4].map(|offset| rig.read(AMD_VALUE + offset)),
        [3, 2, 0]
    );
}

#[test]
fn raw_codes_pass_through_and_portable_ones_are_translated() {
    let source = |mut rig: Rig, msr, code: u64| {
        rig.write(msr, code | ALL | INT);
        rig.host.enabled_requests()[0].source
    };
    let raw = |code| Source::Raw { code, selector: 0 };
    assert_eq!(
        source(Rig::amd(""), AMD_SELECT, 0x2_0384_1234),
        raw(0x2_0384_1234)
    );
    assert_eq!(
        source(Rig::intel(""), SELECT, 0x0288_010e),
        raw(0x0280_010e)
    );
    for (event, intel, amd) in [
        (PortableEvent::Cycles, 0x3c, 0x76),
        (PortableEvent::Instructions, 0xc0, 0xc0),
        (PortableEvent::Branches, 0xc4, 0xc2),
        (PortableEvent::BranchMisses, 0xc5, 0xc3),
        (PortableEvent::CacheReferences, 0x4f2e, 0xff60),
        (PortableEvent::CacheMisses, 0x412e, 0x0964),
    ] {
        assert_eq!(
            source(Rig::amd("model=intel"), SELECT, intel),
            Source::Portable(event)
        );
        assert_eq!(
            source(Rig::intel("model=amd"), 0xc001_0000, amd),
            Source::Portable(event)
        );
    }
}

#[test]
fn an_offcore_event_carries_its_selector_and_follows_a_change_of_it() {
    let mut rig = Rig::intel("");
    rig.write(0x1a6, 0x11);
    rig.write(0x1a7, 0x22);
    rig.write(SELECT, 0x01b7 | ALL);
    rig.write(SELECT + 1, 0x01bb | ALL);
    rig.run(Place::GuestUser, 5);
    rig.write(0x1a6, 0x33);
    rig.run(Place::GuestUser, 2);
    let sources: Vec<_> = rig
        .host
        .enabled_requests()
        .iter()
        .map(|request| request.source)
        .collect();
    let expected = [(0x01b7, 0x11), (0x01bb, 0x22), (0x01b7, 0x33)];
    assert_eq!(
        sources,
        expected.map(|(code, selector)| Source::Raw { code, selector })
    );
    assert_eq!([rig.read(VALUE), rig.read(0x1a6)], [7, 0x33]);
    assert_eq!(rig.pmu.inspect().uses[0].event, "r01b7,offcore_rsp=0x33");
}

#[test]
fn a_refused_event_stands_still_and_is_reported_once() {
    let bulldozer = fixtures::host(Vendor::Amd, 0x15, 2, 6);
    let ice_lake = || Rig::new(&fixtures::ice_lake(), FakeHost::ice_lake(), "");
    for (mut rig, msrs, code, reason) in [
        (
            Rig::amd("events=cycles,r00d1"),
            [AMD_SELECT, AMD_VALUE],
            0xc2,
            Refusal::NotSelected,
        ),
        (
            Rig::amd("model=amd"),
            [AMD_SELECT, AMD_VALUE],
            0xd1,
            Refusal::NotPortable,
        ),
        (
            Rig::amd("model=intel"),
            [SELECT, VALUE],
            0x0200_00c0,
            Refusal::NotPortable,
        ),
        (
            Rig::intel(""),
            [SELECT, VALUE],
            0x0300,
            Refusal::PseudoEncoding,
        ),
        (ice_lake(), [SELECT, VALUE], 0x01b7, Refusal::NeedsSelector),
        (
            Rig::new(&bulldozer, FakeHost::zen(), ""),
            [AMD_SELECT, AMD_VALUE],
            0xe0,
            Refusal::WholeNode,
        ),
        (
            Rig::intel("backend=clock"),
            [SELECT, VALUE],
            0xc0,
            Refusal::ClockHasOnlyCycles,
        ),
    ] {
        for _ in 0..2 {
            rig.write(msrs[0], code | ALL);
            rig.run_everywhere();
            rig.write(msrs[0], 0);
        }
        assert_eq!(rig.read(msrs[1]), 0);
        assert_eq!(rig.incidents(), [Cause::Refused { code, reason }]);
        assert_eq!(rig.host.open_events(), 0);
    }
}

#[test]
fn listed_events_count_and_the_list_binds_fixed_counters_too() {
    let mut rig = Rig::intel("events=cycles,r01c4");
    rig.write(SELECT, 0x01c4 | USR | EN);
    rig.write(FIXED_CONTROL, 0x222);
    rig.write(GLOBAL_CONTROL, 0x7_0000_0001);
    rig.run(Place::GuestUser, 5);
    let values = [VALUE, FIXED_VALUE, FIXED_VALUE + 1, FIXED_VALUE + 2].map(|msr| rig.read(msr));
    assert_eq!(values, [5, 0, 5, 5]);
}

#[test]
fn an_event_that_the_host_rejects_is_reported() {
    let mut rig = Rig::amd("");
    rig.write(AMD_SELECT, INVALID_CODE | ALL);
    let (code, errno) = (INVALID_CODE, libc::EINVAL);
    assert_eq!(rig.incidents(), [Cause::HostRejected { code, errno }]);
}

#[test]
fn an_emulated_cycle_counter_counts_only_for_both_rings() {
    let refused = Cause::Refused {
        code: 0x0300,
        reason: Refusal::ClockHasNoRings,
    };
    for (mode, field, count, incidents) in [
        ("hybrid", 0x300, 1111, vec![]),
        ("guest", 0x300, 1111, vec![Cause::ClockInGuestMode]),
        ("hybrid", 0x200, 0, vec![refused]),
        ("hybrid", 0x100, 0, vec![refused]),
    ] {
        let mut rig = Rig::amd(&format!("model=intel freezeMode={mode}"));
        rig.write(FIXED_CONTROL, field);
        rig.write(GLOBAL_CONTROL, 1 << 34);
        rig.run_everywhere();
        assert_eq!(
            (rig.read(FIXED_VALUE + 2), rig.incidents()),
            (count, incidents)
        );
    }

    let mut rig = Rig::intel("backend=clock");
    rig.write(SELECT, 0x3c | ALL);
    assert_eq!(rig.incidents(), [Cause::CyclesFromClock]);
}

#[test]
fn a_stopped_counter_misses_emulated_instructions_too() {
    let mut rig = Rig::amd("");
    rig.write(AMD_SELECT + 2, 0xc0 | USR | EN);
    rig.pmu.retire_instruction(3);
    rig.write(AMD_SELECT + 2, 0);
    rig.pmu.retire_instruction(3);
    assert_eq!(rig.read(AMD_VALUE + 2), 1);
}
