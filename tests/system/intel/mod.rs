//! The Intel hosts of the lab. Sapphire Rapids is in every run, and the others are slow tests.

mod counting;
mod hybrids;
mod identity;
mod migration;
mod records;
mod shares;
mod silicon;

use std::sync::LazyLock;

use system_tests::{Guest, Results, Session};

const MODES: [&str; 3] = ["hybrid", "guest", "vcpu"];

static SAPPHIRE_RAPIDS: LazyLock<Results> = LazyLock::new(|| main_job("sapphire-rapids"));
static ICE_LAKE: LazyLock<Results> = LazyLock::new(|| main_job("icelake"));
static SKYLAKE: LazyLock<Results> = LazyLock::new(|| main_job("skylake"));

/// One boot of the host, and one of Linux in each mode. The first has the default settings.
fn main_job(cpu: &str) -> Results {
    let mut session = session(cpu, cpu, "");
    let has_topdown = cpu != "skylake";
    silicon::add_steps(&mut session, has_topdown);
    counting::add_steps(&mut session);
    migration::add_steps(&mut session, has_topdown);
    for mode in MODES {
        let mut guest = counting::add_checks(guest(&session, "6.12-cloud"));
        let mut flags = format!("--freeze-mode {mode}");
        if has_topdown {
            guest = shares::add_checks(guest);
        }
        if mode == MODES[0] {
            guest = identity::add_checks(guest, has_topdown);
            flags.clear();
        }
        session.guest(mode, &guest, &flags);
    }
    identity::add_steps(&mut session, has_topdown);
    session.run()
}

/// Its steps find the guest's `probe`, `work` and `topdown`, to run on the host.
fn session(name: &str, cpu: &str, options: &str) -> Session {
    let mut session = Session::in_lab(&format!("intel-{name}"), &format!("--cpu {cpu} {options}"));
    let work = "guest-images/workloads/work.c";
    session.compile("work", &format!("-O2 -static {work}"));
    for program in ["probe", "topdown"] {
        session.compile(
            program,
            &format!("-O2 -static {work} tests/guest/{program}.c"),
        );
    }
    session.step(
        "programs",
        "cp $IN/{work,probe,topdown} bin/; export METER=1",
    );
    session
}

fn guest(session: &Session, kernel: &str) -> Guest {
    let topdown = format!("{}=/usr/bin/topdown", session.input("topdown").display());
    Guest::unpacked(kernel)
        .with(&topdown)
        .without_kernel_symbols()
}
