//! The command line, with one module for each verb.

mod baseline;
mod check;
mod config;
mod describe;
mod events;
mod exec;
mod generate;
mod host;
mod incoming;
mod launch;
mod migrate;
mod network;
mod profile;
mod profile_report;
mod report;
mod run;
mod selftest;
mod settings;
mod snapshot;
mod start;
mod stat;
mod target;
mod tax;
mod values;
mod vms;

use std::borrow::Cow;
use std::env;
use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind::UnknownArgument;
use clap::{Parser, Subcommand};
use comfy_table::{Table, presets};
use nix::sys::signal::{SigSet, Signal};
use serde::Serialize;

use crate::base::ExitReason;
use crate::base::text::printable;
use crate::monitor::Request;

/// Verbs that pass on a guest command's status, and so need a failure status that is out of its way.
const GUEST_STATUS_VERBS: [&str; 7] = ["run", "start", "exec", "wait", "restore", "receive", "tax"];
/// The command worked, and its answer is no.
const NEGATIVE: u8 = 1;
const FAILURE: u8 = 2;

const EXAMPLES: &str = "\
Examples:
  pmcvm run -- perf stat ./app                     Count a command in a guest
  pmcvm start dev && pmcvm exec dev -- ./app       Keep a VM for many commands
  pmcvm run --kernel bzImage --initrd initrd.img   Boot a guest with counters
  pmcvm tax -- ./app                               Show what virtualisation costs it
  pmcvm config vm.vmx                              Show the settings in effect
  pmcvm host                                       Show what this host can offer
  pmcvm check local other-host.json                Ask whether a VM can migrate there";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    Run(Box<run::Args>),
    Start(Box<start::Args>),
    Exec(exec::Args),
    Config(config::Args),
    Host(host::Args),
    Check(check::Args),
    Baseline(baseline::Args),
    /// List your running VMs
    List(vms::List),
    /// Halt a VM, with its clocks and counters
    Pause(vms::Named),
    /// Let a paused VM go on
    Resume(vms::Named),
    /// Attach to a VM's serial console; Ctrl-A d detaches
    Console(vms::Named),
    /// Ask a guest to power off, and wait until it has
    Shutdown(vms::Shutdown),
    /// Wait for a detached VM to end, and exit with its status
    Wait(vms::Named),
    /// End a VM at once, as if its power were cut
    Stop(vms::Named),
    Snapshot(snapshot::Args),
    Restore(incoming::Restore),
    Migrate(migrate::Args),
    Receive(incoming::Receive),
    Stat(Box<stat::Args>),
    Profile(Box<profile::Args>),
    Tax(Box<tax::Args>),
    Completions(generate::Completions),
    Manual(generate::Manual),
    Selftest(selftest::Args),
    Events(events::Args),
}

impl Verb {
    fn execute(self) -> Result<ExitCode> {
        match self {
            Self::Run(args) => run::execute(&args),
            Self::Start(args) => start::execute(&args),
            Self::Exec(args) => exec::execute(&args),
            Self::Console(args) => vms::console(&args),
            Self::Shutdown(args) => vms::shut_down(&args),
            Self::Wait(args) => vms::wait(&args),
            Self::Config(args) => config::execute(&args),
            Self::Selftest(args) => selftest::execute(&args),
            Self::Events(args) => events::execute(&args),
            Self::Host(args) => host::execute(&args),
            Self::Check(args) => check::execute(&args),
            Self::Baseline(args) => baseline::execute(&args),
            Self::List(args) => vms::list(&args),
            Self::Pause(args) => vms::tell(&args, &Request::Pause),
            Self::Resume(args) => vms::tell(&args, &Request::Resume),
            Self::Stop(args) => vms::stop(&args),
            Self::Snapshot(args) => snapshot::execute(&args),
            Self::Restore(args) => incoming::restore(&args),
            Self::Migrate(args) => migrate::execute(&args),
            Self::Receive(args) => incoming::receive(&args),
            Self::Stat(args) => stat::execute(&args),
            Self::Profile(args) => profile::execute(&args),
            Self::Tax(args) => tax::execute(&args),
            Self::Completions(args) => generate::completions(&args),
            Self::Manual(args) => generate::manual(&args),
        }
    }
}

/// Runs the verb on the command line and reports its failure, if any.
pub fn main() -> ExitCode {
    let failure = match env::args_os().nth(1) {
        Some(verb) if GUEST_STATUS_VERBS.iter().any(|name| verb == *name) => ExitReason::FAILED,
        _ => FAILURE,
    };
    let fail = |error: anyhow::Error| {
        log::error!("{error:#}");
        print_failure_as_json(&format!("{error:#}"));
        ExitCode::from(failure)
    };
    if let Err(error) = crate::base::sandbox::refuse_borrowed_identity() {
        return fail(error);
    }
    // A write past `ulimit -f` then fails like any other, and does not kill a VM.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    match Cli::try_parse() {
        Ok(cli) => cli.verb.execute().unwrap_or_else(fail),
        Err(usage) if usage.use_stderr() => {
            explain_usage(&usage);
            ExitCode::from(failure)
        }
        Err(help) => {
            let _ = help.print();
            ExitCode::SUCCESS
        }
    }
}

fn explain_usage(usage: &clap::Error) {
    let text = usage.to_string();
    let is_plain =
        |argument: OsString| matches!(printable(&argument.to_string_lossy()), Cow::Borrowed(_));
    let _ = match env::args_os().all(is_plain) {
        true => usage.print(),
        false => write!(std::io::stderr(), "{}", printable(&text)),
    };
    let verb = env::args_os().nth(1).unwrap_or_default();
    let lacks_dashes = env::args_os().all(|argument| argument != "--");
    let example = [("run", "run"), ("tax", "tax"), ("exec", "exec NAME")]
        .into_iter()
        .find(|it| verb == it.0);
    if let Some((_, verb)) = example.filter(|_| lacks_dashes && usage.kind() == UnknownArgument) {
        log::error!("a command and its arguments come after `--`, as in `pmcvm {verb} -- ls -l`");
    }
    let cause = text.split("\n\n").next().unwrap_or_default();
    print_failure_as_json(cause.trim_start_matches("error: ").trim());
}

/// For a program that asked for JSON, even on a command line that cannot be parsed.
fn print_failure_as_json(cause: &str) {
    if (env::args_os().take_while(|it| it != "--")).any(|it| it == "--json") {
        let _ = print(&serde_json::json!({ "error": cause }).to_string());
    }
}

/// Writes a report to standard output. A reader that leaves early, like `head`, is no failure.
fn print(report: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", printable(report.trim_end())) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}

fn print_json(report: &impl Serialize) -> Result<()> {
    print(&serde_json::to_string_pretty(report)?)
}

/// Aligns rows of cells, without borders.
fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn labelled(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    columns(
        rows.into_iter()
            .map(|(label, text)| [label.to_owned(), text]),
    )
}
