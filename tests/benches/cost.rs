//! What counters cost a guest: pmcvm beside stock QEMU with KVM's own PMU, on the same guest.

#[path = "cost/workloads.rs"]
mod workloads;

use std::fmt::Write;
use std::process::Command;
use std::sync::LazyLock;

use system_tests::{Guest, IN_LAB, Output, Results, Session, run};
use workloads::{BY_TIME, FOUR, SAMPLING, SPIN, WORKLOADS, Workload, whole_cost as cost};

const KVM_BACKEND: &str = "--set vpmc.backend=kvm --freeze-mode guest";
/// The most that it may cost as a share of QEMU with the same PMU.
const KVM_BACKEND_TARGET: f64 = 1.05;
/// In host instructions or nanoseconds. Below it, a few of the host's timers decide a share.
const LEAST_TO_JUDGE: f64 = 1e6;
const WITHOUT_PERF: [&str; 3] = [SPIN, "cpuid 2000", "sleep 1000"];
/// Without perf the costs are so small that one stray timer on the host moves them by 2%.
const ROUNDS: usize = 21;

const KERNEL: &str = "6.12";

fn base_guest() -> Guest {
    settled(Guest::unpacked(KERNEL))
}

fn settled(guest: Guest) -> Guest {
    // The kernel's background work after boot would land in the first measurements.
    guest.without_kernel_symbols().then("sleep 3")
}

fn without_perf(guest: Guest) -> Guest {
    let runs = (0..ROUNDS).flat_map(|round| WITHOUT_PERF.map(|work| (round, work)));
    runs.fold(guest, |guest, (round, work)| {
        guest.check(&format!("{work} {round}"), &format!("probe count {work}"))
    })
}

/// The mean cost, and the mean number of exits where the meter gives it.
fn mean_without_perf(guest: &Output, work: &str) -> [f64; 2] {
    let runs = || (0..ROUNDS).map(|round| guest.check(&format!("{work} {round}")));
    let exits = |run: Output| {
        if *IN_LAB {
            run.value("exits") as f64
        } else {
            1.0
        }
    };
    let sums: [f64; 2] = [runs().map(|run| cost(&run)).sum(), runs().map(exits).sum()];
    sums.map(|sum| sum / ROUNDS as f64)
}

fn with_perf(guest: Guest) -> Guest {
    (WORKLOADS.iter()).fold(guest, |guest, workload| workload.add_to(guest))
}

fn is_real_intel() -> bool {
    let processor = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    !*IN_LAB && processor.contains("GenuineIntel")
}

fn add_qemu(session: &mut Session, name: &str, script: &str) {
    let guest = with_perf(settled(Guest::new(KERNEL)));
    let command = session.qemu_command(name, &guest, &run(&mut Command::new(script)));
    session.step(name, &command);
}

/// Prints the peer's figures, and returns its output.
fn peer(results: &Results, name: &str) -> Output {
    let unit = match *BY_TIME {
        true => "added time",
        false => "host instructions, VM exits, returns to user space",
    };
    let peer = results.step(name).exits(0);
    println!("\n{name} ({unit})");
    for workload in &WORKLOADS {
        println!("  {:20} {}", workload.name, workload.cost(&peer).text);
    }
    peer
}

/// Prints one variant's figures. Returns the workloads that miss their target.
fn compare(
    results: &Results,
    name: &str,
    peer: &Output,
    target: impl Fn(&Workload) -> Option<f64>,
) -> String {
    let (ours, mut misses) = (results.step(name).exits(0), String::new());
    println!("\n{name}, and then its share of {}", peer.name);
    for workload in &WORKLOADS {
        let (ours, peer) = (workload.cost(&ours), workload.cost(peer));
        let share = ours.amount / peer.amount;
        let is_clear = ours.amount.max(peer.amount) > LEAST_TO_JUDGE
            && ours.noise + peer.noise < peer.amount / 10.0;
        // The targets have two decimals.
        let verdict = match target(workload) {
            None => "",
            Some(_) if !is_clear => "not judged: too small to measure",
            Some(target) if share < target + 0.005 => "met",
            Some(_) => {
                write!(misses, "{name}, {}: {share:.2}; ", workload.name).unwrap();
                "MISSED"
            }
        };
        println!("  {:20} {} {share:6.2} {verdict}", workload.name, ours.text);
    }
    misses
}

/// KVM's own PMU, our default, ours with counters off, and with five, which on AMD means PerfMonV2.
static MAIN: LazyLock<Results> = LazyLock::new(|| {
    let mut session = Session::new("cost");
    add_qemu(&mut session, "qemu", "tests/stock-qemu");
    session.guest("kvm-backend", &with_perf(base_guest()), KVM_BACKEND);
    session.guest(
        "off",
        &without_perf(base_guest()),
        "--set vpmc.enable=FALSE",
    );
    session.guest("default", &with_perf(without_perf(base_guest())), "");
    session.guest(
        "five-counters",
        &with_perf(base_guest()),
        "--set vpmc.numGenCtrs=5",
    );
    session.run()
});

#[test]
fn intel_host_beside_its_kvms_own_pmu() {
    let mut session = Session::in_lab("cost-intel", "--cpu sapphire-rapids");
    add_qemu(session.allow(1500), "qemu", "tests/stock-qemu");
    let guest = with_perf(base_guest());
    let results = (session.guest("default", &guest, ""))
        .guest("generic", &guest, "--set vpmc.model=generic")
        .guest("kvm-backend", &guest, KVM_BACKEND)
        .run();

    println!("\nSapphire Rapids in the lab");
    let peer = peer(&results, "qemu");
    let misses = compare(&results, "default", &peer, |it| it.targets[1])
        + &compare(&results, "generic", &peer, |_| None)
        + &compare(&results, "kvm-backend", &peer, |_| Some(KVM_BACKEND_TARGET));
    assert!(misses.is_empty(), "{misses}");
}

