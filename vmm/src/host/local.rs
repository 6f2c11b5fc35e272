//! The system that we run on.

use std::{fs, io};

use kvm_bindings::Msrs;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use vpmc::registers::intel::PERF_CAPABILITIES;
use vpmc::{Cpuid, Pmu, Vendor};

use super::System;
use crate::base::Pinned;
use crate::hv::cpuid::Leaves;
use crate::hv::kvm::msr_entry;

pub struct Local;

impl System for Local {
    fn allowed_cpus(&self) -> io::Result<Vec<usize>> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        Ok((0..CpuSet::count())
            .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
            .collect())
    }

    fn cpuid(&self, cpu: usize) -> io::Result<Cpuid> {
        on_cpu(cpu, || Ok(Cpuid::capture(cpu, vpmc_kvm::host_cpuid)))
    }

    fn probe(&self, cpu: usize, pmu: &mut Pmu, vendor: Vendor) -> io::Result<()> {
        on_cpu(cpu, || pmu.probe(vendor))
    }

    fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(path)
            .ok()
            .map(|text| text.trim().to_owned())
    }

    fn kvm_cpuid(&self) -> io::Result<Leaves> {
        Leaves::reported_by(&kvm_ioctls::Kvm::new()?)
    }

    fn kvm_perf_capabilities(&self) -> Option<u64> {
        let mut list = Msrs::from_entries(&[msr_entry((PERF_CAPABILITIES, 0))]).ok()?;
        let count = kvm_ioctls::Kvm::new().ok()?.get_msrs(&mut list).ok()?;
        Some(list.as_slice()[..count].first()?.data)
    }
}

fn on_cpu<T>(cpu: usize, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let _pinned = Pinned::to(&[cpu]).map_err(io::Error::other)?;
    work()
}
