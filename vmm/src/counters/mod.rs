//! All that ties the counter emulator to KVM: the MSR filter, the RDPMC trap and the interrupt.

mod filter;
mod forecast;
mod interrupt;
mod patches;
mod preflight;
pub mod rdpmc;
mod reporter;
mod vcpu;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use kvm_bindings::{KVM_CAP_HALT_POLL, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vpmc::{BackendKind, FreezeMode, HostCheck, Plan, Registers};

pub use patches::{Patches, TRAP_PORT};
use reporter::Reporter;
pub use vcpu::VcpuCounters;

use crate::cpuid::Leaves;
use crate::devices::lock;
use crate::kvm;
use crate::machine::Ending;

/// What the vCPUs of a VM with emulated counters share.
pub struct VmCounters {
    plan: Plan,
    vm: Arc<VmFd>,
    patches: Mutex<Patches>,
    reporter: Reporter,
}

impl VmCounters {
    pub fn patches(&self) -> Patches {
        lock(&self.patches).clone()
    }

    pub fn restore_patches(&self, patches: Patches) -> Result<()> {
        ensure!(patches.is_within_limits(), "the patch table is too long");
        *lock(&self.patches) = patches;
        Ok(())
    }
}

/// How a VM's counters are provided.
pub enum Counters {
    Off,
    /// By KVM's own PMU.
    InKernel(Registers),
    Emulated {
        shared: Arc<VmCounters>,
        _host_check: Option<HostCheck>,
    },
}

/// What [`Counters::set_up`] needs to know of the VM.
pub struct Setup<'a> {
    pub kvm: &'a Kvm,
    pub vm: &'a Arc<VmFd>,
    pub plan: &'a Plan,
    pub cpuid: &'a Leaves,
    pub host_cpus: &'a [usize],
    pub strict: bool,
    pub ending: &'a Ending,
}

impl Counters {
    /// Call this before the first vCPU is created.
    pub fn set_up(setup: &Setup) -> Result<Self> {
        let Setup { vm, plan, .. } = *setup;
        let Some(counters) = &plan.counters else {
            turn_off_kvms_pmu(vm)?;
            return Ok(Self::Off);
        };
        if counters.backend == BackendKind::Kvm {
            ensure!(
                kvm_has_pmu(vm),
                "vpmc.backend is kvm, but KVM has no PMU on this host; \
                 check /sys/module/kvm/parameters/enable_pmu, or set vpmc.backend=auto"
            );
            return Ok(Self::InKernel(counters.registers));
        }

        let host_check = preflight::run(setup, counters)?;
        let reporter = Reporter::new(setup.strict, setup.ending.clone());
        if let Some(incident) = host_check.as_ref().and_then(HostCheck::incident) {
            reporter.report(incident, incident.affects_results());
        }
        turn_off_kvms_pmu(vm)?;
        filter::install(vm)?;
        if counters.freeze_mode != FreezeMode::Guest {
            // KVM polls for a while before a halted vCPU sleeps, and that would count as work.
            kvm::enable(vm, KVM_CAP_HALT_POLL, 0).context("cannot turn off halt polling")?;
        }
        Ok(Self::Emulated {
            shared: Arc::new(VmCounters {
                plan: plan.clone(),
                vm: Arc::clone(vm),
                patches: Mutex::default(),
                reporter,
            }),
            _host_check: host_check,
        })
    }

    /// Call this once the vCPU has its CPUID. The result is for the vCPU's thread.
    pub fn prepare_vcpu(&self, vcpu: &VcpuFd) -> Result<Option<Arc<VmCounters>>> {
        const PERF_CAPABILITIES: u32 = 0x345;
        const FULL_WIDTH_WRITES: u64 = 1 << 13;
        match self {
            Self::Emulated { shared, .. } => return Ok(Some(Arc::clone(shared))),
            Self::InKernel(Registers::Intel { .. }) => ensure!(
                kvm::set_msr(vcpu, PERF_CAPABILITIES, FULL_WIDTH_WRITES)?,
                "KVM's PMU has no full-width writes on this host; set vpmc.backend=perf"
            ),
            Self::InKernel(_) | Self::Off => {}
        }
        Ok(None)
    }
}

fn kvm_has_pmu(vm: &VmFd) -> bool {
    vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0
}

/// Filtering the MSRs is not enough: RDPMC would read KVM's idle counters, and give zero.
fn turn_off_kvms_pmu(vm: &VmFd) -> Result<()> {
    if kvm_has_pmu(vm) {
        kvm::enable(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into())
            .context("cannot turn off KVM's own PMU")?;
    }
    Ok(())
}
