//! Linux with several events at once, short periods and frequent events, on a host with much skid.

use std::sync::LazyLock;

use pmcvm_scenario::registers::Event as Kind;
use pmcvm_scenario::{Event, Rings, Scenario, Step, Work};
use system_tests::{Guest, LAB_CPU, Output, Results, Session, assert_near};

const RAW_EVENTS: u64 = 24;
const SCENARIOS: u64 = 12;
/// They fit the general counters of both vendors' registers.
const EVENTS_AT_ONCE: usize = 4;
/// A guest that throttles its own events stops them, which is no fault of the host's.
const NEVER_THROTTLE: &str = "echo 100000 >/proc/sys/kernel/perf_event_max_sample_rate
echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent";

/// The meter's host instructions, of the kernel and of user space, around 1,000 reads of Intel's status.
const STATUS_READS: &str = "\
kernel0: rdpmc 0x4c414200; user0: rdpmc 0x4c414201; repeat 1000 1; rdmsr 0x38e
kernel1: rdpmc 0x4c414200; user1: rdpmc 0x4c414201";

/// A scenario as arguments for `probe steps`, and the event of each reading.
fn for_probe(seed: u64) -> (String, Vec<Event>) {
    let (mut words, mut readings, mut open) = (Vec::new(), Vec::new(), [None; EVENTS_AT_ONCE]);
    let closes = (0..EVENTS_AT_ONCE).map(Step::Close);
    for step in Scenario::draw(seed)
        .for_any_host()
        .steps
        .into_iter()
        .chain(closes)
    {
        if let Step::Open(number, _) | Step::Read(number) | Step::Close(number) = step {
            let number = number % EVENTS_AT_ONCE;
            let ends = !matches!(step, Step::Read(_));
            if let Some(event) = open[number] {
                words.push(format!("{}{number}", if ends { 'c' } else { 'r' }));
                readings.push(event);
            }
            open[number].take_if(|_| ends);
        }
        words.extend(match step {
            Step::Open(number, mut event) => {
                // Linux would throttle a shorter one even at its highest rate.
                if event.period > 0 {
                    event.period = event.period.max(20_000);
                }
                open[number % EVENTS_AT_ONCE] = Some(event);
                let rings = ["u", "k", ""][event.rings as usize];
                Some(format!(
                    "o{}={}:{rings}/{}",
                    number % EVENTS_AT_ONCE,
                    event.kind,
                    event.period
                ))
            }
            Step::Switch => Some("s".into()),
            Step::Work(Work::UserLoop | Work::KernelLoop, times) => {
                Some(format!("spin={}", 5 * times))
            }
            Step::Work(_, times) => Some(format!("cpuid={times}")),
            _ => None,
        });
    }
    (words.join(" "), readings)
}

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let raw = (0..RAW_EVENTS).map(|number| format!("{:#x}:u/20000", 0x40 + number));
    let scenarios = |guest: Guest| {
        (0..SCENARIOS).fold(guest, |guest, seed| {
            guest.check(
                &format!("scenario-{seed}"),
                &format!("probe steps {}", for_probe(seed).0),
            )
        })
    };
    let guest = || Guest::unpacked("6.12-cloud").without_kernel_symbols();
    let shortest = ["cycles/1", "cycles:u/1"]
        .map(|event| [event; 12].join(" "))
        .join(" ");
    let native = guest()
        .check(
            "frequent",
            "perf record -q -e r40 probe count spin 60000000 && perf report --stdio --stats | grep THROTTLE
             perf report --stdio | sed -n 's/^# Event count (approx.): /sampled=/p'",
        )
        .check("shortest", &format!("probe beside branches:u 3000 {shortest}"))
        .then(NEVER_THROTTLE)
        .check("beside", &format!("probe beside cycles/60000 200000 {}", Vec::from_iter(raw).join(" ")));
    let native = scenarios(native);
    let mut session = Session::in_lab("sampling", "--exact --skid 2000");
    if LAB_CPU.is_intel {
        session.bare("status-reads", STATUS_READS, "");
    }
    session
        .guest("native", &native, "")
        .guest(
            "intel",
            &scenarios(guest().then(NEVER_THROTTLE)),
            "--set vpmc.model=intel --freeze-mode vcpu",
        )
        .run()
});

fn check(name: &str) -> Output {
    RESULTS.step("native").exits(0).check(name)
}

#[test]
fn an_event_that_starts_while_another_samples_counts() {
    let counts = check("beside");
    for number in 0..RAW_EVENTS {
        let expected = counts.value(&format!("meter{number}")) / (2 + number);
        assert_near(
            counts.value(&format!("count{number}")),
            expected,
            2.0,
            &counts,
        );
    }
}

/// The host's instructions while the guest's handler had its counters stopped. Only Intel's driver
/// stops them, for six of a sample's eight returns to user space.
fn instructions_while_stopped(record: &Output) -> u64 {
    if !LAB_CPU.is_intel {
        return 0;
    }
    let reads = RESULTS.step("status-reads").exits(0);
    let [before, after] =
        [0, 1].map(|at| reads.value(&format!("kernel{at}")) + reads.value(&format!("user{at}")));
    (record.value("returns") * 6 / 8) * (after - before) / 1000
}

#[test]
fn a_frequent_event_is_sampled_without_throttling() {
    let record = check("frequent");
    let places = ["guest_user", "guest_kernel", "host_user", "host_kernel"];
    let instructions: u64 = places
        .map(|place| record.value(&format!("{place}.instructions")))
        .iter()
        .sum();
    let counted = instructions - instructions_while_stopped(&record);
    assert_near(record.value("sampled"), counted / 2, 5.0, &record);
    assert!(
        !record.stdout.contains("THROTTLE") && !record.stderr.contains("throttled"),
        "{record}"
    );
}

#[test]
fn a_period_of_one_adds_no_lap_to_a_count() {
    let counts = check("shortest");
    for number in 0..24 {
        // All that is done for a loop of 6,000 instructions takes a few milliseconds.
        assert!(
            counts.value(&format!("count{number}")) < 100_000_000,
            "{counts}"
        );
    }
}

/// The meter knows nothing of tasks, so only user-only counts have an upper bound here.
#[test]
fn generated_scenarios_count_right_in_linux() {
    let mut compared = 0;
    for (guest, seed) in ["native", "intel"]
        .into_iter()
        .flat_map(|it| (0..SCENARIOS).map(move |seed| (it, seed)))
    {
        let output = RESULTS
            .step(guest)
            .exits(0)
            .check(&format!("scenario-{seed}"));
        for (number, event) in for_probe(seed).1.into_iter().enumerate() {
            let [count, meter] = ["count".into(), event.kind.to_string()]
                .map(|name| output.value(&format!("{name}{number}")));
            // The program's own way into and out of the system calls.
            let slack = if event.kind == Kind::Cycles {
                5000
            } else {
                2000
            };
            let range = match event.rings {
                Rings::User => meter.saturating_sub(slack)..=meter,
                Rings::Both => meter.saturating_sub(slack)..=1 << 32,
                Rings::Kernel => 1..=1 << 32,
            };
            assert!(
                range.contains(&count),
                "reading {number} of {event}: {output}"
            );
            compared += 1;
        }
    }
    assert!(compared > 100);
}
