//! `pmcvm profile`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vpmc::CounterPlan;

use super::profile_report::{as_json, as_table};
use super::target;
use super::values::{seconds, seconds_or_zero};
use crate::base::rlimits;
use crate::host::counters::HostCounters;
use crate::profiler::collector::Filter;
use crate::profiler::formats::{Caption, Output};
use crate::profiler::hypervisor;
use crate::profiler::linux::symbol_file::SymbolFile;
use crate::profiler::protocol::{EventCode, LARGEST_STACK, Sampling};
use crate::profiler::record::{self, Options};
use crate::profiler::recording::Grouping;
use crate::profiler::user::sources::Sources;
use crate::share::Reader;

const EXAMPLES: &str = "\
Examples:
  pmcvm profile web -t 10 -o web.svg
  pmcvm profile web --comm nginx --by thread --symfs ~/web-root
  pmcvm profile -o app.json.gz -- ./app
  pmcvm profile -e cache-misses -- ./app";

const CLOCK_NAMES: [&str; 3] = ["clock", "cpu-clock", "task-clock"];

/// Sample a guest's programs, its kernel and the hypervisor, with call stacks
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_args = target::name_or_command)]
pub struct Args {
    /// Sample at overflows of this event of the host's, which takes a counter that the guest leaves
    #[arg(short, long, value_name = "EVENT", default_value = "clock")]
    event: String,
    /// Samples for each second that a vCPU runs
    // A prime, so that it does not keep step with the guest's timer.
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = 997, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    frequency: u32,
    /// Stop after this many seconds [default: at Ctrl-C, or when the command or the VM ends]
    #[arg(short = 't', long, value_name = "S", value_parser = seconds)]
    duration: Option<Duration>,
    /// Wait this many seconds before the first sample
    #[arg(short = 'D', long, value_name = "S", value_parser = seconds_or_zero)]
    delay: Option<Duration>,
    /// Stop when the samples take this much memory, in K, M or G
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = size)]
    max_size: usize,
    /// Also write FILE.folded, a flame graph FILE.svg, FILE.json.gz for the Firefox Profiler, or FILE.pb.gz for pprof; may be repeated
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// Also sample halted vCPUs, which wakes them on the host
    #[arg(long)]
    idle: bool,
    /// Take the kernel's names from a System.map, a copy of /proc/kallsyms or an ELF file [default: from the guest's memory]
    #[arg(long, value_name = "FILE")]
    symbols: Option<PathBuf>,
    /// Look for the guest's programs, debug files and perf maps in this directory
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    symfs: Option<PathBuf>,
    /// Keep only the samples of these processes
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Keep only the samples of processes or threads with these names
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    comm: Vec<String>,
    /// What the table lists
    #[arg(
        long,
        value_name = "KIND",
        default_value = "function",
        ignore_case = true
    )]
    by: Grouping,
    /// Copy at most this much of a program's stack at each sample, up to 1M
    #[arg(long, value_name = "SIZE", default_value = "64K", value_parser = stack_size)]
    stack_size: usize,
    /// Do not trace VM exits, which makes each of them slower
    #[arg(long)]
    no_exit_reasons: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    vm: target::Args,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    ensure!(
        !args.idle || args.is_by_clock(),
        "--idle needs the clock, as no {} occur in a halted vCPU; leave out one of --idle and -e",
        args.event
    );
    let outputs = (args.output.iter().map(|path| Output::new(path))).collect::<Result<Vec<_>>>()?;
    let symbols = args.symbols.as_deref().map(SymbolFile::read).transpose()?;
    let symfs = (args.symfs.as_deref())
        .map(|it| {
            let open = || Reader::new("/".as_ref(), &std::path::absolute(it)?);
            open().with_context(|| {
                format!(
                    "--symfs {} must be a directory with the guest's files",
                    it.display()
                )
            })
        })
        .transpose()?;
    let mut config = args.vm.config()?;
    if let Some(config) = config.as_mut().filter(|_| !args.is_by_clock()) {
        HostCounters::prepare_sampling(&args.event, config)?;
    }
    args.vm.watch(config.as_ref(), |vm| {
        // Each of the guest's programs and libraries keeps one open.
        let _ = rlimits::allow_most_open_files();
        let mut sources = Sources::new(symfs);
        vm.about
            .shares
            .iter()
            .for_each(|it| sources.add_shares(it, vm.pid));
        let options = Options {
            sampling: Sampling {
                event: args.event_beside(vm.about.counters.as_ref())?,
                hertz: args.frequency,
                idle: args.idle,
                stack_bytes: args.stack_size,
                host_stacks: hypervisor::shows_symbols(),
                exits: hypervisor::exit_tracepoint().filter(|_| !args.no_exit_reasons),
            },
            delay: args.delay.unwrap_or_default(),
            duration: args.duration,
            most_bytes: args.max_size,
            symbols,
            sources,
            filter: Filter {
                pids: args.pid.clone(),
                names: args.comm.clone(),
            },
            wants_exit_reasons: !args.no_exit_reasons,
        };
        let (name, pid) = (vm.about.name.clone(), vm.pid);
        if args.duration.is_none() && !vm.runs_our_command() {
            log::info!("profiling {name} until Ctrl-C");
        }
        let (profile, result) = record::record(&vm, &options)?;
        vm.leave();

        for warning in &profile.warnings {
            log::warn!("{warning}");
        }
        let caption = Caption {
            title: format!("{name}, by {} at {} Hz", args.event, args.frequency),
            event: (!args.is_by_clock()).then(|| args.event.clone()),
            grouping: args.by,
            hertz: args.frequency,
            pid,
        };
        let written = Vec::from_iter(outputs.iter().map(|it| it.write(&profile, &caption)));
        match args.json {
            true => super::print_json(&as_json(&name, &args.event, &caption, &profile))?,
            false => super::print(&as_table(&caption, &profile))?,
        }
        written.into_iter().chain([result]).collect()
    })
}

impl Args {
    fn is_by_clock(&self) -> bool {
        CLOCK_NAMES
            .iter()
            .any(|name| name.eq_ignore_ascii_case(&self.event))
    }

    fn event_beside(&self, guest: Option<&CounterPlan>) -> Result<Option<EventCode>> {
        let event = || HostCounters::event_beside(&self.event, guest);
        (!self.is_by_clock()).then(event).transpose()
    }
}

fn stack_size(text: &str) -> Result<usize> {
    (size(text).ok().filter(|&bytes| bytes <= LARGEST_STACK))
        .context("expected a size with its unit, such as 8K, of at most 1M")
}

fn size(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let shift = match unit.trim().to_ascii_uppercase().as_str() {
        "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "" | "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        _ => None,
    };
    let bytes = || number.parse::<usize>().ok()?.checked_mul(1 << shift?);
    (bytes().filter(|&bytes| bytes > 0))
        .context("expected a size above zero, such as 500K, 64M or 1G")
}
