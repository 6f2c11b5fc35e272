//! Watches a guest from outside, for `stat`, `profile` and `tax`.
//!
//! The VM's process does only what must happen on a vCPU's thread, which is all in [`agent`]. The
//! command asks for that over one connection, and does the rest in a process of its own, so a
//! command that stalls or dies costs the guest nothing.

pub mod activity;
pub mod agent;
pub mod barrier;
pub mod collector;
pub mod formats;
mod guest;
pub mod host_events;
pub mod hypervisor;
pub mod linux;
pub mod perf;
mod process;
pub mod protocol;
pub mod ranking;
pub mod record;
pub mod recording;
pub mod sample;
pub mod target;
pub mod tax;
pub mod trace;
pub mod user;
