//! A host whose counters skid, are throttled, are forbidden, or are taken by others.

use std::sync::LazyLock;

use system_tests::{Guest, LAB_CPU, Results, Session};

use super::{COUNT, THREE_COUNTS};
use crate::common::{self, KNOWN_LOOP, assert_known_loop};

const PLAIN_USER: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// Has each of the first `counters` count user-mode branches.
fn select_branches(counters: u64) -> String {
    let select = |number| format!("wrmsr <select {number}> 0x4100<branches>\n");
    (0..counters).map(select).collect()
}

/// Uses as many general counters as the host has.
fn every_counter() -> String {
    let last = LAB_CPU.general - 1;
    format!(
        "select0: rdmsr <select 0>; select-last: rdmsr <select last>
        {}write-last: wrmsr <select last> 0x4100<branches>
        user-spin 1000; first: rdpmc 0; last-but-one: rdpmc {}; last: rdpmc {last}",
        select_branches(last),
        last - 1
    )
}

/// User-mode cycles on Intel's fixed counter 1, which the host's watchdog holds.
const FIXED_CYCLES: &str =
    "wrmsr 0x38f 0x200000000; wrmsr 0x38d 0x20; user-spin 1000; cycles: rdmsr 0x30a";

/// Counts kernel cycles, which takes a second host counter, and reads them only after both waits.
const UNREAD_GAP: &str = "\
wrmsr <select 0> 0x4200<cycles>; before: tsc; print; wait
during: tsc; print; wait
after: rdmsr <counter 0>";

/// Takes a snapshot of `$@` as soon as a profiler has taken `$1` counters, which the guest has not read since.
const SNAPSHOT_ROBBED: &str = r#"snapshot_robbed() {
  local events=$(yes cycles:D | head -n $1 | paste -sd,); shift
  rm -f keys log; mkfifo keys
  "$@" --name robbed <keys >log & vm=$!
  exec 7>keys
  until grep -qs before= log; do sleep 0.01; done
  perf stat -a -o /dev/null -e $events pmcvm snapshot robbed robbed.snap --stop
  wait $vm; status=$?
  exec 7>&-; ls; return $status
}"#;

/// A profiler takes `$1` counters between the guest's first report and its second.
const WITH_PROFILER: &str = r#"with_profiler() {
  local events=$(yes cycles:D | head -n $1 | paste -sd,); shift
  rm -f keys log taken; mkfifo keys
  "$@" <keys >log & vm=$!
  exec 7>keys
  until grep -qs before= log; do sleep 0.01; done
  perf stat -a -o /dev/null -e $events \
    sh -c "echo >&7; until grep -q during= log || ! kill -0 $vm 2>/dev/null; do sleep 0.01; done"
  (echo >&7); wait $vm; status=$?
  exec 7>&-; cat log; return $status
}"#;

/// Uses all general counters, and counts on the last after each of five waits.
fn five_rounds() -> String {
    let rounds = (0..5).map(|round| {
        format!("wrmsr <counter last> 0; user-spin 1000; round{round}: rdmsr <counter last>; print; wait\n")
    });
    select_branches(LAB_CPU.general) + &String::from_iter(rounds)
}

/// The host takes three counters for the second round of `$@`, and again for the fourth.
const TWICE: &str = r#"twice() {
  rm -f keys log; mkfifo keys
  "$@" <keys >log & vm=$!
  exec 7>keys
  local round="echo >&7; until grep -qs round\$0= log || ! kill -0 $vm 2>/dev/null; do sleep 0.01; done"
  until grep -qs round0= log; do sleep 0.01; done
  for taken in 1 3; do
    perf stat -a -o /dev/null -e r50:D,r51:D,r52:D sh -c "$round" $taken
    sh -c "$round" $((taken + 1))
  done
  (echo >&7); wait $vm; status=$?
  exec 7>&-; cat log; return $status
}"#;

/// Counts for 0.6 s of the lab's time after the first wait.
const LONG_COUNT: &str = "\
wrmsr <select 0> 0x4100<branches>; user-spin 1000; before: rdmsr <counter 0>; print; wait
user-spin 300000000; during: rdmsr <counter 0>; print; wait";
const STRICT_KVM: &str = "--set vpmc.backend=kvm --freeze-mode guest --set vpmc.strict=TRUE";

/// Two thousand overflows in quick succession on one counter, while another just counts.
fn flood() -> String {
    // Intel's interrupt masks itself.
    let repeat = LAB_CPU.by_vendor("repeat 2000 2", "repeat 2000 3; wrmsr 0x834 0x400");
    format!(
        "wrmsr 0x834 0x400; wrmsr <select 1> 0x4100<branches>; wrmsr <select 0> 0x5100<branches>
        {repeat}; wrmsr <counter 0> -50; user-spin 98
        interrupts: interrupts; last: rdmsr <counter 0>; total: rdmsr <counter 1>"
    )
}

/// 200 task switches with four events, and 100 samples.
const SWITCHES: &str =
    "perf stat -o /dev/null -e cycles,instructions,branches,branch-misses probe count switch 100";
