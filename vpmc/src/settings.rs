//! What the user asks of the counters, before any host is known.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};
use thiserror::Error;

use crate::PortableEvent;
use crate::plan::MAX_EVENTS;
use crate::translate::SLOTS_CODE;

/// Whether counters run while the hypervisor works for a vCPU (`vpmc.freezeMode`).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, Serialize, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FreezeMode {
    /// Every event counts the hypervisor's work, except instructions and branches retired.
    #[default]
    Hybrid,
    /// No event counts the hypervisor's work.
    Guest,
    /// Every event counts the hypervisor's work.
    Vcpu,
}

/// The processor that the guest believes it is counting on (`vpmc.model`).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, Serialize, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// As `Host` where stock kernels and scripts work with that identity, else as `Generic`.
    #[default]
    Auto,
    /// The host's identity and its core events.
    Host,
    /// Intel's registers on any host, with the portable events.
    Intel,
    /// AMD's registers on any host, with the portable events.
    Amd,
    /// As `Host`, but with a generic identity and no top-down metrics on Intel's processors from
    /// Ice Lake on. The host's raw event codes still work.
    Generic,
}

/// Where counts come from (`vpmc.backend`).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, Serialize, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum BackendKind {
    /// `Perf`, or `Clock` on a host that has no counters.
    #[default]
    Auto,
    /// The host's hardware counters, through `perf_event_open`.
    Perf,
    /// Cycles only, derived from the vCPU thread's CPU time.
    Clock,
    /// The hypervisor's own PMU. This crate plans it and emulates nothing.
    Kvm,
}

/// How counters that the host holds appear to the guest (`vpmc.unavailable`).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, Serialize, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Unavailable {
    /// They are left out of CPUID.
    #[default]
    Hide,
    /// They are offered but dead, and look programmed at power-on.
    Mark,
}

/// One entry of `vpmc.events`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[non_exhaustive]
pub enum EventName {
    /// A name such as `cycles`.
    Portable(PortableEvent),
    /// A code such as `r01c4`, in the layout of the guest's event-select register.
    Raw(u64),
}

/// The events that a guest may count (`vpmc.events`).
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum EventSelection {
    /// Every core event that the model has.
    #[default]
    All,
    /// Only these.
    Only(Vec<EventName>),
}

/// The `vpmc.*` settings of one VM.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// `vpmc.freezeMode`.
    pub freeze_mode: FreezeMode,
    /// `vpmc.model`.
    pub model: Model,
    /// `vpmc.backend`.
    pub backend: BackendKind,
    /// `vpmc.numGenCtrs`: at most this many general counters.
    pub general_counters: Option<u8>,
    /// `vpmc.events`.
    pub events: EventSelection,
    /// `vpmc.unavailable`.
    pub unavailable: Unavailable,
}

/// A value that a setting cannot take.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{0}")]
pub struct ValueError(String);

/// Settings that contradict each other.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{key}={value} {problem}")]
pub struct SettingsError {
    key: &'static str,
    value: String,
    problem: String,
}

impl SettingsError {
    pub(crate) fn new(key: &'static str, value: impl ToString, problem: impl Into<String>) -> Self {
        Self {
            key,
            value: value.to_string(),
            problem: problem.into(),
        }
    }

    /// The `.vmx` key to blame.
    pub fn key(&self) -> &'static str {
        self.key
    }
}

impl Model {
    pub(crate) fn is_portable(self) -> bool {
        matches!(self, Self::Intel | Self::Amd)
    }
}

/// KVM's filter has 300 places, and AMD's merge event takes one.
const MOST_KVM_EVENTS: usize = 299;

impl EventSelection {
    pub(crate) fn suits_kvm(&self) -> bool {
        !matches!(self, Self::Only(names) if names.len() > MOST_KVM_EVENTS)
    }
}

