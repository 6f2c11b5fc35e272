//! `pmcvm start`

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Arg;

use super::launch;
use super::settings::SettingsArgs;
use crate::command;
use crate::launch::Options;

const EXAMPLES: &str = "\
Examples:
  pmcvm start dev --publish 8080:80 --rw .
  pmcvm exec dev -- ./server &
  pmcvm exec dev -- perf stat -a sleep 10
  pmcvm shutdown dev

To boot a disk's own system in the background, use `pmcvm run --detach`.";

/// Boot a VM on the host's files in the background, ready for `exec`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_args = hide_what_is_implied)]
pub struct Args {
    /// The VM's name
    #[arg(value_name = "NAME")]
    vm: String,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    launch: launch::Args,
    #[command(flatten)]
    command: command::Args,
}

fn hide_what_is_implied(arg: Arg) -> Arg {
    let is_implied = ["command", "name", "detach"].contains(&arg.get_id().as_str());
    arg.hide(is_implied)
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let name = &args.vm;
    ensure!(
        args.command.command.is_empty(),
        "`start` takes no command; run it afterwards with `pmcvm exec {name} -- COMMAND`"
    );
    ensure!(
        args.settings
            .name
            .as_ref()
            .is_none_or(|other| other == name),
        "the VM is named {name}; leave out --name"
    );
    ensure!(
        !name.to_ascii_lowercase().ends_with(".vmx"),
        "the VM's name comes before its file, as in `pmcvm start dev {name}`. To boot the file's \
         own disk, give `pmcvm run --detach {name}`"
    );
    let options = Options {
        detach: true,
        ..args.launch.options()
    };
    let request = command::Args {
        only_serves: true,
        ..args.command.clone()
    };
    let settings = || {
        let mut config = args.settings.load()?;
        config.name = Some(name.clone());
        Ok(config)
    };
    crate::launch::run(&options, &request, settings).and_then(launch::conclude)
}