/// The recorder must not preempt the loop, since each switch takes eight accesses more.
const SAMPLES: &str =
    "perf record -q -c 100000 -e instructions:u chrt --fifo 1 probe count spin 5000000";

static SHARED: LazyLock<Results> = LazyLock::new(|| {
    let mut session = Session::in_lab("shared-counters", "--exact --skid 1000");
    let count = session.bare_command("count", COUNT);
    let three = session.bare_command("three", THREE_COUNTS);
    let rounds = session.bare_command("rounds", &five_rounds());
    let long = session.bare_command("long", LONG_COUNT);
    let old_guest = Guest::unpacked("5.10").check("count", KNOWN_LOOP);
    let gap = session.bare_command("gap", UNREAD_GAP);
    let guest = Guest::unpacked("6.12-cloud")
        .with("chrt")
        .without_kernel_symbols()
        .check("count", KNOWN_LOOP)
        // The kernel's background work after boot would add task switches.
        .then("sleep 3")
        .check("switches", SWITCHES)
        .check("samples", SAMPLES)
        .check(
            "sample",
            "perf record -c 100000 -e instructions:u known-loop",
        );
    // On Intel a fixed counter can count cycles too.
    let all = LAB_CPU.general + LAB_CPU.by_vendor(0, 1);
    let leaving = |free: u64| format!("with_profiler {}", all - free);
    session
        .guest("skid", &guest, "")
        .step("skid-selftest", "pmcvm selftest")
        .step("define", WITH_PROFILER)
        .step("profiler", &format!("{} {three}", leaving(0)))
        .step(
            "profiler-strict",
            &format!("{} {three} --set vpmc.strict=TRUE", leaving(0)),
        )
        .step("saved-strict", &format!("{SNAPSHOT_ROBBED}; snapshot_robbed {all} {three} --set vpmc.strict=TRUE --timeout 5"))
        .step("twice", &format!("{TWICE}; twice {rounds} --timeout 2"))
        .step("kvm-alone", &format!("{} {long} {STRICT_KVM}", leaving(1)))
        .step("kvm-robbed", &format!("{} {long} {STRICT_KVM}", leaving(0)))
        .step("no-gap", &format!("{} {gap}", leaving(2)))
        .step("gap", &format!("{} {gap}", leaving(1)))
        .step(
            "copy",
            "cp $IN/count.script .; chmod a+r count.script $bare",
        );
    for level in 1..=3 {
        let count = count.replace("\"$IN\"/", "");
        let set = format!("echo {level} >/proc/sys/kernel/perf_event_paranoid");
        session.step(
            &format!("paranoid-{level}"),
            &format!("{set}; {PLAIN_USER} {count}"),
        );
    }
    session
        .step(
            "no-access",
            &format!("chmod 600 /dev/kvm; {PLAIN_USER} pmcvm run --kernel $bare"),
        )
        .step("watchdog", "echo 1 >/proc/sys/kernel/nmi_watchdog")
        .bare("hide", &every_counter(), "")
        .guest("old-guest", &old_guest, "")
        .bare("mark", &every_counter(), "--set vpmc.unavailable=mark");
    if LAB_CPU.is_intel {
        session.bare("hide-fixed", FIXED_CYCLES, "");
        session.bare("mark-fixed", FIXED_CYCLES, "--set vpmc.unavailable=mark");
    }
    session
        .step(
            "throttle",
            "echo 250 >/proc/sys/kernel/perf_event_max_sample_rate",
        )
        .bare("flood", &flood(), "")
        .run()
});

#[test]
fn skid_changes_neither_counts_nor_the_number_of_samples() {
    let guest = SHARED.step("skid").exits(0);
    assert_known_loop(&guest.check("count"));
    assert!(
        common::samples(&guest.check("sample")).abs_diff(200) <= 1,
        "{guest}"
    );
    SHARED.step("skid-selftest").exits(0);
}

/// A return to user space is the dearest thing that a counter does to a guest.
#[test]
fn returns_to_user_space_are_only_those_that_the_guests_driver_needs() {
    // Linux stops and starts the PMU twice at a switch. On AMD that takes eight accesses for each
    // of the four events, and on Intel four writes of the global control.
    let for_a_switch = LAB_CPU.by_vendor(8 * 4, 4);
    // Its handler reads and reloads the counter, and the signal is one more return. On Intel it also
    // stops and starts the PMU, reads the status twice, and clears it.
    let for_a_sample = LAB_CPU.by_vendor(3, 3 + 5);
    for (check, needed) in [
        ("switches", 200 * for_a_switch),
        ("samples", 100 * for_a_sample),
    ] {
        let output = SHARED.step("skid").check(check);
        // Other tasks add a few.
        assert!(output.value("returns") <= needed + needed / 10, "{output}");
    }
}

