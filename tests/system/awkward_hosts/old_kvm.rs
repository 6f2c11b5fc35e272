//! Hosts whose KVM is too old for the `perf` backend.

use std::sync::LazyLock;

use system_tests::{Guest, LAB_CPU, Results, Session};

use super::COUNT;
use crate::common::{KNOWN_LOOP, assert_known_loop};

static OLD_KVM: LazyLock<Results> = LazyLock::new(|| {
    let guest = Guest::new("6.1-cloud").check("count", KNOWN_LOOP);
    Session::in_lab("old-kvm", "--exact --kernel 6.1")
        .bare("default", COUNT, "")
        .guest("kvm", &guest, "--set vpmc.backend=kvm --freeze-mode guest")
        .run()
});

static OLDEST_KVM: LazyLock<Results> = LazyLock::new(|| {
    let guest = Guest::unpacked("5.10").check("count", KNOWN_LOOP);
    Session::in_lab("oldest-kvm", "--exact --kernel 5.10")
        .bare("default", COUNT, "")
        .guest("kvm", &guest, "--set vpmc.backend=kvm --freeze-mode guest")
        .step("selftest", "pmcvm selftest --set vpmc.backend=kvm")
        .run()
});

#[test]
fn only_a_kvm_that_answers_rdpmc_is_refused_in_favour_of_its_own_pmu() {
    let default = OLD_KVM.step("default");
    // On Intel, Linux 6.1 lets RDPMC fault already.
    if LAB_CPU.is_intel {
        assert_eq!(default.exits(0).value("count"), 1002);
    } else {
        default.exits(125).says(&["RDPMC", "vpmc.backend=kvm"]);
    }
    let stat = OLD_KVM.step("kvm").exits(0).check("count");
    assert_known_loop(&stat);
}

#[test]
fn a_kvm_whose_pmu_cannot_be_turned_off_counts_with_it() {
    OLDEST_KVM.step("default").exits(125).says(&[
        "Linux 5.10",
        LAB_CPU.by_vendor("6.9 or later", "5.18 or later"),
        "vpmc.backend=kvm",
    ]);
    assert_known_loop(&OLDEST_KVM.step("kvm").exits(0).check("count"));
    let selftest = OLDEST_KVM
        .step("selftest")
        .prints(&["Not checked: that nothing was lost"]);
    if !LAB_CPU.is_intel {
        selftest.exits(0);
        return;
    }
    // This kernel takes branches with a period of 1 as a request for Intel's branch trace store, so
    // KVM really loses that count. The self-test must find that loss, and no other.
    let failures = Vec::from_iter(selftest.stdout.lines().filter(|it| it.contains("FAILED")));
    assert!(
        matches!(failures[..], [it] if it.contains("branches/period=1/") && it.ends_with("measured 0")),
        "{selftest}"
    );
    selftest.exits(1);
}
