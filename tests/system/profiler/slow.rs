//! What takes more boots than every run of the tests can afford.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;
use system_tests::{Guest, LAB_CPU, Results, install_packages, run};

use super::stacks::{
    add_guest, assert_agrees_with_perf, assert_paging_agrees, assert_whole_stacks, stacks_session,
};
use super::tax::{EVENTS, MIXED, PLACES, assert_agrees, metered};
use super::{
    READ_RANDOM, assert_chacha_under_vfs_read, lines_of_json, number, on_files, phase, session,
};

#[test]
#[ignore = "slow: boots two full kernels, whose perf reads all their symbols"]
fn the_top_five_functions_are_those_of_the_guests_own_perf() {
    // perf's overflows skid from the end of each function into the return thunk, which then looks
    // twenty times as hot as it is. The clock does not skid, so the guest does without the thunk.
    let flags = "--name linux --freeze-mode guest --append mitigations=off";
    let read = format!("{READ_RANDOM}1200");
    let record = format!(
        "perf record -q -e cycles:k -c 220009 {read} && perf report --stdio -q --sort symbol"
    );
    let mut session = session("watch-perf", "--exact");
    for version in ["6.1", "6.12"] {
        let guest = Guest::new(version).then("echo ready");
        let guest = phase(phase(guest, "outside", &read), "inside", &record);
        let boot = session.boot_command(version, &guest.then("read -r _"));
        let profile = format!("phase outside profile linux -F 9973 --json -o {version}.folded");
        session.step(
            &format!("boot-{version}"),
            &format!("start {boot} {flags}; linux=$!"),
        );
        session.step(
            version,
            &format!("{profile} && cp {version}.folded \"$OUT\""),
        );
        session.step(
            &format!("perf-{version}"),
            "go_on; eventually shows inside-done; finish",
        );
    }
    let results = session.run();

    for version in ["6.1", "6.12"] {
        let report = results.step(version).exits(0).json();
        assert_chacha_under_vfs_read(&results.file(&format!("{version}.folded")));
        let names =
            (report["functions"].as_array().unwrap().iter()).map(|it| it["name"].as_str().unwrap());
        let ours = Vec::from_iter(names.filter(|name| !name.starts_with('[')).take(5));
        let perf = results.step(&format!("perf-{version}")).check("inside");
        let theirs =
            (perf.stdout.lines()).filter_map(|line| line.split_once("[k] ")?.1.split(' ').next());
        let theirs = Vec::from_iter(theirs.take(5));
        println!("{version}: profile {ours:?}, perf {theirs:?}");
        assert_eq!(
            BTreeSet::from_iter(ours),
            BTreeSet::from_iter(theirs),
            "{version}"
        );
    }
}

#[test]
#[ignore = "slow: boots another host"]
fn the_clock_needs_no_counters() {
    let mut session = session("watch-no-pmu", "--exact --no-pmu");
    let profile =
        format!("profile -o /run/p.folded -- {READ_RANDOM}200 && cp /run/p.folded \"$OUT\"");
    session.step("profile", &on_files("6.12-cloud", &profile));
    session.step(
        "event",
        &on_files("6.12-cloud", "profile -e cycles -- true"),
    );
    session.step("tax", &on_files("6.12-cloud", "tax -- true"));
    let results = session.run();
    results.step("profile").exits(0);
    assert_chacha_under_vfs_read(&results.file("p.folded"));
    results
        .step("event")
        .exits(2)
        .says(&["no hardware counters", "without -e"]);
    results
        .step("tax")
        .exits(125)
        .says(&["no hardware counters"]);
}

