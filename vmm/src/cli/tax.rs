//! `pmcvm tax`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use super::report::{
    Destination, Report, cells, count, figures, mib, mib_change, or_dash, percent,
};
use super::target;
use crate::base::Pinned;
use crate::host::counters::HostCounters;
use crate::profiler::protocol::Method;
use crate::profiler::target::unless_gone;
use crate::profiler::tax::{self, Both, Tax};

const EXAMPLES: &str = "\
Examples:
  pmcvm tax -- ./app
  pmcvm tax web -t 10
  pmcvm tax --cpus 4 --json -o tax.json -- make -j4

The host's counters do the measuring, so a command's guest is offered none.
The exit status is that of `pmcvm run`.";

/// Show how much of a command's cost, or of a running VM's, goes to virtualisation
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_args = target::name_or_command)]
pub struct Args {
    /// Stop after this many seconds [default: at Ctrl-C, or when the command ends]
    #[arg(short = 't', long, value_name = "S", value_parser = super::values::seconds)]
    duration: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    vm: target::Args,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let Some(mut config) = args.vm.config()? else {
        return of_running_vm(args);
    };
    config.counters = None;
    let host =
        HostCounters::survey(|pmu| config.affinity.iter().any(|cpu| pmu.cpus.contains(cpu)))?;
    let (events, mut report) = (host.accounting(0)?, args.destination.open()?);
    let _pinned = Pinned::to(&host.keep_in_sight(&mut config)?)?;

    let status = args.vm.run(&config, |vm| {
        let tax = unless_gone(tax::measure(&vm, events, args.duration))?;
        vm.leave();
        match tax {
            Some(tax) => write(args, &tax, &mut report)?,
            None => log::warn!("there is no report, because the VM ended before its command"),
        }
        Ok(())
    })?;
    Ok(status.into())
}

fn of_running_vm(args: &Args) -> Result<ExitCode> {
    let mut report = args.destination.open()?;
    args.vm.watch(None, |vm| {
        let host = HostCounters::beside(vm.about.counters.as_ref())?;
        let events = host.accounting(tax::counters_in_use(&vm)?)?;
        if args.duration.is_none() {
            log::info!("measuring {} until Ctrl-C", vm.about.name);
        }
        let tax = unless_gone(tax::measure(&vm, events, args.duration))?;
        let tax = tax.context(
            "there is no report, because the VM has ended or moved away; give a shorter -t",
        )?;
        write(args, &tax, &mut report)
    })
}

fn write(args: &Args, tax: &Tax, report: &mut Report) -> Result<()> {
    let text = match args.json {
        true => serde_json::to_string_pretty(tax)? + "\n",
        false => table(tax),
    };
    report.write(&text).map(drop)
}

fn table(tax: &Tax) -> String {
    let row = |label: &str, counts: Both<Option<u64>>| {
        let pairs = [
            (counts.instructions, tax.total.instructions),
            (counts.cycles, tax.total.cycles),
        ];
        let figures = pairs.into_iter().flat_map(|(part, whole)| {
            [
                or_dash(part, count),
                or_dash(part, |part| percent(part as f64 / whole.max(1) as f64)),
            ]
        });
        Vec::from_iter([label.to_owned()].into_iter().chain(figures))
    };
    let known = |label, it: Both<u64>| {
        row(
            label,
            Both {
                instructions: Some(it.instructions),
                cycles: Some(it.cycles),
            },
        )
    };
    let is_short = [tax.method.instructions, tax.method.cycles].contains(&Method::HostAroundRun);
    let mut rows = vec![
        cells(["", "instructions", "", "cycles", ""]),
        row("guest user", tax.guest_user),
        row("guest kernel", tax.guest_kernel),
    ];
    rows.extend(is_short.then(|| known("guest, in all", tax.guest)));
    rows.extend([
        known("host kernel", tax.host_kernel),
        known("VMM", tax.vmm),
        known("total", tax.total),
    ]);

    let Tax {
        exits,
        paging,
        instructions_per_cycle: modes,
        ..
    } = tax;
    let mut kinds = [
        (exits.second_level_faults, "second-level faults"),
        (exits.port_io, "port I/O"),
        (exits.mmio, "MMIO"),
        (exits.halts, "halts"),
        (exits.host_interrupts, "host interrupts"),
        (exits.other, "CPUID, MSRs and others"),
    ];
    kinds.sort_by(|a, b| b.cmp(a));
    let kinds = kinds.iter().filter(|(exits, _)| *exits > 0);
    let kinds = kinds.map(|(exits, kind)| format!("\n  {} {kind}", count(*exits)));
    let details = super::labelled([
        (
            "virtualisation",
            format!(
                "{} of cycles, {} of instructions",
                percent(tax.virtualisation_share.cycles),
                percent(tax.virtualisation_share.instructions)
            ),
        ),
        (
            "  on device threads",
            format!(
                "{} of cycles",
                percent(tax.device_threads.cycles as f64 / tax.total.cycles.max(1) as f64)
            ),
        ),
        (
            "instructions per cycle",
            format!(
                "guest {:.2}, hybrid {:.2}, vcpu {:.2}",
                modes.guest, modes.hybrid, modes.vcpu
            ),
        ),
        ("exits", count(exits.total) + &String::from_iter(kinds)),
        ("returns to user space", count(tax.returns)),
        (
            "host page faults",
            format!(
                "{} minor, {} major",
                or_dash(paging.minor_faults, count),
                or_dash(paging.major_faults, count)
            ),
        ),
        (
            "guest memory",
            format!(
                "{} resident ({}), {} swapped",
                or_dash(paging.resident_bytes, mib),
                or_dash(paging.resident_change_bytes, mib_change),
                or_dash(paging.swapped_bytes, mib)
            ),
        ),
        ("elapsed", format!("{:.3} s", tax.seconds)),
    ]);
    let note = match is_short {
        true => {
            "\nThis host has fewer than six free counters. In a column with dashes, the VMM's own\n\
                 system calls count as the VMM. `pmcvm host` says what holds the others.\n"
        }
        false => "",
    };
    format!("{}\n\n{details}\n{note}", figures(1, rows))
}
