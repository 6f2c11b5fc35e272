//! The workloads, and what one of them has cost.
//!
//! In the lab the cost is host instructions, from the meter. A real host has no meter, so there it
//! is the time that perf adds to the same work in the same VM.

use std::sync::LazyLock;

use system_tests::{Guest, IN_LAB, Output};

pub const FOUR: &str = "perf stat -o /dev/null -e cycles,instructions,branches,branch-misses";
const TWO: &str = "perf stat -o /dev/null -e cycles,instructions";
const TEN: &str = "perf stat -o /dev/null -e cycles,instructions,branches,branch-misses,cache-references,\
                   cache-misses,cycles:u,instructions:u,branches:u,branch-misses:u";
pub const SAMPLING: &str = "perf record -q -c 1000000 -e instructions:u";
pub const SPIN: &str = "spin 100000000";

/// `PMCVM_BENCH_BY_TIME` tries a real host's method in the lab.
pub static BY_TIME: LazyLock<bool> =
    LazyLock::new(|| !*IN_LAB || std::env::var_os("PMCVM_BENCH_BY_TIME").is_some());

pub struct Workload {
    pub name: &'static str,
    perf: &'static str,
    work: &'static str,
    /// The most that the default mode may cost as a share of KVM's emulated PMU, on AMD and on Intel.
    pub targets: [Option<f64>; 2],
}

#[rustfmt::skip]
pub const WORKLOADS: [Workload; 8] = [
    Workload { name: "steady counting", perf: FOUR, work: SPIN, targets: [Some(0.55), Some(1.0)] },
    Workload { name: "many exits", perf: TWO, work: "cpuid 2000", targets: [Some(0.14), Some(1.0)] },
    Workload { name: "task switches", perf: FOUR, work: "switch 200", targets: [Some(0.42), Some(1.0)] },
    Workload { name: "multiplexing", perf: TEN, work: SPIN, targets: [Some(0.65), Some(1.0)] },
    Workload { name: "sampling", perf: SAMPLING, work: SPIN, targets: [Some(1.25), Some(1.8)] },
    Workload { name: "idle guest", perf: "perf stat -o /dev/null -a", work: "sleep 1000", targets: [Some(1.0), None] },
    Workload { name: "default perf record", perf: "perf record -q", work: SPIN, targets: [Some(1.5), None] },
    Workload { name: "ring-3 RDPMC", perf: "", work: "read 2000 instructions:u", targets: [None, None] },
];

pub struct Cost {
    pub amount: f64,
    /// What the amount may be off by, from one run to the next.
    pub noise: f64,
    pub text: String,
}

impl Workload {
    /// Times differ from run to run. In the lab only small costs do, by a task switch or a timer. One
    /// of those is a tenth of such a cost, whose mean must be good to 2% for a target of 1.05.
    fn rounds(&self) -> std::ops::Range<u32> {
        0..match self.name {
            _ if *BY_TIME => 9,
            "steady counting" | "idle guest" => 36,
            _ => 1,
        }
    }

    pub fn add_to(&self, mut guest: Guest) -> Guest {
        let Self {
            name, perf, work, ..
        } = self;
        for round in self.rounds() {
            guest = guest.check(
                &format!("{name} {round}"),
                &format!("{perf} probe count {work}"),
            );
            if *BY_TIME && !perf.is_empty() {
                guest = guest.check(
                    &format!("{name} alone {round}"),
                    &format!("probe count {work}"),
                );
            }
        }
        guest
    }

    pub fn cost(&self, guest: &Output) -> Cost {
        if !*BY_TIME {
            let mean = |of: &dyn Fn(&Output) -> f64| {
                let run = |round| of(&guest.check(&format!("{} {round}", self.name)));
                self.rounds().map(run).sum::<f64>() / f64::from(self.rounds().end)
            };
            let [exits, returns] =
                ["exits", "returns"].map(|name| mean(&|run| run.value(name) as f64));
            let amount = mean(&whole_cost);
            let text = format!("{:8.2} M {exits:7.0} {returns:7.0}", amount / 1e6);
            return Cost {
                amount,
                noise: 0.0,
                text,
            };
        }
        // The best time, and how far the median is from it.
        let times = |kind: &str| {
            let run = |round| whole_cost(&guest.check(&format!("{}{kind} {round}", self.name)));
            let mut times = Vec::from_iter(self.rounds().map(run));
            times.sort_by(f64::total_cmp);
            (times[0], times[times.len() / 2] - times[0])
        };
        let alone = match self.perf {
            "" => (0.0, 0.0),
            _ => times(" alone"),
        };
        let with = times("");
        let (amount, noise) = (with.0 - alone.0, with.1 + alone.1);
        let text = format!("{:8.2} ms ± {:5.2}", amount / 1e6, noise / 1e6);
        Cost {
            amount,
            noise,
            text,
        }
    }
}

/// Of one run of the probe.
pub fn whole_cost(run: &Output) -> f64 {
    match *BY_TIME {
        true => run.value("nanoseconds") as f64,
        false => {
            (run.value("host_kernel.instructions") + run.value("host_user.instructions")) as f64
        }
    }
}
