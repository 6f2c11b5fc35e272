//! `perf stat` on one vCPU and `perf record` on the other, while the guest is paused, saved and moved.

use system_tests::{Guest, Results};

use super::{BRANCHES_PER_ROUND, compile_rounds, session};
use crate::common::{self, BAD_LOG_LINES};

const MIGRATIONS: u64 = 20;
const SAMPLES_PER_ROUND: u64 = 2;

/// Each line from the host starts the guest's next step. Here four threads share one host CPU, so
/// the guest's interrupts seem slow, and it would lower its own sampling rate if it were allowed to.
const WORK: &str = "\
echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
exec 3</dev/vda
taskset 1 perf stat -x, -o stat -e branches:u rounds >counted &
taskset 2 perf record -N --no-bpf-event -c 500000 -e branches:u -o data sh -c 'exec rounds >sampled' 2>record &
until [ $(pidof rounds | wc -w) = 2 ]; do sleep 0.1; done; echo ready
read -r _; dd if=/dev/vda of=/dev/null bs=1M 2>/dev/null; echo cached
read -r _; touch stop; wait";

/// The disk is read into the guest's cache after the first round of a migration. Only the device
/// writes those pages, so KVM's dirty log does not have them.
const READ_DISK: &str = "echo >keys; until grep -q cached console; do sleep 0.02; done";

/// The vCPUs would take most of the lab's one CPU from a migration.
const SLOW_DOWN: &str = "renice 10 $(ps -eLo tid,comm | awk '/vcpu/ {print $1}') >/dev/null";

fn travel(model: &str) -> Results {
    let session = &mut session(&format!("migration-{model}"));
    session.take_short_turns();
    let rounds = compile_rounds(session);
    let guest = Guest::unpacked("6.12-cloud")
        .with(&format!("{}=/usr/bin/rounds", rounds.display()))
        .loading("6.12-cloud", "virtio_mmio virtio_blk");
    let guest = (guest.without_kernel_symbols().then(WORK))
        .check(
            "stat",
            "cat stat; echo rounds=$(od -An -tu8 counted | tr -d ' ')",
        )
        .check(
            "record",
            "cat record; echo rounds=$(od -An -tu8 sampled | tr -d ' ')
             echo samples=$(perf script -i data -F tid | wc -l)",
        )
        .check(
            "disk",
            "md5sum </dev/vda; dd if=/dev/vda bs=1M iflag=direct 2>/dev/null | md5sum",
        )
        .check("log", BAD_LOG_LINES);
    let boot = session.boot_command(model, &guest);
    let flags = "--append 'pci=off nmi_watchdog=0 init_on_free=1'";
    session
        .step("boot", &format!(
            "head -c 1M /dev/urandom >disk; md5sum <disk
             start {boot} {flags} --name a --cpus 2 --memory 192 --disk disk --set vpmc.model={model}"
        ))
        .step("device-writes", &format!(
            "pmcvm migrate a 'exec:meddle sync run \"{READ_DISK}\" | pmcvm receive - --allow .'"
        ))
        .step("pause", "pmcvm pause a && sleep 100 && pmcvm resume a")
        .step("snapshot", "pmcvm snapshot a snap --stop && revive snap --allow .")
        .step("migrations", &format!("for _ in $(seq {MIGRATIONS}); do {SLOW_DOWN}; move a --allow . || break; done"))
        .step("end", "finish")
        .run()
}

#[track_caller]
fn assert_unnoticed(results: &Results) {
    for name in ["device-writes", "pause", "snapshot"] {
        results.step(name).exits(0);
    }
    let moved = results.step("migrations").exits(0);
    assert_eq!(
        moved.stdout.matches("\"moved\": true").count() as u64,
        MIGRATIONS
    );

    let guest = results.step("end");
    let stat = guest.check("stat");
    let branches = stat.value("rounds") * BRANCHES_PER_ROUND + 2;
    assert_eq!(stat.perf_count("branches:u"), branches, "{stat}");
    // The shell that starts it has fewer branches than one period.
    let record = guest.check("record");
    let due = record.value("rounds") * SAMPLES_PER_ROUND;
    let allowed = due.saturating_sub(MIGRATIONS + 2)..=due;
    assert!(allowed.contains(&record.value("samples")), "{record}");
    assert_eq!(
        guest.check("disk").stdout,
        results.step("boot").stdout.repeat(2)
    );
    common::assert_clean_log(&guest);
}

#[test]
#[ignore = "slow: twenty migrations of a busy Linux guest"]
fn perf_does_not_notice_with_amds_registers() {
    assert_unnoticed(&travel("amd"));
}

#[test]
#[ignore = "slow: twenty migrations of a busy Linux guest"]
fn perf_does_not_notice_with_intels_registers() {
    assert_unnoticed(&travel("intel"));
}
