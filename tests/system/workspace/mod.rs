//! A VM to work in. The steps are the functions in `steps.sh`.

mod disk;
mod exec;
mod network;

use system_tests::{Session, install_packages, root};

use crate::{command, common};

const PROGRAMS: [(&str, &str); 3] = [
    ("peer", "tests/guest/peer.c"),
    (
        "known-loop",
        "-nostdlib guest-images/workloads/known-loop.S",
    ),
    ("probe", "tests/guest/probe.c guest-images/workloads/work.c"),
];

fn session(name: &str) -> Session {
    install_packages(&["passt", "iproute2", "busybox-static"]);
    let mut session = command::session(name);
    for (name, arguments) in PROGRAMS {
        session.compile(name, &format!("-O2 -static {arguments}"));
    }
    let steps = root().join("tests/system/workspace/steps.sh");
    session
        .step("steps", &format!("source {steps:?}; furnish"))
        .step("watch-refusals", common::WATCH_REFUSALS);
    session
}

fn add_steps(session: &mut Session, names: &str) {
    for name in names.split_whitespace() {
        session.step(name, name);
    }
}
