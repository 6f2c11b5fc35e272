//! The fuzz targets. libFuzzer calls them through `scripts/fuzz`, and the tests with seeded noise.
//!
//! A target takes its input as a series of choices, and builds from them something close to what a
//! user, a peer or a guest would give, with the right magic numbers and checksums. It panics on a
//! finding. An error only means that the product refused the input, as it may.

mod commands;
mod edits;
mod hosts;
mod images;
mod migration;
mod network;
mod pc;
mod processes;
mod share;
mod symbols;
mod virtio;
mod vmx;

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use arbitrary::Unstructured;
use vm_memory::{Bytes, GuestAddress};

use crate::hv::memory::GuestRam;

type Target = fn(&mut Unstructured) -> Result<()>;

/// Makes the table of targets, and a seeded test for each that runs this many inputs.
macro_rules! targets {
    ($($name:ident: $target:path, $inputs:literal;)*) => {
        #[cfg(fuzzing)]
        const TARGETS: &[(&str, Target)] = &[
            ("registers", |input| {
                vpmc::fuzz::registers(input.bytes(input.len())?);
                Ok(())
            }),
            ("rdpmc", |input| Ok(vpmc_kvm::fuzz::trap(input).map(drop)?)),
            $((stringify!($name), $target),)*
        ];

        #[cfg(test)]
        mod seeded {
            use super::*;
            $(#[test]
            fn $name() {
                run_seeded($target, $inputs);
            })*
        }
    };
}

targets! {
    vmx: vmx::settings, 500;
    dumps: hosts::dump, 200;
    profiles: hosts::profile_and_baseline, 300;
    state: migration::saved_state, 100;
    stream: migration::stream, 100;
    virtio: virtio::queues, 300;
    frames: network::frames, 500;
    commands: commands::channel, 200;
    pc: pc::devices, 300;
    boot_loaders: pc::boot_loaders, 500;
    share: share::requests, 100;
    images: images::kernel_or_disk, 300;
    qcow: images::qcow2, 300;
    vmdk: images::sparse_vmdk, 300;
    symbols: symbols::in_memory_or_a_file, 100;
    processes: processes::kernel_structures, 300;
    programs: processes::program_and_stack, 100;
}

/// Runs the target that `PMCVM_FUZZ_TARGET` names.
#[cfg(fuzzing)]
pub fn run_chosen_target(input: &[u8]) {
    static CHOSEN: std::sync::LazyLock<Target> = std::sync::LazyLock::new(|| {
        let name = std::env::var("PMCVM_FUZZ_TARGET").unwrap_or_default();
        let found = TARGETS.iter().find(|(known, _)| *known == name);
        found.expect("PMCVM_FUZZ_TARGET names a target").1
    });
    _ = CHOSEN(&mut Unstructured::new(input));
}

/// Fails too if so few inputs get to the end that the target proves little.
#[cfg(test)]
fn run_seeded(target: Target, inputs: usize) {
    let accepted = (0..inputs).filter(|&seed| {
        let mut input = [0; 512];
        fastrand::Rng::with_seed(seed as u64).fill(&mut input);
        let outcome = target(&mut Unstructured::new(&input));
        println!(
            "seed {seed}: {:?}",
            outcome.as_ref().map_err(|it| format!("{it:#}"))
        );
        outcome.is_ok()
    });
    let accepted = accepted.count();
    assert!(accepted >= inputs / 10, "only {accepted} were accepted");
}

/// A file in memory, which has its path for as long as it is open.
fn file_of(contents: &[u8]) -> (File, PathBuf) {
    let file = crate::base::input::in_memory(contents).unwrap();
    let path = crate::base::input::path_to(&file);
    (file, path)
}

/// Small enough to compare after each step.
const RAM_SIZE: usize = 0x1_0000;

fn small_ram() -> GuestRam {
    GuestRam::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap()
}

fn contents(ram: &GuestRam) -> Vec<u8> {
    let mut bytes = vec![0; RAM_SIZE];
    ram.read_slice(&mut bytes, GuestAddress(0)).unwrap();
    bytes
}

/// The address of each byte that differs.
fn changes(before: &[u8], after: &[u8]) -> Vec<usize> {
    const STRIDE: usize = 256;
    let differs = |&at: &usize| before[at..][..STRIDE] != after[at..][..STRIDE];
    let stretches = (0..RAM_SIZE).step_by(STRIDE).filter(differs);
    let addresses = stretches.flat_map(|start| start..start + STRIDE);
    addresses.filter(|&at| before[at] != after[at]).collect()
}
