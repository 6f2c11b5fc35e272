//! `pmcvm completions` and `pmcvm manual`, which are made from the command line's own definition.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;

/// Print a shell's completion script
#[derive(Args)]
#[command(after_help = "\
Example:
  pmcvm completions bash > ~/.local/share/bash-completion/completions/pmcvm")]
pub struct Completions {
    shell: Shell,
}

/// Write the manual pages, one for each command
#[derive(Args)]
#[command(after_help = "\
Example:
  pmcvm manual ~/.local/share/man/man1")]
pub struct Manual {
    /// Where to put them; created if need be
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn completions(args: &Completions) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "pmcvm", &mut script);
    super::print(str::from_utf8(&script)?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn manual(Manual { directory }: &Manual) -> Result<ExitCode> {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory))
        .with_context(|| format!("cannot write the manual pages to {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
