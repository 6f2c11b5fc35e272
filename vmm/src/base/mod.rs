//! What every layer needs, and which knows nothing of a VM's insides.

mod affinity;
pub mod compression;
mod exit;
pub mod format;
pub mod input;
pub mod json_lines;
pub mod logging;
pub mod rlimits;
pub mod sandbox;
mod sync;
pub mod text;
pub mod vmware;
pub mod x86;

pub use affinity::Pinned;
pub use exit::{ExitHandle, ExitReason};
pub use format::Format;
pub use sync::{lock, shared};

/// The reasons why a host cannot run a VM, as opposed to a failure in finding out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Incompatible(pub String);
