//! From settings and a host to a plan.

use std::iter::repeat_n;

use thiserror::Error;

use super::microarch::{is_too_old, oldest_supported};
use super::model::Presentation;
use crate::plan::{MAX_GENERAL, WIDTH, min_general};
use crate::{
    AmdInterface, BackendKind, Backing, CounterPlan, EventCodes, FreezeMode, Host, Identity, Plan,
    Pmu, Registers, Settings, SettingsError, Unavailable, Vendor, Verdict,
};

/// As many as the oldest processors have, since none of them needs hardware.
const CLOCK_COUNTERS: usize = 4;

/// Why a VM cannot have on a host what it asks for.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The settings contradict each other, the host or the baseline.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// The processor is older than Nehalem or family 10h.
    #[error(
        "the CPU ({0}) is older than {oldest}, and cannot give a guest counters; \
         use a newer host, or set vpmc.enable=FALSE",
        oldest = oldest_supported(.0.vendor)
    )]
    TooOld(Identity),
    /// The host has no counters, and the settings rule out the clock.
    #[error(
        "the host has no hardware counters; if it is a VM, turn on its virtual counters, or else set \
         vpmc.backend=clock, which counts only cycles and not with vpmc.freezeMode=guest"
    )]
    NoCounters,
    /// The host holds so many counters that too few are left.
    #[error(
        "only {free} of the host's {present} general counters are free, too few for {vendor}'s \
         registers; stop the profiler or watchdog that holds the rest"
    )]
    TooFewCounters {
        /// Whose registers the guest was to get.
        vendor: Vendor,
        /// General counters that are free.
        free: u8,
        /// General counters that exist.
        present: u8,
    },
    /// The host lacks something that the baseline has.
    #[error("the host cannot run the baseline ({0}); make a new one that includes this host")]
    BelowBaseline(Verdict),
}

impl Host {
    /// What a VM with these settings gets here. Without settings it has no counters.
    pub fn plan(&self, settings: Option<&Settings>) -> Result<Plan, PlanError> {
        self.plan_as(self.identity, settings)
    }

    /// For tests: as [`Host::plan`], with the guest's identity and registers chosen as on a
    /// processor of `identity`.
    #[doc(hidden)]
    pub fn plan_as(
        &self,
        identity: Identity,
        settings: Option<&Settings>,
    ) -> Result<Plan, PlanError> {
        let features = self.features;
        let Some(settings) = settings else {
            return Ok(Plan {
                identity,
                features,
                counters: None,
            });
        };
        settings.validate()?;
        if let Some(old) = [self.identity, identity]
            .into_iter()
            .find(|each| is_too_old(*each))
        {
            return Err(PlanError::TooOld(old));
        }
        let pmu = self.pmu(None);
        let backend = choose_backend(settings, &pmu)?;
        let Presentation {
            identity,
            has_topdown,
            ..
        } = self.present(identity, settings, backend);
        let vendor = identity.vendor;
        let is_native = !settings.model.is_portable()
            && backend != BackendKind::Clock
            && vendor == self.identity.vendor;
        let offcore = is_native && identity == self.identity && backend == BackendKind::Perf;
        let (general, mut fixed) = match backend {
            BackendKind::Clock => clock_counters(vendor),
            _ => pmu.offer(vendor, settings.unavailable)?,
        };
        fixed.extend(has_topdown.then_some(Backing::Hardware));
        let mut counters = CounterPlan {
            registers: Registers::of(vendor, general.len(), fixed.len(), offcore),
            general,
            fixed,
            width: WIDTH,
            codes: if is_native {
                EventCodes::Native(self.event_list(pmu.core_type))
            } else {
                EventCodes::Portable
            },
            events: settings.events.clone(),
            unavailable: settings.unavailable,
            freeze_mode: settings.freeze_mode,
            backend,
            core_type: pmu.core_type.filter(|_| backend != BackendKind::Clock),
        };
        counters.limit_general(settings.general_counters)?;
        if backend == BackendKind::Kvm {
            counters.fit_to_kvm(&pmu)?;
            if identity == self.identity {
                counters.registers = counters.registers.with_records(pmu.kvm_records);
            }
        }
        Ok(Plan {
            identity,
            features,
            counters: Some(counters),
        })
    }
}

pub(super) fn choose_backend(settings: &Settings, pmu: &Pmu) -> Result<BackendKind, PlanError> {
    match (settings.backend, pmu.general) {
        (BackendKind::Clock, _) => Ok(BackendKind::Clock),
        (BackendKind::Auto, 0) if settings.freeze_mode != FreezeMode::Guest => {
            Ok(BackendKind::Clock)
        }
        (_, 0) => Err(PlanError::NoCounters),
        (BackendKind::Auto, _) => Ok(BackendKind::Perf),
        (backend, _) => Ok(backend),
    }
}

