//! Tests that run pmcvm against real guests.

mod awkward_hosts;
mod bare_metal;
mod command;
mod common;
mod debuggers;
mod differential;
mod disks;
mod embedding;
mod endings;
mod firmware;
mod host_files;
mod hostile;
mod hosts;
mod identities;
mod intel;
mod linux;
mod migration;
mod perf;
mod profiler;
mod reruns;
mod sampling;
mod scenarios;
mod side_effects;
mod traffic;
mod workspace;
