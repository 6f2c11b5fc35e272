//! Judges whether a VM can migrate from one host to another.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use vpmc::{Aspect, BackendKind, EventCodes, Features, Host, Mismatch, Remedy, Rule, Verdict};

use super::kvm_pmu::KvmPmu;
use super::stored::{self, Description};
use crate::config::Config;
use crate::migration::Manifest;
use crate::migration::snapshot::Snapshot;
use crate::monitor::Client;

pub struct Question<'a> {
    /// As the command line names them.
    pub source: &'a Path,
    pub target: &'a Path,
    pub only: Option<Aspect>,
}

#[derive(Serialize)]
pub struct Report {
    pub compatible: bool,
    pub source: Side,
    pub target: Side,
    /// `None` for a half that was not judged.
    pub counters: Option<Judgement>,
    pub cpu: Option<Judgement>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Side {
    pub name: String,
    pub cpu: String,
    pub microarchitecture: String,
}

#[derive(Serialize)]
pub struct Judgement {
    pub compatible: bool,
    pub mismatches: Vec<Reason>,
}

#[derive(Serialize)]
pub struct Reason {
    pub rule: Rule,
    pub subject: &'static str,
    pub source: String,
    pub target: String,
    pub remedy: Option<String>,
    #[serde(skip)]
    pub needs_baseline: bool,
}

/// The VM that a source names, if it is a running one or a snapshot.
pub fn started_vm(source: &Path) -> Result<Option<Manifest>> {
    if let Some(name) = source.to_str().and_then(|text| text.strip_prefix("vm:")) {
        return Client::connect(name)?.manifest().map(Some);
    }
    let is_snapshot = source.is_dir() && source.as_os_str() != "local";
    (is_snapshot.then(|| Ok(Snapshot::read(source)?.manifest))).transpose()
}

/// A VM that has booted keeps its plan, so no settings apply.
pub fn of_started_vm(question: &Question, manifest: &Manifest) -> Result<Report> {
    let only = question.only;
    let counters = manifest.plan.counters.as_ref();
    let needed = only.or(counters.is_none().then_some(Aspect::Cpu));
    let target = super::describe(question.target, needed)?;
    let mut notes = notes(counters.is_some(), &[(question.target, &target)]);
    notes.push(
        "the TSC's frequency, the width of addresses and the disks are judged only by the target \
         itself, as in `pmcvm migrate --dry-run`"
            .to_owned(),
    );
    let source = Side {
        name: question.source.display().to_string(),
        cpu: manifest.processor.cpuid.brand(),
        microarchitecture: match counters.map(|counters| &counters.codes) {
            Some(EventCodes::Native(list)) => list.clone(),
            Some(_) => "portable events".to_owned(),
            None => "no counters".to_owned(),
        },
    };
    let verdict = target.cpu().check(&manifest.plan);
    let sides = [source, Side::new(question.target, target.cpu())];
    let kvm = Reason::kvm(&target, needed, counters.map(|it| it.backend));
    Ok(Report::new(
        sides,
        Vec::from_iter(kvm),
        verdict,
        notes,
        only,
    ))
}

pub fn of_planned_vm(question: &Question, config: &Config) -> Result<Report> {
    let only = question.only;
    // A VM without counters needs none of their leaves.
    let needed = only.or(config.counters.is_none().then_some(Aspect::Cpu));
    let source = super::describe(question.source, needed)?;
    let target = super::describe(question.target, needed)?;
    let source_host = source.cpu().restricted_to(&config.affinity);
    let verdict = judge(config, &source_host, target.cpu(), only)
        .with_context(|| format!("the VM cannot start on {}", question.source.display()))?;

    let mut hosts = vec![(question.source, &source), (question.target, &target)];
    hosts.dedup_by_key(|(name, _)| *name);
    let mut notes = notes(config.counters.is_some(), &hosts);
    let evc = config.refuse_evc().err().map(|refusal| {
        notes.insert(0, refusal.to_string());
        Reason::evc()
    });
    let sides = [
        Side::new(question.source, &source_host),
        Side::new(question.target, target.cpu()),
    ];
    let backend = config.counters.as_ref().map(|it| it.backend);
    let ours = evc.into_iter().chain(Reason::kvm(&target, needed, backend));
    Ok(Report::new(sides, ours.collect(), verdict, notes, only))
}

fn judge(config: &Config, source: &Host, target: &Host, only: Option<Aspect>) -> Result<Verdict> {
    let settings = match only {
        Some(Aspect::Cpu) => None,
        _ => super::settings_on(source, config)?,
    };
    let mut baseline = config
        .baseline
        .as_deref()
        .map(stored::read_baseline)
        .transpose()?;
    if let (Some(baseline), Some(Aspect::Counters)) = (&mut baseline, only) {
        baseline.features = Features::default();
    }
    Ok(source.check_move(target, settings.as_ref(), baseline.as_ref())?)
}

fn notes(has_counters: bool, sides: &[(&Path, &Description)]) -> Vec<String> {
    let mut notes = Vec::new();
    if !has_counters {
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
    for (name, side) in sides {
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
            needs_baseline: matches!(remedy, Some(Remedy::Baseline | Remedy::BaselineAndItsModel)),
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
            needs_baseline: false,
        }
    }

    /// The notes have its remedy, which is not a setting of the VM.
    fn kvm(
        target: &Description,
        needed: Option<Aspect>,
        backend: Option<BackendKind>,
    ) -> Option<Self> {
        let Description::Profile(profile) = target else {
            return None;
        };
        let has_counters = needed != Some(Aspect::Cpu);
        let lacks_pmu = has_counters
            && (backend, profile.kvm.pmu) == (Some(BackendKind::Kvm), Some(KvmPmu::Off));
        let (subject, target, remedy) = match target.kvm_obstacle(has_counters) {
            Some(_) => ("KVM", profile.kvm.to_string(), None),
            None if lacks_pmu => (
                "KVM's own PMU",
                "off".into(),
                Some(Remedy::Backend(BackendKind::Perf)),
            ),
            None => return None,
        };
        Some(Self {
            rule: Rule::Kvm,
            subject,
            source: "needed".to_owned(),
            target,
            remedy: remedy.map(|it| it.to_string()),
            needs_baseline: false,
        })
    }
}

impl Report {
    pub fn mismatches(&self) -> impl Iterator<Item = &Reason> {
        (self.counters.iter().chain(&self.cpu)).flat_map(|half| &half.mismatches)
    }

    fn new(
        [source, target]: [Side; 2],
        ours: Vec<Reason>,
        verdict: Verdict,
        notes: Vec<String>,
        only: Option<Aspect>,
    ) -> Self {
        // Without KVM neither half can be had, so that counts against whichever is judged.
        let is_of_cpu =
            |reason: &Reason| reason.rule == Rule::Kvm && only != Some(Aspect::Counters);
        let (of_cpu, of_counters) = ours.into_iter().partition(is_of_cpu);
        let judged = |mut mismatches: Vec<Reason>, rest: Vec<Mismatch>| {
            mismatches.extend(rest.into_iter().map(Reason::from));
            Judgement {
                compatible: mismatches.is_empty(),
                mismatches,
            }
        };
        let counters = (only != Some(Aspect::Cpu)).then(|| judged(of_counters, verdict.counters));
        let cpu = (only != Some(Aspect::Counters)).then(|| judged(of_cpu, verdict.cpu));
        Self {
            compatible: counters.iter().chain(&cpu).all(|half| half.compatible),
            source,
            target,
            counters,
            cpu,
            notes,
        }
    }
}
