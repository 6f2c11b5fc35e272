//! `pmcvm run`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::settings::SettingsArgs;
use crate::boot::{Image, Kernel};
use crate::machine::{Blueprint, Machine, Outcome};
use crate::{console, host, kvm};

const TIMED_OUT: u8 = 124;
const KILLED_BY_SIGNAL: u8 = 128;

const EXAMPLES: &str = "\
Examples:
  pmcvm run --kernel bzImage --initrd initrd.img
  pmcvm run vm.vmx --freeze-mode vcpu --cpus 2
  pmcvm run vm.vmx --set vpmc.model=intel --append quiet --timeout 60

Exit status: 0 when the guest powers off or reboots, 124 after --timeout, 125 if the VM
cannot start or the guest panics, and 128 + N after signal N.";

/// Boot a guest with performance counters
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    settings: SettingsArgs,
    /// Stop the VM after this many seconds
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let config = args.settings.load()?;
    config.refuse_evc()?;
    let path = (config.kernel.as_ref())
        .context("there is no kernel to boot; give --kernel or boot.kernel")?;
    let kernel = Kernel::new(Image::open("kernel", path)?)?;
    let initrd = (config.initrd.as_ref())
        .map(|path| Image::open("initrd", path))
        .transpose()?;
    ensure!(
        initrd.is_some() || kernel.is_multiboot(),
        "the guest has no files to run; give --initrd or boot.initrd"
    );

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
    let mut machine = Machine::new(&kvm, blueprint)?;
    let port = machine.add_serial_port(console::Output::new()?)?;
    machine.load(kernel, initrd, &config.boot_args)?;
    machine.subscribe(console::Input::new(port, machine.ending().clone())?);
    exit_status(machine.run()?).map(ExitCode::from)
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
