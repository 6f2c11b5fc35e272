//! Debuggers in the guest, which need the debug registers and single-stepping beside the counters.

use std::sync::LazyLock;

use system_tests::{Guest, Results, Session, install_packages};

use crate::common::{BAD_LOG_LINES, assert_clean_log};

/// Only one thread runs during the step, or another may hit the watchpoint first.
const GDB: &str = "perf stat -x, -e branches:u gdb -nx -batch -ex 'watch *(long *)&signals' -ex run \
                   -ex 'set scheduler-locking step' -ex stepi -ex 'p $_siginfo.si_code' \
                   -ex delete -ex continue --args threads";

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    install_packages(&["gdb", "rr"]);
    let mut session = Session::new("debuggers");
    let program = session.compile("threads", "-O1 -pthread -no-pie tests/guest/threads.c");

    let mut guest = Guest::new("6.12")
        .with("gdb")
        .with("rr")
        .with(&format!("{}=/usr/bin/threads", program.display()));
    for file in system_tests::run(std::process::Command::new("dpkg").args(["-L", "rr"])).lines() {
        if (file.starts_with("/usr/lib/") || file.starts_with("/usr/bin/rr_"))
            && std::path::Path::new(file).is_file()
        {
            guest = guest.with(&format!("{file}={file}"));
        }
    }
    // gdb will not start without this much of Python.
    for module in [
        "os",
        "encodings/__init__",
        "encodings/aliases",
        "encodings/ascii",
        "encodings/utf_8",
    ] {
        let file = format!("/usr/lib/python3.11/{module}.py");
        guest = guest.with(&format!("{file}={file}"));
    }
    let guest = guest
        .then("mkdir /dev/shm /traces; mount -t tmpfs shm /dev/shm; export _RR_TRACE_DIR=/traces")
        .check("gdb", GDB)
        .check("record", "timeout 6 rr record threads")
        .check("replay", "timeout 8 rr replay --autopilot")
        .check("log", BAD_LOG_LINES);
    session.guest("guest", &guest, "--memory 1024").run()
});

#[test]
#[ignore = "slow: installs gdb and rr, and takes one more boot"]
fn gdb_watches_and_steps_while_counters_run() {
    const TRAP_TRACE: &str = "$1 = 2";
    let guest = RESULTS.step("guest").exits(0);
    let gdb = guest.check("gdb").prints(&[
        "Hardware watchpoint",
        "New value = 1",
        TRAP_TRACE,
        "exited normally",
    ]);
    assert!(gdb.perf_count("branches:u") > 3_000_000, "{gdb}");
    assert_clean_log(&guest);
}

#[test]
#[ignore = "slow: installs gdb and rr, and takes one more boot"]
fn rr_replays_threads_and_signals() {
    let guest = RESULTS.step("guest").exits(0);
    let (recorded, replayed) = (guest.check("record"), guest.check("replay"));
    assert!(recorded.value("signals") >= 5, "{recorded}");
    for result in ["signals", "race"] {
        assert_eq!(replayed.value(result), recorded.value(result), "{replayed}");
    }
}
