//! The machine that we run on.

use std::arch::x86_64::__cpuid_count;
use std::{fs, io, panic, thread};

use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use vpmc::{Cpuid, Pmu, Vendor};

use super::Machine;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Local;

impl Machine for Local {
    fn allowed_cpus(&self) -> io::Result<Vec<usize>> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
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

    fn kvm_cpuid(&self) -> io::Result<Vec<(u32, u32, [u32; 4])>> {
        let supported = kvm_ioctls::Kvm::new()?.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        let entries = supported.as_slice().iter();
        Ok(entries
            .map(|entry| {
                (
                    entry.function,
                    entry.index,
                    [entry.eax, entry.ebx, entry.ecx, entry.edx],
                )
            })
            .collect())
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

/// Runs `work` on a thread of its own, so that the caller keeps its affinity.
fn on_cpu<T: Send>(cpu: usize, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    thread::scope(|scope| {
        let pinned = thread::Builder::new().spawn_scoped(scope, || {
            sched_setaffinity(THIS_THREAD, &only)?;
            work()
        })?;
        pinned
            .join()
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
