//! Checks this host's counters from inside a real guest, with tolerances that suit real hardware.

mod backends;
mod checks;
mod environment;
mod guest;
mod report;
mod scenarios;

use std::fmt;

use anyhow::{Context, Result};
use kvm_ioctls::Kvm;
use pmcvm_scenario::registers::RegisterMap;
use serde::Serialize;
use vpmc::{BackendKind, CounterPlan, FreezeMode, Plan};

pub use backends::{BackendCost, Outcome};
use checks::compare_modes;
use environment::environment;
pub use guest::GUEST;
use guest::Setup;
pub use report::{Report, Skipped, measure_flush, test_host};
use scenarios::Trial;

/// The results of one mode with one vendor's registers.
#[derive(Serialize)]
pub struct Run {
    pub mode: FreezeMode,
    pub plan: Plan,
    pub checks: Vec<Check>,
    /// Absent if the guest did not finish.
    pub cost: Option<Cost>,
    /// What lies behind the checks that are named for a scenario.
    pub scenarios: Vec<Trial>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub passed: bool,
    /// Absent where the guest got a fault in place of a number.
    pub measured: Option<u64>,
    pub expected: String,
}

/// What the guest pays.
#[derive(Serialize)]
pub struct Cost {
    pub rdmsr_ns: u64,
    pub wrmsr_ns: u64,
    pub rdpmc_ns: u64,
    pub user_rdpmc_ns: u64,
    /// For CPUID, as this mode's cycle counter shows it.
    pub cycles_per_exit: Option<u64>,
    /// Absent with the clock backend.
    pub aftermath: Option<Aftermath>,
}

/// What the same short piece of code counts after two kinds of exit. In `guest` mode, the
/// difference is what the host's return to user space has done to the guest's own code.
#[derive(Clone, Copy, Serialize)]
pub struct Aftermath {
    pub branch_misses_after_access: u64,
    pub branch_misses_after_cpuid: u64,
    pub cycles_after_access: u64,
    pub cycles_after_cpuid: u64,
}

impl fmt::Display for Aftermath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "a short piece of guest code takes {} branch misses and {} cycles after a counter \
             access, and {} and {} after an exit that KVM handles",
            self.branch_misses_after_access,
            self.cycles_after_access,
            self.branch_misses_after_cpuid,
            self.cycles_after_cpuid
        )
    }
}

impl Check {
    fn no_trouble(name: String, trouble: &str) -> Self {
        Self {
            name,
            passed: false,
            measured: None,
            expected: format!("no trouble, but: {trouble}"),
        }
    }
}

fn counters_of(plan: &Plan) -> Result<&CounterPlan> {
    (plan.counters.as_ref()).context("vpmc.enable is FALSE, so there is nothing to test")
}

fn register_map(plan: &Plan) -> Result<RegisterMap> {
    let counters = counters_of(plan)?;
    RegisterMap::new(counters.registers, &counters.general, &counters.fixed)
        .context("the self-test does not know these registers")
}

/// Makes the fixed checks, and then runs the scenario of each seed. Fails only if a VM cannot be
/// made or the user interrupts it.
fn run(
    kvm: &Kvm,
    plan: Plan,
    host_cpus: &[usize],
    seeds: impl IntoIterator<Item = u64>,
) -> Result<Run> {
    let (counters, map) = (counters_of(&plan)?, register_map(&plan)?);
    let setup = Setup {
        kvm,
        plan: &plan,
        host_cpus,
    };
    let suite = checks::Suite::new(counters, &map);
    let transcript = setup.run(suite.script(), false)?;
    // The clock backend always has something to report, and says so before it starts.
    let unexpected =
        (transcript.messages.first()).filter(|_| counters.backend != BackendKind::Clock);
    let (mut checks, cost) = match transcript.trouble.as_ref().or(unexpected) {
        None => (
            suite.judge(&transcript.answers),
            suite.cost(&transcript.answers, transcript.tsc_khz),
        ),
        Some(trouble) => (
            vec![Check::no_trouble(
                "the guest runs its script".into(),
                trouble,
            )],
            None,
        ),
    };

    let mut scenarios = Vec::new();
    for seed in seeds
        .into_iter()
        .filter(|_| counters.backend != BackendKind::Clock)
    {
        scenarios.push(scenarios::run(&setup, &map, seed, &mut checks)?);
    }
    Ok(Run {
        mode: counters.freeze_mode,
        plan,
        checks,
        cost,
        scenarios,
    })
}
