//! The PC itself, under SeaBIOS and a guest of one sector.

use std::sync::LazyLock;

use system_tests::{Results, install_packages};

use crate::{common, migration};

/// The guest is nearly always in its firmware or about to restart, so each step meets a reset.
/// It ends when it finds another boot sector on its disk.
const DISTURB: &str = r#"
: >console
pmcvm run --disk endless.raw --boot disk --name a --memory 32 --log console &
eventually shows Booting
for _ in 1 2 3; do pmcvm pause a && pmcvm resume a || echo failed; sleep 0.03; done
pmcvm snapshot a snap --stop && revive snap --allow . || echo failed
for _ in 1 2 3; do move a --allow . || echo failed; done
pmcvm profile a -t 100 -o profile.folded 2>profile.err
dd if=last.raw of=endless.raw count=1 conv=notrunc status=none; wait; cat console profile.err"#;

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    install_packages(&["seabios"]);
    let mut session = migration::session("boot-sector");
    for (name, source, boots) in [
        ("silent", "reboots.S", 0),
        ("few", "reboots.S", 4),
        ("endless", "reboots.S", -1),
        ("last", "reboots.S", 1),
        ("key", "key.S", 0),
    ] {
        let flags = "-nostdlib -static -Wl,--oformat=binary,-Ttext=0x7c00,--build-id=none";
        let arguments = format!("{flags} -DBOOTS={boots} tests/system/firmware/{source}");
        session.compile(&format!("{name}.raw"), &arguments);
    }
    let few = "pmcvm run --disk few.raw --boot disk --timeout 60";
    let key = "pmcvm run --disk key.raw --boot disk --timeout 10";
    let waiting = session.bare_command(
        "waiting",
        "ready: interrupts; print; wait; after: interrupts",
    );
    let on_pci =
        format!("start nice -n 19 {waiting} --name a --disk few.raw --set virtio.transport=pci");
    session
        .step("copy", "cp $IN/*.raw .; truncate -s 1M *.raw")
        .step("watch-refusals", common::WATCH_REFUSALS)
        .step(
            "silent",
            "pmcvm run --disk silent.raw --firmware bios --timeout 90",
        )
        .step("much-memory", &format!("{few} --memory 3200"))
        .step(
            "typed",
            &format!("(sleep 3; echo @; sleep 3) | script -qec '{key}' /dev/null"),
        )
        .step("piped", &format!("echo @ | {key}"))
        .step("direct", &format!("{on_pci}; move a --allow . && finish"))
        .step("disturbed", DISTURB)
        .step("refusals", common::REFUSALS)
        .take_short_turns()
        .step("three-vcpus", &format!("{few} --cpus 3"))
        .run()
});

#[track_caller]
fn boots_in(console: &str) -> usize {
    let has_run_on = console.replace("[?7l", "").contains('?');
    assert!(console.contains("done") && !has_run_on, "{console}");
    console.matches("Booting from Hard Disk").count()
}

#[test]
fn each_kind_of_reset_restarts_the_firmware_and_keeps_the_cmos() {
    for name in ["much-memory", "three-vcpus"] {
        let output = RESULTS.step(name).exits(0).says(&["triple fault"]);
        assert_eq!(boots_in(&output.stdout), 4, "{output}");
    }
}

#[test]
fn no_reset_is_lost_in_a_pause_a_snapshot_or_a_migration() {
    let output = RESULTS.step("disturbed");
    assert!(!output.stdout.contains("failed"), "{output}");
    assert_eq!(
        output.stdout.matches("\"moved\": true").count(),
        3,
        "{output}"
    );
    assert!(boots_in(&output.stdout) > 3, "{output}");
    common::assert_nothing_needed_was_refused(&RESULTS.step("refusals"));
}

#[test]
fn a_profile_ends_at_a_reboot() {
    RESULTS
        .step("disturbed")
        .prints(&["the guest rebooted, so the profile ends there"]);
}

#[test]
fn a_silent_console_is_pointed_out_once() {
    let output = RESULTS.step("silent").exits(124);
    assert_eq!(
        output.stderr.matches("console=ttyS0").count(),
        1,
        "{output}"
    );
}

#[test]
fn a_boot_loader_gets_what_is_typed_and_not_what_is_piped() {
    RESULTS.step("typed").exits(0).prints(&["@@", "\x1b[?7h"]);
    RESULTS.step("piped").exits(124);
}

#[test]
fn a_directly_booted_vm_migrates_with_its_pci_bus() {
    RESULTS
        .step("direct")
        .exits(0)
        .prints(&["\"moved\": true", "after="]);
}
