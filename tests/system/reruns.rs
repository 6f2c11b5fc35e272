//! The other tests again, on hosts that would take too long for every run.

use std::process::Command;

use system_tests::{PMCVM, USE_CPU, USE_LATEST};

fn rerun(variable: &str, value: &str, selection: &[&str]) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(variable, value).env("PMCVM", &*PMCVM);
    let output = command
        .arg("--test-threads=200")
        .args(["--skip=intel::", "--skip=reruns::", "--skip=first_release"])
        .args(selection)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{}", report.trim_end().lines().last().unwrap_or_default());
    assert!(
        output.status.success() && !report.contains(" 0 passed"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// The newest Linux in Debian's archive is the host and the guest, with its own perf.
#[test]
#[ignore = "slow: runs most of the system tests again, on a kernel that changes"]
fn counting_sampling_and_migration_work_with_the_latest_kernel() {
    let tests = [
        "--include-ignored",
        // Those choose their own hosts.
        "--skip=kvm_pmu::perf_does_not",
        "--skip=kvm_pmu::nor_with",
        "awkward_hosts::",
        "bare_metal::",
        "differential::",
        "linux::",
        "migration::",
        "perf::",
        "sampling::",
    ];
    rerun(USE_LATEST, "1", &tests);
}

/// Every test that is not slow, but for those that would only boot the AMD host again.
#[test]
#[ignore = "slow: runs the system tests again, on an Intel host"]
fn the_other_tests_pass_on_sapphire_rapids() {
    let on_amd = [
        "--skip=guest_only_bit",
        "--skip=version_1_of_each_format",
        // Bochs takes minutes over each boot of Debian, so it gets only one mode's.
        "--skip=firmware::debian::more_boots",
    ];
    rerun(USE_CPU, "sapphire-rapids", &on_amd);
}

/// There the host's own driver starts and stops its counters in another way.
#[test]
#[ignore = "slow: runs some system tests again, on another AMD host"]
fn counting_and_sampling_work_on_a_host_with_perfmon_v2() {
    rerun(USE_CPU, "zen4", &["bare_metal::", "sampling::"]);
}

/// Debian 12's rr does not know Sapphire Rapids.
#[test]
#[ignore = "slow: runs a slow test again, on an Intel host"]
fn rr_works_on_ice_lake() {
    rerun(USE_CPU, "icelake", &["--ignored", "debuggers::rr_"]);
}
