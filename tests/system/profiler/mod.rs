//! `stat`, `profile` and `tax`. All but the slow tests and `stacks` share one boot of the lab.

mod profile;
mod slow;
mod stacks;
mod stat;
mod tax;

use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use system_tests::{Guest, Results, Session, debian_kernel, root, run};

use crate::common::KNOWN_LOOP;

/// Counts the instructions of a loop in ring 3, once it is told to go on.
const COUNTED_LOOP: &str = "ready: tsc\nprint\nwait\nwrmsr <legacy-select 0> 0x4100c0\n\
                            user-spin 50000000\ninstructions: rdmsr <legacy-counter 0>\nprint\nwait\n";
/// Counts its cycles, and spends about as long in ring 3, in ring 0 and in the hypervisor.
const BUSY: &str = "wrmsr <select 0> 0x4300<cycles>\nready: tsc\nprint\nrepeat 1000000000 4\n\
                    user-spin 20011\nspin 20011\nexits 30\nrdmsr <counter 0>\n";
/// The bare-metal guest is linked at 2 MiB.
const SYMBOLS: &str = "0000000000200000 T <b>all;of\x1b[1mit\n";
const ROUNDS_BY_EVENT: usize = 3;
const WEIGHING_HERTZ: u64 = 2000;
const READ_RANDOM: &str = "dd if=/dev/urandom of=/dev/null bs=64k count=";

fn session(name: &str, options: &str) -> Session {
    let mut session = Session::in_lab(name, options);
    let sources = "tests/guest/everywhere.c guest-images/workloads/work.c";
    session.compile("everywhere", &format!("-O2 -static {sources}"));
    let [helpers, steps] = ["migration/helpers.sh", "profiler/steps.sh"]
        .map(|file| root().join("tests/system").join(file));
    session.step("set-up", &format!("source {helpers:?}; source {steps:?}"));
    session
}

/// Adds a check that the guest makes when it is told to go on.
fn phase(guest: Guest, name: &str, commands: &str) -> Guest {
    (guest.then("read -r _").check(name, commands)).then(&format!("echo {name}-done"))
}