impl Settings {
    /// Refuses the combinations that no host can serve.
    pub fn validate(&self) -> Result<(), SettingsError> {
        let Self {
            backend,
            freeze_mode,
            model,
            ..
        } = self;
        let problem = match backend {
            BackendKind::Clock if *freeze_mode == FreezeMode::Guest => {
                "cannot tell guest time from hypervisor time, and vpmc.freezeMode is guest; \
                 use hybrid or vcpu"
                    .to_owned()
            }
            BackendKind::Kvm if *freeze_mode != FreezeMode::Guest => format!(
                "never counts the hypervisor's work, and vpmc.freezeMode is {freeze_mode}; \
                 set vpmc.freezeMode=guest"
            ),
            BackendKind::Kvm if model.is_portable() => format!(
                "offers only the host's identity, and vpmc.model is {model}; set vpmc.model=host"
            ),
            BackendKind::Kvm if !self.events.suits_kvm() => format!(
                "can allow at most {MOST_KVM_EVENTS} events, and vpmc.events lists more; shorten it, \
                 or set vpmc.events=all"
            ),
            BackendKind::Kvm if self.unavailable == Unavailable::Mark => {
                "cannot offer dead counters, and vpmc.unavailable is mark; set it to hide"
                    .to_owned()
            }
            _ => return Ok(()),
        };
        Err(SettingsError::new("vpmc.backend", backend, problem))
    }
}

fn spell_all<T: fmt::Display>(items: &[T], separator: &str) -> String {
    items
        .iter()
        .map(T::to_string)
        .collect::<Vec<_>>()
        .join(separator)
}

/// Parses each enumeration by its variants' names, in any letter case.
macro_rules! parse_by_name {
    ($($choice:ty),*) => {$(
        impl FromStr for $choice {
            type Err = ValueError;

            fn from_str(text: &str) -> Result<Self, ValueError> {
                let mut choices = Self::VARIANTS.iter().copied();
                choices.find(|choice| choice.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
                    ValueError(format!("expected one of {}", spell_all(Self::VARIANTS, ", ")))
                })
            }
        }
    )*};
}

parse_by_name!(FreezeMode, Model, BackendKind, Unavailable);

impl FromStr for EventName {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.eq_ignore_ascii_case("slots") {
            return Ok(Self::Raw(SLOTS_CODE));
        }
        let raw = || {
            let digits = text.strip_prefix(['r', 'R'])?;
            let digits = digits.strip_prefix("0x").unwrap_or(digits);
            u64::from_str_radix(digits, 16)
                .ok()
                .filter(|_| !digits.starts_with('+'))
        };
        text.parse().ok().map(Self::Portable).or_else(|| raw().map(Self::Raw)).ok_or_else(|| {
            ValueError(format!(
                "{text:?} is not an event; expected all, portable, or a list of raw codes such as \
                 r01c4, the model's own names such as br_inst_retired.all_branches, and the names {}",
                spell_all(PortableEvent::VARIANTS, ", ")
            ))
        })
    }
}

impl fmt::Display for EventName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Portable(event) => event.fmt(f),
            Self::Raw(code) => write!(f, "r{code:04x}"),
        }
    }
}

impl EventSelection {
    /// Whether the guest may count nothing that is particular to a model.
    pub(crate) fn is_portable(&self) -> bool {
        let is_portable = |name: &EventName| matches!(name, EventName::Portable(_));
        matches!(self, Self::Only(names) if names.iter().all(is_portable))
    }

    fn portable() -> Self {
        Self::Only(
            PortableEvent::VARIANTS
                .iter()
                .copied()
                .map(EventName::Portable)
                .collect(),
        )
    }
}

impl FromStr for EventSelection {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        if text.eq_ignore_ascii_case("portable") {
            return Ok(Self::portable());
        }
        let names = text.split(',').map(|name| name.trim().parse());
        let mut names = names.collect::<Result<Vec<EventName>, _>>()?;
        names.sort_unstable();
        names.dedup();
        if names.len() > MAX_EVENTS {
            return Err(ValueError(format!(
                "expected at most {MAX_EVENTS} events, or all"
            )));
        }
        Ok(Self::Only(names))
    }
}

impl fmt::Display for EventSelection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            _ if *self == Self::portable() => f.write_str("portable"),
            Self::Only(names) => f.write_str(&spell_all(names, ",")),
        }
    }
}

impl TryFrom<String> for EventSelection {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        text.parse()
    }
}

impl From<EventSelection> for String {
    fn from(events: EventSelection) -> Self {
        events.to_string()
    }
}
