//! Debian from a disk, in the background.

use system_tests::{LAB_CPU, debian_disks};

use crate::common;

#[test]
fn debian_gets_an_address_a_console_and_a_clean_shutdown() {
    let mut session = super::session("debian-detached");
    session
        .allow(LAB_CPU.by_vendor(0, 1500))
        .step("disks", &format!("DISKS={:?}", debian_disks()));
    super::add_steps(&mut session, "boot_debian log_in published_port power_off");
    let results = session.step("refusals", common::REFUSALS).run();

    results.step("boot_debian").exits(0);
    let screen = results.step("log_in").exits(0);
    screen.prints(&["login:", "address: 10.0.2.15"]);
    let answer = results.step("published_port").exits(0);
    answer.prints(&["from Linux"]);
    let disk = results.step("power_off").exits(0);
    let disk = disk.prints(&[" clean\n", "unsynced\n"]);
    assert!(!disk.stdout.contains("needs_recovery"), "{disk}");
    common::assert_nothing_needed_was_refused(&results.step("refusals"));
}
