//! `pmcvm exec`

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use crate::{command, launch};

const EXAMPLES: &str = "\
Examples:
  pmcvm exec dev -- perf stat ./app
  pmcvm exec dev --user root -- perf trace ./app
  pmcvm exec dev

The exit status is as for `pmcvm run`.";

/// Run a command in a VM from `start`, with your environment and working directory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The VM, as `pmcvm list` names it
    name: String,
    /// Who runs the command; root gains nothing on the host [default: as for `start`]
    #[arg(long, value_name = "NAME", value_hint = clap::ValueHint::Username)]
    user: Option<String>,
    /// What to run [default: a shell]
    #[arg(last = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let reason = command::exec(&args.name, args.user.as_deref(), &args.command)?;
    launch::status_of(reason).map(ExitCode::from)
}
