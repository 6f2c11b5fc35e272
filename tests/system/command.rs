//! `pmcvm run -- COMMAND`. The steps are in `command.sh`, and share one boot of the lab.

use std::process::Command;
use std::sync::LazyLock;

use system_tests::{LAB_CPU, Output, Results, Session, debian_kernel, root, run};

use crate::common;

const KERNELS: [&str; 4] = ["6.12", "6.1", "6.12-cloud", "6.1-cloud"];
/// Each way to install, and the kernels that it is tried with.
const INSTALLS: [(&str, [&str; 2]); 2] = [
    ("cargo", ["6.12", "6.1-cloud"]),
    ("package", ["6.1", "6.12-cloud"]),
];
/// What `app.c` retires in its hot function.
const APP_BRANCHES: u64 = 20_000_000;

/// A session whose steps are the functions in `command.sh`.
pub fn session(name: &str) -> Session {
    let mut session = Session::in_lab(name, "--exact");
    session.compile("app", "-O1 -g tests/guest/app.c");
    let kernels =
        KERNELS.map(|version| format!("add_kernel {version} {:?}", debian_kernel(version)));
    let steps = root().join("tests/system/command.sh");
    session.step(
        "set-up",
        &format!("source {steps:?}; set_up\n{}", kernels.join("\n")),
    );
    session
}

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = session("command");
    // Bochs takes about ten minutes over the bulk data.
    session.allow(LAB_CPU.by_vendor(0, 1200));
    session.step("watch-refusals", common::WATCH_REFUSALS);
    session.step("stat", "as_user pmcvm run -- perf stat ./app");
    session.step(
        "record",
        "record_and_report --kernel /opt/6.1-cloud/vmlinuz",
    );
    for (name, commands) in [
        ("paranoid-2", "at_paranoid_level 2"),
        ("paranoid-3", "at_paranoid_level 3"),
        ("inheritance", "inheritance"),
        ("confinement", "confinement"),
        ("signal", "forwarded_signal"),
        ("not-executable", "quick -- /etc/passwd"),
        ("not-found", "quick -- no-such-program"),
        (
            "panic",
            "quick -- sh -c 'echo last words; echo c >/proc/sysrq-trigger'",
        ),
        (
            "timeout",
            "quick --timeout 20 -- sh -c 'echo began; sleep 1000'",
        ),
        ("stopped", "stopped_early"),
        ("bulk", "bulk_data"),
        ("closed-pipe", "closed_pipe"),
        ("terminal", "shell_on_a_terminal"),
        ("unreadable-kernel", "unreadable_kernel"),
        ("missing-module", "missing_module"),
        ("pci-only", "without_virtio_mmio"),
        ("no-msi", "without_msi"),
        ("private-directory", "(cd /run && quick -- true)"),
        ("refusals", common::REFUSALS),
    ] {
        session.step(name, commands);
    }
    session.run()
});

/// Checks `perf stat`'s own table.
#[track_caller]
fn counts_the_app(output: Output) -> Output {
    let line = output
        .stderr
        .lines()
        .find(|line| line.contains(" branches "));
    let count = line.and_then(|line| {
        line.split_whitespace()
            .next()?
            .replace(',', "")
            .parse()
            .ok()
    });
    // Starting a program takes some more, and the default events take turns on the counters.
    let plausible = APP_BRANCHES * 9 / 10..APP_BRANCHES * 3 / 2;
    assert!(
        count.is_some_and(|count| plausible.contains(&count)),
        "{output}"
    );
    output.exits(0)
}

#[track_caller]
fn names_the_hot_function(output: Output) -> Output {
    let top = output.stdout.lines().find(|line| line.contains('%'));
    assert!(
        top.is_some_and(|line| line.contains("hot_function")),
        "{output}"
    );
    output.exits(0).prints(&["perf.data belongs to nobody"])
}

#[test]
fn a_plain_user_counts_and_profiles() {
    counts_the_app(RESULTS.step("stat"));
    names_the_hot_function(RESULTS.step("record"));
}

#[test]
#[ignore = "slow: compiles pmcvm from the last commit and profiles with four kernels"]
fn it_works_once_installed_by_cargo_or_from_a_package() {
    let mut session = session("installed");
    let mut install = Command::new(env!("CARGO"));
    // With a target folder of ours, Cargo would take an earlier commit's libraries for up to date.
    install.args(["install", "--quiet", "--locked", "pmcvm", "--git"]);
    install.arg(format!("file://{}", root().display()));
    run(install.arg("--root").arg(session.input("cargo")));
    run(Command::new("scripts/package").arg(session.input("")));

    for (way, versions) in INSTALLS {
        session.step(way, &format!("install_by_{way}"));
        for version in versions {
            let kernel = format!("--kernel /opt/{version}/vmlinuz");
            let stat = format!("as_user pmcvm run {kernel} -- perf stat ./app");
            session.step(&format!("{way}-{version}-stat"), &stat);
            session.step(
                &format!("{way}-{version}-record"),
                &format!("record_and_report {kernel}"),
            );
        }
        session.step(&format!("{way}-2"), "at_paranoid_level 2");
        session.step(&format!("{way}-3"), "at_paranoid_level 3");
    }
    let results = session.run();
    results
        .step("cargo")
        .exits(0)
        .prints(&["/opt/cargo/bin/pmcvm"]);
    let files = [
        "/usr/bin/pmcvm",
        "man1/pmcvm-run.1.gz",
        "completions/pmcvm",
        "_pmcvm",
    ];
    results.step("package").exits(0).prints(&files);
    for (way, versions) in INSTALLS {
        for version in versions {
            counts_the_app(results.step(&format!("{way}-{version}-stat")));
            names_the_hot_function(results.step(&format!("{way}-{version}-record")));
        }
        for level in [2, 3] {
            prints_the_remedy(results.step(&format!("{way}-{level}")), level);
        }
    }
}

