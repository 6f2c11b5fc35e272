//! The crates as another VMM gets them: `vpmc-kvm`'s example boots Linux, and both can be packaged.

use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;

use system_tests::{Guest, Output, Results, Session, root, run};

use crate::common::{self, BAD_LOG_LINES, KNOWN_LOOP};

const RECORD: &str = "perf record -e instructions:u -c 100000 work spin 5000000";

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let guest = Guest::new("6.12-cloud")
        .without_kernel_symbols()
        .check("stat", KNOWN_LOOP)
        .check("record", RECORD)
        .check("report", "perf report --stdio")
        .check("rdpmc", "probe rdpmc && probe step")
        .check("log", BAD_LOG_LINES)
        .then("reboot -f");
    let build = "build --quiet --locked --workspace --example linux --target-dir target";
    run(Command::new(env!("CARGO")).args(build.split(' ')));
    let example = root().join("target/debug/examples/linux");

    let mut session = Session::new("embedding");
    let [kernel, initrd] = session.kernel_and_initrd("linux", &guest);
    let boot = format!("cp {example:?} bin/; timeout 300 linux {kernel:?} {initrd:?}");
    session.step("linux", &boot).run()
});

fn guest() -> Output {
    RESULTS.step("linux").exits(0)
}

#[test]
fn perf_stat_is_exact_under_the_example() {
    common::assert_known_loop(&guest().check("stat"));
    common::assert_clean_log(&guest());
    assert_eq!(guest().stderr, "", "there was a notice");
}

#[test]
fn perf_record_samples_under_the_example() {
    let record = guest().check("record");
    // The loop has two instructions.
    assert!((100..=110).contains(&common::samples(&record)), "{record}");
    common::assert_spin_is_hot(&guest().check("report"));
}

#[test]
fn a_program_can_use_rdpmc_under_the_example() {
    common::assert_rdpmc(&guest().check("rdpmc"));
}

#[test]
#[ignore = "slow: it builds both crates from their packages"]
fn both_crates_package_without_a_warning() {
    // Cargo caches the first crate by this folder and its version, and would test the second
    // against an earlier run's.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    let folder = root().join(format!("target/packages-{now}"));
    let package = "package --locked --allow-dirty -p vpmc -p vpmc-kvm --target-dir";
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(package.split(' ')).arg(&folder);
    let output = cargo.current_dir(root()).output().unwrap();
    _ = std::fs::remove_dir_all(folder);
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains("warning"), "{log}");
}
