//! What the user asks of the counters, before any host is known.

use serde::{Deserialize, Serialize};

use crate::PortableEvent;

/// Whether counters run while the hypervisor works for a vCPU (`vpmc.freezeMode`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// As `Host` where stock kernels work with that identity, else a generic one.
    #[default]
    Auto,
    /// The host's identity and its core events.
    Host,
    /// Intel's registers on any host, with the portable events.
    Intel,
    /// AMD's registers on any host, with the portable events.
    Amd,
}

/// Where counts come from (`vpmc.backend`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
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
