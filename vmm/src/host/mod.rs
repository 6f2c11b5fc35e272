//! Hosts: this machine, and others that a file describes.

mod advice;
pub mod check;
pub mod counters;
mod event_names;
pub mod events;
pub mod fleet;
mod kvm_pmu;
mod local;
pub mod pmus;
mod side_effects;
pub mod stored;
mod survey;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use vpmc::{
    AmdInterface, Aspect, BackendKind, CounterPlan, EventName, EventSelection, Host, Model, Plan,
    Registers, Settings,
};

use crate::base::Incompatible;
use crate::boot::kernel::LinuxVersion;
use crate::config::{Config, Sources, key, spell_cpu_list};
use event_names::EventNames;
use kvm_pmu::SHUT_OUT;
pub use local::Local;
pub use side_effects::SideEffects;
use stored::Description;
use survey::Probe;
pub use survey::{Depth, Profile, System, pmu_number};
use survey::{Kvm, KvmAccess};

/// Names a CPUID dump whose identity stands in for this host's, so that tests can show a guest
/// processors that they do not have.
const TEST_IDENTITY: &str = "PMCVM_TEST_IDENTITY";
const FIRST_WITH_PERFMON_V2: LinuxVersion = (5, 19);

/// The host that a command line names: `local`, a profile or a CPUID dump.
pub fn describe(name: &Path, only: Option<Aspect>) -> Result<Description> {
    if name.as_os_str() == "local" {
        Ok(Description::Profile(Profile::survey(
            &Local,
            Depth::Counters,
        )?))
    } else {
        stored::read_host(name, only)
    }
}

/// What is known of the kernel that will use the counters.
#[derive(Clone, Copy)]
pub enum GuestKernel {
    Linux(LinuxVersion),
    /// The disk's boot loader chooses it, so it may be of any age.
    OnItsDisk,
    Other,
}

/// What the VM gets on this machine, or why it cannot start. `kernel` is asked only if that matters.
pub fn plan_for(config: &Config, kernel: impl FnOnce() -> GuestKernel) -> Result<Plan> {
    plan_on(&Local, config, kernel)
}

fn plan_on(
    system: &impl System,
    config: &Config,
    kernel: impl FnOnce() -> GuestKernel,
) -> Result<Plan> {
    config.refuse_evc()?;
    let backend = config.counters.as_ref().map(|settings| settings.backend);
    let profile = survey_for(system, backend)?;
    let plan = profile.plan(config)?;
    let is_perfmon_v2 = |it: &&CounterPlan| it.registers == Registers::Amd(AmdInterface::PerfMonV2);
    let Some(available) = plan
        .counters
        .as_ref()
        .filter(is_perfmon_v2)
        .map(|it| it.general.len())
        .filter(|&it| it != 6)
    else {
        return Ok(plan);
    };
    let is_users_number =
        (config.counters.as_ref()).is_some_and(|it| it.general_counters.is_some());
    let may_be_old = match kernel() {
        GuestKernel::Linux(version) => version < FIRST_WITH_PERFMON_V2,
        // With fewer than four, an old kernel is beyond help, and a new one must not be refused.
        GuestKernel::OnItsDisk => !is_users_number && available >= 4,
        GuestKernel::Other => false,
    };
    match may_be_old {
        true => plan_without_perfmon_v2(&profile.cpu, config, available),
        false => Ok(plan),
    }
}

/// An older Linux takes AMD's counters to be four or six, and uses none if one of those is missing.
fn plan_without_perfmon_v2(host: &Host, config: &Config, available: usize) -> Result<Plan> {
    let reason = "a guest older than Linux 5.19 can use only four or six of AMD's counters";
    let Some(usable) = [6, 4].into_iter().find(|&it| usize::from(it) <= available) else {
        let problem = format!(
            "{reason}, so this one will find none among its {available}; free more (see \
             `pmcvm host`), raise vpmc.numGenCtrs, or use a newer guest kernel"
        );
        ensure!(!config.strict, "vpmc.strict stopped the VM: {problem}");
        log::warn!("{problem}");
        return plan_on_described(host, config);
    };
    log::info!("{reason}, so this one gets {usable} of the {available}");
    let mut config = config.clone();
    if let Some(settings) = &mut config.counters {
        settings.general_counters = Some(usable);
    }
    plan_on_described(host, &config)
}