/// The general and the fixed counters of the clock backend.
pub(super) fn clock_counters(vendor: Vendor) -> (Vec<Backing>, Vec<Backing>) {
    let fixed = if vendor == Vendor::Intel { 3 } else { 0 };
    (
        vec![Backing::Clock; CLOCK_COUNTERS],
        vec![Backing::Clock; fixed],
    )
}

impl Pmu {
    /// Shares the free counters out between a guest's general and fixed ones.
    ///
    /// Instructions and core cycles can be counted on a general counter. Each takes one if this PMU
    /// has no such fixed counter, or if the host holds it and that is to be hidden.
    pub(super) fn share_out(&self, vendor: Vendor, unavailable: Unavailable) -> (u8, Vec<Backing>) {
        let mut general = self.free_general;
        let mut fixed = Vec::new();
        if vendor == Vendor::Intel {
            for (number, otherwise) in
                [(0, Backing::Held), (1, Backing::Clock), (2, Backing::Clock)]
            {
                let is_free = self.free_fixed[number];
                let is_absent = number >= usize::from(self.fixed);
                let may_borrow = number < 2 && (is_absent || unavailable == Unavailable::Hide);
                let borrows = !is_free && may_borrow && general > min_general(vendor);
                general -= u8::from(borrows);
                fixed.push(if is_free || borrows {
                    Backing::Hardware
                } else {
                    otherwise
                });
            }
        }
        (general.min(MAX_GENERAL), fixed)
    }

    /// The general and the fixed counters of a guest that starts on this PMU.
    fn offer(
        &self,
        vendor: Vendor,
        unavailable: Unavailable,
    ) -> Result<(Vec<Backing>, Vec<Backing>), PlanError> {
        let hide = unavailable == Unavailable::Hide;
        let (live, fixed) = self.share_out(vendor, unavailable);
        let held = if hide {
            0
        } else {
            self.general.saturating_sub(self.free_general)
        };
        let general: Vec<_> = repeat_n(Backing::Hardware, live.into())
            .chain(repeat_n(Backing::Held, held.into()))
            .take(MAX_GENERAL.into())
            .collect();
        if general.len() < min_general(vendor).into() || hide && fixed.contains(&Backing::Held) {
            return Err(PlanError::TooFewCounters {
                vendor,
                free: self.free_general,
                present: self.general,
            });
        }
        Ok((general, fixed))
    }

    /// KVM turns its own PMU off on hybrid processors, and makes no counter wider than the host's.
    pub(super) fn suits_kvm(&self) -> bool {
        self.core_type.is_none() && self.width >= WIDTH
    }
}

impl CounterPlan {
    /// Applies `vpmc.numGenCtrs`.
    pub(super) fn limit_general(&mut self, limit: Option<u8>) -> Result<(), SettingsError> {
        let vendor = self.registers.vendor();
        if let Some(limit) = limit {
            let least = min_general(vendor);
            if limit < least {
                let problem =
                    format!("is too few for {vendor}'s registers; set it to {least} or more");
                return Err(SettingsError::new("vpmc.numGenCtrs", limit, problem));
            }
            self.general.truncate(limit.into());
        }
        self.fit_registers(self.registers.has_offcore_response());
        Ok(())
    }

    /// KVM emulates nothing that the host's processor lacks.
    pub(super) fn fit_to_kvm(&mut self, pmu: &Pmu) -> Result<(), SettingsError> {
        let refuse = |problem: &str| {
            Err(SettingsError::new(
                "vpmc.backend",
                self.backend,
                format!("{problem}; set vpmc.backend=perf"),
            ))
        };
        if !pmu.suits_kvm() {
            return refuse("does not work on a hybrid CPU, or on counters narrower than 48 bits");
        }
        if self.codes == EventCodes::Portable {
            return refuse("offers only the host's identity");
        }
        if self
            .fixed
            .iter()
            .any(|backing| *backing != Backing::Hardware)
        {
            return refuse("needs three fixed counters, and the host holds or lacks one");
        }
        // A task switch then needs fewer exits, and with the mediated PMU so does a sample.
        if self.registers == Registers::Amd(AmdInterface::Core) && pmu.version >= 2 {
            self.registers = Registers::Amd(AmdInterface::PerfMonV2);
        }
        if self.registers == Registers::Amd(AmdInterface::PerfMonV2) && pmu.version < 2 {
            return match self.general.len() {
                6.. => self.limit_general(Some(6)),
                4.. => self.limit_general(Some(4)),
                fewer => refuse(&format!(
                    "offers 4 or 6 counters on this host, and not {fewer}"
                )),
            };
        }
        Ok(())
    }
}

#[cfg(test)]
#[path = "planner_test.rs"]
mod tests;
