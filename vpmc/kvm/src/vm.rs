//! What the vCPUs of one VM share, and how KVM is set up for them.

use std::sync::{Arc, Mutex};

use kvm_bindings::{
    CpuId, KVM_CAP_HALT_POLL, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, Msrs, kvm_enable_cap,
    kvm_msr_entry,
};
use kvm_ioctls::{Kvm, VmFd};
use vpmc::{BackendKind, FreezeMode, HostCheck, Onlooker, Plan};

use crate::error::{Context, Error, Result};
use crate::kvm_pmu::Tap;
use crate::notice::{Notice, Notifier};
use crate::{Patches, kick, lock, msr_filter, preflight};

/// The counters of one VM. Its clones share everything, so give one to each vCPU's thread.
#[derive(Clone)]
pub struct VmCounters(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub plan: Plan,
    pub vm: Arc<VmFd>,
    pub patches: Mutex<Patches>,
    pub notifier: Notifier,
    pub host_check: Option<HostCheck>,
    /// If the plan leaves the counters to KVM.
    pub tap: Option<Tap>,
}

/// While it lives, [`VcpuCounters::inspect`](crate::VcpuCounters::inspect) misses no event.
#[doc(hidden)]
pub struct Watch(VmCounters);

impl Drop for Watch {
    fn drop(&mut self) {
        _ = self.0.count_watchers(-1);
    }
}

impl VmCounters {
    /// Sets `vm` up for `plan`. Call it before the first vCPU is created.
    ///
    /// It tests the host with a scratch VM that has `cpuid`, on the calling thread, which must be on
    /// the plan's core type. It takes over the VM's MSR filter, and the process's handler for
    /// [`KICK_SIGNAL`](crate::KICK_SIGNAL). A plan without counters is fine too.
    ///
    /// `notify` gets each [`Notice`] once, on any thread, and always before the vCPU that it
    /// concerns runs again. That may be within this call, or as a vCPU's counters are dropped. Other
    /// vCPUs may wait for it, so it must not wait for them: set a flag, and return.
    ///
    /// # Errors
    ///
    /// If the guest's counts would be wrong on this host.
    pub fn new(
        kvm: &Kvm,
        vm: &Arc<VmFd>,
        plan: &Plan,
        cpuid: &CpuId,
        notify: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Result<Self> {
        kick::install_handler()?;
        let (notifier, mut host_check, mut tap) = (Notifier::new(notify), None, None);
        match &plan.counters {
            None => disable_kvm_pmu(vm)?,
            Some(counters) if counters.backend == BackendKind::Kvm => {
                tap = Onlooker::new(plan)
                    .map(|it| Tap::new(vm, plan, &it))
                    .transpose()?;
            }
            Some(counters) => {
                host_check = preflight::run(kvm, cpuid, counters)?;
                if let Some(incident) = host_check.as_ref().and_then(HostCheck::incident) {
                    notifier.tell_once(Notice::Incident(incident));
                }
                disable_kvm_pmu(vm)?;
                msr_filter::install(vm)?;
                if counters.freeze_mode != FreezeMode::Guest {
                    disable_halt_polling(vm)?;
                }
            }
        }
        Ok(Self(Arc::new(Shared {
            plan: plan.clone(),
            vm: Arc::clone(vm),
            patches: Mutex::default(),
            notifier,
            host_check,
            tap,
        })))
    }

    /// With KVM's own PMU, this makes each write to a counter return to user space.
    #[doc(hidden)]
    pub fn watch(&self) -> Result<Watch> {
        self.count_watchers(1).map(|()| Watch(self.clone()))
    }

    fn count_watchers(&self, change: isize) -> Result<()> {
        (self.0.tap.iter()).try_for_each(|tap| tap.count_watchers(&self.0.vm, change))
    }

    /// For a snapshot. Call it while every vCPU is paused.
    pub fn patches(&self) -> Patches {
        lock(&self.0.patches).clone()
    }

    /// Takes on the patches of a snapshot, before any vCPU has run.
    ///
    /// # Errors
    ///
    /// If this crate cannot have made them.
    pub fn restore_patches(&self, patches: Patches) -> Result<()> {
        if !patches.is_within_limits() {
            return Err(Error::TooManyPatches);
        }
        *lock(&self.0.patches) = patches;
        Ok(())
    }
}

/// KVM polls for a while before a halted vCPU sleeps, which any count of the hypervisor would take
/// for work. [`VmCounters::new`] does this for the freeze modes that need it.
///
/// # Errors
///
/// If KVM is older than Linux 5.8.
pub fn disable_halt_polling(vm: &VmFd) -> Result<()> {
    enable(vm, KVM_CAP_HALT_POLL, 0).context("cannot turn off halt polling")
}

/// Filtering the MSRs is not enough: RDPMC would read KVM's idle counters, and give zero.
/// Without the capability, KVM either has no PMU or is older than Linux 5.18 and cannot turn it off.
pub(crate) fn disable_kvm_pmu(vm: &VmFd) -> Result<()> {
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
        enable(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into())
            .context("cannot turn off KVM's own PMU")?;
    }
    Ok(())
}

pub(crate) fn enable(vm: &VmFd, cap: u32, argument: u64) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap {
        cap,
        args: [argument, 0, 0, 0],
        ..Default::default()
    })
}

pub(crate) fn one_msr(index: u32, data: u64) -> Msrs {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).expect("a list may have one entry")
}
