//! Runs one vCPU, and takes the exits that concern its counters.

use std::sync::Arc;

use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::GuestMemory;
use vpmc::{BackendKind, Inspection, Onlooker, VirtualPmu};

use crate::emulated::EmulatedPmu;
use crate::error::{Context, Error, Result};
use crate::held_kick::HeldKick;
use crate::kick::KickFlag;
use crate::kvm_pmu::{KvmPmu, SavedKvmCounters};
use crate::{TRAP_PORT, VmCounters};

/// Why [`VcpuCounters::run`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit<T> {
    /// For the counters, or for a [`Notice`](crate::Notice). Run the vCPU again, unless the notice
    /// made you stop it.
    Counters,
    /// For a signal, or because another vCPU has started this one. No instruction is half done, so
    /// this is when to pause the vCPU and to save it.
    Kicked,
    /// For the VMM's own handler, which returned this.
    Vmm(T),
}

/// A vCPU's returns from `KVM_RUN` so far, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExitCounts {
    /// Reads and writes of counter registers, with the RDPMCs of a Linux kernel.
    pub counter_registers: u64,
    /// Other RDPMCs, and the guest's own general-protection faults.
    pub rdpmc_traps: u64,
    /// Port and memory-mapped I/O.
    pub devices: u64,
    /// Each [`Exit::Kicked`].
    pub signals: u64,
}

impl ExitCounts {
    fn total(&self) -> u64 {
        self.counter_registers + self.rdpmc_traps + self.devices + self.signals
    }
}

/// The counters of one vCPU. They count the thread that made them, so they cannot leave it.
///
/// Dropping them passes on the last notices.
pub struct VcpuCounters<M: GuestMemory> {
    emulated: Option<EmulatedPmu<M>>,
    kvm_pmu: Option<KvmPmu>,
    held_kick: HeldKick,
    kick: KickFlag,
    exits: ExitCounts,
}

impl<M: GuestMemory> VcpuCounters<M> {
    /// Call this on the thread that will run `vcpu` and do nothing else, once the vCPU has its CPUID.
    /// `id` is the one that it was created with, and `memory` is all of the guest's RAM.
    ///
    /// # Errors
    ///
    /// If the thread has a vCPU already, or the host lacks something that the plan needs.
    pub fn new(vm: &VmCounters, vcpu: &VcpuFd, id: u8, memory: M) -> Result<Self> {
        let mut counters = Self {
            emulated: None,
            kvm_pmu: None,
            held_kick: HeldKick::new(),
            kick: KickFlag::new(vcpu)?,
            exits: ExitCounts::default(),
        };
        let shared = Arc::clone(&vm.0);
        match &vm.0.plan.counters {
            None => {}
            Some(plan) if plan.backend == BackendKind::Kvm => {
                let pmu = Onlooker::new(&vm.0.plan).map(|it| KvmPmu::new(shared, it, vcpu, id));
                counters.kvm_pmu = pmu.transpose()?;
            }
            Some(_) => counters.emulated = Some(EmulatedPmu::new(shared, memory, vcpu, id)?),
        }
        Ok(counters)
    }

    /// Takes the place of [`VcpuFd::run`]. It raises any overflow interrupt that is due, runs the
    /// guest, and gives `handle` each exit that is not for the counters.
    ///
    /// The first call returns [`Exit::Kicked`] at once, for a signal that came before [`Self::new`].
    /// It uses the run page's `kvm_valid_regs` and `immediate_exit`, and `KVM_SET_SIGNAL_MASK`, so leave
    /// those alone. It may return with [`KICK_SIGNAL`](crate::KICK_SIGNAL) blocked on this thread.
    ///
    /// # Errors
    ///
    /// If KVM cannot go on with the guest.
    #[inline]
    pub fn run<T>(
        &mut self,
        vcpu: &mut VcpuFd,
        handle: impl FnOnce(VcpuExit) -> T,
    ) -> Result<Exit<T>> {
        self.run_with(vcpu, VcpuFd::run, handle)
    }

