//! `pmcvm list`, `pause`, `resume`, `stop`, `shutdown`, `wait` and `console`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::base::ExitReason;
use crate::monitor::{self, Client, Request, Status};

#[derive(clap::Args)]
pub struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Named {
    /// The VM, as `pmcvm list` names it
    name: String,
}

#[derive(clap::Args)]
pub struct Shutdown {
    #[command(flatten)]
    vm: Named,
    /// Give up after this many seconds, or a time such as 5m, and leave the VM running
    #[arg(long, value_name = "S", default_value = "120", value_parser = super::values::seconds)]
    timeout: Duration,
}

pub fn list(args: &List) -> Result<ExitCode> {
    let vms = monitor::list()?;
    if args.json {
        super::print_json(&serde_json::json!({ "vms": vms }))?;
    } else {
        let header = ["NAME", "STATE", "PID", "VCPUS", "MEMORY", "COUNTERS", "LOG"];
        let rows = vms.into_iter().map(row);
        super::print(&super::columns(
            [header.map(String::from)].into_iter().chain(rows),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn row(vm: Status) -> [String; 7] {
    [
        vm.name,
        vm.state.to_string(),
        vm.pid.to_string(),
        vm.vcpus.to_string(),
        format!("{} MiB", vm.memory_mib),
        (vm.freeze_mode).map_or("off".into(), |mode| mode.to_string()),
        (vm.log).unwrap_or("-".into()),
    ]
}

/// Returns once it has been done.
pub fn tell(args: &Named, request: &Request) -> Result<ExitCode> {
    Client::connect(&args.name)?.tell(request)?;
    Ok(ExitCode::SUCCESS)
}

pub fn stop(args: &Named) -> Result<ExitCode> {
    Client::stop(&args.name).map(|()| ExitCode::SUCCESS)
}

pub fn shut_down(args: &Shutdown) -> Result<ExitCode> {
    monitor::shut_down(&args.vm.name, args.timeout).map(|()| ExitCode::SUCCESS)
}

pub fn wait(args: &Named) -> Result<ExitCode> {
    let outcome = monitor::wait(&args.name)?;
    if let Some(failure) = outcome.failure {
        log::error!("{}: {failure}", args.name);
    }
    Ok(outcome.status.into())
}

pub fn console(args: &Named) -> Result<ExitCode> {
    let signal = monitor::attach_console(&args.name)?;
    let reason = signal.map_or(ExitReason::Stopped, |it| ExitReason::Signalled(it as i32));
    crate::launch::status_of(reason).map(ExitCode::from)
}