/// The plan with which a VM from elsewhere carries on here, and the CPUs for its vCPUs.
pub fn adopt(plan: &Plan) -> Result<(Plan, Vec<usize>)> {
    let profile = survey_for(&Local, plan.counters.as_ref().map(|plan| plan.backend))?;
    let plan = profile.cpu.adopt(plan).map_err(|verdict| {
        let mismatches = verdict.counters.iter().chain(&verdict.cpu);
        let remedies = mismatches.filter_map(|each| Some(each.remedy?.to_string()));
        let remedies = Vec::from_iter(remedies.collect::<BTreeSet<_>>()).join(" and ");
        let mut text = format!("this host cannot run the VM: {verdict}");
        if !remedies.is_empty() {
            text += &format!("; restart the VM with {remedies}");
        }
        if profile.perf.nmi_watchdog && !verdict.counters.is_empty() {
            text +=
                "; its NMI watchdog holds a counter, which `sysctl kernel.nmi_watchdog=0` frees";
        }
        Incompatible(text)
    })?;
    if let Some(counters) = &plan.counters {
        profile.ensure_permission_for(counters)?;
    }
    let cpus = cpus_for(&Config::new(&Sources::default())?, &plan)?;
    Ok((plan, cpus))
}

impl Profile {
    /// For the host's own measurements of a guest.
    pub fn ensure_perf_sees_guests(&self) -> Result<()> {
        ensure!(self.perf.probe != Probe::Denied, "{}", self.perf.denial());
        ensure!(
            self.perf.probe != Probe::ShutOut,
            "{SHUT_OUT}; stop that VM. `pmcvm stat`, and `pmcvm profile` without -e, need no such event"
        );
        ensure!(
            self.kvm.access != KvmAccess::Usable || self.kvm.hardware_assisted,
            "this host's KVM runs guests without VT-x or AMD-V, so counters cannot tell a guest from the \
             host; use a host that has kvm_intel or kvm_amd"
        );
        Ok(())
    }

    /// As [`plan_for`], on a machine that has had its [`survey_for`] the VM's backend.
    pub fn plan(&self, config: &Config) -> Result<Plan> {
        let plan = plan_on_described(&self.cpu, config)?;
        if let (Some(settings), Some(counters)) = (&config.counters, &plan.counters) {
            self.ensure_permission_for(counters)?;
            warn_of_limits(self, settings, counters);
        }
        Ok(plan)
    }

    fn ensure_permission_for(&self, counters: &CounterPlan) -> Result<()> {
        if counters.backend == BackendKind::Perf && self.perf.probe == Probe::Denied {
            bail!("{}", self.perf.denial());
        }
        ensure!(
            counters.backend != BackendKind::Perf || self.perf.probe != Probe::ShutOut,
            "{SHUT_OUT}; stop that VM, or give this one vpmc.backend=kvm too"
        );
        Ok(())
    }
}

/// Finds out as much as a VM with this backend needs. `None` means no counters.
pub fn survey_for(system: &impl System, backend: Option<BackendKind>) -> Result<Profile> {
    let depth = match backend {
        None | Some(BackendKind::Clock) => Depth::Processor,
        Some(BackendKind::Kvm) => Depth::KvmCounters,
        Some(_) => Depth::Counters,
    };
    let profile = Profile::survey(system, depth)?;
    let Kvm {
        access,
        hardware_assisted,
        ..
    } = profile.kvm;
    ensure!(
        backend.is_none() || access != KvmAccess::Usable || hardware_assisted,
        "this host's KVM runs guests without VT-x or AMD-V, so counters cannot tell a guest from the \
         host; use a host that has kvm_intel or kvm_amd, or set vpmc.enable=FALSE"
    );
    Ok(profile)
}

