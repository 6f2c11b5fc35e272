//! Whether a VM can move: one table of rules over two plans.
//!
//! The source is the VM's plan. The target is the most that the other host could offer a guest of
//! the same kind. Every rule is visited, so a verdict holds every reason.

use std::fmt;

use serde::Serialize;

use super::microarch::{is_too_old, oldest_supported};
use super::rule_table;
use crate::plan::WIDTH;
use crate::{
    AmdInterface, BackendKind, Backing, CounterPlan, EventCodes, FreezeMode, Host, Identity, Model,
    Plan, PlanError, Registers, Settings, Vendor,
};

/// What a mismatch is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rule {
    /// The VM does not also ask for Enhanced vMotion Compatibility. No plan can, so this one is
    /// for whoever reads the settings to apply.
    Evc,
    /// Both hosts are Nehalem, family 10h or newer.
    Generation,
    /// The target has the hardware that the VM's backend counts with.
    Backend,
    /// Event codes that pass through stay with one vendor.
    Vendor,
    /// Event codes that pass through keep their meaning.
    EventList,
    /// The target can back every general counter.
    GeneralCounters,
    /// The target can back every fixed counter.
    FixedCounter,
    /// Counters wrap at the same value.
    Width,
    /// The target has the VM's version of the registers.
    Version,
    /// The target has each optional register.
    Capability,
    /// The target has each CPU feature.
    CpuFeature,
    /// The target has a KVM that can run the VM. A host's description does not say, so this one is
    /// for the VMM to apply.
    Kvm,
}

/// A setting that removes a mismatch once the VM is restarted with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// `vpmc.numGenCtrs`.
    GeneralCounters(u8),
    /// `vpmc.model`.
    Model(Model),
    /// `vpmc.backend`.
    Backend(BackendKind),
    /// `vpmc.baseline`, made from both hosts.
    Baseline,
    /// The same, and `vpmc.model=auto` in place of a model that goes beyond it.
    BaselineAndItsModel,
    /// `vpmc.enable=FALSE`.
    NoCounters,
}

/// One reason why a VM cannot move.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The rule that is broken.
    pub rule: Rule,
    /// What was compared, such as `general counters` or a feature's name.
    pub subject: &'static str,
    /// What the VM has.
    pub source: String,
    /// What the target offers.
    pub target: String,
    /// The setting that would remove this mismatch, if there is one.
    pub remedy: Option<Remedy>,
}

/// Every reason why a VM cannot move to a host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// About counters.
    pub counters: Vec<Mismatch>,
    /// About CPU features.
    pub cpu: Vec<Mismatch>,
}

impl Verdict {
    /// Whether there is no mismatch.
    pub fn is_compatible(&self) -> bool {
        self.counters.is_empty() && self.cpu.is_empty()
    }
}

impl Host {
    /// Judges whether a VM with this plan can run here.
    pub fn check(&self, plan: &Plan) -> Verdict {
        let mut verdict = Verdict::default();
        if let Some(source) = &plan.counters {
            let mut target = self.offer_like(source);
            // KVM gives neither PEBS nor the LBR to a guest of another model.
            if source.backend == BackendKind::Kvm && plan.identity.model == self.identity.model {
                target.registers = target.registers.with_records(self.pmu(None).kvm_records);
            }
            verdict
                .counters
                .extend(generation(plan.identity, self.identity));
            verdict
                .counters
                .extend(rule_table::mismatches(source, &target));
        }
        verdict.cpu.extend(
            plan.features
                .difference(&self.features)
                .names()
                .map(|subject| Mismatch {
                    rule: Rule::CpuFeature,
                    subject,
                    source: "present".to_owned(),
                    target: "absent".to_owned(),
                    remedy: Some(Remedy::Baseline),
                }),
        );
        self.drop_futile_remedies(plan, &mut verdict);
        verdict
    }

    /// The plan with which a VM from elsewhere carries on here. The guest sees no change.
    pub fn adopt(&self, plan: &Plan) -> Result<Plan, Verdict> {
        let verdict = self.check(plan);
        if !verdict.is_compatible() {
            return Err(verdict);
        }
        let mut plan = plan.clone();
        if let Some(counters) = &mut plan.counters {
            counters.core_type = self.offer_like(counters).core_type;
        }
        Ok(plan)
    }

    /// Judges whether a VM that starts here with these settings and baseline can move to `target`.
    #[doc(hidden)]
    pub fn check_move(
        &self,
        target: &Self,
        settings: Option<&Settings>,
        baseline: Option<&Plan>,
    ) -> Result<Verdict, PlanError> {
        let is_refused = settings.is_some() && is_too_old(self.identity);
        let settings = settings.filter(|_| !is_refused);
        let mut verdict = target.check(&match baseline {
            Some(baseline) => self.plan_within(baseline, settings)?,
            None => self.plan(settings)?,
        });
        if is_refused {
            verdict
                .counters
                .extend(generation(self.identity, target.identity));
        }
        let by_baseline = self.baseline_remedy(target, settings);
        for mismatch in verdict.counters.iter_mut().chain(&mut verdict.cpu) {
            match mismatch.remedy {
                Some(Remedy::Baseline) => mismatch.remedy = by_baseline,
                // A baseline decides the model, so the way out is one that takes in the target.
                Some(Remedy::Model(_)) if baseline.is_some() => mismatch.remedy = by_baseline,
                _ => {}
            }
        }
        Ok(verdict)
    }

