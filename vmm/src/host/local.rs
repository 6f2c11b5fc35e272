//! The machine that we run on.

use std::arch::x86_64::__cpuid_count;
use std::{fs, io};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use vpmc::{Cpuid, Pmu, Vendor};

use super::Machine;
use crate::cpuid::Leaves;
use crate::machine::Pinned;

pub struct Local;

impl Machine for Local {
    fn allowed_cpus(&self) -> io::Result<Vec<usize>> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        Ok((0..CpuSet::count())
            .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
            .collect())
    }

    fn cpuid(&self, cpu: usize) -> io::Result<Cpuid> {
        on_cpu(cpu, || Ok(Cpuid::capture(cpu, execute_cpuid)))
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
}

#[allow(
    unsafe_code,
    unused_unsafe,
    reason = "older compilers declare the intrinsic unsafe"
)]
pub fn execute_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    // SAFETY: every x86-64 processor has the instruction, and it accepts any leaf.
    let result = unsafe { __cpuid_count(leaf, subleaf) };
    [result.eax, result.ebx, result.ecx, result.edx]
}

fn on_cpu<T>(cpu: usize, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let _pinned = Pinned::to(&[cpu]).map_err(io::Error::other)?;
    work()
}
