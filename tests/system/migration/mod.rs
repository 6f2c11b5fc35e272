//! Pauses, snapshots and migrations. All run in the lab, whose clock leaves a guest time to be moved.

mod crowd;
mod failures;
mod formats;
mod kvm_pmu;
mod linux;
mod mishaps;
mod verbs;

use std::path::PathBuf;
use std::sync::LazyLock;

use system_tests::{Output, Results, Session};

use crate::common;

/// In `rounds.S`.
pub const BRANCHES_PER_ROUND: u64 = 1_000_000;

/// Counts user-mode branches on both sides of a wait, and overflows after it.
const WAITING: &str = "\
wrmsr 0x834 0x400; wrmsr <legacy-counter 0> -1500; wrmsr <legacy-select 0> 0x5100<branches>; user-spin 1000
before: cpuid 1 0; ready: interrupts; print; wait
user-spin 1000; count: user-rdpmc 0; after: cpuid 1 0; overflows: interrupts";

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = session("migration");
    let start = start_waiting(&mut session);
    session.step("watch-refusals", common::WATCH_REFUSALS);
    verbs::add_steps(&mut session, &start);
    formats::add_steps(&mut session, &start);
    failures::add_steps(&mut session, &start);
    kvm_pmu::add_steps(&mut session, &start);
    mishaps::add_steps(&mut session, &start);
    session.step("refusals", common::REFUSALS).run()
});

#[test]
fn the_seccomp_filter_refuses_nothing_that_a_move_needs() {
    common::assert_nothing_needed_was_refused(&RESULTS.step("refusals"));
}

/// Returns a command that starts a [`WAITING`] guest called `a`. Further flags may be added.
fn start_waiting(session: &mut Session) -> String {
    let waiting = session.bare_command("waiting", &format!("pce 1; {WAITING}"));
    // It polls while it waits, and would take half of the lab's CPU.
    format!("start nice -n 19 {waiting} --name a")
}

pub fn session(name: &str) -> Session {
    session_on(name, "")
}

pub fn session_on(name: &str, host: &str) -> Session {
    let mut session = Session::in_lab(name, &format!("--exact {host}"));
    session.compile("meddle", "-O2 -static tests/system/migration/meddle.c");
    session.step(
        "helpers",
        concat!(include_str!("helpers.sh"), "cp $IN/meddle bin/"),
    );
    session
}

pub fn compile_rounds(session: &Session) -> PathBuf {
    session.compile(
        "rounds",
        "-nostdlib -static tests/system/migration/rounds.S",
    )
}

/// For a step that ended with the `finish` of a [`WAITING`] guest.
#[track_caller]
fn assert_intact(guest: &Output) {
    // Each of the three visits to ring 3 has branches of its own.
    assert_eq!(guest.value("count"), 2 * 1002 + 1 - 1500, "{guest}");
    assert_eq!([guest.value("ready"), guest.value("overflows")], [0, 1]);
    for register in ["eax", "ebx", "ecx", "edx"] {
        let [before, after] =
            ["before", "after"].map(|at| guest.value(&format!("{at}.{register}")));
        assert_eq!(before, after, "{guest}");
    }
    assert_eq!(guest.stdout.matches("count=").count(), 1, "{guest}");
}
