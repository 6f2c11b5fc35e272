//! `pmcvm events`, for hosts that a dump describes.

use serde_json::{Value, json};

use crate::Desk;

const HASWELL: u32 = 0x0003_06f2;
const ICE_LAKE: u32 = 0x0006_06a6;

fn desk_with(signature: u32) -> Desk {
    let desk = Desk::new();
    desk.write("host.txt", system_tests::intel_dump(signature));
    desk
}

fn event(signature: u32, arguments: &str) -> Value {
    let command = format!("events --host host.txt --json -e {arguments}");
    desk_with(signature).run(&command).exits(0).json()["events"][0].take()
}

#[test]
fn an_event_has_its_class_encoding_and_treatment() {
    let expected = json!({
        "name": "branches", "class": "generic", "config": 4, "code": 0xc4, "portable": true,
        "counts_hypervisor_in": ["vcpu"], "emulated": false, "refusal": null,
    });
    assert_eq!(event(HASWELL, "Branch-Instructions"), expected);
    assert_eq!(
        event(HASWELL, "branches --set vpmc.model=amd")["code"],
        0xc2
    );
    assert_eq!(
        event(HASWELL, "cycles --set vpmc.backend=clock")["emulated"],
        true
    );

    let expected = json!({
        "name": "LLC-load-misses", "class": "cache", "config": 0x10002, "code": null, "portable": false,
        "counts_hypervisor_in": ["hybrid", "vcpu"], "emulated": false, "refusal": null,
    });
    assert_eq!(event(HASWELL, "llc-load-misses"), expected);
    assert_eq!(event(HASWELL, "r10E")["class"], "raw");
}

#[test]
fn a_refused_event_says_why() {
    for (signature, arguments, reason) in [
        (HASWELL, "branches --set vpmc.events=cycles", "vpmc.events"),
        (HASWELL, "r01c4 --set vpmc.model=intel", "vpmc.model=auto"),
        (HASWELL, "r0300", "event 0"),
        (
            HASWELL,
            "instructions --set vpmc.backend=clock",
            "cycles only",
        ),
        (ICE_LAKE, "r01b7", "off-core"),
        (ICE_LAKE, "L1-dcache-loads", "generic processor"),
    ] {
        let refusal = event(signature, arguments)["refusal"].take();
        assert!(
            refusal.as_str().is_some_and(|text| text.contains(reason)),
            "{arguments}: {refusal}"
        );
    }
}

#[test]
fn the_table_lists_each_reason_once() {
    let desk = desk_with(HASWELL);
    let table = desk
        .run("events --host host.txt --set vpmc.model=intel")
        .exits(0);
    let table = table.prints(&[
        "instructions generic r00c0 yes G G G+H counts",
        "refused [1]",
        "\n[1] this",
    ]);
    assert!(!table.stdout.contains("[2]"), "{table}");
    desk.run("events --host host.txt -e cyles")
        .exits(2)
        .says(&["cyles", "pmcvm events"]);
}
