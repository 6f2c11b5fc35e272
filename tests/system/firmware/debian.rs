//! Debian with GRUB, its own kernel and its own initramfs, as a user has it.

use std::sync::LazyLock;

use system_tests::{Guest, LAB_CPU, Output, Results, Session, debian_disks};

use crate::common::{self, BAD_LOG_LINES, KNOWN_LOOP, MODES};
use crate::migration::{self, BRANCHES_PER_ROUND};

const VMX: &str = r#".encoding = "UTF-8"
displayName = "a"
memsize = "384"
nvram = "debian.nvram"
vpmc.enable = "TRUE"
scsi0.present = "TRUE"
scsi0.virtualDev = "lsilogic"
scsi0:0.present = "TRUE"
scsi0:0.fileName = "debian.vmdk"
sata0:0.present = "TRUE"
sata0:0.deviceType = "cdrom-image"
sata0:0.fileName = "gone.iso"
ide1:0.present = "TRUE"
ide1:0.deviceType = "cdrom-image"
ide1:0.fileName = "job.iso"
"#;

/// Each is a command that boots the system, with `job.iso` as its second disk.
const BIOS: &str = "pmcvm run debian.vmx --timeout 400";
const EFI: &str = "pmcvm run --disk debian.qcow2 --disk job.iso --firmware efi --name a --memory 384 --timeout 400";

/// The counters are left running, as the next boot must not find them.
const REBOOT: &str = "\
touch /rebooted; perf stat -a sleep 1000 >/dev/null 2>&1 &
sleep 2; reboot -f";
/// It asks systemd, which needs no bus for a signal, to shut down in good order.
const POWER_OFF: &str = "kill -s RTMIN+4 1";
const PANIC: &str = "echo c >/proc/sysrq-trigger";

/// One count lasts from "ready" until the host sends a line.
const LONG_COUNT: &str = "\
perf stat -x, -o stat -e branches:u rounds >counted &
until pidof rounds >/dev/null; do sleep 0.1; done; echo ready
read -r _; touch stop; wait";

const VARIABLE: &str = "/sys/firmware/efi/efivars/Note-0c5e1d2b-7f43-4f0e-9a66-8d7a3c1e52b4";
const CLOCK: &str = "\
cd /sys/class/rtc/rtc0; echo behind=$(($(date +%s) + 100 - $(cat since_epoch))); echo +2 >wakealarm; sleep 4
cd /run; echo alarms=$(awk '/rtc0/ {print $2}' /proc/interrupts)";

fn counting(guest: Guest, boot: &str) -> Guest {
    guest
        .check(&format!("{boot}-loop"), KNOWN_LOOP)
        .check(&format!("{boot}-modes"), MODES)
        .check(&format!("{boot}-rdpmc"), "probe rdpmc && probe step")
        .check(&format!("{boot}-log"), BAD_LOG_LINES)
}

/// Does `before`, counts, reboots, counts again and does `after`. The host must be idle for the counts,
/// because the meter takes in all its work.
fn two_boots(before: impl FnOnce(Guest) -> Guest, after: impl FnOnce(Guest) -> Guest) -> Guest {
    let guest = Guest::on_disk().then("if [ ! -e /rebooted ]; then");
    let guest = counting(before(guest), "first").then(REBOOT).then("else");
    after(counting(guest, "second")).then("fi")
}

#[track_caller]
fn assert_exact_in_both_boots(guest: &Output, mode: &str) {
    for boot in ["first", "second"] {
        let check = |name| guest.check(&format!("{boot}-{name}"));
        common::assert_known_loop(&check("loop"));
        common::assert_row_of_the_table(&check("modes"), mode);
        common::assert_user_counts_ignore_the_mode(&check("modes"));
        common::assert_rdpmc(&check("rdpmc"));
        assert!(check("log").stdout.is_empty(), "{}", check("log"));
    }
}

