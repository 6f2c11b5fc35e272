//! The VM that `stat`, `profile` or `tax` watches: a running one, or a new one for a command.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Arg;

use super::settings::SettingsArgs;
use crate::command;
use crate::config::Config;
use crate::launch::{self, Options};
use crate::profiler::target::Target;

const HEADING: &str = "Running a command";

/// A guest for `-- COMMAND`, as `run` describes it.
#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = HEADING)]
pub struct Args {
    #[command(flatten)]
    settings: SettingsArgs,
    /// Stop the VM after this many seconds, or a time such as 5m
    #[arg(long, value_name = "S", value_parser = super::values::seconds)]
    timeout: Option<Duration>,
    /// Leave the VM's process without its system-call filter
    #[arg(long)]
    no_seccomp: bool,
    #[command(flatten)]
    command: command::Args,
}

/// Lets a running VM's name stand in place of a command.
pub fn name_or_command(arg: Arg) -> Arg {
    match arg.get_id().as_str() {
        "file" => (arg
            .value_name("NAME")
            .help_heading(None)
            .required_unless_present("command"))
        .help("The VM, as `pmcvm list` names it; or with a command, a .vmx file for its guest"),
        "command" => arg.help_heading(None).help(
            "What to run in a new guest on the host's files, and watch from its start to its end",
        ),
        _ if arg.get_help_heading() == Some(HEADING) => arg.requires("command"),
        _ => arg,
    }
}

impl Args {
    /// `None` when a running VM is named instead.
    pub fn config(&self) -> Result<Option<Config>> {
        (!self.command.command.is_empty())
            .then(|| self.settings.load())
            .transpose()
    }

    /// For `stat` and `profile`, whose status does not pass the command's on.
    pub fn watch(
        &self,
        config: Option<&Config>,
        watch: impl FnOnce(Target) -> Result<()>,
    ) -> Result<ExitCode> {
        let Some(config) = config else {
            let name = self
                .settings
                .file()
                .context("give a VM's name, or `-- COMMAND`")?;
            return watch(launch::attach(&name.to_string_lossy())?).map(|()| ExitCode::SUCCESS);
        };
        let status = self.run(config, watch)?;
        if status != 0 {
            // Not an error of ours, which with --json would add to the report.
            log::error!("the command ended with status {status}");
            return Ok(ExitCode::from(super::FAILURE));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Returns the status that `run` would have.
    pub fn run(&self, config: &Config, watch: impl FnOnce(Target) -> Result<()>) -> Result<u8> {
        let options = Options {
            timeout: self.timeout,
            detach: false,
            log: None,
            confined: !self.no_seccomp,
        };
        launch::run_profiled(&options, config, &self.command, watch)
    }
}