#[test]
fn counters_taken_in_mid_run_are_reported_and_come_back() {
    let output = SHARED.step("profiler").exits(0);
    assert_eq!(
        ["before", "during", "after"].map(|name| output.value(name)),
        [1002, 0, 1002],
        "{output}"
    );
    output.says(&[
        "has taken a hardware counter",
        "vpmc.numGenCtrs",
        "has its hardware counters back",
    ]);

    let strict = SHARED
        .step("profiler-strict")
        .exits(125)
        .says(&["vpmc.strict", "has taken"]);
    assert!(!strict.stdout.contains("during="), "{strict}");
}

#[test]
fn a_loss_that_shows_only_at_a_snapshot_stops_a_strict_vm_unsaved() {
    let output = SHARED.step("saved-strict").exits(125);
    let output = output.says(&["vpmc.strict", "has taken"]);
    assert!(!output.stdout.contains("robbed.snap"), "{output}");
}

#[test]
fn the_last_message_about_the_hosts_counters_is_always_true() {
    let output = SHARED.step("twice").exits(0);
    let counts = [0, 1, 2, 3, 4].map(|round| output.value(&format!("round{round}")));
    assert_eq!(counts, [1002, 0, 1002, 0, 1002], "{output}");
    let losses = output.stderr.lines().map(|line| line.contains("has taken"));
    assert_eq!(
        Vec::from_iter(losses),
        [true, false, true, false],
        "{output}"
    );
}

#[test]
fn strict_stops_kvms_own_pmu_when_a_counter_stands_still_and_says_what_it_cannot_see() {
    let alone = SHARED.step("kvm-alone").exits(0).says(&["can notice only"]);
    assert_eq!(
        (alone.value("during"), alone.stderr.lines().count()),
        (300_001_004, 1),
        "{alone}"
    );
    let robbed = SHARED
        .step("kvm-robbed")
        .exits(125)
        .says(&["vpmc.strict stopped", "stands still"]);
    assert!(!robbed.stdout.contains("during="), "{robbed}");
}

#[test]
fn a_guest_that_does_not_know_perfmon_v2_counts_beside_the_watchdog() {
    let guest = SHARED.step("old-guest").exits(0);
    assert_known_loop(&guest.check("count"));
    if LAB_CPU.is_intel {
        assert_eq!(guest.stderr, "");
    } else {
        guest.says(&["gets 4 of the 5"]);
    }
}

#[test]
fn a_gap_in_the_vmms_share_is_reported_though_it_is_over() {
    assert_eq!(SHARED.step("no-gap").exits(0).stderr, "");
    let output = SHARED.step("gap").exits(0);
    let output = output.says(&["lacks the VMM's own part"]);
    assert!(!output.stderr.contains("has taken"), "{output}");
}

#[test]
fn a_plain_user_counts_at_paranoid_1_and_gets_the_remedy_above() {
    assert_eq!(SHARED.step("paranoid-1").exits(0).value("count"), 1002);
    for level in [2, 3] {
        let current = format!("perf_event_paranoid is {level}");
        SHARED
            .step(&format!("paranoid-{level}"))
            .exits(125)
            .says(&[&current, "perf_event_paranoid=1"]);
    }
    SHARED
        .step("no-access")
        .exits(125)
        .says(&["/dev/kvm", "usermod"]);
}

#[test]
fn the_watchdogs_counter_is_hidden() {
    let output = SHARED.step("hide").exits(0).prints(&[
        "select-last=fault",
        "write-last=fault",
        "\nlast=fault",
    ]);
    assert_eq!(
        (
            output.value("first"),
            output.value("last-but-one"),
            output.stderr.as_str()
        ),
        (1002, 1002, "")
    );
    // The hidden counter stands in for the fixed one that the watchdog holds.
    if LAB_CPU.is_intel {
        let fixed = SHARED.step("hide-fixed").exits(0);
        assert!(
            fixed.value("cycles") > 5000 && fixed.stderr.is_empty(),
            "{fixed}"
        );
    }
}

#[test]
fn with_mark_the_watchdogs_counter_looks_taken_and_stands_still() {
    // There it holds the fixed counter of cycles, and the clock that takes its place knows no rings.
    if LAB_CPU.is_intel {
        let general = SHARED.step("mark").exits(0);
        let found = ["select0", "select-last", "last-but-one", "last"].map(|it| general.value(it));
        assert_eq!(found, [0, 0, 1002, 1002], "{general}");
        let fixed = SHARED.step("mark-fixed").exits(0);
        assert_eq!(
            fixed.says(&["stands still", "no :u or :k"]).value("cycles"),
            0
        );
        return;
    }
    let output = SHARED
        .step("mark")
        .exits(0)
        .says(&["the host holds that counter"]);
    assert_ne!(output.value("select-last"), 0);
    assert_eq!(
        ["select0", "last-but-one", "last"].map(|name| output.value(name)),
        [0, 1002, 0],
        "{output}"
    );
}

#[test]
fn throttling_by_the_host_is_reported_and_stops_nothing_for_good() {
    let output = SHARED
        .step("flood")
        .exits(0)
        .says(&["throttled", "perf_event_max_sample_rate"]);
    assert_eq!(
        ["interrupts", "last", "total"].map(|name| output.value(name)),
        [2000, 50, 200_000],
        "{output}"
    );
}
