#![doc = include_str!("../README.md")]
#![warn(missing_docs)]
#![cfg_attr(
    fuzzing,
    allow(dead_code, reason = "the fuzzer borrows the tests' fakes")
)]

mod backend;
mod capabilities;
mod catalogue;
mod decode;
mod event;
mod guest_cpuid;
mod host_check;
mod identity;
mod incident;
#[doc(hidden)]
pub mod perf_event;
mod plan;
mod pmu;
mod policy;
#[doc(hidden)]
pub mod registers;
mod settings;
mod translate;

pub use capabilities::{
    Aspect, Cpuid, CpuidError, Features, Host, Mismatch, PlanError, Pmu, Remedy, Rule, Verdict,
};
pub use event::PortableEvent;
pub use host_check::{HostCheck, HostCheckError};
pub use identity::{Identity, Vendor};
pub use incident::Incident;
pub use plan::{
    AmdInterface, Backing, CoreType, CounterPlan, EventCodes, Invalid, Plan, Registers,
};
pub use pmu::{Access, COUNTER_MSRS, SavedCounters, VirtualPmu};
pub use registers::RDPMC_OPERANDS;
pub use settings::{
    BackendKind, EventName, EventSelection, FreezeMode, Model, Settings, SettingsError,
    Unavailable, ValueError,
};

// These serve pmcvm's own commands, and are no part of the API.
#[doc(hidden)]
pub use capabilities::{NoBaseline, WhyGeneric};
#[doc(hidden)]
pub use catalogue::{EventClass, EventDescription};
#[cfg(fuzzing)]
pub use pmu::fuzz;
#[doc(hidden)]
pub use pmu::{CounterMsrs, CounterUse, EventFilter, Inspection, Onlooker};