/// What the VM would get on `host`, whoever may use its counters.
pub fn plan_on_described(host: &Host, config: &Config) -> Result<Plan> {
    let host = host.restricted_to(&config.affinity);
    let settings = settings_on(&host, config)?;
    let settings = settings.as_ref();
    Ok(if let Some(path) = &config.baseline {
        let baseline = stored::read_baseline(path)?;
        host.plan_within(&baseline, settings)
            .with_context(|| format!("vpmc.baseline {}", path.display()))?
    } else if let Some(dump) = std::env::var_os(TEST_IDENTITY) {
        let stand_in =
            stored::read_host(Path::new(&dump), Some(Aspect::Counters)).context(TEST_IDENTITY)?;
        let identity = stand_in.cpu().identity;
        log::warn!("{TEST_IDENTITY} is set: the guest is planned as if this CPU were {identity}");
        host.plan_as(identity, settings)?
    } else {
        host.plan(settings)?
    })
}

/// The counter settings, with the names in `vpmc.events` turned into this host's codes.
pub fn settings_on(host: &Host, config: &Config) -> Result<Option<Settings>> {
    let mut settings = config.counters.clone();
    if let Some(EventSelection::Only(listed)) = settings.as_mut().map(|it| &mut it.events)
        && !config.model_events.is_empty()
    {
        let names = EventNames::of(host).context(key::EVENTS)?;
        for name in &config.model_events {
            listed.push(EventName::Raw(names.find(name).context(key::EVENTS)?.code));
        }
        listed.sort_unstable();
        listed.dedup();
    }
    Ok(settings)
}

fn warn_of_limits(profile: &Profile, settings: &Settings, counters: &CounterPlan) {
    if (settings.backend, counters.backend) == (BackendKind::Auto, BackendKind::Clock) {
        let has_counters = profile.cpu.pmus.iter().any(|pmu| pmu.general > 0);
        let culprit = if has_counters {
            "a host of the baseline"
        } else {
            "this host"
        };
        log::warn!(
            "{culprit} has no hardware counters, so the guest can count only cycles, derived from CPU \
             time; if it is a VM, turn on its virtual counters, or set vpmc.backend=clock to accept this"
        );
    }
    if settings.model == Model::Host
        && counters.backend == BackendKind::Perf
        && !counters.has_topdown()
    {
        let mut generic = settings.clone();
        generic.model = Model::Generic;
        if profile
            .cpu
            .plan(Some(&generic))
            .is_ok_and(|plan| plan.identity != profile.cpu.identity)
        {
            log::warn!(
                "vpmc.model=host shows the guest {}, of which Linux and perf may expect counters that \
                 it does not get; if perf fails or counts zero, set vpmc.model=auto",
                profile.cpu.identity
            );
        }
    }
}

/// The host CPUs that the vCPUs must be pinned to. Empty if they may run anywhere.
pub fn cpus_for(config: &Config, plan: &Plan) -> Result<Vec<usize>> {
    cpus_on(&Local, config, plan)
}

fn cpus_on(system: &impl System, config: &Config, plan: &Plan) -> Result<Vec<usize>> {
    let core_type = plan
        .counters
        .as_ref()
        .and_then(|counters| counters.core_type);
    let affinity = &config.affinity;
    let mut usable = system.allowed_cpus()?;
    ensure!(
        affinity.iter().all(|cpu| usable.contains(cpu)),
        "sched.cpu.affinity is {}, but this process may run only on CPUs {}; choose among those",
        spell_cpu_list(affinity),
        spell_cpu_list(&usable)
    );
    let Some(core_type) = core_type else {
        return Ok(affinity.clone());
    };
    let of_type = survey::cpus_of(system, core_type).unwrap_or_default();
    usable.retain(|cpu| of_type.contains(cpu) && (affinity.is_empty() || affinity.contains(cpu)));
    ensure!(
        !usable.is_empty(),
        "the guest's counters exist only on CPUs {}, and its vCPUs may use none of them; \
         name some in sched.cpu.affinity, which is {}",
        spell_cpu_list(&of_type),
        spell_cpu_list(affinity)
    );
    Ok(usable)
}

#[cfg(test)]
#[path = "mod_test.rs"]
mod tests;
