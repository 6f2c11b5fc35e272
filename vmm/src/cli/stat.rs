//! `pmcvm stat`

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use terminal_size::{Height, Width, terminal_size_of};
use vpmc::BackendKind;

use super::report::{
    Destination, Report, cells, count, figures, mib, mib_change, or_dash, percent,
};
use super::target;
use crate::host::pmus;
use crate::profiler::activity::{self, Activity, Paging, Vcpu};
use crate::profiler::host_events::HostCount;
use crate::profiler::linux::vmstat::GuestPaging;
use crate::profiler::protocol::About;
use crate::profiler::target::{Target, unless_gone};

const EXAMPLES: &str = "\
Examples:
  pmcvm stat web                          A live table, until Ctrl-C
  pmcvm stat web -I 100 --count 50 --json
  pmcvm stat web -e uncore_imc/cas_count_read/,context-switches
  pmcvm stat -o stat.txt -- ./app";

/// The rows of paging that the live table keeps, the host's and the guest's together.
const TIMELINE: usize = 8;
const TO_TOP_AND_CLEAR: &str = "\x1b[H\x1b[J";

/// Watch a VM's counters, exits and paging
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_args = target::name_or_command)]
pub struct Args {
    /// Report every this many milliseconds
    #[arg(short = 'I', long, value_name = "MS", default_value = "1000", value_parser = super::values::milliseconds)]
    interval: Duration,
    /// Stop after this many reports
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Also count these host events, as perf spells them; may be repeated
    #[arg(short, long, value_name = "EVENT,...")]
    event: Vec<String>,
    /// Print one line of JSON for each interval
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    vm: target::Args,
}

type Timeline = VecDeque<(f64, Paging, Option<GuestPaging>)>;

#[derive(Serialize)]
struct Interval<'a> {
    name: &'a str,
    /// At its end, since the watching began.
    time: f64,
    #[serde(flatten)]
    activity: Activity,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let (config, report) = (args.vm.config()?, args.destination.open()?);
    if config.is_some() {
        // Before a VM has booted in vain.
        pmus::events(&args.event, None)?;
    }
    args.vm.watch(config.as_ref(), |vm| {
        let ended = unless_gone(watch(args, &vm, report))?.is_none();
        if ended && !vm.runs_our_command() {
            log::info!("{} has ended, or moved away", vm.about.name);
        }
        vm.leave();
        Ok(())
    })
}

fn watch(args: &Args, vm: &Target, mut report: Report) -> Result<()> {
    let on_terminal = report.file.is_terminal();
    let is_live = on_terminal && !args.json && !vm.runs_our_command();
    let (mut timeline, mut reports) = (VecDeque::new(), 0);
    let events = pmus::events(&args.event, vm.about.counters.as_ref())?;
    activity::at_intervals(vm, args.interval, &events, |time, activity| {
        timeline.push_back((time, activity.paging, activity.guest_paging));
        let kept = match (is_live, activity.guest_paging) {
            (false, _) => 1,
            (true, None) => TIMELINE,
            (true, Some(_)) => TIMELINE / 2,
        };
        timeline.drain(..timeline.len().saturating_sub(kept));
        let mut text = match args.json {
            true => {
                serde_json::to_string(&Interval {
                    name: &vm.about.name,
                    time,
                    activity,
                })? + "\n"
            }
            false => tables(&vm.about, &activity, &timeline) + "\n\n",
        };
        if is_live {
            text = screenful(&text, terminal_size_of(&report.file));
        } else if on_terminal {
            // The command may have put the terminal in raw mode.
            text = text.replace('\n', "\r\n");
        }
        reports += 1;
        Ok(report.write(&text)? && Some(reports) != args.count)
    })
}

/// What does not fit is cut off, since a screen that scrolls cannot be redrawn.
fn screenful(text: &str, size: Option<(Width, Height)>) -> String {
    let (Width(width), Height(height)) = size.unwrap_or((Width(u16::MAX), Height(u16::MAX)));
    let (mut lines, room) = (
        Vec::from_iter(text.trim_end().lines()),
        usize::from(height.max(2)) - 1,
    );
    if lines.len() > room {
        lines.truncate(room - 1);
        lines.push("(more in a taller window, or with --json)");
    }
    let cut = |line: &str| {
        line.chars()
            .take(width.into())
            .chain(['\n'])
            .collect::<String>()
    };
    TO_TOP_AND_CLEAR.to_owned() + &String::from_iter(lines.into_iter().map(cut))
}

