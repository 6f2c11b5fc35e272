//! A host with two kinds of CPU, and on AMD one that is itself a guest. They share a boot.

use std::sync::LazyLock;

use system_tests::{LAB_CPU, Results, Session};

use super::{COUNT, THREE_COUNTS};

/// Samples user instructions with a period of 1, and never stops doing so.
const PERIOD_OF_ONE: &str = "\
bind 0 <counter 0> 0; open 0 0 0; read 0; wrmsr 0x834 0x400; on-interrupt 1; reload
open 0 1 1000000000; wrmsr <select 0> 0x5100c0; user-spin 100000; samples: samples 0; wrmsr <select 0> 0";

/// Only AMD has a guest-only bit to ignore.
static NESTED: LazyLock<Results> = LazyLock::new(|| {
    let mut session = Session::in_lab("nested", "--cpu zen --exact --ignore-guest-only --cpus 2");
    add_steps_for_two_cpus(&mut session);
    let shortest = session.bare_command("shortest", PERIOD_OF_ONE);
    session
        .step("shortest", &format!("{shortest} --timeout 1"))
        .bare("warned", COUNT, "")
        .bare("strict", COUNT, "--set vpmc.strict=TRUE")
        .step("selftest", "pmcvm selftest")
        .run()
});

/// On AMD these steps share a boot with others.
fn two_cpus() -> &'static Results {
    static ALONE: LazyLock<Results> = LazyLock::new(|| {
        let mut session = Session::in_lab("two-cpus", "--exact --cpus 2");
        add_steps_for_two_cpus(&mut session);
        session.run()
    });
    LAB_CPU.by_vendor(&NESTED, &ALONE)
}

fn add_steps_for_two_cpus(session: &mut Session) {
    let sleeps = session.bare_command("sleeps", "up: tsc; print; halt");
    let pinned = format!(
        "{sleeps} --set sched.cpu.affinity=1 >log & vm=$!
        until grep -qs up= log; do sleep 0.01; done
        cat /proc/$vm/task/*/status | grep -E '^(Name|Cpus_allowed_list)' | cut -f2 | tr '\\n' ' '; kill $vm"
    );
    session.compile("one-pmu.so", "-shared -fPIC tests/guest/one-pmu.c");
    let three = session.bare_command("three", THREE_COUNTS);
    let strayed = format!(
        "mkfifo keys; exec 7<>keys; rm log
        LD_PRELOAD=$IN/one-pmu.so {three} --set sched.cpu.affinity=0 <&7 >log & vm=$!
        until grep -qs before= log; do sleep 0.01; done
        taskset -ap 2 $vm >/dev/null; echo >&7; echo >&7; wait $vm; cat log"
    );
    // The process would stay on CPU 0 by itself, with the other so busy.
    let reads_cpuid = format!(
        "(cd /sys/kernel/tracing/events/syscalls/sys_enter_ioctl; echo 'cmd == 0xc008ae05' >filter; echo 1 >enable)
        taskset 2 sh -c 'while :; do :; done' & busy=$!
        {} --set sched.cpu.affinity=1 >/dev/null 2>&1; kill $busy; tail -n 1 /sys/kernel/tracing/trace",
        session.bare_command("nothing", "tsc")
    );
    session
        .step("pinned", &pinned)
        .step("strayed", &strayed)
        .step("reads-cpuid", &reads_cpuid);
}

#[test]
fn a_short_period_leaves_the_guest_time_where_the_guest_only_bit_is_ignored() {
    assert!(NESTED.step("shortest").exits(0).value("samples") > 1);
}

#[test]
fn a_vcpu_that_is_moved_away_from_its_counters_is_reported() {
    let output = two_cpus()
        .step("strayed")
        .says(&["another core type", "cpuset"]);
    assert_eq!(output.value("during"), 0, "{output}");
    assert!(!output.stderr.contains("has taken"), "{output}");
}

#[test]
fn cpuid_is_read_where_the_vcpus_will_run() {
    two_cpus()
        .step("reads-cpuid")
        .prints(&["[001]", "c008ae05"]);
}

#[test]
fn a_host_that_ignores_the_guest_only_bit_is_found_out() {
    NESTED
        .step("warned")
        .exits(0)
        .says(&["ignore the guest-only bit", "bare metal"]);
    NESTED
        .step("strict")
        .exits(125)
        .says(&["vpmc.strict", "guest-only"]);
    NESTED
        .step("selftest")
        .exits(1)
        .prints(&["FAILED", "guest-only"]);
}

/// A hybrid host's vCPUs reach their core type the same way.
#[test]
fn only_the_vcpus_are_pinned() {
    two_cpus().step("pinned").prints(&["pmcvm 0-1", "vcpu0 1"]);
}
