//! What watching costs a busy guest: all instructions on the host's one CPU, by the lab's meter, so
//! the watching command's own are included.

use std::process::Command;

use system_tests::{Guest, Output, Session, install_packages, root, run};

const MOST_PERCENT: f64 = 3.0;
/// The arguments of `everywhere`, for about a second each.
const WORKLOADS: [(&str, &str); 2] = [("user", "500000000 0 0 0 0"), ("kernel", "0 250000 0 0 0")];
/// Of what a sample of `perf record --call-graph dwarf` costs under QEMU.
const MOST_SHARE: f64 = 0.6;
const WATCHERS: [(&str, &str); 4] = [
    ("none", ""),
    ("clock", "profile linux -F 1000"),
    ("cycles", "profile linux -F 1000 -e cycles"),
    ("stat", "stat linux -I 100"),
];

fn shell_sources() -> String {
    let files = ["system/migration/helpers.sh", "benches/profile.sh"];
    files
        .map(|it| format!("source {:?}", root().join("tests").join(it)))
        .join("; ")
}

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
    let sources = shell_sources();
    session.step(
        "boot",
        &format!("{sources}; start {boot} --name linux --set vpmc.numGenCtrs=4"),
    );
    for (name, commands) in steps {
        session.step(&name, &commands);
    }
    let results = session.step("console", "finish").run();

    let console = results.step("console");
    let mut is_met = true;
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
            is_met &= watcher != "clock" || added < MOST_PERCENT;
        }
    }
    assert!(is_met, "the target is {MOST_PERCENT}%");
}

const PERF: &str = "perf record -F 1000 -e cycles --call-graph dwarf -o /perf.data";
/// Each of these takes about half a second.
const COMPUTE: &str = "probe shell 'layers compute 7000000'";
const MAZE: &str = "probe shell 'layers maze 4000000'";
const CPUID: &str = "probe count cpuid 100000";

/// With the watcher suspended, all that the meter sees beyond the workload is on the vCPU's thread.
#[test]
fn a_sample_with_a_programs_stack() {
    install_packages(&["time"]);
    let mut session = Session::in_lab("profile-sample", "--exact");
    let program = session.compile("layers", "-O2 tests/guest/layers.c");
    let base = |guest: Guest| {
        guest
            .with(&format!("{}=/usr/bin/layers", program.display()))
            .then("sleep 3")
    };
    let workloads = [("compute", COMPUTE), ("maze", MAZE)];

    let peer = workloads.iter().fold(
        base(Guest::new("6.12-cloud")).without_kernel_symbols(),
        |guest, (name, work)| {
            let samples = r"sed 's/.*(\([0-9]*\) samples.*/samples=\1/'";
            (guest.check(&format!("{name}-alone"), work))
                .check(name, &format!("{PERF} {work} 2>&1 | {samples}"))
        },
    );
    let peer = session.qemu_command("peer", &peer, &run(&mut Command::new("tests/stock-qemu")));
    session.step("peer", &peer);

    let phases = [
        ("compute-alone", COMPUTE, ""),
        ("compute", COMPUTE, "suspended -F 1000"),
        ("maze-alone", MAZE, ""),
        ("maze", MAZE, "suspended -F 1000"),
        ("untraced", CPUID, "suspended -F 1 --no-exit-reasons"),
        ("traced", CPUID, "suspended -F 1"),
        ("small", "layers maze 8000000", "peak_of 64K"),
        ("large", "layers maze 8000000", "peak_of 8M"),
    ];
    let guest = phases.iter().fold(
        base(Guest::unpacked("6.12-cloud")).then("echo ready"),
        |guest, (name, work, _)| {
            (guest.then("read -r _").check(name, work)).then(&format!("echo {name}-done"))
        },
    );
    let boot = session.boot_command("linux", &guest.then("read -r _"));
    let sources = shell_sources();
    session.step(
        "boot",
        &format!("{sources}; start {boot} --name linux --set vpmc.numGenCtrs=4"),
    );
    for (name, _, watcher) in phases {
        session.step(
            name,
            &format!(
                "phase={name}; {}",
                if watcher.is_empty() { "work" } else { watcher }
            ),
        );
    }
    let results = session.step("console", "finish").run();

    let (console, peer) = (results.step("console"), results.step("peer").exits(0));
    let all = |meter: &Output| {
        let places = ["guest_user", "guest_kernel", "host_user", "host_kernel"];
        places
            .map(|it| meter.value(&format!("{it}.instructions")))
            .iter()
            .sum::<u64>() as f64
    };
    let added = |output: &Output, name: &str| {
        all(&output.check(name)) - all(&output.check(&format!("{name}-alone")))
    };
    let mut worst = 0.0_f64;
    for (name, _) in workloads {
        let report = results.step(name).exits(0).json();
        let ours = added(&console, name) / report["processes"][0]["samples"].as_f64().unwrap();
        let theirs = added(&peer, name) / peer.check(name).value("samples") as f64;
        println!(
            "{name}: {ours:.0} instructions a sample, and {theirs:.0} under QEMU: {:.2}",
            ours / theirs
        );
        worst = worst.max(ours / theirs);
    }
    let [untraced, traced] = ["untraced", "traced"]
        .map(|it| console.check(it).value("host_kernel.instructions") / 100_000);
    println!("an exit for CPUID: {untraced} instructions, and {traced} with its reason");
    let [small, large] =
        ["small", "large"].map(|it| results.step(it).says(&["reached --max-size"]).value("kib"));
    println!("the watcher's peak: {small} KiB with --max-size 64K, and {large} KiB with 8M");
    assert!(worst <= MOST_SHARE, "the target is {MOST_SHARE}");
    assert!(large <= small + (8 << 10));
}