/// `images` are copied from the folder of the disks to the working directory.
fn session(name: &str, images: &str) -> Session {
    let mut session = migration::session(name);
    session
        .allow(LAB_CPU.by_vendor(0, 1500))
        .file("debian.vmx", VMX);
    let copy = format!(
        "cp {:?}/{images} $IN/debian.vmx .; echo VMware >debian.nvram",
        debian_disks()
    );
    session.step("copy", &copy);
    session
}

fn add_boot(session: &mut Session, name: &str, guest: &Guest, command: &str) {
    session
        .job_disk(name, guest)
        .step(name, &format!("cp $IN/{name}.iso job.iso; {command}"));
}

/// In `hybrid` mode, with a snapshot and a migration in the first boot. `extra` adds to either boot.
fn add_travels(session: &mut Session, boot: &str, image: &str, extra: [fn(Guest) -> Guest; 2]) {
    let rounds = migration::compile_rounds(session);
    let total = "cat stat; echo rounds=$(od -An -tu8 counted | tr -d ' ')";
    let guest = two_boots(
        |guest| extra[0](guest).then(LONG_COUNT).check("travels", total),
        |guest| extra[1](guest).then(POWER_OFF),
    );
    let guest = guest.with(&format!("{}=/usr/bin/rounds", rounds.display()));
    session.step("watch-refusals", common::WATCH_REFUSALS);
    add_boot(
        session,
        "start",
        &guest,
        &format!("start nice -n 10 {boot}"),
    );
    session
        .step(
            "snapshot",
            "pmcvm snapshot a snap --stop && revive snap --allow .",
        )
        .step("migration", "move a --allow . && last=$!")
        .step(
            "hybrid",
            "echo >&7; wait $last; status=$?; cat console; (exit $status)",
        )
        .step("refusals", common::REFUSALS)
        .step("image", &format!("qemu-img check {image}"));
}

#[track_caller]
fn assert_count_has_travelled(results: &Results) {
    results.step("snapshot").exits(0);
    results
        .step("migration")
        .exits(0)
        .prints(&["\"moved\": true"]);
    let stat = results.step("hybrid").exits(0).check("travels");
    let branches = stat.value("rounds") * BRANCHES_PER_ROUND + 2;
    assert_eq!(stat.perf_count("branches:u"), branches, "{stat}");
    common::assert_nothing_needed_was_refused(&results.step("refusals"));
    results.step("image").exits(0);
}

/// The guest in `guest` mode ends with a panic.
fn add_other_modes(session: &mut Session, boot: &str) {
    for (mode, end) in [("guest", PANIC), ("vcpu", "poweroff -f")] {
        let guest = two_boots(|guest| guest, |guest| guest.then(end));
        add_boot(
            session,
            mode,
            &guest,
            &format!("{boot} --ephemeral --freeze-mode {mode}"),
        );
    }
}

#[track_caller]
fn assert_other_modes(results: &Results) {
    let panicked = results.step("guest").exits(125).says(&["kernel panicked"]);
    assert_exact_in_both_boots(&panicked, "guest");
    assert_exact_in_both_boots(&results.step("vcpu").exits(0), "vcpu");
}

static FROM_VMX: LazyLock<Results> = LazyLock::new(|| {
    let mut session = session("debian-bios", "vmware/*");
    let devices = |guest: Guest| {
        let disks = "cat /sys/block/vd[ab]/ro; grep -c 'MSI.*virtio' /proc/interrupts";
        guest.check("disks", disks).check("clock", CLOCK)
    };
    add_travels(&mut session, BIOS, "debian.vmdk", [|guest| guest, devices]);
    session.step("files", "cat debian.nvram; ls *.vmdk").run()
});

#[test]
fn a_vmx_file_with_a_split_sparse_vmdk_boots_and_counts_exactly_also_after_a_reboot() {
    assert_exact_in_both_boots(&FROM_VMX.step("hybrid").exits(0), "hybrid");
    FROM_VMX
        .step("files")
        .prints(&["VMware\n", "debian-s002.vmdk"]);
}

