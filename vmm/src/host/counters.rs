//! The hardware counters that this host has left for measuring a VM.

use anyhow::{Context, Result, bail, ensure};
use vpmc::perf_event::sys;
use vpmc::{
    BackendKind, Backing, CounterPlan, EventClass, EventName, Model, Pmu, Settings, Vendor,
};

use crate::config::{Config, is_model_specific};
use crate::host::event_names::{EventNames, NamedEvent};
use crate::host::{self, Depth, Local, Profile, System};
use crate::profiler::protocol::{EventCode, Method};

pub struct HostCounters {
    profile: Profile,
    pmu: Pmu,
    /// A hybrid processor's PMUs are known by number.
    number: Option<u32>,
}

impl HostCounters {
    /// Takes the kind of core that `is_wanted`, or else the first.
    pub fn survey(is_wanted: impl Fn(&Pmu) -> bool) -> Result<Self> {
        let profile = Profile::survey(&Local, Depth::Counters)?;
        let pmus = &profile.cpu.pmus;
        let pmu = pmus.iter().find(|pmu| is_wanted(pmu)).or(pmus.first());
        let pmu = (pmu.filter(|pmu| pmu.general > 0).cloned())
            .context("this host has no hardware counters; `pmcvm host` says why")?;
        profile.ensure_perf_sees_guests()?;
        let number = (pmu.core_type).and_then(|core_type| host::pmu_number(&Local, core_type));
        Ok(Self {
            profile,
            pmu,
            number,
        })
    }

    /// Of the kind of core that a guest with this plan runs on.
    pub fn beside(guest: Option<&CounterPlan>) -> Result<Self> {
        let core_type = guest.and_then(|plan| plan.core_type);
        Self::survey(|pmu| pmu.core_type == core_type)
    }

    pub fn event_for(name: &str, guest: Option<&CounterPlan>) -> Result<EventCode> {
        Self::beside(guest)?.event(name)
    }

    /// The event called `name`, if a counter is left for it beside a guest with this plan.
    pub fn event_beside(name: &str, guest: Option<&CounterPlan>) -> Result<EventCode> {
        let host = Self::beside(guest).with_context(|| {
            format!(
                "cannot sample {name} (without -e the clock is sampled, which needs no counter)"
            )
        })?;
        let event = host.event(name)?;
        host.ensure_one_is_spare(guest)?;
        Ok(event)
    }

    /// Fits a VM that has yet to boot for sampling by `name`, or fails before it has booted in vain.
    pub fn prepare_sampling(name: &str, config: &mut Config) -> Result<()> {
        Self::event_beside(name, None)?;
        let plan = |config: &Config| {
            Ok::<_, anyhow::Error>(host::plan_for(config, || host::GuestKernel::Other)?.counters)
        };
        let mut counters = plan(config)?;
        // Unless the user has said how many the guest gets, it leaves us one.
        if let Some(settings) = config
            .counters
            .as_mut()
            .filter(|it| it.general_counters.is_none())
            && let Some(most @ 1..) = Self::beside(counters.as_ref())?
                .excess(counters.as_ref())
                .map(|it| it.1)
        {
            settings.general_counters = Some(most.try_into()?);
            counters = plan(config)?;
        }
        Self::event_beside(name, counters.as_ref())?;
        // A guest with counters is kept to their kind of core in any case.
        if counters.is_none() {
            Self::survey(|pmu| pmu.core_type.is_none())?.keep_in_sight(config)?;
        }
        Ok(())
    }

    /// On a hybrid processor, a counter sees a thread only on its own kind of core. Keeps the
    /// vCPUs to those, and returns them. Elsewhere it returns none.
    pub fn keep_in_sight(&self, config: &mut Config) -> Result<Vec<usize>> {
        if self.number.is_none() {
            return Ok(Vec::new());
        }
        let mut cpus = Local.allowed_cpus()?;
        cpus.retain(|cpu| self.pmu.cpus.contains(cpu));
        if config.affinity.is_empty() {
            config.affinity.clone_from(&cpus);
        }
        ensure!(
            config.affinity.iter().any(|cpu| cpus.contains(cpu)),
            "the host's counters for this are on CPUs {cpus:?}; name some in sched.cpu.affinity"
        );
        config.affinity.retain(|cpu| cpus.contains(cpu));
        Ok(cpus)
    }

