//! Why a guest cannot have counters, or cannot go on.

use std::io;

use vpmc::{CpuidError, HostCheckError, PlanError, Vendor};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message says what to do about it, if anything helps. Print its `source` too.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// KVM refused a request that every host should take.
    #[error(transparent)]
    Kvm(#[from] kvm_ioctls::Error),
    /// Some other system call failed.
    #[error("{action}")]
    System {
        /// What could not be done.
        action: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
    /// The host's CPUID makes no sense.
    #[error(transparent)]
    Cpuid(#[from] CpuidError),
    /// The host cannot give what the settings ask for.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// The host's counters cannot count a guest.
    #[error(transparent)]
    HostCheck(#[from] HostCheckError),
    /// The host's kernel is too old to filter MSRs.
    #[error("KVM cannot pass MSR accesses to a VMM; use Linux 5.10 or later on the host")]
    NoUserSpaceMsrs(#[source] kvm_ioctls::Error),
    /// The host's kernel is too old to leave RDPMC to the VMM.
    #[error(
        "this host's KVM (Linux {release}) answers a guest's RDPMC with zero and does not let it \
         fault, so every count would be wrong; use a host with Linux 6.9 or later on AMD, or 5.18 \
         or later on Intel{}",
        if *.kvm_pmu_would_do { OR_KVM_PMU } else { "" }
    )]
    RdpmcReadsZero {
        /// The kernel's release.
        release: String,
        /// Whether the host has hardware counters, which KVM's own PMU could use.
        kvm_pmu_would_do: bool,
    },
    /// KVM's own PMU lacks a feature of the plan.
    #[error("KVM's PMU has no full-width writes on this host; set vpmc.backend=perf")]
    NoFullWidthWrites,
    /// Counts that are derived from CPU time need that rate.
    #[error("KVM does not know the rate of this host's time-stamp counter")]
    UnknownTscRate,
    /// [`plan`](crate::plan) was asked for KVM's own PMU.
    #[error(
        "vpmc.backend is kvm, which needs a plan for the counters that KVM offers; \
         use vpmc.backend=auto, or make that plan with Host::plan"
    )]
    PlanForKvmPmu,
    /// [`announce_counters`](crate::announce_counters) was given another vendor's CPUID.
    #[error(
        "the plan is for an {0} processor, and the guest's CPUID names another vendor; \
         use vpmc.model=auto, or give the guest that vendor's CPUID first"
    )]
    OtherVendor(Vendor),
    /// The counters count their thread, so each vCPU needs its own.
    #[error("this thread runs another vCPU already; give each vCPU a thread of its own")]
    ThreadInUse,
    /// Saved [`Patches`](crate::Patches) that this crate cannot have made.
    #[error("the patch table is too long")]
    TooManyPatches,
    /// KVM's own PMU lacks this register of the plan.
    #[error("KVM's PMU has no register {0:#x} on this host; set vpmc.backend=perf")]
    NoKvmCounter(u32),
    /// [`SavedKvmCounters`](crate::SavedKvmCounters) of another plan.
    #[error("the saved registers of KVM's PMU do not match the plan")]
    OtherKvmCounters,
    /// KVM's own PMU has refused or changed a saved value.
    #[error(
        "this host's KVM does not keep {value:#x} in its counter register {msr:#x}, so a count would \
         be wrong; use a host with the same processor and kernel as the source"
    )]
    KvmCounterChanged {
        /// The register.
        msr: u32,
        /// What was saved.
        value: u64,
    },
}

const OR_KVM_PMU: &str = ", or KVM's own PMU with `--set vpmc.backend=kvm --freeze-mode guest`";

/// Says what a failed system call was for.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|error| Error::System {
            action,
            source: error.into(),
        })
    }
}
