//! A command's files: what it sees of an ordinary host, and that no write is lost in silence.

use std::sync::LazyLock;

use system_tests::{Output, Results, install_packages, root};

use crate::{command, common};

const SOURCES: &str = "tests/system/host_files";
const PROGRAMS: [(&str, &str); 4] = [
    ("churn.c", "-static"),
    ("files.c", "-static"),
    ("quota.c", "-shared -fPIC"),
    ("old-stat.S", "-m32 -static -nostdlib"),
];

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    install_packages(&["acl", "e2fsprogs", "kmod"]);
    let mut session = command::session("host-files");
    for (source, flags) in PROGRAMS {
        let (name, _) = source.split_once('.').unwrap();
        session.compile(name, &format!("-O1 {flags} {SOURCES}/{source}"));
    }
    let steps = root().join(SOURCES).join("steps.sh");
    let set_up = format!("source {steps:?}; cp -r $IN /srv/bin; PATH=/srv/bin:$PATH");
    session
        .step("steps", &set_up)
        .step("watch-refusals", common::WATCH_REFUSALS);
    for name in [
        "mapped_write_to_a_full_disk",
        "error_at_close",
        "write_to_a_full_image",
        "churn_both",
        "furnish_the_host",
        "ordinary_host",
        "unpacked_kernel",
    ] {
        session.step(name, name);
    }
    session.step("refusals", common::REFUSALS);
    session
        .step("no-kernel", "host_without_a_readable_kernel")
        .run()
});

fn ordinary_host() -> Output {
    RESULTS.step("ordinary_host")
}

#[test]
fn a_write_that_the_command_took_for_done_and_the_host_lost_fails_the_run() {
    let mapped = RESULTS.step("mapped_write_to_a_full_disk").exits(125);
    let mapped = mapped.says(&["full/large is lost: No space left"]);
    assert!(!mapped.stderr.contains("fits"), "{mapped}");
    RESULTS
        .step("write_to_a_full_image")
        .exits(125)
        .says(&["images/a.raw is lost"]);
}

#[test]
fn an_error_at_the_hosts_close_is_one_at_the_guests() {
    let output = RESULTS
        .step("error_at_close")
        .prints(&["close: OK\nclose: EDQUOT\n"]);
    output.exits(125).says(&["over-quota is lost"]);
}

#[test]
fn random_operations_give_what_they_give_on_the_host() {
    let output = RESULTS.step("churn_both");
    assert_eq!(output.value("status"), 0, "{output}");
    let [host, guest] = ["churn.host", "churn.guest"].map(|name| RESULTS.file(name));
    let first_difference = host
        .lines()
        .zip(guest.lines())
        .find(|(host, guest)| host != guest);
    assert_eq!((first_difference, host.len()), (None, guest.len()));
    for (call, outcome) in [
        ("pwrite", "ENOSPC"),
        ("pwrite", "EFBIG"),
        ("pwrite", "OK"),
        ("write_map", "OK"),
        ("linkat", "OK"),
        ("renameat2", "OK"),
        ("reopen", "EACCES"),
    ] {
        let occurs = host
            .lines()
            .any(|line| line.contains(call) && line.ends_with(outcome));
        assert!(occurs, "no {call} gave {outcome}");
    }
}

#[test]
fn a_32_bit_program_can_stat_and_list() {
    ordinary_host().prints(&[&"32-bit: 0\n".repeat(5)]);
}

#[test]
fn every_mount_is_seen_with_inode_numbers_of_its_own() {
    let output = ordinary_host().prints(&["automounted\n"]);
    assert_eq!(
        [output.value("mounts"), output.value("inodes")],
        [300; 2],
        "{output}"
    );
}

#[test]
fn what_an_acl_grants_is_granted() {
    ordinary_host().prints(&["by an ACL\n"]);
}

#[test]
fn a_writable_directory_behaves_as_on_the_host() {
    ordinary_host().prints(&[
        "dots: . ..\n",
        "truncated\n",
        "on the host: new appended rw/folder/new\n",
    ]);
}

#[test]
fn programs_and_drives_in_run_are_seen_and_what_is_not_is_named() {
    let output = ordinary_host().prints(&[
        "hello from the store\n",
        "on a stick\n",
        "has a runtime folder\n",
    ]);
    assert!(!output.stdout.contains("secret"), "{output}");
    output.exits(1).says(&["looked for /run/service,"]);
    RESULTS
        .step("unpacked_kernel")
        .says(&["no /dev/shm/file. Add `--rw /dev/shm`"]);
}

#[test]
fn perf_counts_a_cgroup() {
    let output = ordinary_host();
    let line = output
        .stdout
        .lines()
        .find(|line| line.contains(",cycles,/,"));
    assert!(
        line.is_some_and(|line| line.starts_with(|first: char| first.is_ascii_digit())),
        "{output}"
    );
}

#[test]
fn a_file_that_is_thrown_away_anywhere_is_named_unless_it_is_a_cache() {
    ordinary_host().says(&["thrown away: /srv/home/out.data. Add `--rw /srv/home`"]);
}

#[test]
fn a_high_limit_on_open_files_is_passed_on() {
    assert_eq!(ordinary_host().value("limit"), 2_000_000_000);
}

#[test]
fn an_unpacked_kernels_modules_load_and_its_folder_stays_as_it_was() {
    let output = RESULTS
        .step("unpacked_kernel")
        .exits(0)
        .prints(&["/dev/cpu/0/msr\n"]);
    assert!(!output.stdout.contains("modules.dep"), "{output}");
}

#[test]
fn host_says_that_there_is_no_kernel_to_boot() {
    RESULTS.step("no-kernel").prints(&["no kernel in /boot"]);
}

#[test]
fn the_seccomp_filter_refuses_nothing_that_the_file_server_needs() {
    common::assert_nothing_needed_was_refused(&RESULTS.step("refusals"));
}
