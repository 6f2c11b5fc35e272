//! A small KVM monitor whose guests get CPU performance counters that tell the truth.
//!
//! The modules are layers, which `docs/architecture.md` describes and `tests/layers.rs` enforces.
//!
//! This is a library only so that the fuzz targets can link to it. Nothing here is a public API.

mod base;
mod block;
mod boot;
mod cli;
mod command;
mod config;
mod devices;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod hv;
mod launch;
mod machine;
mod migration;
mod monitor;
mod network;
mod profiler;
mod selftest;
mod share;

#[doc(hidden)]
pub fn main() -> std::process::ExitCode {
    base::logging::init();
    cli::main()
}