fn on_files(version: &str, arguments: &str) -> String {
    format!(
        "on_files {:?} {arguments}",
        debian_kernel(version).join("vmlinuz")
    )
}

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = session("watch", "--exact");
    let counting = session.bare_command("loop", COUNTED_LOOP) + " --set vpmc.numGenCtrs=4";
    let busy = session.bare_command("busy", BUSY);
    let idle = session.bare_command("idle", "ready: tsc\nprint\nhalt\n");
    let everywhere = format!(
        "{}=/usr/bin/everywhere",
        session.input("everywhere").display()
    );
    let layers = session.compile("layers", "-O2 -g tests/guest/layers.c");
    let stripped = session.input("bare");
    run(Command::new("strip").arg("-o").args([&stripped, &layers]));
    let phases = [
        ("touch", "everywhere 0 0 0 0 100"),
        ("own", "layers compute 1000000"),
        ("stripped", "stripped compute 1000000"),
        ("random", &format!("{READ_RANDOM}200")),
        (
            "count",
            &format!("{KNOWN_LOOP}; perf stat -e cycles:k,branches work spin 20000000"),
        ),
    ];
    let linux = Guest::new("6.12-cloud")
        .with(&everywhere)
        .with(&format!("{}=/usr/bin/layers", layers.display()))
        .with(&format!("{}=/usr/bin/stripped", stripped.display()))
        .then("echo ready");
    let linux = (phases.iter()).fold(linux, |guest, (name, commands)| {
        phase(guest, name, commands)
    });
    let linux = session.boot_command("linux", &linux.then("read -r _"));
    session.file("symbols", SYMBOLS);
    let short = session.bare_command("short", &COUNTED_LOOP.replace("50000000", "10000000"));
    for round in 0..ROUNDS_BY_EVENT {
        session.step(
            &format!("weights-{round}"),
            &format!(
                "weighed_spin weights-{round} {WEIGHING_HERTZ} {short} --set vpmc.numGenCtrs=4"
            ),
        );
    }

    for (name, commands) in [
        (
            "unwatched",
            &format!("start {counting}; go_on; eventually shows instructions=; finish")[..],
        ),
        ("by-clock", &format!("watched_spin clock {counting}")),
        ("by-event", &format!("watched_spin instructions {counting}")),
        ("busy", &format!("start {busy} --name busy; busy=$!")),
        ("table", "pmcvm stat busy -I 100 --count 2"),
        (
            "live",
            "script -qec 'stty rows 24 cols 80; pmcvm stat busy -I 20 --count 10' /dev/null <&7",
        ),
        (
            "places",
            "pmcvm profile busy -t 1 --no-exit-reasons --symbols \"$IN\"/symbols -o p.folded -o p.svg -o p.json.gz && cp p.* \"$OUT\"",
        ),
        ("capped", "pmcvm profile busy --max-size 1K --json"),
        ("no-event", "pmcvm profile busy -e bogus"),
        ("no-spare", "pmcvm profile busy -e cycles"),
        ("unruly", "unruly_watchers"),
        ("paused", "while_paused"),
        ("moving", "while_moving; wait"),
        (
            "idle",
            &format!(
                "start {idle} --name idle --cpus 2; pmcvm profile idle --idle -F 1000 -t 0.1 --json"
            ),
        ),
        (
            "not-idle",
            "pmcvm profile idle -t 0.1 --json; pmcvm stop idle; wait",
        ),
        ("without-perf", "without_perf"),
        // Under KASLR, and with the page-table isolation that older Intel hosts bring. The guest hands out
        // its memory above 4 GiB first, and its boot has left that untouched.
        (
            "linux",
            &format!("start {linux} --name linux --append pti=on --memory 3584; linux=$!"),
        ),
        ("touch", "phase touch stat linux -I 50"),
        ("own", "phase own profile linux --comm layers --json"),
        (
            "stripped",
            "install -D \"$IN\"/layers copy/usr/bin/stripped; phase stripped profile linux --symfs copy --json",
        ),
        (
            "random",
            "phase random profile linux -o random.folded --json && cp random.folded \"$OUT\"",
        ),
        (
            "count",
            "stat_in_background count.json linux -I 20; stat=$!; phase count profile linux && kill $stat && wait $stat && cp count.json \"$OUT\"",
        ),
        ("console", "finish"),
        (
            "tax",
            &on_files(
                "6.1-cloud",
                &format!(
                    "tax --json -o /run/tax.json -- {}; status=$?; cp /run/tax.json \"$OUT\"; (exit $status)",
                    tax::MIXED
                ),
            ),
        ),
        (
            "modules",
            &on_files(
                "6.1-cloud",
                "profile -F 10000 -o /run/modules.folded -- sh -c 'for n in 1 2 3; do cat /srv/everywhere; done >/dev/null; exit 3'; status=$?; cp /run/modules.folded \"$OUT\"; (exit $status)",
            ),
        ),
    ] {
        session.step(name, commands);
    }
    session.run()
});

fn lines_of_json(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is not a count"))
}

/// The weight of those stacks in a folded profile which are wanted.
fn weight(folded: &str, is_wanted: impl Fn(&str) -> bool) -> u64 {
    (folded.lines().map(|line| line.rsplit_once(' ').unwrap()))
        .filter(|(stack, _)| is_wanted(stack))
        .map(|(_, weight)| weight.parse::<u64>().unwrap())
        .sum()
}

fn share(folded: &str, is_wanted: impl Fn(&str) -> bool) -> f64 {
    weight(folded, is_wanted) as f64 / weight(folded, |_| true) as f64
}

/// The part of a stack that is the guest's.
fn in_guest(stack: &str) -> &str {
    stack.split(";[hypervisor]").next().unwrap()
}

/// In a retpoline or a task switch the ORC tables are wrong, and the kernel cannot unwind there either.
fn can_be_unwound(stack: &str) -> bool {
    let thunks = ["srso_", "__x86_indirect_thunk", "__switch_to_asm"];
    !thunks.iter().any(|it| in_guest(stack).contains(it))
}

/// Whether a stack has one of the ways into the guest's kernel.
fn has_entry(stack: &str) -> bool {
    let entries = [";entry_SYSCALL_64", ";asm_", ";ret_from_fork"];
    entries.iter().any(|it| in_guest(stack).contains(it))
}

/// For a guest that reads `/dev/urandom`.
#[track_caller]
fn assert_chacha_under_vfs_read(folded: &str) {
    let share = share(folded, |stack| {
        (stack.split_once(";vfs_read;")).is_some_and(|(callers, callees)| {
            callers.starts_with("dd;[guest user];")
                && callers.contains(";entry_SYSCALL_64")
                && callees.contains("chacha")
        })
    });
    println!("ChaCha under vfs_read: {:.1}% of samples", 100.0 * share);
    assert!(share > 0.5, "{share} in {folded}");
}