/// Always in the lab, because it reloads KVM. On a real host, the other tests use the PMU that is on.
fn on_the_latest_kernel(cpu: &str) {
    let options = format!("--exact --kernel latest --cpu {cpu}");
    let mut session = Session::in_lab(&format!("cost-latest-{cpu}"), &options);
    let guest = with_perf(base_guest());
    add_qemu(session.allow(3000), "qemu", "tests/latest-qemu");
    (session.guest("default", &guest, ""))
        .guest("kvm-backend", &guest, KVM_BACKEND)
        .mediate()
        .guest("kvm-backend-mediated", &guest, KVM_BACKEND);
    add_qemu(&mut session, "qemu-mediated", "tests/latest-qemu");
    let results = session.run();

    println!("\nThe latest QEMU and kernel, on the lab's {cpu}");
    let target = |_: &Workload| Some(KVM_BACKEND_TARGET);
    let [emulated, mediated] = ["qemu", "qemu-mediated"].map(|name| peer(&results, name));
    let misses = compare(&results, "default", &emulated, |_| None)
        + &compare(&results, "kvm-backend", &emulated, target)
        + &compare(&results, "kvm-backend-mediated", &mediated, target);
    assert!(misses.is_empty(), "{misses}");
}

#[test]
fn latest_kernel_on_amd() {
    on_the_latest_kernel("zen4");
}

#[test]
fn latest_kernel_on_intel() {
    on_the_latest_kernel("skylake");
}

#[test]
fn other_modes_and_registers() {
    // `auto` is AMD's registers in the lab. Give an Intel host the other vendor's too.
    let other = if is_real_intel() { "amd" } else { "intel" };
    let variants = [
        ("auto", "guest"),
        ("auto", "vcpu"),
        (other, "hybrid"),
        (other, "guest"),
        (other, "vcpu"),
    ];
    let mut session = Session::new("cost-variants");
    for (model, mode) in variants {
        let flags = format!("--freeze-mode {mode} --set vpmc.model={model}");
        session.guest(&format!("{model}-{mode}"), &with_perf(base_guest()), &flags);
    }
    let results = session.run();
    for (model, mode) in variants {
        compare(
            &results,
            &format!("{model}-{mode}"),
            &MAIN.step("qemu"),
            |_| None,
        );
    }
}

#[test]
fn default_beside_kvms_own_pmu() {
    let (peer, vendor) = (peer(&MAIN, "qemu"), usize::from(is_real_intel()));
    let mut misses = compare(&MAIN, "default", &peer, |it| it.targets[vendor])
        + &compare(&MAIN, "five-counters", &peer, |_| None)
        + &compare(&MAIN, "kvm-backend", &peer, |_| Some(KVM_BACKEND_TARGET));

    println!(
        "\nWithout perf: the cost with counters off and offered, its ratio, and that for each exit"
    );
    for work in WITHOUT_PERF {
        let [[off, off_exits], [offered, offered_exits]] =
            ["off", "default"].map(|name| mean_without_perf(&MAIN.step(name), work));
        let (whole, each) = (offered / off, offered / offered_exits / (off / off_exits));
        println!("  {work:20} {off:10.0} {offered:10.0} {whole:6.3} {each:6.3}");
        // All of an idle guest's cost is its own timers, whose number varies by a fifth.
        let ratio = if work.starts_with("sleep") {
            each
        } else {
            whole
        };
        // A real host's times vary by more than that.
        if ratio > 1.02 && !*BY_TIME {
            write!(misses, "unused, {work}: {ratio:.3}; ").unwrap();
        }
    }
    assert!(misses.is_empty(), "{misses}");
}

#[test]
fn for_each_event_as_the_load_grows() {
    const SHORT_SPIN: &str = "spin 50000000";
    let fast = SAMPLING.replace("1000000", "100000");
    // The name, the perf command, the work, and how many switches or samples that makes.
    let loads = [
        ("switch", FOUR, "switch 200", 400.0),
        ("switch x10", FOUR, "switch 2000", 4000.0),
        ("sample", SAMPLING, SHORT_SPIN, 100.0),
        ("sample x10", &fast, SHORT_SPIN, 1000.0),
    ];
    let guest = loads
        .iter()
        .fold(base_guest(), |guest, (name, perf, work, _)| {
            let floor = guest.check(
                &format!("{name} floor"),
                &format!("taskset 1 probe count {work}"),
            );
            floor.check(name, &format!("taskset 1 {perf} probe count {work}"))
        });
    let results = Session::new("cost-scaling")
        .take_short_turns()
        .guest("1", &guest, "--cpus 1")
        .guest("4", &guest, "--cpus 4")
        .run();

    let unit = if *BY_TIME {
        "nanoseconds"
    } else {
        "host instructions"
    };
    println!("\nFor each event, above the same work without perf ({unit}): 1 vCPU, 4 vCPUs");
    let costs = loads.map(|(name, _, _, events)| {
        let each = ["1", "4"].map(|vcpus| {
            let guest = results.step(vcpus).exits(0);
            (cost(&guest.check(name)) - cost(&guest.check(&format!("{name} floor")))) / events
        });
        println!("  {name:20} {:8.0} {:8.0}", each[0], each[1]);
        each
    });
    // The lab's costs repeat within a few percent.
    let flat = |kind: &[[f64; 2]]| {
        kind.as_flattened()
            .iter()
            .all(|&each| each <= kind[0][0] * 1.05)
    };
    assert!(
        costs.chunks(2).all(flat) || *BY_TIME,
        "the cost for each event grows"
    );
}
