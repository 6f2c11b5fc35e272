use serde_json::{Value, json};

use super::*;
use crate::capabilities::fixtures::{haswell, settings};

fn stored() -> Value {
    json!(
        haswell()
            .plan(Some(&settings("events=r01c4,cycles")))
            .unwrap()
    )
}

#[test]
fn a_plan_survives_storage() {
    let plan: Plan = serde_json::from_value(stored()).unwrap();
    assert_eq!(
        Ok(&plan),
        haswell()
            .plan(Some(&settings("events=cpu-cycles,R1C4")))
            .as_ref()
    );
    assert_eq!(plan.validate(), Ok(()));
}

#[test]
fn a_plan_that_the_emulator_cannot_run_is_invalid() {
    for (pointer, value) in [
        ("/identity/stepping", json!(16)),
        ("/identity/vendor", json!("amd")),
        ("/counters/general", json!(["hardware"])),
        ("/counters/general", json!(vec!["hardware"; 9])),
        ("/counters/general/0", json!("held")),
        ("/counters/general/3", json!("clock")),
        ("/counters/fixed", json!([])),
        ("/counters/fixed/0", json!("clock")),
        ("/counters/fixed/2", json!("held")),
        ("/counters/width", json!(64)),
        ("/counters/registers/intel/version", json!(6)),
        ("/counters/registers", json!({"amd": "legacy"})),
        ("/counters/codes", json!("portable")),
        ("/counters/codes/native", json!("\u{1b}[2J")),
        ("/counters/backend", json!("auto")),
        ("/counters/backend", json!("clock")),
        ("/counters/backend", json!("kvm")),
    ] {
        let mut damaged = stored();
        *damaged.pointer_mut(pointer).unwrap() = value.clone();
        let plan: Plan = serde_json::from_value(damaged).unwrap();
        assert!(plan.validate().is_err(), "{pointer} = {value}");
    }
}
