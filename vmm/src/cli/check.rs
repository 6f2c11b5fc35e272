//! `pmcvm check`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use vpmc::{Aspect, Features, Host, Mismatch, Rule, Verdict};

use super::describe;
use super::settings::Overrides;
use crate::config::{Config, key};
use crate::host::stored::{self, Description};

const FEATURE_COLUMN_WIDTH: usize = 36;

const EXAMPLES: &str = "\
Exit status: 0 if the VM can move, 1 if it cannot, 2 on an error.

Examples:
  pmcvm check local new.json --vm vm.vmx
  pmcvm check old.cpuid new.cpuid --only counters
  pmcvm check old.json new.json --set vpmc.model=intel";

/// Say whether a VM with counters can move from one host to another
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where the VM starts: a profile from `pmcvm host --json`, a CPUID dump, or `local`
    source: PathBuf,
    /// Where it is to go, in the same forms
    target: PathBuf,
    /// The VM's settings [default: counters on, and all else at its default]
    #[arg(long, value_name = "FILE.vmx")]
    vm: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Judge only one half
    #[arg(long, value_name = "HALF", ignore_case = true)]
    only: Option<Half>,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Half {
    Counters,
    Cpu,
}

#[derive(Serialize)]
struct Report {
    compatible: bool,
    source: Side,
    target: Side,
    /// `None` for a half that was not judged.
    counters: Option<Judgement>,
    cpu: Option<Judgement>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Side {
    name: String,
    cpu: String,
    microarchitecture: String,
}

#[derive(Serialize)]
struct Judgement {
    compatible: bool,
    mismatches: Vec<Reason>,
}

#[derive(Serialize)]
struct Reason {
    rule: Rule,
    subject: &'static str,
    source: String,
    target: String,
    remedy: Option<String>,
}

pub fn execute(args: &Args) -> Result<ExitCode> {
    let config = Config::new(&args.overrides.over(args.vm.as_ref())?)?;
    let only = args.only.map(|half| match half {
        Half::Counters => Aspect::Counters,
        Half::Cpu => Aspect::Cpu,
    });
    // A VM without counters needs none of their leaves.
    let needed = only.or(config.counters.is_none().then_some(Aspect::Cpu));
    let source = crate::host::describe(&args.source, needed)?;
    let target = crate::host::describe(&args.target, needed)?;
    let source_host = source.cpu().restricted_to(&config.affinity);
    let Verdict { counters, cpu, .. } = judge(&config, &source_host, target.cpu(), only)
        .with_context(|| format!("the VM cannot start on {}", args.source.display()))?;

    let mut notes = notes(&config, [(&args.source, &source), (&args.target, &target)]);
    let mut counters: Vec<_> = counters.into_iter().map(Reason::from).collect();
    if let Err(refusal) = config.refuse_evc() {
        counters.insert(0, Reason::evc());
        notes.insert(0, refusal.to_string());
    }
    let cpu = cpu.into_iter().map(Reason::from).collect();
    let judged = |aspect, mismatches: Vec<Reason>| {
        only.is_none_or(|only| only == aspect).then_some(Judgement {
            compatible: mismatches.is_empty(),
            mismatches,
        })
    };
    let (counters, cpu) = (judged(Aspect::Counters, counters), judged(Aspect::Cpu, cpu));
    let report = Report {
        compatible: counters.iter().chain(&cpu).all(|half| half.compatible),
        source: Side::new(&args.source, &source_host),
        target: Side::new(&args.target, target.cpu()),
        counters,
        cpu,
        notes,
    };
    if args.json {
        super::print_json(&report)?;
    } else {
        super::print(&report.text())?;
    }
    Ok(ExitCode::from(if report.compatible {
        0
    } else {
        super::NEGATIVE
    }))
}

fn judge(config: &Config, source: &Host, target: &Host, only: Option<Aspect>) -> Result<Verdict> {
    let settings = config
        .counters
        .as_ref()
        .filter(|_| only != Some(Aspect::Cpu));
    let mut baseline = config
        .baseline
        .as_deref()
        .map(stored::read_baseline)
        .transpose()?;
    if let (Some(baseline), Some(Aspect::Counters)) = (&mut baseline, only) {
        baseline.features = Features::default();
    }
    Ok(source.check_move(target, settings, baseline.as_ref())?)
}

fn notes(config: &Config, sides: [(&PathBuf, &Description); 2]) -> Vec<String> {
    let mut notes = Vec::new();
    if config.counters.is_none() {
        notes.push(
            "the VM has counters off (vpmc.enable), so they cannot stand in its way".to_owned(),
        );
    } else if sides
        .iter()
        .any(|(_, side)| matches!(side, Description::Dump(_)))
    {
        notes.push(
            "a CPUID dump cannot show counters that the host holds, so all are taken to be free"
                .to_owned(),
        );
    }
    let distinct = if sides[0].0 == sides[1].0 {
        &sides[..1]
    } else {
        &sides
    };
    for (name, side) in distinct {
        notes.extend(
            side.caveats()
                .iter()
                .map(|caveat| format!("{}: {caveat}", name.display())),
        );
    }
    notes
}

impl Side {
    fn new(name: &Path, host: &Host) -> Self {
        Self {
            name: name.display().to_string(),
            cpu: host.brand.clone(),
            microarchitecture: host.event_list(host.pmus.first().and_then(|pmu| pmu.core_type)),
        }
    }
}

impl From<Mismatch> for Reason {
    fn from(
        Mismatch {
            rule,
            subject,
            source,
            target,
            remedy,
            ..
        }: Mismatch,
    ) -> Self {
        Self {
            rule,
            subject,
            source,
            target,
            remedy: remedy.map(|remedy| remedy.to_string()),
        }
    }
}

impl Reason {
    fn evc() -> Self {
        Self {
            rule: Rule::Evc,
            subject: "EVC with counters",
            source: "on".to_owned(),
            target: "refused".to_owned(),
            remedy: Some("evcCompatibilityMode=FALSE".to_owned()),
        }
    }

