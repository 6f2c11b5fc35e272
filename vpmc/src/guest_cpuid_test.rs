use crate::Host;
use crate::capabilities::fixtures::{alder_lake, haswell, settings, zen_4};

fn leaves(host: &Host, assignments: &str) -> Vec<(u32, [u32; 4])> {
    host.plan(Some(&settings(assignments)))
        .unwrap()
        .counter_cpuid()
}

#[test]
fn intel_guests_are_told_of_their_counters_and_missing_events() {
    let pdcm = (1, [0, 0, 1 << 15, 0]);
    for (host, assignments, eax, missing) in [
        (haswell(), "", 0x0730_0402, 0),
        (
            haswell(),
            "numGenCtrs=2 events=cycles,branches",
            0x0730_0202,
            0b101_1110,
        ),
        (haswell(), "backend=clock", 0x0730_0402, 0b111_1110),
        (zen_4(), "model=intel", 0x0730_0402, 0b100),
        (alder_lake(), "", 0x0730_0802, 0),
    ] {
        assert_eq!(
            leaves(&host, assignments),
            [pdcm, (0xa, [eax, missing, 0, 0x603])],
            "{assignments}"
        );
    }
}

#[test]
fn amd_guests_are_told_of_their_interface() {
    let core = (0x8000_0001, [0, 0, 1 << 23, 0]);
    assert_eq!(leaves(&zen_4(), "numGenCtrs=4"), []);
    assert_eq!(leaves(&zen_4(), ""), [core]);
    assert_eq!(
        leaves(&zen_4(), "numGenCtrs=3"),
        [core, (0x8000_0022, [1, 3, 0, 0])]
    );
    assert_eq!(zen_4().plan(None).unwrap().counter_cpuid(), []);
}
