//! Baselines: a plan that a whole fleet can run, and VMs that keep within it.

use thiserror::Error;

use super::planner::clock_counters;
use crate::registers::intel::FIXED_SLOTS;
use crate::{
    BackendKind, Backing, CounterPlan, EventCodes, EventSelection, FreezeMode, Host, Identity,
    Model, Plan, PlanError, Pmu, Settings, SettingsError, Vendor,
};

/// Why a fleet has no baseline.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum NoBaseline {
    /// The fleet is empty.
    #[error("there are no hosts")]
    NoHosts,
    /// One host cannot give a guest counters.
    #[error("{cause}")]
    Unfit {
        /// Its position in the fleet.
        host: usize,
        /// What is wrong with it.
        cause: PlanError,
    },
}

impl Plan {
    /// The largest plan that each of these hosts can run.
    ///
    /// It has native events if the hosts share an event list, and else a portable model. If one
    /// has no hardware counters, it has the clock backend.
    #[doc(hidden)]
    pub fn baseline(hosts: &[Host]) -> Result<Self, NoBaseline> {
        let first = hosts.first().ok_or(NoBaseline::NoHosts)?;
        let event_list = |host: &Host| host.event_list(host.pmu(None).core_type);
        let first_list = event_list(first);
        let has_counters = hosts.iter().all(|host| host.pmu(None).general > 0);
        let backend = if has_counters {
            BackendKind::Perf
        } else {
            BackendKind::Clock
        };
        let common = |model| {
            common_plan(
                hosts,
                &Settings {
                    model,
                    backend,
                    ..Settings::default()
                },
            )
        };
        if hosts.iter().all(|host| event_list(host) == first_list) {
            match hosts.iter().all(|host| host.has_topdown(None)) {
                true => common(Model::Auto),
                false => common(Model::Generic),
            }
        } else if hosts.iter().all(|host| host.identity.vendor == Vendor::Amd) {
            common(Model::Amd)
        } else {
            // Intel's registers put the fixed counters to use. AMD's get by with fewer counters.
            common(Model::Intel).or_else(|_| common(Model::Amd))
        }
    }

    /// Keeps what `other`, a plan with the same model and backend, has too.
    fn intersect(mut self, other: Self) -> Self {
        // A guest that knows itself to be on the oldest part applies every erratum's workaround.
        let age = |identity: &Identity| (identity.family, identity.model, identity.stepping);
        self.identity = std::cmp::min_by_key(self.identity, other.identity, age);
        self.features = self.features.intersection(&other.features);
        if let (Some(ours), Some(theirs)) = (&mut self.counters, other.counters) {
            ours.general.truncate(theirs.general.len());
            for (ours, theirs) in ours.fixed.iter_mut().zip(theirs.fixed) {
                if *ours == Backing::Hardware {
                    *ours = theirs;
                }
            }
            let offcore =
                ours.registers.has_offcore_response() && theirs.registers.has_offcore_response();
            ours.fit_registers(offcore);
            ours.core_type = ours
                .core_type
                .filter(|_| ours.core_type == theirs.core_type);
        }
        self
    }
}

fn common_plan(hosts: &[Host], settings: &Settings) -> Result<Plan, NoBaseline> {
    let mut common: Option<Plan> = None;
    for (position, host) in hosts.iter().enumerate() {
        let plan = host
            .plan(Some(settings))
            .map_err(|cause| NoBaseline::Unfit {
                host: position,
                cause,
            })?;
        common = Some(match common {
            Some(common) => common.intersect(plan),
            None => plan,
        });
    }
    common.ok_or(NoBaseline::NoHosts)
}

