//! Tests a host in every mode and with both vendors' registers, as far as its backend allows.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Serialize;
use vpmc::{BackendKind, FreezeMode, Model, Settings, Vendor};

use super::{Aftermath, BackendCost, Run, backends};
use crate::config::{Config, Sources};
use crate::host::{self, Depth, Local, Profile};
use crate::hv::kvm;

#[derive(Serialize)]
pub struct Report {
    pub pmcvm: &'static str,
    pub host_kernel: String,
    pub passed: bool,
    pub runs: Vec<Run>,
    pub skipped: Vec<Skipped>,
    pub backends: Vec<BackendCost>,
    /// What this backend cannot be checked for.
    pub unchecked: Vec<&'static str>,
    pub host: Profile,
    pub host_settings: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
pub struct Skipped {
    pub mode: FreezeMode,
    pub reason: &'static str,
}

pub fn test_host(mut sources: Sources, scenarios: u64) -> Result<Report> {
    // Each mode is tried in turn below. No one of them suits every backend.
    let mut config = Config::new(&sources).or_else(|error| {
        sources.assign("vpmc.freezeMode=guest")?;
        Config::new(&sources).map_err(|_| error)
    })?;
    let kvm = kvm::open()?;
    config.refuse_evc()?;
    let asked = config.counters.as_ref().map(|settings| settings.backend);
    let surveyed = host::survey_for(&Local, asked)?;
    let plan = surveyed.plan(&config)?;
    let (settings, backend) = (config.counters.clone())
        .zip(plan.counters.as_ref().map(|counters| counters.backend))
        .context("vpmc.enable is FALSE, so there is nothing to test")?;

    let mut models = vec![settings.model];
    if settings.model == Model::Auto && backend != BackendKind::Kvm && config.baseline.is_none() {
        models.push(match plan.identity.vendor {
            Vendor::Intel => Model::Amd,
            _ => Model::Intel,
        });
    }
    let (mut modes, mut skipped) = (Vec::new(), Vec::new());
    for mode in [FreezeMode::Guest, FreezeMode::Hybrid, FreezeMode::Vcpu] {
        match why_not(backend, mode) {
            Some(reason) => skipped.push(Skipped { mode, reason }),
            None => modes.push(mode),
        }
    }

    let mut runs = Vec::new();
    for model in models {
        let first = runs.len();
        for &mode in &modes {
            let mut varied: Settings = settings.clone();
            (varied.model, varied.freeze_mode, varied.backend) = (model, mode, backend);
            config.counters = Some(varied);
            let plan = surveyed.plan(&config)?;
            let host_cpus = host::cpus_for(&config, &plan)?;
            let first_seed = scenarios * runs.len() as u64;
            runs.push(super::run(
                &kvm,
                plan,
                &host_cpus,
                first_seed..first_seed + scenarios,
            )?);
        }
        super::compare_modes(&mut runs[first..]);
    }
    Ok(Report {
        pmcvm: env!("CARGO_PKG_VERSION"),
        host_kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap_or_default()
            .trim()
            .into(),
        passed: runs
            .iter()
            .flat_map(|run| &run.checks)
            .all(|check| check.passed),
        runs,
        skipped,
        backends: backends::measure_all(&kvm, config, &settings)?,
        unchecked: Vec::from_iter(match backend {
            BackendKind::Kvm => Some("that nothing was lost, which KVM's own PMU does not report"),
            BackendKind::Clock => Some("scenarios, which need hardware counters"),
            _ => None,
        }),
        host_settings: super::environment(),
        host: match asked {
            // These two are surveyed in another way than `pmcvm host` reports.
            Some(BackendKind::Clock | BackendKind::Kvm) => {
                Profile::survey(&Local, Depth::Counters)?
            }
            _ => surveyed,
        },
    })
}

fn why_not(backend: BackendKind, mode: FreezeMode) -> Option<&'static str> {
    match (backend, mode) {
        (BackendKind::Clock, FreezeMode::Guest) => Some("CPU time cannot leave out the hypervisor"),
        (BackendKind::Kvm, FreezeMode::Hybrid | FreezeMode::Vcpu) => {
            Some("KVM's own PMU never counts the hypervisor")
        }
        _ => None,
    }
}

/// Gives `None` if no guest can count here, for reasons that the report already has.
pub fn measure_flush(profile: &Profile) -> Option<Aftermath> {
    let mut sources = Sources::default();
    sources.assign("vpmc.freezeMode=guest").ok()?;
    let config = Config::new(&sources).ok()?;
    let plan = profile.plan(&config).ok()?;
    let host_cpus = host::cpus_for(&config, &plan).ok()?;
    let run = super::run(&kvm::open().ok()?, plan, &host_cpus, []).ok()?;
    run.cost?.aftermath
}
