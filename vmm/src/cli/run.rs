//! `pmcvm run`

use std::process::ExitCode;

use anyhow::Result;

use super::launch::{self, Launched};
use super::settings::SettingsArgs;
use crate::control::{Claim, Directory, Server};
use crate::guest::Guest;
use crate::machine::{Blueprint, Machine, Outcome};
use crate::moves::{DiskEntry, Manifest, Vm};
use crate::{command, host, kvm};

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
    #[command(flatten)]
    launch: launch::Args,
    #[command(flatten)]
    command: command::Args,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    args.launch.launch(false, |launched| run(args, launched))
}

fn run(args: &Args, launched: Launched) -> Result<Outcome> {
    let config = args.settings.load()?;
    config.refuse_evc()?;
    let name = (config.name.clone()).unwrap_or_else(|| format!("vm{}", std::process::id()));
    let guest = Guest::prepare(&config, &args.command)?;

    let kvm = kvm::open()?;
    let plan = host::plan_for(&config)?;
    let blueprint = Blueprint {
        host_cpus: host::cpus_for(&config, &plan)?,
        plan: plan.clone(),
        memory_mib: config.memory_mib,
        vcpus: config.vcpus,
        strict: config.strict,
        timeout: args.launch.timeout,
    };
    let mut machine = Machine::new(&kvm, blueprint)?;

    let directory = match Directory::open() {
        Ok(directory) => directory,
        Err(error) => {
            log::warn!("`pmcvm list` and its kin cannot reach this VM: {error:#}");
            return guest.run(machine);
        }
    };
    let listener = directory.claim(&name, None)?;
    let _claim = Claim {
        directory,
        name: name.clone(),
    };
    let (disks, on_host_files) = (guest.disks.clone(), guest.is_on_host_files());
    let manifest = Manifest {
        name: name.clone(),
        memory_mib: config.memory_mib,
        vcpus: config.vcpus,
        strict: config.strict,
        test_bench: guest.is_multiboot(),
        disks: (disks.iter().map(|disk| DiskEntry::of(disk))).collect::<Result<_>>()?,
        plan,
        processor: machine.processor()?,
    };
    machine.on_start(move |remote| {
        let vm = Vm::new(remote, manifest, disks, on_host_files);
        Server::new(vm, launched.log.clone()).listen(listener)?;
        launched.report_start(&name);
        Ok(())
    });
    guest.run(machine)
}
