//! Virtual x86 performance counters for any VMM.
#![warn(missing_docs)]

mod backend;
mod capabilities;
mod event;
mod identity;
mod plan;
mod settings;

pub use capabilities::{
    Aspect, Cpuid, CpuidError, Features, Host, Mismatch, NoBaseline, PlanError, Pmu, Remedy, Rule,
    Verdict,
};
pub use event::PortableEvent;
pub use identity::{Identity, Vendor};
pub use plan::{
    AmdInterface, Backing, CoreType, CounterPlan, EventCodes, Invalid, Plan, Registers,
};
pub use settings::{
    BackendKind, EventName, EventSelection, FreezeMode, Model, Settings, SettingsError,
    Unavailable, ValueError,
};