#[test]
fn such_a_vm_keeps_a_count_across_a_snapshot_and_a_migration() {
    assert_count_has_travelled(&FROM_VMX);
}

#[test]
fn a_cd_image_is_a_read_only_disk_and_a_missing_one_a_warning() {
    let disks = FROM_VMX.step("hybrid").check("disks");
    // Each disk has a vector for its queue, and one for its configuration.
    assert_eq!(disks.stdout, "0\n1\n4\n");
    FROM_VMX
        .step("start")
        .says(&["without the CD in sata0:0", "gone.iso"]);
}

#[test]
fn the_real_time_clock_has_the_time_and_an_alarm() {
    let clock = FROM_VMX.step("hybrid").check("clock");
    assert!((98..=102).contains(&clock.value("behind")), "{clock}");
    assert_eq!(clock.value("alarms"), 1, "{clock}");
}

mod more_boots {
    use super::*;

    #[test]
    fn under_bios_the_other_modes_are_exact_and_a_panic_has_its_status() {
        let mut session = session("debian-bios-modes", "vmware/*");
        add_other_modes(&mut session, BIOS);
        assert_other_modes(&session.run());
    }

    #[test]
    #[ignore = "slow: boots Debian twice"]
    fn kvms_own_counters_are_reset_too() {
        let mut session = session("debian-bios-kvm", "vmware/*");
        let count = |guest: Guest| guest.check("loop", KNOWN_LOOP).check("log", BAD_LOG_LINES);
        let guest = Guest::on_disk().then(&format!("[ -e /rebooted ] || {{ {REBOOT}; }}"));
        let command = format!("{BIOS} --set vpmc.backend=kvm --freeze-mode guest");
        add_boot(
            &mut session,
            "kvm",
            &count(guest).then("poweroff -f"),
            &command,
        );
        let guest = session
            .run()
            .step("kvm")
            .exits(0)
            .prints(&["Restarting system"]);
        common::assert_known_loop(&guest.check("loop"));
        common::assert_clean_log(&guest);
    }

    #[test]
    #[ignore = "slow: boots Debian eight times"]
    fn compressed_qcow2_boots_under_uefi_and_keeps_its_variables() {
        let mut session = session("debian-efi", "debian.qcow2");
        session.allow(1500);
        add_other_modes(&mut session, EFI);
        session.step("unchanged", "ls debian.*");
        let write =
            |guest: Guest| guest.check("write", &format!("printf '\\7\\0\\0\\0kept' >{VARIABLE}"));
        let read = |guest: Guest| guest.check("read", &format!("tail -c 4 {VARIABLE}; echo"));
        add_travels(&mut session, EFI, "debian.qcow2", [write, read]);

        let on_second = format!("nproc; taskset 2 {KNOWN_LOOP}");
        let again = read(Guest::on_disk().then("if [ -e /rebooted ]; then rm /rebooted"));
        let again = again.then("reboot -f; fi");
        let again = again
            .check("loop", &on_second)
            .check("log", BAD_LOG_LINES)
            .then("poweroff -f");
        add_boot(
            session.take_short_turns(),
            "again",
            &again,
            &format!("{EFI} --cpus 2"),
        );

        let results = session.run();
        assert_other_modes(&results);
        assert!(!results.step("unchanged").stdout.contains("efivars"));
        assert_exact_in_both_boots(&results.step("hybrid"), "hybrid");
        assert_count_has_travelled(&results);
        for name in ["hybrid", "again"] {
            assert_eq!(results.step(name).exits(0).check("read").stdout, "kept\n");
        }
        common::assert_known_loop(&results.step("again").check("loop").prints(&["2\n"]));
        common::assert_clean_log(&results.step("again"));
    }
}
