//! A host with KVM and no counters, like most cloud machines.

use std::sync::LazyLock;

use system_tests::{Guest, LAB_CPU, Results, Session, assert_near};

use super::COUNT;
use crate::common;

/// Intel's CPUID says which of the named events exist, so there only the raw code can be opened.
fn instructions() -> &'static str {
    LAB_CPU.by_vendor("instructions", "0xc0")
}

static NO_COUNTERS: LazyLock<Results> =
    LazyLock::new(|| {
        let guest = Guest::unpacked("6.12-cloud")
        .without_kernel_symbols()
        .check("count", &format!("probe count spin 20000000 cycles {}", instructions()))
        .check("named", "probe count spin 1 instructions || true")
        .check(
            "record",
            "perf record work spin 20000000 && perf report --stdio --sort symbol --percent-limit 1",
        );
        Session::in_lab("no-counters", "--exact --no-pmu")
            .guest("clock", &guest, "")
            .bare("guest-mode", COUNT, "--freeze-mode guest")
            .bare("perf", COUNT, "--set vpmc.backend=perf")
            .run()
    });

#[test]
fn without_counters_cycles_come_from_the_clock() {
    let guest = NO_COUNTERS
        .step("clock")
        .exits(0)
        .says(&["no hardware counters", "r00c0 stands still"]);
    let counts = guest.check("count");
    // The lab's time-stamp counter ticks once for each instruction.
    let rings = ["guest_user", "guest_kernel", "host_user", "host_kernel"];
    let elapsed = rings
        .map(|ring| counts.value(&format!("{ring}.instructions")))
        .iter()
        .sum();
    assert_near(counts.value("cycles"), elapsed, 2.0, &counts);
    assert_eq!(counts.value(instructions()), 0);
    if LAB_CPU.is_intel {
        guest.check("named").prints(&["instructions: No such file"]);
    }
    common::assert_spin_is_hot(&guest.check("record"));
}

#[test]
fn without_counters_what_needs_them_is_refused() {
    NO_COUNTERS.step("guest-mode").exits(125).says(&["guest"]);
    NO_COUNTERS
        .step("perf")
        .exits(125)
        .says(&["no hardware counters"]);
}
