//! More vCPUs than the host has CPUs, all counting at once.

use system_tests::{Guest, Session};

use super::{BRANCHES_PER_ROUND, compile_rounds};
use crate::common::{self, BAD_LOG_LINES};

const PAUSES: u64 = 200;
/// A model and a freeze mode for each guest.
const GUESTS: [(&str, &str); 4] = [
    ("auto", "hybrid"),
    ("auto", "vcpu"),
    ("intel", "guest"),
    ("intel", "hybrid"),
];
/// It waits, so that those which still boot have the host to themselves.
const WORK: &str = "\
echo booted; read -r _
for cpu in 1 2; do taskset $cpu perf stat -x, -o stat$cpu -e branches:u rounds >rounds$cpu & done
until [ $(pidof rounds | wc -w) = 2 ]; do sleep 0.1; done; echo counting
read -r _; touch stop; wait";

#[test]
#[ignore = "slow: four Linux guests"]
fn four_guests_on_two_cpus_count_exactly_while_one_is_paused_again_and_again() {
    let mut session = Session::in_lab("crowd", "--exact --cpus 2");
    let rounds = compile_rounds(&session);
    let guest = Guest::unpacked("6.12-cloud")
        .with(&format!("{}=/usr/bin/rounds", rounds.display()))
        .then(WORK);
    let guest = ["1", "2"].iter().fold(guest, |guest, cpu| {
        let rounds = format!("echo rounds=$(od -An -tu8 rounds{cpu} | tr -d ' ')");
        guest.check(cpu, &format!("cat stat{cpu}; {rounds}"))
    });
    let boot = session.boot_command("guest", &guest.check("log", BAD_LOG_LINES));
    session.take_short_turns().step(
        "helpers",
        "export XDG_RUNTIME_DIR=$PWD
         all_say() { until [ $(cat *.console | grep -c $1) = $2 ]; do kill -0 $! || return; sleep 0.05; done; }
         tell_all() { for keys in *.keys; do echo >$keys; done; }",
    );
    for (number, (model, mode)) in (1..).zip(GUESTS) {
        let flags = format!("--cpus 2 --memory 320 --set vpmc.model={model} --freeze-mode {mode}");
        let start = format!("{boot} {flags} --set vpmc.strict=TRUE --name {number}");
        session.step(&format!("boot-{number}"), &format!(
            "mkfifo {number}.keys; {start} <>{number}.keys &>{number}.console & all_say booted {number}"
        ));
    }
    // Each command would otherwise wait its turn behind eight vCPUs, many times over.
    let pauses = format!(
        "chrt --fifo 1 bash -c 'for _ in $(seq {PAUSES}); do
           pmcvm pause 1 && pmcvm resume 1 && echo resumed; sleep 0.002
         done'"
    );
    session
        .step(
            "start",
            &format!("tell_all; all_say counting {}", GUESTS.len()),
        )
        .step("pauses", &pauses)
        .step("end", "tell_all; wait");
    for number in 1..=GUESTS.len() {
        session.step(&number.to_string(), &format!("cat {number}.console"));
    }

    let results = session.run();
    assert_eq!(results.step("pauses").stdout.lines().count() as u64, PAUSES);
    for number in 1..=GUESTS.len() {
        let guest = results.step(&number.to_string());
        for stat in ["1", "2"].map(|cpu| guest.check(cpu)) {
            let branches = stat.value("rounds") * BRANCHES_PER_ROUND + 2;
            assert_eq!(stat.perf_count("branches:u"), branches, "{stat}");
        }
        common::assert_clean_log(&guest);
    }
}
