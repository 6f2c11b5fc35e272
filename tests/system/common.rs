//! Guest checks that several sessions make, each beside the assertion on its output.

use system_tests::{IN_LAB, Output, assert_near};

pub const KNOWN_LOOP: &str = "perf stat -x, -e instructions:u,branches:u known-loop";

/// The lab's counters are exact. Real ones add a little for each interrupt.
pub fn exactly() -> f64 {
    if *IN_LAB { 0.0 } else { 0.1 }
}

#[track_caller]
pub fn assert_known_loop(stat: &Output) {
    assert_near(
        stat.perf_count("instructions:u"),
        20_000_004,
        exactly(),
        stat,
    );
    assert_near(stat.perf_count("branches:u"), 10_000_001, exactly(), stat);
}

/// Five events, so that they fit the smallest plan without multiplexing.
pub const MODES: &str = "(for _ in 1 2 3; do
probe count mixed 10000 instructions:a branches:a cycles:a instructions:ua cycles:ua && echo -- || exit
done)";

/// The meter also takes in the host's other threads, which no mode counts. So this is the round of
/// [`MODES`] in which it saw the least of the host, whatever the guest counted.
#[track_caller]
fn quietest_round(counts: &Output) -> Output {
    let rounds = counts.stdout.split_terminator("--\n").map(|round| Output {
        name: counts.name.clone(),
        status: counts.status,
        stdout: round.into(),
        stderr: counts.stderr.clone(),
    });
    let on_host = |round: &Output| {
        round.value("host_kernel.instructions") + round.value("host_user.instructions")
    };
    (rounds.min_by_key(|round| IN_LAB.then(|| on_host(round)))).unwrap()
}

/// For [`MODES`].
#[track_caller]
pub fn assert_row_of_the_table(counts: &Output, mode: &str) {
    let counts = &quietest_round(counts);
    for event in ["instructions", "branches", "cycles"] {
        let with_hypervisor = mode == "vcpu" || (mode == "hybrid" && event == "cycles");
        let counted = counts.value(&format!("{event}:a"));
        if *IN_LAB {
            let meter = |ring| counts.value(&format!("{ring}.{event}"));
            let guest = meter("guest_user") + meter("guest_kernel");
            let host = meter("host_user") + meter("host_kernel");
            assert!(host > guest / 4, "the modes would not differ: {counts}");
            let expected = guest + if with_hypervisor { host } else { 0 };
            assert_near(counted, expected, 2.0, counts);
        } else if event != "branches" {
            let user = counts.value(&format!("{event}:ua"));
            assert_eq!(counted > user + user / 5, with_hypervisor, "{counts}");
        }
    }
}

/// For [`MODES`].
#[track_caller]
pub fn assert_user_counts_ignore_the_mode(counts: &Output) {
    assert_near(counts.value("instructions:ua"), 10_000 * 1010, 2.0, counts);
    for event in ["instructions", "cycles"].iter().filter(|_| *IN_LAB) {
        let meter = counts.value(&format!("guest_user.{event}"));
        assert_near(counts.value(&format!("{event}:ua")), meter, 0.01, counts);
    }
}

pub const BAD_LOG_LINES: &str = "dmesg | grep -iE 'unchecked MSR|NMI received|unknown NMI|Oops|BUG:|WARNING: CPU|Call Trace|Firmware Bug' || true";

/// For a guest whose check `log` ran [`BAD_LOG_LINES`].
#[track_caller]
pub fn assert_clean_log(guest: &Output) {
    let log = guest.check("log");
    assert!(log.stdout.is_empty(), "{log}");
}

/// From the last line of `perf record`.
#[track_caller]
pub fn samples(record: &Output) -> u64 {
    let count =
        (record.stdout.split_once(" samples)")).and_then(|(before, _)| before.rsplit_once('('));
    count
        .and_then(|(_, count)| count.parse().ok())
        .unwrap_or_else(|| panic!("no samples where {record}"))
}

/// For `perf report --stdio` on `work spin`.
#[track_caller]
pub fn assert_spin_is_hot(report: &Output) {
    let top = report
        .stdout
        .lines()
        .find(|line| line.starts_with(' ') && line.contains('%'));
    let words: Vec<_> = top.unwrap_or_default().split_whitespace().collect();
    let share = words
        .first()
        .and_then(|share| share.trim_end_matches('%').parse().ok());
    assert!(words.contains(&"spin") && share > Some(80.0), "{report}");
}

/// For `probe rdpmc && probe step`.
#[track_caller]
pub fn assert_rdpmc(probe: &Output) {
    const GENERAL_PROTECTION: u64 = 13;
    const SIGTRAP: u64 = 5;
    assert_near(probe.value("instructions"), 200_003, exactly(), probe);
    assert_near(probe.value("branches"), 100_000, exactly(), probe);
    assert_eq!(probe.value("prefixed.trap"), 0, "{probe}");
    for (fault, code) in [
        ("forbidden", 0),
        ("absent", 0),
        ("privileged", 0),
        ("selector", 0x1230),
    ] {
        let seen =
            ["trap", "code", "in_place"].map(|field| probe.value(&format!("{fault}.{field}")));
        assert_eq!(seen, [GENERAL_PROTECTION, code, 1], "{fault} where {probe}");
    }
    assert_eq!(
        (probe.value("signal"), probe.value("advanced")),
        (SIGTRAP, 2),
        "{probe}"
    );
}

/// From here on the lab's kernel records each system call that a seccomp filter refuses.
pub const WATCH_REFUSALS: &str = "\
(cd /sys/kernel/tracing/events/raw_syscalls/sys_exit; echo 'ret == -38' >filter; echo 1 >enable)";
pub const REFUSALS: &str = "grep 'NR ' /sys/kernel/tracing/trace";

/// For a step that ran [`REFUSALS`]. A refusal whose error is ignored would show nowhere else.
#[track_caller]
pub fn assert_nothing_needed_was_refused(refusals: &Output) {
    const SOCKET: u32 = 41;
    const FLOCK: u32 = 73;
    const OPENAT: u32 = 257;
    const CLONE3: u32 = 435;
    // The C library tries clone3 first, and its allocator looks for two files that it can do
    // without. At the end the main thread tries to reach its socket, in order to remove it.
    let is_expected = |line: &&str| {
        let is_main = line.trim_start().starts_with("pmcvm-") || line.contains("<...>");
        let is = |call: u32| line.contains(&format!("NR {call} "));
        is(CLONE3) || is(OPENAT) || is_main && (is(SOCKET) || is(FLOCK))
    };
    let (expected, others): (Vec<_>, Vec<_>) = refusals.stdout.lines().partition(is_expected);
    assert!(!expected.is_empty() && others.is_empty(), "{others:#?}");
}
