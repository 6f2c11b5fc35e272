//! How long `pmcvm baseline` takes for a large fleet, from process start to exit.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use system_tests::{PMCVM, root, run};

const HOSTS: usize = 1000;
const ROUNDS: usize = 9;
const TARGET: Duration = Duration::from_secs(1);

/// Haswell-EP, Broadwell-EP, Skylake-SP, Ice Lake-SP and Sapphire Rapids.
const MODELS: [u8; 5] = [0x3F, 0x4F, 0x55, 0x6A, 0x8F];

/// This machine's list of features, so that the files have a real size, on another processor.
fn profile(local: &Value, number: usize) -> Value {
    let mut profile = local.clone();
    let model = MODELS[number % MODELS.len()];
    profile["cpu"]["identity"] =
        json!({"vendor": "intel", "family": 6, "model": model, "stepping": 1});
    profile["cpu"]["pmus"] = json!([{
        "core_type": null, "cpus": [], "version": 4, "width": 48, "general": 8, "fixed": 3,
        "free_general": if number == HOSTS - 1 { 4 } else { 8 }, "free_fixed": [true, true, true],
    }]);
    profile
}

#[test]
fn a_thousand_profiles() {
    let folder = root().join("target/benchmarks/baseline");
    fs::create_dir_all(&folder).unwrap();
    let local = serde_json::from_str(&run(Command::new(&*PMCVM).args(["host", "--json"]))).unwrap();
    let mut command = Command::new(&*PMCVM);
    command.args(["baseline", "--json"]);
    for number in 0..HOSTS {
        let path = folder.join(format!("{number}.json"));
        fs::write(&path, format!("{:#}", profile(&local, number))).unwrap();
        command.arg(path);
    }

    let mut times = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        let output = run(&mut command);
        let time = start.elapsed();
        let baseline: Value = serde_json::from_str(&output).unwrap();
        let general = baseline["plan"]["counters"]["general"].as_array().unwrap();
        assert_eq!(general.len(), 4, "the last host has only four");
        time
    });
    times.sort();
    let [fastest, .., slowest] = times;
    let median = times[ROUNDS / 2];
    println!(
        "baseline of {HOSTS} profiles: {median:.0?}, the median of {ROUNDS} runs from {fastest:.0?} to {slowest:.0?}"
    );
    assert!(median < TARGET, "the target is {TARGET:?}");
}