    fn row(&self, subject: String) -> [String; 4] {
        let remedy = self.remedy.as_deref().unwrap_or("none");
        [
            subject,
            self.source.clone(),
            self.target.clone(),
            remedy.to_owned(),
        ]
    }
}

impl Report {
    fn text(&self) -> String {
        let word = |compatible| {
            if compatible {
                "compatible"
            } else {
                "incompatible"
            }
        };
        let side = |Side {
                        name,
                        cpu,
                        microarchitecture,
                    }: &Side| format!("{name}: {cpu} ({microarchitecture})");
        let half = |half: &Option<Judgement>| {
            half.as_ref()
                .map_or("not judged", |half| word(half.compatible))
                .to_owned()
        };
        let summary = [
            ("Source", side(&self.source)),
            ("Target", side(&self.target)),
            ("Counters", half(&self.counters)),
            ("CPU features", half(&self.cpu)),
            ("Verdict", word(self.compatible).to_owned()),
        ];
        let mut text = super::labelled(summary) + "\n";
        let rows = self.mismatch_rows();
        let mut notes = self.notes.clone();
        if rows
            .iter()
            .any(|[.., remedy]| remedy.starts_with(key::BASELINE))
        {
            let (source, target) = (&self.source.name, &self.target.name);
            notes.insert(
                0,
                format!("make the baseline with `pmcvm baseline {source} {target} --json > FILE`"),
            );
        }
        if !rows.is_empty() {
            let header = ["MISMATCH", "SOURCE", "TARGET", "RESTART THE VM WITH"].map(str::to_owned);
            text += &format!("\n{}\n", super::columns([header].into_iter().chain(rows)));
        }
        text + &describe::list("Notes", &notes)
    }

    /// A row for each mismatch of the counters, and one for all CPU features.
    fn mismatch_rows(&self) -> Vec<[String; 4]> {
        let counters = self.counters.iter().flat_map(|half| &half.mismatches);
        let mut rows: Vec<_> = counters
            .map(|reason| reason.row(reason.subject.to_owned()))
            .collect();
        if let Some(features @ [first, ..]) =
            self.cpu.as_ref().map(|half| half.mismatches.as_slice())
        {
            let words = ["CPU features:"]
                .into_iter()
                .chain(features.iter().map(|reason| reason.subject));
            rows.push(first.row(describe::wrap(words, FEATURE_COLUMN_WIDTH).replace('\n', "\n  ")));
        }
        rows
    }
}
