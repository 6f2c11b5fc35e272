//! Checks this host's counters from inside a real guest, with tolerances that suit real hardware.

mod checks;
mod registers;

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kvm_ioctls::Kvm;
use serde::Serialize;
use vpmc::{BackendKind, FreezeMode, Plan};

use crate::boot::{Image, Kernel, in_memory};
use crate::machine::{Blueprint, Machine, Outcome};
pub use checks::compare_modes;
use registers::RegisterMap;

/// The program in `guest-images/bare-metal`.
pub const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bare-metal"));

const MEMORY_MIB: u64 = 16;
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// The results of one guest.
#[derive(Serialize)]
pub struct Run {
    pub mode: FreezeMode,
    pub plan: Plan,
    pub checks: Vec<Check>,
    /// Absent if the guest did not finish.
    pub cost: Option<Cost>,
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
}

/// The guest's labelled answers. `None` is a fault.
type Answers = HashMap<String, Option<u64>>;

/// Fails only if the VM cannot be made or the user interrupts it.
pub fn run(kvm: &Kvm, plan: Plan, host_cpus: Vec<usize>) -> Result<Run> {
    let counters = plan
        .counters
        .as_ref()
        .context("vpmc.enable is FALSE, so there is nothing to test")?;
    let suite = checks::Suite::new(counters, &RegisterMap::of(counters)?);
    let mode = counters.freeze_mode;
    let blueprint = Blueprint {
        // The clock backend always has something to report, and says so before it starts.
        strict: counters.backend != BackendKind::Clock,
        plan: plan.clone(),
        memory_mib: MEMORY_MIB,
        vcpus: 1,
        host_cpus,
        timeout: Some(TIME_LIMIT),
    };
    let mut machine = Machine::new(kvm, blueprint)?;
    let mut console = in_memory(b"")?;
    machine.add_serial_port(console.try_clone()?)?;
    let kernel = Kernel::new(Image::new(in_memory(GUEST)?, "the test guest".into())?)?;
    let script = Image::new(
        in_memory(suite.script().as_bytes())?,
        "the test script".into(),
    )?;
    machine.load(kernel, Some(script), "")?;
    let tsc_khz = machine.tsc_khz()?;

    let trouble = match machine.run() {
        Ok(Outcome::Exited(0)) => None,
        Ok(Outcome::Signalled(signal)) => bail!("interrupted by signal {signal}"),
        Ok(outcome) => Some(format!("{outcome:?}")),
        Err(error) => Some(format!("{error:#}")),
    };
    let mut output = String::new();
    console.rewind()?;
    console.read_to_string(&mut output)?;
    let (answers, stray) = parse(&output);

    let (checks, cost) = match trouble.or(stray) {
        None => (suite.judge(&answers), suite.cost(&answers, tsc_khz)),
        Some(trouble) => {
            let failure = Check {
                name: "the guest runs its script".into(),
                passed: false,
                measured: None,
                expected: format!("no trouble, but: {trouble}"),
            };
            (vec![failure], None)
        }
    };
    Ok(Run {
        mode,
        plan,
        checks,
        cost,
    })
}

/// Also returns the first line that is not an answer.
fn parse(output: &str) -> (Answers, Option<String>) {
    let pairs = output.lines().filter_map(|line| line.split_once('='));
    let answers = pairs.map(|(label, value)| (label.into(), value.parse().ok()));
    (
        answers.collect(),
        output
            .lines()
            .find(|line| !line.contains('='))
            .map(String::from),
    )
}
