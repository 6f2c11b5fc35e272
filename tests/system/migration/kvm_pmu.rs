//! `vpmc.backend=kvm`: saved, moved, filtered and watched, on the emulated and the mediated PMU.

use system_tests::{Guest, Output, Results, Session, assert_near};

use super::{BRANCHES_PER_ROUND, RESULTS, assert_intact, compile_rounds, session_on};
use crate::common::{self, BAD_LOG_LINES};

const KVM: &str = "--set vpmc.backend=kvm --freeze-mode guest";
const MIGRATIONS: u64 = 20;
const SAMPLES_PER_ROUND: u64 = 2;

const TWO_EVENTS: &str = "\
wrmsr <select 0> 0x4100<branches>; wrmsr <select 1> 0x4100c0; user-spin 1000
allowed: rdmsr <counter 0>; stopped: rdmsr <counter 1>";
/// The watcher's total must outlast the guest's write of the value.
const WATCHED: &str = "\
wrmsr <select 0> 0x4100<branches>; ready: tsc; print; wait
user-spin 1000; wrmsr <counter 0> -500; user-spin 1000; left: rdmsr <counter 0>; print; wait";

pub fn add_steps(session: &mut Session, start: &str) {
    let watched = session.bare_command("watched", WATCHED);
    session
        .step("kvm-moves", &format!(
            "{start} {KVM}; pmcvm snapshot a kvm.snap --stop && revive kvm.snap && move a >&2 && finish"
        ))
        .bare("kvm-filter", TWO_EVENTS, &format!("{KVM} --set vpmc.events=branches"))
        .step("kvm-stat", &format!(
            "start nice -n 19 {watched} --name a {KVM}; (sleep 1; echo >&7) &
             pmcvm stat a --json -I 2000 --count 1; finish >$OUT/kvm-stat.console"
        ));
}

#[test]
fn a_count_and_its_overflow_survive_a_snapshot_and_a_migration() {
    assert_intact(&RESULTS.step("kvm-moves").exits(0));
}

#[test]
fn an_event_that_vpmc_events_lacks_stands_still_and_is_named() {
    let guest = RESULTS.step("kvm-filter").exits(0);
    assert_eq!([guest.value("allowed"), guest.value("stopped")], [1002, 0]);
    guest.says(&["r00c0 stands still: vpmc.events does not list it"]);
}

#[test]
fn stat_shows_the_counters_and_leaves_them_alone() {
    let report = RESULTS.step("kvm-stat").exits(0).json();
    let counter = &report["vcpus"][0]["counters"][0];
    assert_eq!(counter["event"], "branches:u", "{report}");
    assert_eq!(counter["count"], 2 * 1002, "{report}");
    assert!(RESULTS.file("kvm-stat.console").contains("left=502"));
}

/// The guest would lower its sampling rate, because a migration makes its interrupts seem slow.
const WORK: &str = "\
echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
perf stat -x, -o stat -e branches:u rounds >counted &
perf record -N --no-bpf-event -c 500000 -e branches:u -o data sh -c 'exec rounds >sampled' 2>record &
until [ $(pidof rounds | wc -w) = 2 ]; do sleep 0.1; done; echo ready
read -r _; touch stop; wait";