    /// Takes the names of `pmcvm events`, the model's own, and raw codes in the host's own encoding.
    fn event(&self, name: &str) -> Result<EventCode> {
        if is_model_specific(name) {
            let names = EventNames::of(&self.profile.cpu.restricted_to(&self.pmu.cpus))?;
            let NamedEvent { code, selector, .. } = names.find(name)?;
            return self.raw(code, selector);
        }
        let name = match name.parse() {
            Ok(EventName::Raw(code)) => return self.raw(code, 0),
            Ok(portable) => portable.to_string(),
            Err(_) => name.to_owned(),
        };
        let mut settings = Settings::default();
        (settings.model, settings.backend) = (Model::Host, BackendKind::Perf);
        let all = self.profile.cpu.plan(Some(&settings))?.describe_events(&[]);
        let found = all
            .iter()
            .find(|event| event.name.eq_ignore_ascii_case(&name));
        let event = found.with_context(|| {
            format!("{name:?} is not an event; give a raw code such as r01c4, or a name from `pmcvm events`")
        })?;
        Ok(match event.class {
            EventClass::Cache => self.generic(sys::PERF_TYPE_HW_CACHE, event.config),
            EventClass::Raw => {
                bail!("{name} is a share of the slots, and has no count of its own; use -e slots")
            }
            _ => self.generic(sys::PERF_TYPE_HARDWARE, event.config),
        })
    }

    fn raw(&self, config: u64, selector: u64) -> Result<EventCode> {
        // A kernel without that event takes its code too, and counts nothing.
        ensure!(
            self.pmu.free_slots
                || self.profile.cpu.identity.vendor != Vendor::Intel
                || "slots".parse() != Ok(EventName::Raw(config)),
            "this host has no free counter of slots; use -e cycles"
        );
        Ok(EventCode {
            kind: self.number.unwrap_or(sys::PERF_TYPE_RAW),
            config,
            selector,
        })
    }

    fn generic(&self, kind: u32, config: u64) -> EventCode {
        let config = config | u64::from(self.number.unwrap_or(0)) << sys::PERF_PMU_TYPE_SHIFT;
        EventCode {
            kind,
            config,
            selector: 0,
        }
    }

    /// If the guest can use every general counter: how many that is, and how many it should have.
    fn excess(&self, guest: Option<&CounterPlan>) -> Option<(usize, usize)> {
        let in_hardware = |backing: &&Backing| **backing == Backing::Hardware;
        let (general, fixed) = guest.map_or((0, 0), |plan| {
            // A fixed counter that the host lacks stands on a general one.
            let borrowed = plan
                .fixed
                .iter()
                .zip(self.pmu.free_fixed)
                .filter(|(_, is_free)| !is_free);
            let borrowed = borrowed.map(|(backing, _)| backing).filter(in_hardware);
            (
                plan.general.iter().filter(in_hardware).count(),
                borrowed.count(),
            )
        });
        let free = usize::from(self.pmu.free_general);
        (general + fixed >= free).then(|| (general + fixed, free.saturating_sub(fixed + 1)))
    }

    fn ensure_one_is_spare(&self, guest: Option<&CounterPlan>) -> Result<()> {
        let Some((used, most)) = self.excess(guest) else {
            return Ok(());
        };
        let remedy = match most {
            0 => "vpmc.enable=FALSE".into(),
            most => format!("vpmc.numGenCtrs={most}"),
        };
        bail!(
            "profiling by event needs a hardware counter, and none is left: the host has {} \
             free and the guest may use {used}. Start the VM with `--set {remedy}`, or leave out -e \
             to sample by the clock",
            self.pmu.free_general
        )
    }

    /// How `tax` is to count instructions and cycles, beside a guest that uses this many counters.
    pub fn accounting(&self, in_use: u8) -> Result<[(EventCode, Method); 2]> {
        let [instructions, cycles, _] = self.pmu.free_fixed.map(u8::from);
        let free = self.pmu.free_general + instructions + cycles;
        ensure!(
            free >= 4,
            "tax needs 4 hardware counters, and this host has {free} free; `pmcvm host` says what holds the others"
        );
        let free = free.saturating_sub(in_use);
        ensure!(
            free >= 4,
            "tax needs 4 hardware counters, and the guest leaves {free}, as it is using {in_use}; stop perf in the guest"
        );
        let method = |counters| match counters {
            ..=2 => Method::HostAroundRun,
            3 => Method::Ring3AroundRun,
            4.. => Method::Direct,
        };
        // An odd one goes to cycles, which say more about cost.
        let events = [
            (sys::PERF_COUNT_HW_INSTRUCTIONS, free / 2),
            (sys::PERF_COUNT_HW_CPU_CYCLES, free.div_ceil(2)),
        ];
        Ok(events.map(|(event, counters)| {
            (
                self.generic(sys::PERF_TYPE_HARDWARE, event.into()),
                method(counters),
            )
        }))
    }
}
