//! The RDPMC trap under Intel's VMX, which checks the segments that the trap rebuilds.

use std::process::Command;

use system_tests::{PMCVM, run};

#[test]
#[ignore = "slow: Bochs takes minutes to boot a host"]
fn the_selftest_passes_on_kvm_intel_with_the_clock_backend() {
    let console = run(Command::new("tests/bochs/run").arg(&*PMCVM).arg("selftest"));
    for expected in ["Skipped guest mode", "Every check passed", "status=0"] {
        assert!(console.contains(expected), "{console}");
    }
}
