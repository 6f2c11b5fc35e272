//! What a Linux guest does around its counters: several vCPUs, hot-plug, kexec, sleeping, ending.

use std::sync::LazyLock;

use system_tests::{
    Guest, IN_LAB, Output, Results, Session, assert_near, debian_kernel, install_packages,
};

use crate::common::{self, BAD_LOG_LINES, KNOWN_LOOP, assert_clean_log, assert_known_loop};

/// Runs a busy process on the host between the guest's two announcements.
const NEIGHBOUR: &str = r#"while IFS= read -r line; do
  echo "$line"
  case $line in
    NEIGHBOUR-ON*) while :; do :; done & neighbour=$! ;;
    NEIGHBOUR-OFF*) kill $neighbour ;;
  esac
done"#;

const TEN_EVENTS: &str = "instructions:u,branches:u,instructions:u,branches:u,instructions:u,\
                          branches:u,instructions:u,branches:u,instructions:u,branches:u";

/// Fills the general counters with pinned events, and reads each with RDPMC on each vCPU.
const EVERY_COUNTER: &str = r"general=$(dmesg | sed -n 's/.*\.\.\. generic \(registers\|counters\): *//p'); echo general=$general
for cpu in 1 2; do taskset $cpu probe count spin 1000000 $(yes branches:u | head -n $general); done";

