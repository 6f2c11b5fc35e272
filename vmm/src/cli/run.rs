//! `pmcvm run`

use std::process::ExitCode;

use anyhow::Result;

use super::launch;
use super::settings::SettingsArgs;
use crate::command;

const EXAMPLES: &str = "\
Examples:
  pmcvm run -- perf stat ./app
  pmcvm run --rw . -- perf record -g ./app && perf report
  pmcvm run vm.vmx
  pmcvm run --disk debian.qcow2 --firmware efi
  pmcvm run --kernel bzImage --initrd initrd.img
  pmcvm run vm.vmx --freeze-mode vcpu --cpus 2
  pmcvm run vm.vmx --set vpmc.model=intel --append quiet --timeout 60

Exit status: the command's own, or 0 when a guest with no command powers off, or reboots
without firmware; 123 if the VM stops before the command ends; 124 after --timeout; 125 if
the VM cannot start or the guest panics; 126, 127 and 128 + N as in a shell.";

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
    let settings = || args.settings.load();
    crate::launch::run(&args.launch.options(), &args.command, settings).and_then(launch::conclude)
}
