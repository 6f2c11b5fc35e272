//! PEBS and the LBR with `vpmc.backend=kvm`, on a host with skid. The guest migrates before it uses
//! them for the last time.

use system_tests::{Guest, Output, Results};

use crate::common::{self, BAD_LOG_LINES};
use crate::migration;

/// With `-c N`, PEBS takes every event after N others.
const RECORD: &str = "perf record -q -N --no-bpf-event -o data";
/// The guest is moved while this samples.
const MOVED: &str = "sh -c 'echo ready >/dev/console; read -r _ </dev/console; exec records'";
/// KVM can reset the LBR when a vCPU is preempted. Tasks of one real-time priority do not preempt each other.
const UNDISTURBED: &str = "chrt --fifo --pid 1 $$";
/// KVM can stop a precise event on counter 0 for good, so an event that never overflows takes that counter.
const PRECISE_LOADS: &str = "-c 1000 -e '{cpu/r83d0,period=1000000000/u,r83d0:upp}'";

fn run(cpu: &str, checks: &[(&str, &str, &str, &str)]) -> Results {
    let host = format!("--cpu {cpu} --precise --skid 20");
    let mut session = migration::session_on(&format!("records-{cpu}"), &host);
    let program = session.compile("records", "-nostdlib -static tests/system/intel/records.S");
    let guest =
        Guest::unpacked("6.12-cloud").with(&format!("{}=/usr/bin/records", program.display()));
    let mut guest = guest.without_kernel_symbols();
    for (name, options, command, fields) in checks {
        let script = format!("perf script -i data --comms records -F {fields}");
        guest = guest.check(name, &format!("{RECORD} {options} {command} && {script}"));
    }
    let boot = session.boot_command("guest", &guest.check("log", BAD_LOG_LINES));
    let kvm = "--set vpmc.backend=kvm --freeze-mode guest";
    let results = session
        .step("host", "pmcvm host")
        .step("undisturbed", UNDISTURBED)
        .step("boot", &format!("start {boot} --name a --memory 160 {kvm}"))
        .step("move", "pmcvm check vm:a local && move a")
        .step("guest", "finish")
        .run();
    results.step("undisturbed").exits(0);
    results.step("move").exits(0);
    common::assert_clean_log(&results.step("guest"));
    results
}

/// The percentage of the samples, which `separator` parts, that have these words in this order.
#[track_caller]
fn share(samples: &Output, separator: &str, words: &str) -> usize {
    let all = Vec::from_iter(samples.stdout.split_terminator(separator));
    let has_words = |mut rest: &str| {
        (words.split(' ')).all(|word| rest.split_once(word).map(|it| rest = it.1).is_some())
    };
    assert!(all.len() >= 40, "{samples}");
    100 * all.iter().filter(|it| has_words(it)).count() / all.len()
}

#[test]
#[ignore = "slow: boots another host"]
fn precise_samples_land_on_their_instruction_and_plain_ones_do_not() {
    let results = run(
        "sapphire-rapids",
        &[
            ("plain", "-c 1000 -e r83d0:u", "records", "ip,sym"),
            (
                "instructions",
                "-c 99999 -e instructions:upp",
                "records",
                "ip,sym",
            ),
            ("precise", PRECISE_LOADS, MOVED, "ip,sym"),
        ],
    );
    results.step("host").prints(&["emulated, with PEBS;"]);
    let guest = results.step("guest");
    for (name, place, expected) in [
        ("plain", "the_load", 0),
        ("precise", "the_load", 100),
        ("instructions", "sixtieth", 100),
    ] {
        let samples = guest.check(name);
        assert_eq!(share(&samples, "\n", place), expected, "{samples}");
    }
}

#[test]
#[ignore = "slow: boots another host"]
fn the_lbr_shows_a_known_chain_of_calls() {
    let results = run(
        "skylake",
        &[
            (
                "branches",
                "-c 100003 -e instructions:u -b",
                "records",
                "brstacksym",
            ),
            (
                "stacks",
                "-c 100003 -e instructions:u --call-graph lbr",
                MOVED,
                "ip,sym",
            ),
        ],
    );
    results.step("host").prints(&["emulated, with LBR;"]);
    let guest = results.step("guest");
    // The latest comes first.
    let calls = "middle+0x0/inner+0x0 outer+0x0/middle+0x0 /outer+0x0";
    let (branches, stacks) = (guest.check("branches"), guest.check("stacks"));
    assert_eq!(share(&branches, "\n", calls), 100, "{branches}");
    // In seven of a round's hundred instructions, the stack is shorter.
    assert!(
        share(&stacks, "\n\n", "middle outer _start") >= 85,
        "{stacks}"
    );
}
