#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod cpuid;
mod emulated;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod held_kick;
mod host;
mod interrupt;
mod kick;
mod kvm_pmu;
mod msr_filter;
mod notice;
mod paging;
mod patches;
mod predictor_flush;
mod preflight;
mod rdpmc;
mod read_window;
mod segment;
mod sync_regs;
mod traffic;
mod vcpu;
mod vm;
mod x86;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cpuid::announce_counters;
pub use error::{Error, Result};
pub use host::{host_cpuid, plan, probe_host};
pub use kick::{KICK_SIGNAL, KickTimer};
pub use kvm_pmu::{KVM_PMU_LIMITS, SavedKvmCounters};
pub use notice::{Notice, Severity};
pub use paging::{AddressSpace, TopTable};
pub use patches::{Patches, TRAP_PORT, Unpatchable};
pub use predictor_flush::PredictorFlush;
pub use segment::load_segment;
pub use traffic::Traffic;
pub use vcpu::{Exit, ExitCounts, VcpuCounters};
#[doc(hidden)]
pub use vm::Watch;
pub use vm::{VmCounters, disable_halt_polling};
pub use vpmc;

/// One vCPU's panic must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
