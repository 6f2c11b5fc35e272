//! `pmcvm selftest`

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use vpmc::FreezeMode;

use super::describe;
use super::settings::Overrides;
use crate::selftest::{self, BackendCost, Outcome, Report, Skipped};

const EXAMPLES: &str = "\
Examples:
  pmcvm selftest
  pmcvm selftest --json > report.json     For a bug report
  pmcvm selftest --scenarios 200          A longer test
  pmcvm selftest --set vpmc.backend=kvm   Test KVM's own PMU instead

Exit status: 0 if every check passed, 1 if any failed, 2 if the test could not run.";

/// Check this host's counters from inside a built-in guest, in each freeze mode
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    overrides: Overrides,
    /// Run this many generated scenarios for each mode and vendor
    #[arg(long, value_name = "N", default_value_t = 4)]
    scenarios: u32,
    /// Print every check and scenario, and the host's profile and settings
    #[arg(long)]
    json: bool,
    /// Save the built-in guest, to run scripts of your own with `pmcvm run --kernel FILE`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "assignments"])]
    save_guest: Option<PathBuf>,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    if let Some(path) = &args.save_guest {
        std::fs::File::create_new(path)
            .and_then(|mut file| std::io::Write::write_all(&mut file, selftest::GUEST))
            .with_context(|| format!("cannot create {}", path.display()))?;
        return Ok(ExitCode::SUCCESS);
    }
    let report = selftest::test_host(args.overrides.over(None)?, args.scenarios.into())?;
    if args.json {
        super::print_json(&report)?;
    } else {
        super::print(&text(&report))?;
    }
    Ok(ExitCode::from(if report.passed {
        0
    } else {
        super::NEGATIVE
    }))
}

fn text(report: &Report) -> String {
    let heading = [
        "Registers",
        "Mode",
        "Checks",
        "RDMSR",
        "WRMSR",
        "RDPMC",
        "Ring-3 RDPMC",
    ];
    let rows = report.runs.iter().map(|run| {
        let passed = run.checks.iter().filter(|check| check.passed).count();
        let [rdmsr, wrmsr, rdpmc, user_rdpmc] =
            run.cost.as_ref().map_or_else(Default::default, |cost| {
                [
                    cost.rdmsr_ns,
                    cost.wrmsr_ns,
                    cost.rdpmc_ns,
                    cost.user_rdpmc_ns,
                ]
                .map(|nanos| format!("{nanos} ns"))
            });
        let checks = format!("{passed} of {} passed", run.checks.len());
        [
            run.plan.identity.vendor.to_string(),
            run.mode.to_string(),
            checks,
            rdmsr,
            wrmsr,
            rdpmc,
            user_rdpmc,
        ]
    });
    let mut text = super::columns(std::iter::once(heading.map(String::from)).chain(rows)) + "\n\n";
    text += &backends(&report.backends);

    for Skipped { mode, reason } in &report.skipped {
        let _ = writeln!(text, "Skipped {mode} mode: {reason}.");
    }
    for what in &report.unchecked {
        let _ = writeln!(text, "Not checked: {what}.");
    }
    let in_guest_mode = report.runs.iter().find(|run| run.mode == FreezeMode::Guest);
    let measure = || in_guest_mode?.cost.as_ref()?.aftermath;
    let side_effects = (report.host.side_effects).map(|it| describe::side_effects(it, measure));
    if let Some(notes) = side_effects.filter(|notes| !notes.is_empty()) {
        let _ = writeln!(text, "{}", notes.trim_start());
    }
    for run in &report.runs {
        for check in run.checks.iter().filter(|check| !check.passed) {
            let measured = check
                .measured
                .map_or(String::new(), |value| format!(", measured {value}"));
            let (vendor, mode) = (run.plan.identity.vendor, run.mode);
            let _ = writeln!(
                text,
                "FAILED ({vendor}, {mode}): {}: expected {}{measured}",
                check.name, check.expected
            );
        }
    }
    text + match report.passed {
        true => "Every check passed.",
        false => "Do not trust counts from this host. For a bug report, add --json.",
    }
}

fn backends(costs: &[BackendCost]) -> String {
    let mut rows = vec![["Backend", "Access", "Sample"].map(String::from)];
    let mut notes = String::new();
    for BackendCost { backend, outcome } in costs {
        match outcome {
            Outcome::Measured {
                access_ns,
                sample_ns,
            } => rows.push([
                backend.to_string(),
                format!("{access_ns} ns"),
                format!("{sample_ns} ns"),
            ]),
            Outcome::Unavailable { unavailable } => {
                let _ = writeln!(notes, "Not measured: the {backend} backend: {unavailable}.");
            }
        }
    }
    super::columns(rows) + "\n\n" + &notes
}
