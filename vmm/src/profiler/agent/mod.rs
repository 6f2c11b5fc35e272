//! The VM's side of the profiler. It reaches the vCPUs through the machine's hooks.

mod accounting;
mod guest_view;
mod kvm_statistics;
mod sampler;
mod session;
mod ticker;

pub use accounting::LOST;
pub use session::Agent;