impl Host {
    /// What a VM with this baseline gets here: the baseline, less what the settings take away.
    #[doc(hidden)]
    pub fn plan_within(
        &self,
        baseline: &Plan,
        settings: Option<&Settings>,
    ) -> Result<Plan, PlanError> {
        let mut plan = baseline.clone();
        match (settings, &mut plan.counters) {
            (None, counters) => *counters = None,
            (Some(_), None) => return Err(widens("vpmc.enable", "TRUE", "no counters").into()),
            (Some(settings), Some(counters)) => {
                settings.validate()?;
                if settings.model == Model::Generic
                    || settings.backend == BackendKind::Clock
                    || settings.events.is_portable()
                {
                    counters.drop_topdown(&mut plan.identity);
                }
                counters.narrow_model(&mut plan.identity, settings.model)?;
                counters.narrow_backend(settings)?;
                counters.narrow_events(&settings.events)?;
                counters.limit_general(settings.general_counters)?;
                if counters.backend == BackendKind::Kvm {
                    // The baseline does not say whether its other hosts have PerfMonV2.
                    counters.fit_to_kvm(&Pmu {
                        version: 1,
                        ..self.pmu(None)
                    })?;
                }
            }
        }
        self.adopt(&plan).map_err(PlanError::BelowBaseline)
    }

    pub(super) fn can_join_baseline(&self) -> bool {
        self.plan(Some(&Settings::default())).is_ok()
    }
}

fn widens(key: &'static str, value: impl ToString, baseline_has: &str) -> SettingsError {
    let problem =
        format!("goes beyond the baseline, which has {baseline_has}; remove one of the two");
    SettingsError::new(key, value, problem)
}

impl CounterPlan {
    fn make_portable(&mut self) {
        self.codes = EventCodes::Portable;
        self.fixed.truncate(FIXED_SLOTS);
        self.fit_registers(false);
    }

    /// The model's identity goes too, since perf would expect the metrics of it.
    fn drop_topdown(&mut self, identity: &mut Identity) {
        if self.has_topdown() {
            *identity = Identity::generic(identity.vendor);
            self.fixed.truncate(FIXED_SLOTS);
            self.fit_registers(false);
        }
    }

    fn narrow_model(&mut self, identity: &mut Identity, model: Model) -> Result<(), SettingsError> {
        match (model, identity.vendor) {
            (Model::Auto | Model::Generic, _) => {}
            (Model::Intel, Vendor::Intel) | (Model::Amd, Vendor::Amd) => {
                *identity = Identity::generic(identity.vendor);
                self.make_portable();
            }
            _ => {
                return Err(widens(
                    "vpmc.model",
                    model,
                    &format!("the identity {identity}"),
                ));
            }
        }
        Ok(())
    }

    fn narrow_backend(&mut self, settings: &Settings) -> Result<(), SettingsError> {
        self.freeze_mode = settings.freeze_mode;
        match (settings.backend, self.backend) {
            (BackendKind::Auto, BackendKind::Clock) if self.freeze_mode == FreezeMode::Guest => {
                Err(widens(
                    "vpmc.freezeMode",
                    self.freeze_mode,
                    "the clock backend",
                ))
            }
            (BackendKind::Auto | BackendKind::Perf, BackendKind::Perf) => Ok(()),
            (BackendKind::Auto, BackendKind::Clock) | (BackendKind::Clock, _) => {
                let most = self.general.len();
                (self.general, self.fixed) = clock_counters(self.registers.vendor());
                self.general.truncate(most);
                (self.backend, self.core_type) = (BackendKind::Clock, None);
                self.make_portable();
                Ok(())
            }
            (BackendKind::Kvm, BackendKind::Perf) if self.codes == EventCodes::Portable => Err(
                widens("vpmc.backend", BackendKind::Kvm, "only the portable events"),
            ),
            (BackendKind::Kvm, BackendKind::Perf) => {
                self.backend = BackendKind::Kvm;
                self.fixed.truncate(FIXED_SLOTS);
                self.fit_registers(false);
                Ok(())
            }
            (wanted, has) => Err(widens(
                "vpmc.backend",
                wanted,
                &format!("the {has} backend"),
            )),
        }
    }

    fn narrow_events(&mut self, events: &EventSelection) -> Result<(), SettingsError> {
        match (events, &self.events) {
            (EventSelection::All, _) => {}
            (EventSelection::Only(wanted), EventSelection::Only(has))
                if !wanted.iter().all(|name| has.contains(name)) =>
            {
                return Err(widens(
                    "vpmc.events",
                    events,
                    &format!("the events {}", self.events),
                ));
            }
            _ => self.events = events.clone(),
        }
        Ok(())
    }
}

#[cfg(test)]
#[path = "baseline_test.rs"]
mod tests;
