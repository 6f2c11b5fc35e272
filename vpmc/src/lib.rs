//! Virtual x86 performance counters for any VMM.
#![warn(missing_docs)]

mod backend;
mod event;
mod identity;
mod plan;
mod settings;

pub use event::PortableEvent;
pub use identity::{Identity, Vendor};
pub use plan::{AmdInterface, Backing, CoreType, CounterPlan, EventCodes, Registers};
pub use settings::{
    BackendKind, EventName, EventSelection, FreezeMode, Model, Settings, Unavailable,
};
