//! The registers against real KVM and real perf events, through the bare-metal guest.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use system_tests::{IN_LAB, Output, Results, Session, assert_near, root, run};

use crate::common::exactly;

const WRAP: u64 = 1 << 48;
const BOUNDARIES: [u64; 3] = [1 << 31, 1 << 32, WRAP];
/// The user-mode branches of `user-spin 1000`: the loop's, a call and a return.
const SPIN_BRANCHES: u64 = 1002;

/// The name, the settings, a select register with the code for branches, and a counter register.
const INTERFACES: [(&str, &str, u32, u64, u32); 5] = [
    ("intel-full-width", "model=intel", 0x186, 0xc4, 0x4c1),
    ("intel-legacy", "model=intel", 0x186, 0xc4, 0xc1),
    (
        "amd-core",
        "model=amd --set vpmc.numGenCtrs=5",
        0xc001_0200,
        0xc2,
        0xc001_0201,
    ),
    (
        "amd-alias",
        "model=amd --set vpmc.numGenCtrs=5",
        0xc001_0000,
        0xc2,
        0xc001_0004,
    ),
    (
        "amd-legacy",
        "model=amd --set vpmc.numGenCtrs=4",
        0xc001_0000,
        0xc2,
        0xc001_0004,
    ),
];

const OVERFLOWS: &str = "\
wrmsr 0x834 32; wrmsr 0x4c1 -500; wrmsr 0x186 0x5100c4; user-spin 1000
first: interrupts; status: rdmsr 0x38e; entry: rdmsr 0x834; wrmsr 0x390 1
wrmsr 0x4c1 -500; user-spin 1000; masked: interrupts; wrmsr 0x390 1
wrmsr 0x834 0x400; wrmsr 0x4c1 -500; user-spin 1000; unmasked: interrupts";

/// The last loop is long beside the host's other threads, whose time is not the vCPU's.
const EMULATED_CYCLES: &str = "\
wrmsr 0x38f 0x400000000
wrmsr 0x38d 0x200; user-spin 1000000; user: rdmsr 0x30b
wrmsr 0x38d 0x100; spin 1000000; kernel: rdmsr 0x30b
start: tsc; wrmsr 0x38d 0x300; spin 100000000; both: rdmsr 0x30b; end: tsc";

const REFUSED: &str =
    "repeat 3 3; wrmsr 0x186 0x4300c4; spin 1000; wrmsr 0x186 0; refused: rdmsr 0xc1";

/// Fills two general and three fixed counters, and reads them all after a wait.
const EVERY_COUNTER: &str = "\
wrmsr 0x4c1 10; wrmsr 0x4c2 11; wrmsr 0x309 12; wrmsr 0x30a 13; wrmsr 0x30b 14; up: rdpmc 0; print; wait
a: rdpmc 0; b: rdpmc 1; c: rdpmc 0x40000000; d: rdpmc 0x40000001; e: rdpmc 0x40000002";

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = Session::new("bare-metal");
    for (name, settings, select, code, value) in INTERFACES {
        let mut script = format!("wrmsr {select} {}\n", code | 0x41_0000);
        for boundary in BOUNDARIES {
            // The legacy register takes only what sign-extends from 32 bits.
            let register = if value == 0xc1 && boundary == 1 << 32 {
                0x4c1
            } else {
                value
            };
            script += &format!(
                "wrmsr {register} {}; user-spin 1000; {boundary}: rdmsr {value}; pmc{boundary}: rdpmc 0\n",
                boundary - 500
            );
        }
        session.bare(name, &script, &format!("--set vpmc.{settings}"));
    }
    let intel = "--set vpmc.model=intel";
    let every = session.bare_command("every", EVERY_COUNTER);
    let restored = format!(
        "nice -n 19 {every} {intel} --set vpmc.numGenCtrs=2 --name every --timeout 60 >log & vm=$!
        until grep -qs up= log || ! kill -0 $vm; do sleep 0.01; done
        pmcvm snapshot every saved --stop; wait $vm; echo | pmcvm restore saved --timeout 60"
    );
    session.step("restored", &restored);
    let only_cycles = format!("{intel} --set vpmc.events=cycles");
    session
        .bare("overflows", OVERFLOWS, intel)
        .bare(
            "emulated",
            EMULATED_CYCLES,
            &format!("{intel} --set vpmc.backend=clock"),
        )
        .bare("refused", REFUSED, &only_cycles)
        .bare(
            "strict",
            REFUSED,
            &format!("{only_cycles} --set vpmc.strict=TRUE"),
        )
        .step("example", &format!("{:?}", example()))
        .step("selftest", "pmcvm selftest --json")
        .step("selftest-clock", "pmcvm selftest --set vpmc.backend=clock")
        .run()
});

