use serde_json::Value;

use crate::dumps::fleet;

pub const BASELINE_V1: &str = include_str!("data/baseline-v1.json");

#[test]
fn a_baseline_lets_a_vm_move_among_unlike_hosts() {
    let desk = fleet();
    let hosts = ["haswell", "icelake", "zen2"];
    desk.write(
        "vm/fleet.json",
        desk.run("baseline haswell icelake zen2 --json")
            .exits(0)
            .stdout,
    );
    desk.write(
        "vm/vm.vmx",
        "vpmc.enable = TRUE\nvpmc.baseline = fleet.json\n",
    );
    for (source, target) in hosts
        .iter()
        .flat_map(|source| hosts.map(|target| (source, target)))
    {
        desk.run(&format!("check {source} {target} --vm vm/vm.vmx"))
            .exits(0);
    }
    desk.run("check haswell sandy8 --vm vm/vm.vmx")
        .exits(1)
        .prints(&["avx2"]);
    desk.run("check sandy8 haswell --vm vm/vm.vmx")
        .exits(2)
        .says(&["cannot start on sandy8", "avx2"]);
    desk.run("check sandy8 haswell --vm vm/vm.vmx --only counters")
        .exits(0);
}

#[test]
fn the_report_says_what_is_kept_and_what_is_lost() {
    let desk = fleet();
    desk.run("baseline sandy8 sandy4")
        .exits(0)
        .prints(&["4 general, 3 fixed", "core events of Sandy Bridge"]);
    desk.run("baseline icelake zen2").exits(0).prints(&[
        "portable events",
        "fixed counter 2 is emulated",
        "Left out avx512f",
    ]);
}

#[test]
fn a_fleet_with_an_old_host_has_none() {
    let outcome = fleet()
        .run("baseline haswell core2 --json")
        .exits(1)
        .says(&["core2", "older than Nehalem"]);
    assert_eq!(outcome.stdout, "");
}

#[test]
fn version_1_is_still_written_and_read() {
    let desk = fleet();
    assert_eq!(
        desk.run("baseline haswell zen2 --json").json(),
        serde_json::from_str::<Value>(BASELINE_V1).unwrap()
    );
    desk.write("fleet.json", BASELINE_V1);
    desk.run("check icelake zen3 --set vpmc.baseline=fleet.json")
        .exits(0);
}

#[test]
fn a_bad_baseline_is_refused() {
    let desk = fleet();
    for (content, cause) in [
        (BASELINE_V1.replace("48", "64").as_str(), "not 48 bits wide"),
        (
            &BASELINE_V1.replace("avx2", "avx9"),
            "unknown CPU feature \"avx9\"",
        ),
        (crate::check::PROFILE_V1, "expected a baseline"),
        (
            &desk.run("baseline haswell").stdout,
            "pmcvm baseline --json",
        ),
    ] {
        desk.write("fleet.json", content);
        desk.run("check haswell zen2 --set vpmc.baseline=fleet.json")
            .exits(2)
            .says(&["vpmc.baseline: fleet.json", cause]);
    }
}