#[test]
#[ignore = "slow: boots a guest for each workload"]
fn tax_tells_spinning_from_exiting_and_makes_do_with_five_counters() {
    let mut session = session("watch-tax", "--exact");
    session.take_short_turns();
    let tax = |name: &str, command: &str| {
        on_files(
            "6.1-cloud",
            &format!("tax --json -o /run/{name}.json -- {command} && cp /run/{name}.json \"$OUT\""),
        )
    };
    // Intel has two more counters of instructions and cycles, so there a profiler holds some too.
    let held = ["cycles:D"]
        .repeat((LAB_CPU.general - 4).try_into().unwrap())
        .join(",");
    let profiler = format!(
        "perf stat -a -o /dev/null -e {held} sh -c 'touch held; exec sleep 1000' & eventually test -e held"
    );
    for (name, commands) in [
        ("spin", tax("spin", "./everywhere 500000000 0 0 0 0")),
        ("cpuid", tax("cpuid", "./everywhere 0 0 200000 0 0")),
        (
            "status",
            on_files(
                "6.1-cloud",
                "tax --cpus 2 -- sh -c './everywhere 0 0 0 0 100; exit 7'",
            ),
        ),
        (
            "stat",
            on_files(
                "6.1-cloud",
                "stat -I 50 --json -- perf record -q -o /tmp/data -c 1000000 -e instructions:u sh -c './everywhere 50000000 0 0 0 0 >/dev/null'",
            ),
        ),
        ("timeout", on_files("6.1-cloud", "tax -- sleep 1000")),
        ("watchdog", "echo 1 >/proc/sys/kernel/nmi_watchdog".into()),
        ("profiler", LAB_CPU.by_vendor(":".into(), profiler)),
        ("five", tax("five", MIXED)),
    ] {
        session.step(name, &commands);
    }
    let results = session.run();
    let report = |name| {
        let meter = results.step(name).exits(0);
        let tax: Value = serde_json::from_str(&results.file(&format!("{name}.json"))).unwrap();
        (tax, meter)
    };

    let [spin, cpuid] =
        ["spin", "cpuid"].map(|name| report(name).0["virtualisation_share"]["cycles"].as_f64());
    println!("virtualisation's share: {spin:?} while spinning, {cpuid:?} while exiting");
    assert!(spin < Some(0.05) && cpuid > Some(0.9));
    results
        .step("status")
        .exits(7)
        .prints(&["guest kernel", "second-level faults"]);
    results
        .step("timeout")
        .exits(124)
        .says(&["there is no report"]);
    let intervals = lines_of_json(&results.step("stat").exits(0).stdout);
    let overflows = intervals
        .iter()
        .map(|it| number(&it["vcpus"][0]["overflow_interrupts"]));
    assert!((100..105).contains(&overflows.sum::<u64>()));

    let (tax, meter) = report("five");
    assert_eq!(tax["guest_user"]["instructions"], Value::Null);
    assert_agrees(
        number(&tax["guest"][EVENTS[0]]),
        metered(&meter, &PLACES[..2], EVENTS[0]),
        "guest",
    );
    let host = number(&tax["host_kernel"][EVENTS[0]]) + number(&tax["vmm"][EVENTS[0]]);
    assert_agrees(host, metered(&meter, &PLACES[2..], EVENTS[0]), "host");
    for place in PLACES {
        assert_agrees(
            number(&tax[place]["cycles"]),
            metered(&meter, &[place], "cycles"),
            place,
        );
    }
}

fn whole_stacks_on(cpu: &str, versions: &[&str]) -> Results {
    let mut session = stacks_session(
        &format!("watch-stacks-{cpu}"),
        &format!("--exact --cpu {cpu}"),
    );
    for version in versions {
        add_guest(&mut session, version);
        session.step("stop", "pmcvm stop dev");
    }
    let results = session.run();
    for version in versions {
        assert_whole_stacks(&results, version);
        assert_agrees_with_perf(&results, version);
        assert_paging_agrees(&results, version);
    }
    results
}

#[test]
#[ignore = "slow: boots each guest twice"]
fn stacks_are_whole_in_other_guests_and_pprof_reads_them() {
    install_packages(&["golang-go"]);
    let results = whole_stacks_on("zen", &["6.1-cloud", "latest-cloud"]);
    let mut pprof = Command::new("go");
    pprof.args("tool pprof -top -noinlines -nodecount=1 -tagfocus=process=^layers-rs$".split(' '));
    let top = run(pprof.arg(results.path("6.1-cloud.pb.gz")));
    assert!(
        top.contains("Type: cycles") && top.ends_with("layers::first"),
        "{top}"
    );
}

/// The rerun on Sapphire Rapids has 6.12.
#[test]
#[ignore = "slow: boots each guest twice, on an Intel host"]
fn so_they_are_on_intel() {
    whole_stacks_on("sapphire-rapids", &["6.1-cloud", "latest-cloud"]);
}