fn tables(about: &About, activity: &Activity, timeline: &Timeline) -> String {
    let Activity {
        seconds,
        state,
        vcpus,
        ..
    } = activity;
    let mode = (about.counters.as_ref()).map_or("no counters".into(), |plan| {
        format!("{} mode", plan.freeze_mode)
    });
    let title = format!(
        "{}: {state}, {mode}. Per second, over the last {seconds:.2} s:",
        about.name
    );
    let rate = |events: u64| short(events as f64 / seconds);

    let header = cells([
        "vCPU", "busy", "exits", "fault", "port", "mmio", "halt", "irq", "pmu", "other", "returns",
    ]);
    let exits = vcpus.iter().map(
        |Vcpu {
             vcpu,
             busy,
             exits: it,
             returns,
             ..
         }| {
            let kinds = [
                it.total,
                it.second_level_faults,
                it.port_io,
                it.mmio,
                it.halts,
                it.host_interrupts,
                it.counter_registers,
                it.other,
                returns.total,
            ];
            [vcpu.to_string(), format!("{:.0}%", 100.0 * busy)]
                .into_iter()
                .chain(kinds.map(rate))
                .collect()
        },
    );
    let exits = figures(1, [header].into_iter().chain(exits));

    let header = cells([
        "time",
        "2nd-level faults",
        "minor",
        "major",
        "resident",
        "change",
        "swapped",
    ]);
    let paging = timeline.iter().map(|(time, it, _)| {
        vec![
            format!("{time:.2} s"),
            count(it.second_level_faults),
            or_dash(it.minor_faults, count),
            or_dash(it.major_faults, count),
            or_dash(it.resident_bytes, mib),
            or_dash(it.resident_change_bytes, mib_change),
            or_dash(it.swapped_bytes, mib),
        ]
    });
    let paging = figures(0, [header].into_iter().chain(paging));

    let counters = match about.counters.as_ref().map(|plan| plan.backend) {
        None => String::new(),
        Some(backend) => counters(vcpus, backend, &rate) + "\n\n",
    };
    let (events, inside) = (host_events(&activity.host_events), guest_paging(timeline));
    format!("{title}\n\n{exits}\n\n{counters}{events}Paging, in each interval:\n{paging}{inside}")
}

fn host_events(counts: &[HostCount]) -> String {
    let rows = counts.iter().map(|it| {
        let unit = it
            .unit
            .as_ref()
            .map_or(String::new(), |it| format!(" {it}"));
        vec![
            it.event.clone(),
            it.socket
                .map_or("this VM".into(), |it| format!("all of socket {it}")),
            it.count.map_or("not counted".into(), |count| {
                short(count / it.seconds) + &unit
            }),
            match it.count.is_some() && it.counted_share < 1.0 {
                true => format!("estimated from {} of the time", percent(it.counted_share)),
                false => String::new(),
            },
        ]
    });
    match counts {
        [] => String::new(),
        _ => {
            figures(
                2,
                [cells(["host event", "of", "rate", ""])]
                    .into_iter()
                    .chain(rows),
            ) + "\n\n"
        }
    }
}

fn guest_paging(timeline: &Timeline) -> String {
    let header = cells([
        "time",
        "minor",
        "major",
        "in",
        "out",
        "swap in/out",
        "scanned",
        "free",
    ]);
    let rows = Vec::from_iter(timeline.iter().filter_map(|(time, _, it)| {
        it.map(|it| {
            vec![
                format!("{time:.2} s"),
                count(it.minor_faults),
                count(it.major_faults),
                mib(it.paged_in_bytes),
                mib(it.paged_out_bytes),
                format!(
                    "{}/{}",
                    count(it.swapped_in_pages),
                    count(it.swapped_out_pages)
                ),
                count(it.scanned_pages),
                mib(it.free_bytes),
            ]
        })
    }));
    match rows[..] {
        [] => String::new(),
        _ => format!(
            "\n\nThe guest's own paging:\n{}",
            figures(0, [header].into_iter().chain(rows))
        ),
    }
}

fn counters(vcpus: &[Vcpu], backend: BackendKind, rate: &dyn Fn(u64) -> String) -> String {
    let mut rows = vec![cells([
        "vCPU",
        "counter",
        "event",
        "state",
        "rate",
        "overflows",
        "lost",
    ])];
    for vcpu in vcpus {
        let first = rows.len();
        for it in &vcpu.counters {
            rows.push(cells([
                "",
                &it.counter,
                &it.event,
                it.state,
                &rate(it.count),
            ]));
        }
        if rows.len() == first {
            rows.push(cells(["", "none in use", "", "", ""]));
        }
        rows[first][0] = vcpu.vcpu.to_string();
        rows[first].extend([vcpu.overflow_interrupts, vcpu.lost_counts].map(
            |count| match backend {
                // KVM tells of neither.
                BackendKind::Kvm => "-".into(),
                _ => rate(count),
            },
        ));
    }
    let note = match vcpus.iter().any(|vcpu| vcpu.forgotten_settings > 0) {
        true => {
            "\nA counter has had too many settings to follow, or uses PEBS, so rates may be too low."
        }
        false => "",
    };
    figures(4, rows) + note
}

/// At most five characters, and never zero for something that happened.
fn short(rate: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|(size, _)| rate >= 0.9995 * size) {
        Some((size, unit)) => {
            let scaled = rate / size;
            let decimals = usize::from(scaled < 99.95) + usize::from(scaled < 9.995);
            format!("{scaled:.decimals$}{unit}")
        }
        None if rate > 0.0 && rate < 0.5 => "<1".into(),
        None => format!("{rate:.0}"),
    }
}
