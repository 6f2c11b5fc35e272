//! `pmcvm host`

use std::process::ExitCode;

use anyhow::Result;
use vpmc::{Settings, Vendor};

use super::describe;
use crate::base::Format;
use crate::boot::kernel::KernelFile;
use crate::boot::kernel::initramfs::Drivers;
use crate::host::{Depth, Local, Profile};
use crate::selftest::measure_flush;

const EXAMPLES: &str = "\
Examples:
  pmcvm host
  pmcvm host --json > $(hostname).json   Save the profile, for check and baseline";

/// Show what this host can offer a guest, and how to fix what is missing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print the host's profile
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let profile = Profile::survey(&Local, Depth::Counters)?;
    if args.json {
        super::print_json(&profile.framed())?;
    } else {
        super::print(&report(&profile))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn report(profile: &Profile) -> String {
    let Profile { cpu, kvm, perf, .. } = profile;
    let mut rows = vec![
        ("KVM", kvm.to_string()),
        ("CPU", format!("{} ({})", cpu.brand, cpu.identity)),
    ];
    for pmu in &cpu.pmus {
        let counted = |general: u8, fixed: usize| match cpu.identity.vendor {
            Vendor::Intel => format!("{general} general, {fixed} fixed"),
            _ => format!("{general} general"),
        };
        let mut microarchitecture = cpu.event_list(pmu.core_type);
        if !pmu.cpus.is_empty() {
            microarchitecture += &format!(", on CPUs {}", crate::config::spell_cpu_list(&pmu.cpus));
        }
        rows.push(("Microarchitecture", microarchitecture));
        if pmu.general == 0 {
            rows.push(("Counters", "none".to_owned()));
            continue;
        }
        let present = counted(pmu.general, pmu.fixed.into());
        let free_fixed = pmu
            .free_fixed
            .into_iter()
            .chain([pmu.free_slots])
            .filter(|&it| it)
            .count();
        rows.push((
            "Counters",
            format!("{present}, {} bits, version {}", pmu.width, pmu.version),
        ));
        rows.push(("Free", counted(pmu.free_general, free_fixed)));
    }
    rows.extend(kvm.pmu.map(|it| ("KVM's own PMU", it.describe(cpu))));
    rows.push(("Perf permission", perf.to_string()));
    let mut problems = profile.problems();
    match cpu.plan(Some(&Settings::default())) {
        Ok(plan) => rows.extend(describe::plan(&plan)),
        Err(error) => problems.push(error.to_string()),
    }
    let kernel = KernelFile::find(None).and_then(|it| Drivers::find(&it, None)?.for_command(false));
    problems.extend(kernel.err().map(|error| format!("{error:#}")));
    let table = super::labelled(rows);
    let measure = || measure_flush(profile);
    let side_effects = (profile.side_effects).map(|it| describe::side_effects(it, measure));
    format!(
        "{table}\n{}{}{}",
        describe::list("To fix", &problems),
        describe::hidden_model(cpu, &Settings::default()),
        side_effects.unwrap_or_default()
    )
}