#[track_caller]
fn prints_the_remedy(output: Output, level: u8) {
    let current = format!("perf_event_paranoid is {level}");
    output
        .exits(125)
        .says(&[&current, "kernel.perf_event_paranoid=1"]);
}

#[test]
fn a_missing_permission_gets_the_remedy() {
    prints_the_remedy(RESULTS.step("paranoid-2"), 2);
    prints_the_remedy(RESULTS.step("paranoid-3"), 3);
    RESULTS
        .step("unreadable-kernel")
        .exits(125)
        .says(&["chmod a+r"]);
}

#[test]
fn a_kernel_without_virtio_mmio_gets_its_devices_on_pci() {
    let output = RESULTS
        .step("pci-only")
        .exits(0)
        .prints(&["PCI-MSI", "virtio0"]);
    output.says(&["Performance counter stats for 'true'", " instructions"]);
}

#[test]
fn devices_on_pci_work_without_msi() {
    let output = RESULTS.step("no-msi").exits(0);
    output.prints(&["on the disk\n", "16-fasteoi   virtio0, virtio1"]);
}

#[test]
fn what_cannot_work_is_refused_before_it_boots() {
    RESULTS
        .step("missing-module")
        .exits(125)
        .says(&["virtio_mmio", "CONFIG_VIRTIO_MMIO"]);
    RESULTS
        .step("private-directory")
        .exits(125)
        .says(&["working directory, /run"]);
}

#[test]
fn the_command_inherits_what_it_would_on_the_host() {
    let output = RESULTS.step("inheritance").exits(7);
    assert_eq!(output.stdout, RESULTS.file("inheritance.expected"));
    assert!(output.stdout.contains("uid=65534"), "{output}");
    let (own, ours) = output.stderr.split_once('\n').unwrap();
    assert_eq!(own, "to standard error");
    assert!(
        ours.contains("thrown away: left/behind. Add `--rw .`"),
        "{output}"
    );
    assert_eq!(ours.lines().count(), 1, "{output}");
}

#[test]
fn root_in_the_guest_changes_nothing_outside_rw() {
    RESULTS.step("confinement").exits(0).prints(&[
        "remounted read-write\n",
        "refused by the server: 8 of 8\n",
        "the share has no proc sys dev run\n",
        "outside is unchanged\n",
        "every change works: a c e f a\n",
        "kept: written\n",
        "output reopened\n",
    ]);
}

#[test]
fn exit_statuses_are_those_of_a_shell() {
    RESULTS.step("signal").exits(128 + 15).prints(&["got USR1"]);
    RESULTS
        .step("not-executable")
        .exits(126)
        .says(&["Permission denied"]);
    RESULTS
        .step("not-found")
        .exits(127)
        .says(&["no-such-program: command not found"]);
    RESULTS.step("timeout").exits(124).prints(&["began"]);
}

#[test]
fn a_guest_on_the_hosts_files_cannot_be_saved_and_stopping_it_has_its_own_status() {
    let said = ["cannot be saved or moved", "stopped before the command"];
    RESULTS.step("stopped").exits(123).says(&said);
}

#[test]
fn the_seccomp_filter_refuses_nothing_that_a_command_needs() {
    common::assert_nothing_needed_was_refused(&RESULTS.step("refusals"));
}

#[test]
fn a_panic_shows_the_kernels_log() {
    RESULTS
        .step("panic")
        .exits(125)
        .says(&["Kernel panic", "panicked"]);
}

#[test]
fn a_hundred_megabytes_pass_through_cat_intact() {
    RESULTS
        .step("bulk")
        .exits(0)
        .prints(&["100000000 bytes are the same"]);
}

#[test]
fn a_closed_pipe_ends_the_run() {
    let output = RESULTS.step("closed-pipe").exits(128 + 13);
    assert_eq!((&*output.stdout, &*output.stderr), ("y\n", ""));
}

#[test]
fn no_command_gives_a_shell_on_a_real_terminal() {
    RESULTS.step("terminal").exits(5).prints(&[
        "on /dev/pts/0 at 24 80\r\n",
        "resized to 50 132\r\n",
        "interrupted with 130\r\n",
        "the terminal is restored",
        "kept: from a terminal to a file\r\n",
    ]);
}