/// With the whole workspace selected, Cargo finds it already built by `scripts/test`.
fn example() -> PathBuf {
    let build = "build --quiet --locked --workspace --example minimal_vmm --target-dir target";
    run(Command::new(env!("CARGO")).args(build.split(' ')));
    root().join("target/debug/examples/minimal_vmm")
}

fn step(name: &str) -> Output {
    RESULTS.step(name)
}

#[test]
fn counts_are_exact_across_the_boundaries_of_every_interface() {
    for (name, ..) in INTERFACES {
        let output = step(name).exits(0);
        for boundary in BOUNDARIES {
            let value = output.value(&boundary.to_string());
            assert_eq!(output.value(&format!("pmc{boundary}")), value, "{output}");
            let counted = (value + WRAP - (boundary - 500)) % WRAP;
            assert_near(counted, SPIN_BRANCHES, 10.0 * exactly(), &output);
        }
    }
}

#[test]
fn every_advertised_counter_can_be_read_after_a_restore() {
    let output = step("restored").exits(0);
    let values = ["a", "b", "c", "d", "e"].map(|name| output.value(name));
    assert_eq!(values, [10, 11, 12, 13, 14], "{output}");
}

#[test]
fn an_intel_overflow_uses_the_programmed_vector_and_masks_itself() {
    let output = step("overflows").exits(0);
    let seen = ["first", "status", "entry", "masked", "unmasked"].map(|name| output.value(name));
    assert_eq!(seen, [1, 1, 1 << 16 | 32, 1, 2], "{output}");
}

#[test]
fn an_emulated_cycle_counter_counts_only_for_both_rings() {
    let output = step("emulated")
        .exits(0)
        .says(&["r0300 stands still", "no :u or :k"]);
    assert_eq!(
        [output.value("user"), output.value("kernel")],
        [0, 0],
        "{output}"
    );
    let elapsed = output.value("end") - output.value("start");
    assert!(
        (1..=elapsed + elapsed / 100).contains(&output.value("both")),
        "{output}"
    );
    if *IN_LAB {
        assert_near(output.value("both"), elapsed, 2.0, &output);
    }
}

#[test]
fn a_refused_event_stands_still_and_is_reported_once() {
    let output = step("refused")
        .exits(0)
        .says(&["r00c4 stands still", "vpmc.events"]);
    assert_eq!(
        (output.value("refused"), output.stderr.lines().count()),
        (0, 1),
        "{output}"
    );
}

#[test]
fn strict_stops_the_vm_before_it_reads_a_wrong_count() {
    let output = step("strict").exits(125).says(&["vpmc.strict", "r00c4"]);
    assert_eq!(output.stdout, "");
}

#[test]
fn the_selftest_passes_in_each_mode_with_both_vendors_registers() {
    let report = step("selftest").exits(0).json();
    let runs = report["runs"].as_array().unwrap();
    assert_eq!((runs.len(), &report["passed"]), (6, &true.into()));
    assert_ne!(
        runs[0]["plan"]["identity"]["vendor"],
        runs[3]["plan"]["identity"]["vendor"]
    );
    for run in runs {
        assert!(run["checks"].as_array().unwrap().len() > 25, "{run}");
        let scenarios = run["scenarios"].as_array().unwrap();
        assert!(
            scenarios.len() == 4 && scenarios[0]["script"].is_string(),
            "{run}"
        );
        assert!(run["cost"]["rdpmc_ns"].as_u64() > Some(0), "{run}");
    }
    let rate = &report["host_settings"]["/proc/sys/kernel/perf_event_max_sample_rate"];
    assert!(rate.is_string(), "{report}");
    step("selftest-clock")
        .exits(0)
        .prints(&["Skipped guest mode", "Every check passed"]);
}

#[test]
fn another_vmm_that_embeds_the_crate_counts_its_guests_loop() {
    let output = step("example").exits(0);
    assert_near(output.value("counted"), 2_000_002, exactly(), &output);
}