    /// Tries out a baseline of both hosts with these settings.
    fn baseline_remedy(&self, target: &Self, settings: Option<&Settings>) -> Option<Remedy> {
        let baseline = Plan::baseline(&[self.clone(), target.clone()]).ok()?;
        let with_auto = settings.map(|settings| Settings {
            model: Model::Auto,
            ..settings.clone()
        });
        [
            (Remedy::Baseline, settings),
            (Remedy::BaselineAndItsModel, with_auto.as_ref()),
        ]
        .into_iter()
        .find_map(|(remedy, settings)| {
            self.plan_within(&baseline, settings)
                .is_ok()
                .then_some(remedy)
        })
    }

    /// The most that this host can offer with the backend and the kind of event codes of `like`.
    fn offer_like(&self, like: &CounterPlan) -> CounterPlan {
        if like.backend == BackendKind::Clock {
            return like.clone();
        }
        let pmu = self.pmu(like.core_type);
        let (vendor, codes) = match like.codes {
            EventCodes::Native(_) => (
                self.identity.vendor,
                EventCodes::Native(self.event_list(pmu.core_type)),
            ),
            EventCodes::Portable => (like.registers.vendor(), EventCodes::Portable),
        };
        let (general, mut fixed) = pmu.share_out(vendor, like.unavailable);
        // Version 5's registers are emulated on any host. Only the slots need its hardware.
        if like.has_topdown() && vendor == Vendor::Intel {
            fixed.push(match self.has_topdown(pmu.core_type) {
                true => Backing::Hardware,
                false => Backing::Held,
            });
        }
        let in_kvm = like.backend == BackendKind::Kvm;
        CounterPlan {
            registers: match vendor {
                Vendor::Intel => Registers::of(vendor, general.into(), fixed.len(), !in_kvm),
                Vendor::Amd if in_kvm && pmu.version < 2 => Registers::Amd(AmdInterface::Core),
                Vendor::Amd => Registers::Amd(AmdInterface::PerfMonV2),
            },
            general: vec![Backing::Hardware; general.into()],
            fixed,
            width: if in_kvm { pmu.width.min(WIDTH) } else { WIDTH },
            codes,
            backend: match pmu.general {
                0 => BackendKind::Clock,
                _ if in_kvm && pmu.core_type.is_none() => BackendKind::Kvm,
                _ => BackendKind::Perf,
            },
            core_type: pmu.core_type,
            ..like.clone()
        }
    }

    /// Withdraws the remedies that the VM's other settings, or this host, would refuse.
    fn drop_futile_remedies(&self, plan: &Plan, verdict: &mut Verdict) {
        let counters = plan.counters.as_ref();
        let in_kvm = counters.is_some_and(|counters| counters.backend == BackendKind::Kvm);
        let in_guest_mode =
            counters.is_some_and(|counters| counters.freeze_mode == FreezeMode::Guest);
        let has_same_events = counters.is_some_and(|it| self.offer_like(it).codes == it.codes);
        let has_baseline =
            self.can_join_baseline() && !(in_guest_mode && self.pmu(None).general == 0);
        for mismatch in verdict.counters.iter_mut().chain(&mut verdict.cpu) {
            mismatch.remedy = mismatch.remedy.filter(|remedy| match remedy {
                Remedy::Baseline => has_baseline && (!in_kvm || has_same_events),
                Remedy::Model(_) => !in_kvm,
                Remedy::Backend(BackendKind::Clock) => !in_guest_mode,
                _ => true,
            });
        }
    }
}

fn generation(source: Identity, target: Identity) -> Option<Mismatch> {
    let describe = |identity: Identity| {
        let oldest = oldest_supported(identity.vendor);
        if is_too_old(identity) {
            format!("older than {oldest}")
        } else {
            format!("{oldest} or newer")
        }
    };
    (is_too_old(source) || is_too_old(target)).then(|| Mismatch {
        rule: Rule::Generation,
        subject: "CPU generation",
        source: describe(source),
        target: describe(target),
        remedy: Some(Remedy::NoCounters),
    })
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::GeneralCounters(count) => write!(f, "vpmc.numGenCtrs={count}"),
            Self::Model(model) => write!(f, "vpmc.model={model}"),
            Self::Backend(backend) => write!(f, "vpmc.backend={backend}"),
            Self::Baseline => f.write_str("vpmc.baseline=FILE"),
            Self::BaselineAndItsModel => f.write_str("vpmc.baseline=FILE vpmc.model=auto"),
            Self::NoCounters => f.write_str("vpmc.enable=FALSE"),
        }
    }
}

/// One line, for an error message.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut reasons: Vec<_> = (self.counters.iter())
            .map(|each| {
                format!(
                    "{}: needs {}, finds {}",
                    each.subject, each.source, each.target
                )
            })
            .collect();
        if !self.cpu.is_empty() {
            let names: Vec<_> = self.cpu.iter().map(|mismatch| mismatch.subject).collect();
            reasons.push(format!("missing CPU features: {}", names.join(" ")));
        }
        f.write_str(&if reasons.is_empty() {
            "compatible".to_owned()
        } else {
            reasons.join("; ")
        })
    }
}

#[cfg(test)]
#[path = "verdict_test.rs"]
mod tests;
