//! `pmcvm profile`

use serde_json::Value;
use system_tests::{LAB_CPU, assert_near};

use super::{
    RESULTS, ROUNDS_BY_EVENT, WEIGHING_HERTZ, assert_chacha_under_vfs_read, can_be_unwound,
    has_entry, in_guest, lines_of_json, number, share, weight,
};

const TAMED: &str = "<b>all:of?(1mit";

fn own_share(report: &Value, name: &str) -> f64 {
    let found = (report["functions"].as_array().unwrap().iter()).find(|it| it["name"] == name);
    found.map_or(0.0, |it| it["share"].as_f64().unwrap())
}

#[test]
fn stacks_and_names_come_from_the_guests_memory() {
    let step = RESULTS.step("random").exits(0);
    // BusyBox's own code has no unwind tables, and nothing else is missing.
    assert_eq!(
        step.json()["warnings"].as_array().unwrap().len(),
        1,
        "{step}"
    );
    step.prints(&["mostly in busybox, for want of its .eh_frame"]);
    assert_chacha_under_vfs_read(&RESULTS.file("random.folded"));
}

#[test]
fn a_guests_own_program_is_read_from_its_memory_or_from_symfs() {
    for (step, file) in [("own", "layers"), ("stripped", "stripped")] {
        let report = RESULTS.step(step).exits(0).json();
        let functions = report["user_functions"].as_array().unwrap();
        let total = |name| {
            let found = functions
                .iter()
                .find(|it| it["name"] == name && it["file"] == file);
            found.map_or(0.0, |it| it["total_share"].as_f64().unwrap())
        };
        assert!(
            ["_start", "first", "churn [inlined]"]
                .map(total)
                .iter()
                .all(|&it| it > 0.5),
            "{report}"
        );
    }
}

#[test]
fn a_command_is_profiled_through_modules_although_it_fails() {
    (RESULTS.step("modules").exits(2).prints(&["samples in"]))
        .says(&["the command ended with status 3"]);
    let folded = RESULTS.file("modules.folded");
    let stacks = || folded.lines().map(in_guest).filter(|it| can_be_unwound(it));
    let callers = Vec::from_iter(stacks().filter_map(|it| Some(it.split_once(" [fuse]")?.0)));
    assert!(
        callers.len() > 2 && callers.into_iter().all(has_entry),
        "{folded}"
    );
    // The host has code without names: the seccomp filter.
    assert!(!stacks().any(|it| it.contains("[unknown]")), "{folded}");
}

#[test]
fn the_guests_programs_its_kernel_and_the_hypervisor_are_separate_frames() {
    let step = RESULTS.step("places").exits(0).prints(&[
        TAMED,
        "[guest user]",
        "[hypervisor]",
        "understates",
    ]);
    let folded = RESULTS.file("p.folded");
    let exits = format!("{TAMED};[hypervisor]");
    for (stack, least) in [("[guest user]", 0.25), (TAMED, 0.25), (&exits, 0.1)] {
        let share = share(&folded, |it| {
            it == stack || stack == exits && it.starts_with(stack)
        });
        assert!(share > least, "{stack} in {folded}");
    }
    assert!(
        !step.stdout.contains('\x1b') && step.stderr.is_empty(),
        "{step}"
    );
    assert!(RESULTS.file("p.svg").contains("&lt;b&gt;all"));
    assert!(RESULTS.file("p.json.gz").starts_with('\x1f'));
}

#[test]
fn an_event_is_sampled_only_on_a_counter_that_the_guest_leaves() {
    RESULTS.step("by-event").exits(0);
    let folded = RESULTS.file("instructions.folded");
    let in_user = weight(&folded, |it| it == "[guest user]");
    assert_near(in_user, 100_000_000, 10.0, &folded);
    RESULTS.step("no-event").exits(2).says(&["is not an event"]);
    RESULTS.step("no-spare").exits(2).says(&[
        "none is left",
        &format!("vpmc.numGenCtrs={}", LAB_CPU.general - 1),
    ]);
}

/// The loop lies between two stretches of the hypervisor's work, and each border splits one sample.
/// Within it, the host's interrupts and the sampling itself add about 3%. Whether a sample falls in
/// those is chance, so the hypervisor's frames above the loop are weighed with it.
#[test]
fn a_sample_weighs_what_was_counted_since_the_last_from_the_start_of_a_profile() {
    const LOOP: u64 = 20_000_000;
    // The lab runs one instruction in a nanosecond.
    const PERIOD: u64 = 1_000_000_000 / WEIGHING_HERTZ;
    for round in 0..ROUNDS_BY_EVENT {
        RESULTS.step(&format!("weights-{round}")).exits(0);
        let [folded, samples] =
            ["folded", "json"].map(|kind| RESULTS.file(&format!("weights-{round}.{kind}")));
        let in_loop = weight(&folded, |it| it.starts_with("[guest user]"));
        assert!(
            (LOOP - PERIOD..=LOOP + LOOP / 100 * 7).contains(&in_loop),
            "{in_loop} in {folded}"
        );
        let samples: Value = serde_json::from_str(&samples).unwrap();
        let weights = &samples["threads"][0]["samples"]["weight"];
        let heaviest = weights.as_array().unwrap().iter().map(number).max();
        assert!(heaviest.unwrap() <= PERIOD + PERIOD / 4, "{weights}");
    }
}

#[test]
fn idle_time_is_shown_only_on_request() {
    let report = RESULTS.step("idle").exits(0).json();
    assert_eq!(own_share(&report, "[idle]"), 1.0, "{report}");
    assert_near(number(&report["samples"]), 200, 5.0, "two vCPUs for 100 ms");
    let report = RESULTS
        .step("not-idle")
        .says(&["there are no samples"])
        .json();
    assert_eq!(report["samples"], 0);
    assert_eq!(RESULTS.step("paused").json()["samples"], 0);
}

#[test]
fn the_clock_needs_no_permission() {
    let report = RESULTS
        .step("without-perf")
        .exits(0)
        .says(&["perf events are not allowed", "frames are addresses"])
        .json();
    assert_near(number(&report["samples"]), 100, 10.0, &report);
    assert!(own_share(&report, "[guest user]") > 0.15, "{report}");
}

#[test]
fn the_size_cap_ends_a_profile() {
    let report = RESULTS
        .step("capped")
        .exits(0)
        .says(&["reached --max-size"])
        .json();
    // Each takes 32 bytes, and 160 more for each new frame.
    assert!(
        (1..1024 / 32).contains(&number(&report["samples"])),
        "{report}"
    );
}

#[test]
fn a_watcher_that_stalls_or_dies_leaves_the_guest_running() {
    RESULTS
        .step("unruly")
        .exits(0)
        .prints(&["second=2"])
        .says(&["is being profiled already"]);
    let meanwhile = &lines_of_json(&RESULTS.file("suspended.json"))[0];
    assert!(
        number(&meanwhile["vcpus"][0]["exits"]["counter_registers"]) > 100,
        "{meanwhile}"
    );
    RESULTS
        .step("moving")
        .prints(&["samples in", "[guest user]"]);
}