/// Boots the other kernel, with page-table isolation, into the same programs.
const KEXEC: &str = r#"rm /job; cat >/job <<'JOB'
echo '<<< after-kexec'
probe rdpmc && probe step && dmesg | grep 'isolation: enabled' && uname -r
echo ">>> $?"; stty echo
reboot -f
JOB
cd /
ls -d init job bin bin/* dev dev/console proc sys tmp usr usr/bin usr/bin/probe | cpio -o -H newc >/next.img
kexec -l /next-kernel --initrd /next.img --append "$(cat /proc/cmdline) pti=on" && kexec -e"#;

static SMP: LazyLock<Results> = LazyLock::new(|| {
    let topology = "(cd /sys/devices/system/cpu; cat online cpu1/topology/core_siblings_list cpu1/topology/thread_siblings_list)";
    let guest = Guest::unpacked("6.12-cloud")
        .check("wander", "probe wander")
        .check("second", "taskset 2 probe rdpmc && taskset 2 probe step")
        .check("topology", topology)
        .check("every-counter", EVERY_COUNTER)
        .check(
            "replug",
            "for on in 0 1; do echo $on >/sys/devices/system/cpu/cpu1/online; done; probe wander",
        )
        .check("log", BAD_LOG_LINES);
    let mut session = Session::new("linux-smp");
    session
        .take_short_turns()
        .guest("smp", &guest, "--cpus 2")
        .run()
});

static SINGLE: LazyLock<Results> = LazyLock::new(|| {
    install_packages(&["kexec-tools"]);
    let next = debian_kernel("6.1-cloud").join("vmlinuz");
    let guest = Guest::unpacked("6.12-cloud")
        .with("kexec")
        .with(&format!("{}=/next-kernel", next.display()))
        .check(
            "group",
            "perf stat -x, -e '{instructions:u,branches:u}' known-loop",
        )
        .check(
            "multiplex",
            &format!("perf stat -x, -e {TEN_EVENTS} work spin 100000000"),
        )
        .check(
            "kernel-only",
            "probe count cpuid 10000 instructions:ka instructions:ua instructions:a",
        )
        .then("echo NEIGHBOUR-ON; usleep 10000")
        // It is long beside a burst of the host's interrupts, which this mode counts.
        .check("busy", "probe count spin 60000000 instructions:a cycles:a")
        .check("asleep", "probe count sleep 100 instructions:a cycles:a")
        .then("echo NEIGHBOUR-OFF")
        .check("log", BAD_LOG_LINES)
        .then(KEXEC);
    let mut session = Session::new("linux");
    let boot = session.boot_command("on", &guest);
    let flags = "--freeze-mode vcpu --append pti=off";
    session.step(
        "on",
        &format!("{boot} {flags} | {NEIGHBOUR}\n(exit ${{PIPESTATUS[0]}})"),
    );

    let guest = Guest::unpacked("6.12-cloud")
        // A newer perf gives up if it can count nothing at all.
        .check("off", &KNOWN_LOOP.replace("-e ", "-e task-clock,"))
        .check("input", "head -n 300 | md5sum")
        .then("echo c >/proc/sysrq-trigger");
    let boot = session.boot_command("off", &guest);
    session.file("off.vmx", "vpmc.enable = \"FALSE\"\n");
    session.step("sent", "seq 300 | md5sum");
    session.step("off", &format!("seq 300 | {boot} $IN/off.vmx"));
    session.run()
});

fn smp() -> Output {
    SMP.step("smp").exits(0)
}

/// This guest's last act is a reboot, which is a success.
fn single() -> Output {
    SINGLE.step("on").exits(0)
}

#[track_caller]
fn assert_wandered(wander: &Output) {
    assert_eq!(wander.value("moves"), 20, "{wander}");
    assert_near(wander.value("branches"), 20_000_000, 0.1, wander);
    if *IN_LAB {
        assert_eq!(wander.value("branches"), wander.value("meter"), "{wander}");
    }
}

#[test]
fn a_task_that_moves_between_vcpus_is_counted_exactly() {
    assert_wandered(&smp().check("wander"));
    assert_clean_log(&smp());
}

#[test]
fn the_second_vcpu_is_a_core_of_its_own_with_working_rdpmc() {
    common::assert_rdpmc(&smp().check("second"));
    assert_eq!(smp().check("topology").stdout, "0-1\n0-1\n1\n");
}

#[test]
fn every_advertised_counter_can_be_read_on_every_vcpu() {
    let counts = smp().check("every-counter");
    let each: Vec<_> = counts
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("branches:u="))
        .collect();
    assert_eq!(each.len() as u64, 2 * counts.value("general"), "{counts}");
    for count in each {
        assert_near(count.parse().unwrap(), 1_000_000, 0.1, &counts);
    }
}

#[test]
fn events_in_a_group_agree() {
    assert_known_loop(&single().check("group"));
}

#[test]
fn ten_multiplexed_events_scale_to_the_truth() {
    let stat = single().check("multiplex");
    let lines: Vec<Vec<_>> = stat
        .stdout
        .lines()
        .map(|line| line.split(',').collect())
        .collect();
    assert_eq!(lines.len(), 10, "{stat}");
    for fields in lines {
        let truth = if fields[2] == "branches:u" {
            100_000_000
        } else {
            200_000_000
        };
        assert_near(fields[0].parse().unwrap(), truth, 5.0, &stat);
        assert!(
            fields[4].parse::<f64>().unwrap() < 100.0,
            "not multiplexed: {stat}"
        );
    }
}

#[test]
fn the_hypervisors_work_counts_as_kernel() {
    let counts = single().check("kernel-only");
    let [kernel, user, both] =
        ["ka", "ua", "a"].map(|rings| counts.value(&format!("instructions:{rings}")));
    assert_near(kernel + user, both, 1.0, &counts);
    assert!(kernel > 20 * user, "{counts}");
}

#[test]
fn a_busy_neighbour_adds_nothing() {
    let counts = single().check("busy");
    if !*IN_LAB {
        return assert_near(counts.value("instructions:a"), 120_000_000, 2.0, &counts);
    }
    assert!(
        counts.value("host_user.instructions") > 40_000_000,
        "no neighbour ran: {counts}"
    );
    for event in ["instructions", "cycles"] {
        let in_guest =
            ["user", "kernel"].map(|ring| counts.value(&format!("guest_{ring}.{event}")));
        assert_near(
            counts.value(&format!("{event}:a")),
            in_guest.iter().sum(),
            2.0,
            &counts,
        );
    }
}

#[test]
fn a_sleeping_guest_counts_nothing() {
    // A tenth of a second holds at least 100 million cycles. Falling asleep and waking take a few.
    let counts = single().check("asleep");
    assert!(counts.value("cycles:a") < 2_000_000, "{counts}");
    assert!(counts.value("instructions:a") < 1_000_000, "{counts}");
}

#[test]
fn counters_work_after_a_vcpu_is_unplugged_and_plugged_in() {
    assert_wandered(&smp().check("replug"));
}

#[test]
fn counters_work_after_kexec_into_a_kernel_with_kpti() {
    let mut modules = std::fs::read_dir(debian_kernel("6.1-cloud").join("lib/modules")).unwrap();
    let release = modules.next().unwrap().unwrap().file_name();
    let after = single()
        .check("after-kexec")
        .prints(&[release.to_str().unwrap()]);
    common::assert_rdpmc(&after);
    assert_clean_log(&single());
}

#[test]
fn with_counters_off_perf_calls_them_not_supported() {
    SINGLE.step("off").check("off").prints(&[
        "<not supported>,,instructions:u",
        "<not supported>,,branches:u",
    ]);
}

#[test]
fn piped_input_waits_for_the_guest_and_arrives_whole() {
    let received = SINGLE.step("off").check("input");
    assert_eq!(received.stdout, SINGLE.step("sent").stdout);
}

#[test]
fn a_panic_is_a_failure() {
    SINGLE
        .step("off")
        .exits(125)
        .says(&["panicked"])
        .prints(&["Kernel panic"]);
}
