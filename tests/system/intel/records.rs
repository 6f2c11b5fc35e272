//! PEBS and the LBR with `vpmc.backend=kvm`, on a host with skid. The guest migrates before it uses
//! them for the last time.

use system_tests::{Guest, Output, Results, Session, assert_near};

use crate::common::{self, BAD_LOG_LINES};
use crate::migration;

/// With `-c N`, PEBS takes every event after N others.
const RECORD: &str = "perf record -q -N --no-bpf-event -o data";
/// The guest is moved while this samples.
const MOVED: &str = "sh -c 'echo ready >/dev/console; read -r _ </dev/console; exec records'";
/// KVM can reset the LBR when a vCPU is preempted. Tasks of one real-time priority do not preempt each other,
/// and without the fair server the kernel's own threads wait for them.
const UNDISTURBED: &str = "\
mountpoint -q /sys/kernel/debug || mount -t debugfs debug /sys/kernel/debug
echo 0 >/sys/kernel/debug/sched/fair_server/cpu0/runtime && chrt --fifo --pid 1 $$";
/// KVM can stop a precise event on counter 0 for good, so an event that never overflows takes that counter.
const PRECISE_LOADS: &str = "-e '{cpu/r83d0,period=1000000000/u,r83d0:upp}'";
const KVM: &str = "--set vpmc.backend=kvm --freeze-mode guest";

/// A host with PEBS or the LBR, and a guest that has the program `records`.
fn session(name: &str, cpu: &str) -> (Session, Guest) {
    let session = migration::session_on(name, &format!("--cpu {cpu} --precise --skid 20"));
    let program = session.compile("records", "-nostdlib -static tests/system/intel/records.S");
    let guest =
        Guest::unpacked("6.12-cloud").with(&format!("{}=/usr/bin/records", program.display()));
    (session, guest.without_kernel_symbols())
}

fn run(cpu: &str, checks: &[(&str, &str, &str, &str)]) -> Results {
    let (mut session, mut guest) = session(&format!("records-{cpu}"), cpu);
    for (name, options, command, fields) in checks {
        let script = format!("perf script -i data --comms records -F {fields}");
        guest = guest.check(name, &format!("{RECORD} {options} {command} && {script}"));
    }
    let boot = session.boot_command("guest", &guest.check("log", BAD_LOG_LINES));
    let results = session
        .step("host", "pmcvm host")
        .step("undisturbed", UNDISTURBED)
        .step("boot", &format!("start {boot} --name a --memory 160 {KVM}"))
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
            (
                "precise",
                &format!("-c 1000 {PRECISE_LOADS}"),
                MOVED,
                "ip,sym",
            ),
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
fn precise_samples_on_counter_0_get_a_warning_and_its_remedy_works() {
    const WARNING: &str = "precise samples on counter 0";
    let (mut session, mut guest) = session("precise-counter-0", "sapphire-rapids");
    // The first outlasts the watch for stalls. The last two are over before it would look.
    for (name, options, command) in [
        (
            "long",
            "-c 1000003 -e instructions:upp",
            "work spin 200000000",
        ),
        ("remedy", PRECISE_LOADS, "records"),
        ("lossy", "-e r83d0:upp", "records"),
        ("again", "-e r83d0:upp", "records"),
    ] {
        let count = "echo samples=$(perf script -i data -F ip | wc -l)";
        guest = guest.check(name, &format!("{RECORD} {options} {command} && {count}"));
    }
    let boot = session.boot_command("guest", &guest);
    let strict = format!("{KVM} --set vpmc.strict=TRUE");
    let waiting = session.bare_command("waiting", "wrmsr 0x3f1 1; ready: tsc; print; wait");
    let results = session
        .step(
            "start",
            &format!("start {waiting} --name a {KVM} 2>/dev/null"),
        )
        .step("moved", "move a && finish")
        .step("guest", &format!("{boot} --memory 160 {KVM}"))
        .step("strict", &format!("{boot} --memory 160 {strict}"))
        .bare("others", "wrmsr 0x3f1 0xe; enabled: rdmsr 0x3f1", &strict)
        .run();

    let guest = results.step("guest").exits(0);
    assert_eq!(guest.stderr.lines().count(), 1, "{guest}");
    let guest = guest.says(&[WARNING]);
    // If this fails, the lab's KVM is mended, and the warning should spare such kernels.
    assert_eq!(guest.check("lossy").value("samples"), 0);

    // It is stopped in the first recording that is at risk, and no sooner.
    let strict = (results.step("strict").exits(125)).says(&["vpmc.strict stopped", WARNING]);
    assert_eq!(strict.stdout.matches("samples=").count(), 2, "{strict}");
    assert_near(strict.check("long").value("samples"), 400, 1.0, &strict);
    assert!(strict.check("remedy").value("samples") >= 20, "{strict}");
    assert_eq!(results.step("others").exits(0).value("enabled"), 0xe);
    results.step("moved").exits(0).says(&[WARNING]);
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
