//! What watching costs a busy guest: all instructions on the host's one CPU, by the lab's meter, so
//! the watching command's own are included.

use system_tests::{Guest, Output, Session, root};

const MOST_PERCENT: f64 = 3.0;
/// The arguments of `everywhere`, for about a second each.
const WORKLOADS: [(&str, &str); 2] = [("user", "500000000 0 0 0 0"), ("kernel", "0 250000 0 0 0")];
const WATCHERS: [(&str, &str); 4] = [
    ("none", ""),
    ("clock", "profile linux -F 1000"),
    ("cycles", "profile linux -F 1000 -e cycles"),
    ("stat", "stat linux -I 100"),
];

fn instructions(meter: &Output) -> u64 {
    let places = ["guest_user", "guest_kernel", "host_kernel", "vmm"];
    (places
        .iter()
        .map(|place| meter.value(&format!("{place}.instructions"))))
    .sum()
}

#[test]
fn a_spinning_guest() {
    let mut session = Session::in_lab("profile-cost", "--exact");
    let sources = "tests/guest/everywhere.c guest-images/workloads/work.c";
    let program = session.compile("everywhere", &format!("-O2 -static {sources}"));

    let mut guest = (Guest::new("6.12-cloud")
        .with(&format!("{}=/usr/bin/everywhere", program.display())))
    .then("echo ready");
    let mut steps = Vec::new();
    for (workload, arguments) in WORKLOADS {
        for (watcher, verb) in WATCHERS {
            let name = format!("{workload}-{watcher}");
            guest = (guest
                .then("read -r _")
                .check(&name, &format!("everywhere {arguments}")))
            .then(&format!("echo {name}-done"));
            // The shell must not poll while the meter runs.
            let job = if verb.is_empty() {
                "sleep 100".into()
            } else {
                format!("pmcvm {verb}")
            };
            steps.push((name.clone(), format!("{job} & job=$!; sleep 1; echo >&7; sleep 3; eventually shows {name}-done; kill $job; wait $job")));
        }
    }
    let boot = session.boot_command("linux", &guest.then("read -r _"));
    let helpers = root().join("tests/system/migration/helpers.sh");
    session.step(
        "boot",
        &format!("source {helpers:?}; start {boot} --name linux --set vpmc.numGenCtrs=4"),
    );
    for (name, commands) in steps {
        session.step(&name, &commands);
    }
    let results = session.step("console", "finish").run();

    let console = results.step("console");
    println!("spinning in  watcher                          instructions  added");
    for (workload, _) in WORKLOADS {
        let count = |watcher| instructions(&console.check(&format!("{workload}-{watcher}")));
        for (watcher, verb) in WATCHERS {
            if !verb.is_empty() {
                results.step(&format!("{workload}-{watcher}")).exits(0);
            }
            let added = 100.0 * (count(watcher) as f64 / count("none") as f64 - 1.0);
            println!(
                "{workload:11}  {verb:31}  {:12}  {added:4.2}%",
                count(watcher)
            );
            assert!(
                watcher != "clock" || added < MOST_PERCENT,
                "the target is {MOST_PERCENT}%"
            );
        }
    }
}