    /// As [`Self::run`], for a VMM that makes the `KVM_RUN` call in a way of its own.
    ///
    /// # Errors
    ///
    /// If KVM cannot go on with the guest.
    #[inline]
    pub fn run_with<T>(
        &mut self,
        vcpu: &mut VcpuFd,
        enter: impl FnOnce(&mut VcpuFd) -> Result<VcpuExit, kvm_ioctls::Error>,
        handle: impl FnOnce(VcpuExit) -> T,
    ) -> Result<Exit<T>> {
        if let Some(pmu) = &mut self.emulated {
            pmu.deliver_interrupt(vcpu)?;
            if pmu.pass_incidents_on() {
                return Ok(Exit::Counters);
            }
        }
        self.held_kick.before_run(vcpu)?;
        let exit = match enter(vcpu) {
            Ok(exit) => exit,
            // The second is how KVM says that this vCPU has been started by another.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                self.after_kick(vcpu)?;
                return Ok(Exit::Kicked);
            }
            Err(error) => return Err(error).context("KVM cannot run the guest"),
        };
        match (exit, &mut self.emulated) {
            (VcpuExit::X86Rdmsr(access), Some(pmu)) => {
                self.exits.counter_registers += 1;
                let msr = access.index;
                pmu.read_msr(vcpu, msr)?;
            }
            (VcpuExit::X86Wrmsr(access), Some(pmu)) => {
                self.exits.counter_registers += 1;
                let (msr, value) = (access.index, access.data);
                pmu.write_msr(vcpu, msr, value)?;
            }
            (VcpuExit::IoOut(port, _), Some(pmu)) if port == u16::from(TRAP_PORT) => {
                self.exits.rdpmc_traps += 1;
                pmu.trap(vcpu)?;
            }
            (VcpuExit::X86Wrmsr(access), None)
                if self
                    .kvm_pmu
                    .as_ref()
                    .is_some_and(|it| it.follows(access.index)) =>
            {
                self.exits.counter_registers += 1;
                let (msr, value) = (access.index, access.data);
                (self.kvm_pmu.iter_mut()).for_each(|pmu| pmu.write_msr(vcpu, msr, value));
            }
            (exit, pmu) => {
                use VcpuExit::{IoIn, IoOut, MmioRead, MmioWrite};
                let is_io = matches!(exit, IoIn(..) | IoOut(..) | MmioRead(..) | MmioWrite(..));
                let result = handle(exit);
                self.exits.devices += u64::from(is_io);
                if let (Some(pmu), true) = (pmu, is_io) {
                    pmu.device_accessed(vcpu)?;
                }
                return Ok(Exit::Vmm(result));
            }
        }
        Ok(Exit::Counters)
    }

    /// Stops the counters, unseen by the guest, so that the thread's other work is not counted.
    /// Call it after an [`Exit::Kicked`], and do not run the vCPU until [`Self::resume`].
    ///
    /// It passes on any loss that it finds, since a saved state would carry the count without it.
    pub fn pause(&mut self) {
        if let Some(emulated) = &mut self.emulated {
            emulated.pmu.freeze();
            emulated.pass_incidents_on();
        }
    }

    /// With KVM's own PMU, puts an overflow interrupt that KVM still owes the guest into the vCPU's
    /// own state. Call it with [`Self::pause`], before anything of the VM is saved.
    ///
    /// # Errors
    ///
    /// If KVM refuses a call.
    pub fn collect_overflows(&mut self, vcpu: &VcpuFd) -> Result<()> {
        (self.kvm_pmu.iter()).try_for_each(|pmu| pmu.collect_overflows(vcpu, &mut self.kick))
    }

    /// The registers of a paused vCPU. `None` unless the plan leaves the counters to KVM.
    ///
    /// # Errors
    ///
    /// If KVM lacks one of the plan's registers.
    pub fn save_kvm_pmu(&self, vcpu: &VcpuFd) -> Result<Option<SavedKvmCounters>> {
        self.kvm_pmu.as_ref().map(|pmu| pmu.save(vcpu)).transpose()
    }

    /// Gives a vCPU that has not run what [`Self::save_kvm_pmu`] returned.
    ///
    /// # Errors
    ///
    /// If that was for another plan, or KVM does not keep every value as it is.
    pub fn restore_kvm_pmu(
        &mut self,
        vcpu: &VcpuFd,
        saved: Option<&SavedKvmCounters>,
    ) -> Result<()> {
        match (&mut self.kvm_pmu, saved) {
            (Some(pmu), Some(saved)) => pmu.restore(vcpu, saved),
            (None, None) => Ok(()),
            _ => Err(Error::OtherKvmCounters),
        }
    }

    /// What the guest does with its counters. Hold a [`VmCounters::watch`] between two calls.
    #[doc(hidden)]
    pub fn inspect(&mut self, vcpu: &VcpuFd) -> Option<Inspection> {
        let in_kvm = self.kvm_pmu.as_mut().map(|pmu| pmu.inspect(vcpu));
        in_kvm.or_else(|| self.pmu().map(|pmu| pmu.inspect()))
    }

    /// Lets the counters go on, after [`Self::pause`] or [`VirtualPmu::restore`].
    pub fn resume(&mut self) {
        if let Some(pmu) = self.pmu() {
            pmu.thaw();
        }
    }

    /// For a VMM that restarts its guest: puts the counters back in their power-on state, and forgets
    /// the patches in the old kernel. Call it on each vCPU while all are paused.
    ///
    /// # Errors
    ///
    /// If KVM cannot write the registers of its own PMU.
    pub fn reset(&mut self, vcpu: &VcpuFd) -> Result<()> {
        if let Some(emulated) = &mut self.emulated {
            emulated.reset();
        }
        (self.kvm_pmu.as_mut()).map_or(Ok(()), |pmu| pmu.reset(vcpu))
    }

    /// The emulator, to `save` and `restore` while the vCPU is paused. `None` if the plan has no
    /// counters, or leaves them to KVM.
    pub fn pmu(&mut self) -> Option<&mut VirtualPmu> {
        self.emulated.as_mut().map(|emulated| &mut emulated.pmu)
    }

    /// The returns from `KVM_RUN` so far.
    pub fn exits(&self) -> ExitCounts {
        self.exits
    }

    /// The overflow interrupts that the emulator has raised so far.
    pub fn overflow_interrupts(&self) -> u64 {
        (self.emulated.as_ref()).map_or(0, EmulatedPmu::interrupts_sent)
    }

    fn after_kick(&mut self, vcpu: &VcpuFd) -> Result<()> {
        self.kick.acknowledge();
        self.held_kick.acknowledge();
        self.exits.signals += 1;
        if let Some(emulated) = &mut self.emulated {
            emulated.pmu.wake();
            emulated.check_flushes(self.exits);
            if emulated.pmu.interrupt_is_due() {
                self.held_kick.note_overflow(vcpu, self.exits.total())?;
            }
        }
        (self.kvm_pmu.as_mut()).map_or(Ok(()), |pmu| pmu.look_for_stalls(vcpu))
    }
}

impl<M: GuestMemory> Drop for VcpuCounters<M> {
    fn drop(&mut self) {
        if let Some(emulated) = &mut self.emulated {
            emulated.finish(self.exits);
        }
    }
}