/// `beside` adds steps for while the guest runs.
fn travel(name: &str, host: &str, is_mediated: bool, beside: fn(&mut Session)) -> Results {
    let mut session = session_on(&format!("kvm-{name}"), host);
    // Bochs takes nearly a minute over each migration.
    session.allow(session.cpu().by_vendor(0, 1500));
    let rounds = format!("{}=/usr/bin/rounds", compile_rounds(&session).display());
    let guest = Guest::unpacked("6.12-cloud")
        .with(&rounds)
        .without_kernel_symbols();
    let guest = (guest.then(WORK))
        .check("stat", "cat stat; echo rounds=$(od -An -tu8 counted | tr -d ' ')")
        .check("record", "echo rounds=$(od -An -tu8 sampled | tr -d ' ') samples=$(perf script -i data -F tid | wc -l)")
        .check("log", BAD_LOG_LINES);
    let boot = session.boot_command("guest", &guest);
    session.step("host-before", "pmcvm host");
    if is_mediated {
        session.mediate();
    }
    session.step("watch-refusals", common::WATCH_REFUSALS).step(
        "boot",
        &format!("start nice -n 10 {boot} --name a --memory 160 {KVM}"),
    );
    beside(&mut session);
    let slow_down = "renice 15 $(ps -eLo tid,comm | awk '/vcpu/ {print $1}') >/dev/null";
    session
        .step("host", "pmcvm host")
        .step("snapshot", "pmcvm snapshot a snap --stop && revive snap")
        .step(
            "migrations",
            &format!("for _ in $(seq {MIGRATIONS}); do {slow_down}; move a || break; done"),
        )
        .step("end", "finish")
        .step("refusals", common::REFUSALS);
    if is_mediated {
        let halting = session.bare_command("halting", "halt");
        let watchdog = "echo 1 >/proc/sys/kernel/nmi_watchdog";
        session.step(
            "watchdog",
            &format!("{watchdog}; pmcvm host; {halting} {KVM} --timeout 5"),
        );
    }
    let results = session.run();

    let kind = if is_mediated { "mediated" } else { "emulated" };
    assert!(kind_of_pmu(&results.step("host")).starts_with(kind));
    results.step("snapshot").exits(0);
    let moved = results.step("migrations").exits(0).stdout;
    assert_eq!(moved.matches("\"moved\": true").count() as u64, MIGRATIONS);
    let guest = results.step("end");
    let (stat, record) = (guest.check("stat"), guest.check("record"));
    let branches = stat.value("rounds") * BRANCHES_PER_ROUND + 2;
    assert_eq!(stat.perf_count("branches:u"), branches, "{stat}");
    assert_near(
        record.value("samples"),
        record.value("rounds") * SAMPLES_PER_ROUND,
        0.0,
        &record,
    );
    common::assert_clean_log(&guest);
    common::assert_nothing_needed_was_refused(&results.step("refusals"));
    results
}

fn kind_of_pmu(host: &Output) -> &str {
    let line = host
        .stdout
        .lines()
        .find_map(|it| it.strip_prefix("KVM's own PMU"));
    line.unwrap_or_else(|| panic!("{host}"))
        .trim_start_matches([':', ' '])
}

fn travel_mediated(name: &str, cpu: &str) {
    let results = travel(
        name,
        &format!("--kernel latest --cpu {cpu}"),
        true,
        |session| {
            session
                .bare("perf-backend", "halt", "")
                .step("tax", "pmcvm tax -- true")
                .step(
                    "profile-e",
                    "pmcvm profile a -e cycles -t 0.2 -o cycles.folded",
                )
                .step("profile", "pmcvm profile a -t 0.2 -o clock.folded");
        },
    );
    assert!(kind_of_pmu(&results.step("host-before")).ends_with("enable_mediated_pmu=1"));
    let cause = "a VM is using KVM's mediated PMU";
    results.step("host").exits(0).prints(&["shut out"]);
    for (step, status) in [("perf-backend", 125), ("tax", 125), ("profile-e", 2)] {
        results.step(step).exits(status).says(&[cause]);
    }
    results.step("profile").exits(0);
    let watchdog = results.step("watchdog").exits(125);
    watchdog
        .prints(&["NMI watchdog keeps"])
        .says(&["kernel.nmi_watchdog=0"]);
}

#[test]
#[ignore = "slow: twenty migrations of a busy Linux guest"]
fn perf_does_not_notice_on_amd() {
    travel("zen4", "--cpu zen4", false, |_| ());
}

#[test]
#[ignore = "slow: twenty migrations of a busy Linux guest"]
fn perf_does_not_notice_on_intel() {
    travel("intel", "--cpu sapphire-rapids", false, |_| ());
}

#[test]
#[ignore = "slow: twenty migrations of a busy Linux guest, on a kernel that changes"]
fn nor_with_amds_mediated_pmu_which_shuts_host_events_out() {
    travel_mediated("zen4-mediated", "zen4");
}

#[test]
#[ignore = "slow: twenty migrations of a busy Linux guest, on a kernel that changes"]
fn nor_with_intels_mediated_pmu() {
    travel_mediated("intel-mediated", "skylake");
}
