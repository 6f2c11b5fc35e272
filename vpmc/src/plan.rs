//! The counters that one VM gets, as plain data.

use serde::{Deserialize, Serialize};

use crate::{BackendKind, EventSelection, FreezeMode};

/// Which of AMD's register sets the guest is told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AmdInterface {
    /// The four counters of family 10h.
    Legacy,
    /// Six core counters.
    Core,
    /// Any number of core counters, and the global registers.
    PerfMonV2,
}

/// The register family that the guest programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Registers {
    /// Intel's architectural performance monitoring.
    Intel {
        /// The version in CPUID leaf 0xA.
        version: u8,
        /// Whether the IA32_A_PMCx aliases exist.
        full_width_writes: bool,
        /// Whether the two off-core response selectors exist.
        offcore_response: bool,
    },
    /// AMD's core counters.
    Amd(AmdInterface),
}

/// What stands behind one of the guest's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backing {
    /// One of the host's hardware counters.
    Hardware,
    /// The vCPU thread's CPU time, which serves for cycles only.
    Clock,
    /// Nothing: the host holds this counter, and it stands still.
    Held,
}

/// How the event codes that the guest writes reach the host.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventCodes {
    /// They pass through, and mean what they mean on processors with this event list.
    Native(String),
    /// Only the portable events exist, and they are translated.
    Portable,
}

/// One kind of core in a hybrid processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CoreType {
    /// P-cores, which Linux calls `cpu_core`.
    Performance,
    /// E-cores, which Linux calls `cpu_atom`.
    Efficiency,
}

/// The counters of every vCPU of one VM.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct CounterPlan {
    /// The register family.
    pub registers: Registers,
    /// The general counters, in order. There are at most 8.
    pub general: Vec<Backing>,
    /// Intel's fixed counters: instructions, core cycles, reference cycles. Empty for AMD.
    pub fixed: Vec<Backing>,
    /// Bits in each counter.
    pub width: u8,
    /// What event codes mean.
    pub codes: EventCodes,
    /// Which events may be counted.
    pub events: EventSelection,
    /// Whether the hypervisor's work is counted.
    pub freeze_mode: FreezeMode,
    /// Where counts come from. Never `Auto`.
    pub backend: BackendKind,
    /// On a hybrid host, the cores that the vCPUs must be pinned to.
    pub core_type: Option<CoreType>,
}
