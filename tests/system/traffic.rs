//! What pmcvm says that its counters cost, beside the meter.

use std::sync::LazyLock;

use system_tests::{LAB_CPU, Output, Results, Session, assert_near};

const METER: u32 = 0x4c41_4200;
const COUNT: &str = "wrmsr <counter 0> 0; wrmsr <select 0> 0x4100c0";
const SAMPLE: &str = "\
bind 0 <counter 0> 0; open 0 0 0; read 0; wrmsr 0x834 0x400; on-interrupt 2; reload; wrmsr 0x834 0x400
wrmsr <counter 0> 0; wrmsr <select 0> 0x5100c0; open 0 50000 100000";
const START_AND_STOP: &str = "wrmsr <select 0> 0; wrmsr <select 0> 0x4100c0";

/// Reads the meter's instructions in each of the four rings, before and after.
fn metered(work: &str) -> String {
    let read =
        |name| (0..4).map(move |ring| format!("{name}{ring}: prefixed-rdpmc {}", METER + ring));
    let commands = Vec::from_iter(read("before").chain([work.into()]).chain(read("after")));
    commands.join("\n")
}

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = Session::in_lab("traffic", "--exact");
    let switches =
        |times, loops| format!("{COUNT}; repeat {times} 3; {START_AND_STOP}; spin {loops}");
    for (name, work) in [
        (
            "samples",
            format!("{SAMPLE}; user-spin 150000000; samples: samples 0"),
        ),
        (
            "rdpmc",
            format!("{COUNT}; pce 1; repeat 8000 2; user-rdpmc 0; spin 10000"),
        ),
        ("switches", switches(10_000, 10_000)),
        ("seldom", switches(9000, 80_000)),
        ("brief", switches(1000, 1)),
    ] {
        session.bare(name, &metered(&work), "--set vpmc.strict=TRUE");
    }
    let selftest = "pmcvm selftest --scenarios 0 --set vpmc.backend=clock --json";
    session.step("selftest", selftest).run()
});

/// The instructions of the host and of the guest. In the lab each takes a nanosecond.
fn instructions(run: &Output) -> [u64; 2] {
    let ring = |ring| run.value(&format!("after{ring}")) - run.value(&format!("before{ring}"));
    [ring(0) + ring(1), ring(2) + ring(3)]
}

fn hosts_percent(run: &Output) -> u64 {
    let [host, guest] = instructions(run);
    100 * host / (host + guest)
}

#[test]
fn a_costly_run_says_so_once_with_a_cheaper_setting_and_does_not_overstate() {
    for (name, cause, setting) in [
        ("samples", "for samples", "vpmc.backend=kvm"),
        ("rdpmc", "RDPMCs", "vpmc.backend=kvm"),
        (
            "switches",
            "start and stop",
            LAB_CPU.by_vendor("vpmc.numGenCtrs=5", "mediated"),
        ),
    ] {
        let run = RESULTS.step(name).exits(0).says(&[cause, setting]);
        assert_eq!(run.stderr.lines().count(), 1, "{run}");
        let (_, said) = run.stderr.split_once("counter traffic took ").unwrap();
        let said: u64 = said.split('%').next().unwrap().parse().unwrap();
        let truth = hosts_percent(&run);
        assert!((truth / 2..=truth).contains(&said), "not {truth}: {run}");
    }
}

#[test]
fn a_cheap_run_and_a_brief_one_say_nothing() {
    for name in ["seldom", "brief"] {
        assert_eq!(RESULTS.step(name).exits(0).stderr, "", "{name}");
    }
    assert!(hosts_percent(&RESULTS.step("seldom")) <= 5);
}

#[test]
fn selftest_times_an_access_and_a_sample_with_each_backend() {
    let report = RESULTS.step("selftest").exits(0).json();
    let backends = report["backends"].as_array().unwrap();
    let cost = |index: usize, what: &str| backends[index][what].as_u64().unwrap_or(0);
    for (index, name) in ["perf", "kvm", "clock"].into_iter().enumerate() {
        assert_eq!(backends[index]["backend"], name, "{backends:?}");
        assert!(
            (1..cost(index, "sample_ns")).contains(&cost(index, "access_ns")),
            "{backends:?}"
        );
    }
    let [host, _] = instructions(&RESULTS.step("brief"));
    assert_near(cost(0, "access_ns"), host / 2000, 30.0, &report["backends"]);
    // The self-test takes its best round, and its handler makes up to four more accesses than this one.
    let samples = RESULTS.step("samples");
    let each = instructions(&samples)[0] / samples.value("samples");
    assert!(
        (each * 9 / 10..2 * each).contains(&cost(0, "sample_ns")),
        "not {each}: {backends:?}"
    );
}
