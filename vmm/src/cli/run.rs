//! `pmcvm run`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::settings::SettingsArgs;
use crate::guest::Guest;
use crate::machine::{Blueprint, Machine, Outcome};
use crate::{command, host, kvm};

const TIMED_OUT: u8 = 124;
const KILLED_BY_SIGNAL: u8 = 128;

const EXAMPLES: &str = "\
Examples:
  pmcvm run -- perf stat ./app
  pmcvm run --rw . -- perf record -g ./app && perf report
  pmcvm run --disk debian.raw
  pmcvm run --kernel bzImage --initrd initrd.img
  pmcvm run vm.vmx --freeze-mode vcpu --cpus 2
  pmcvm run vm.vmx --set vpmc.model=intel --append quiet --timeout 60

Exit status: the command's own, or 0 when a guest with no command powers off or reboots;
123 if the VM stops before the command ends; 124 after --timeout; 125 if the VM cannot
start or the guest panics; 126, 127 and 128 + N as in a shell.";

/// Run a command, or boot a system, in a guest with performance counters
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    settings: SettingsArgs,
    /// Stop the VM after this many seconds
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    command: command::Args,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let config = args.settings.load()?;
    config.refuse_evc()?;
    let guest = Guest::prepare(&config, &args.command)?;

    let kvm = kvm::open()?;
    let plan = host::plan_for(&config)?;
    let blueprint = Blueprint {
        host_cpus: host::cpus_for(&config, &plan)?,
        plan,
        memory_mib: config.memory_mib,
        vcpus: config.vcpus,
        strict: config.strict,
        timeout: args.timeout,
    };
    exit_status(guest.run(Machine::new(&kvm, blueprint)?)?).map(ExitCode::from)
}

fn exit_status(outcome: Outcome) -> Result<u8> {
    Ok(match outcome {
        Outcome::PoweredOff | Outcome::Rebooted | Outcome::Stopped => 0,
        Outcome::Exited(status) => status,
        Outcome::Panicked => bail!("the guest's kernel panicked; its console says why"),
        Outcome::Crashed => bail!(
            "the guest crashed with a triple fault; \
             try more --memory, or `--append earlyprintk=ttyS0` to see its last words"
        ),
        Outcome::TimedOut(limit) => {
            log::error!(
                "the guest was still running after --timeout {}",
                limit.as_secs_f64()
            );
            TIMED_OUT
        }
        Outcome::Signalled(signal) => KILLED_BY_SIGNAL + u8::try_from(signal)?,
    })
}

fn seconds(text: &str) -> Result<Duration> {
    const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
    (text.parse().ok())
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|limit| !limit.is_zero())
        .map(|limit| limit.min(TEN_YEARS))
        .context("expected a number of seconds above zero, such as 30 or 0.5")
}
