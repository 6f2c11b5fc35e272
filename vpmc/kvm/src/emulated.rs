//! One vCPU's emulated counters: what each of their exits does, and what follows it.

use std::num::NonZeroU32;
use std::sync::Arc;

use kvm_ioctls::{SyncReg, VcpuFd};
use vm_memory::GuestMemory;
use vpmc::{Access, BackendKind, HostCheck, RDPMC_OPERANDS, Vendor, VirtualPmu};

use crate::error::{Context, Error, Result};
use crate::interrupt::OverflowInterrupt;
use crate::paging::AddressSpace;
use crate::patches::{Patches, RDPMC, Unpatchable};
use crate::predictor_flush::{FlushWatch, PredictorFlush};
use crate::rdpmc::{self, Fault};
use crate::read_window::ReadWindow;
use crate::sync_regs::{CounterExit, SyncRegsPredictor};
use crate::traffic::TrafficMeter;
use crate::vm::Shared;
use crate::{ExitCounts, KICK_SIGNAL, Notice, lock, x86};

/// It fits a register, unlike [`Error`], which matters on the path of every access.
type KvmResult<T> = Result<T, kvm_ioctls::Error>;

/// Loading a new interrupt table causes no exit, so the trap is checked when a counter register is
/// written. Once in this long is enough: a kexec takes longer to reach its first RDPMC.
const TRAP_CHECK_MILLISECONDS: u64 = 10;

pub struct EmulatedPmu<M> {
    id: u8,
    pub pmu: VirtualPmu,
    shared: Arc<Shared>,
    ram: M,
    interrupt: OverflowInterrupt,
    sync_regs: SyncRegsPredictor,
    read_window: ReadWindow,
    /// A copy of the VM's, so that an access takes no lock. A miss refreshes it.
    patches: Patches,
    /// In ticks of the time-stamp counter, which costs a fifth of what the clock does to read.
    trap_check_interval: u64,
    trap_checked: Option<u64>,
    /// While there may be something to say of them.
    flushes: Option<FlushWatch>,
    traffic: TrafficMeter,
}

impl<M: GuestMemory> EmulatedPmu<M> {
    /// Call this on the vCPU's own thread.
    pub fn new(shared: Arc<Shared>, ram: M, vcpu: &VcpuFd, id: u8) -> Result<Self> {
        let tsc_khz =
            NonZeroU32::new(vcpu.get_tsc_khz().unwrap_or(0)).ok_or(Error::UnknownTscRate)?;
        let mut pmu = VirtualPmu::new(&shared.plan, KICK_SIGNAL, tsc_khz)
            .context("cannot set up the counters")?;
        if (shared.host_check.as_ref()).is_some_and(HostCheck::ignores_guest_only) {
            pmu.pace_all_events();
        }
        let backend = shared.plan.counters.as_ref().map(|plan| plan.backend);
        let flushes = backend == Some(BackendKind::Perf)
            && PredictorFlush::of_this_host() == PredictorFlush::OnReturnToUserSpace;
        shared.notifier.vcpu_begins();
        Ok(Self {
            id,
            pmu,
            flushes: flushes.then(FlushWatch::default),
            traffic: TrafficMeter::new(tsc_khz.get(), time_stamp()),
            interrupt: OverflowInterrupt::new(id, shared.plan.identity.vendor == Vendor::Intel),
            sync_regs: SyncRegsPredictor::new(),
            read_window: ReadWindow::new(tsc_khz.get(), time_stamp()),
            shared,
            ram,
            patches: Patches::default(),
            trap_check_interval: TRAP_CHECK_MILLISECONDS * u64::from(tsc_khz.get()),
            trap_checked: None,
        })
    }

    pub fn read_msr(&mut self, vcpu: &mut VcpuFd, msr: u32) -> KvmResult<()> {
        let value = if RDPMC_OPERANDS
            .iter()
            .any(|operands| operands.contains(&msr))
        {
            // Anywhere but at a rewritten RDPMC, this is an MSR that the guest does not have.
            let site = self.sync_regs.registers(vcpu)?.rip;
            let is_rdpmc = self.is_rewritten(site);
            is_rdpmc.then(|| self.rdpmc_in_kernel(msr)).flatten()
        } else if let Access::Done(value) = self.pmu.read_msr(msr) {
            self.read_window.close();
            Some(value)
        } else {
            None
        };
        answer_msr_exit(vcpu, value);
        self.sync_regs.advance(vcpu, CounterExit::Read(msr));
        Ok(())
    }

    pub fn write_msr(&mut self, vcpu: &mut VcpuFd, msr: u32, value: u64) -> KvmResult<()> {
        let now = time_stamp();
        if self
            .trap_checked
            .is_none_or(|then| now.wrapping_sub(then) >= self.trap_check_interval)
        {
            self.trap_checked = Some(now);
            self.arm_trap(vcpu)?;
        }
        self.read_window.note_write();
        let accepted = self.pmu.write_msr(msr, value) == Access::Done(());
        answer_msr_exit(vcpu, accepted.then_some(value));
        self.sync_regs.advance(vcpu, CounterExit::Write(msr));
        self.traffic.note_write(now, time_stamp());
        Ok(())
    }

    /// Handles a write to the trap's port. One that is not the trap is ignored.
    #[inline(never)]
    pub fn trap(&mut self, vcpu: &mut VcpuFd) -> KvmResult<()> {
        let mut special = SyncRegsPredictor::special(vcpu)?;
        let mut registers = self.sync_regs.registers(vcpu)?;
        if self.patches.handler_at(registers.rip).is_none() {
            self.refresh_patches();
        }
        let (Some(handler), Some(space), 0) = (
            self.patches.handler_at(registers.rip),
            AddressSpace::of(&self.ram, &special),
            special.ss.dpl,
        ) else {
            self.pmu.retire_instruction(special.ss.dpl);
            return Ok(());
        };

        // The local copy would miss a site that another vCPU has just rewritten.
        let fault = Fault::inspect(&space, &special, registers.rsp, &self.patches).or_else(|| {
            Fault::inspect(&space, &special, registers.rsp, &lock(&self.shared.patches))
        });
        let operand = (registers.rcx & 0xffff_ffff) as u32;
        let value = (fault.as_ref().filter(|fault| fault.is_rdpmc()))
            .and_then(|fault| self.pmu.rdpmc(operand, fault.privilege_level()));
        match fault {
            Some(fault) if value.is_some() || !fault.is_rdpmc() => {
                if let Some(site) = fault
                    .kernel_site()
                    .filter(|_| Patches::can_rewrite(handler))
                {
                    lock(&self.shared.patches).rewrite(&space, handler.address, site);
                    (self.read_window).note_read(operand, value.unwrap_or(0), time_stamp);
                }
                if fault.unwind(value, &mut registers, &mut special) {
                    // A program's RDPMC, unlike the kernel's, will trap again.
                    self.sync_regs.expect_special();
                    vcpu.sync_regs_mut().sregs = special;
                    vcpu.set_sync_dirty_reg(SyncReg::SystemRegister);
                }
                if fault.is_single_stepped() {
                    raise_single_step(vcpu)?;
                }
            }
            _ => {
                rdpmc::enter_handler(&space, handler.address, handler.displaced, &mut registers);
                self.pmu.retire_instruction(0);
            }
        }
        vcpu.sync_regs_mut().regs = registers;
        vcpu.set_sync_dirty_reg(SyncReg::Register);
        self.sync_regs.advance(vcpu, CounterExit::Trap);
        Ok(())
    }

    /// Counts a device access, which the processor did not retire.
    pub fn device_accessed(&mut self, vcpu: &VcpuFd) -> KvmResult<()> {
        if self.pmu.counts_instructions() {
            self.pmu.retire_instruction(vcpu.get_sregs()?.ss.dpl);
        }
        Ok(())
    }

    pub fn reset(&mut self) {
        self.pmu.reset();
        *lock(&self.shared.patches) = Patches::default();
        self.refresh_patches();
        self.trap_checked = None;
        self.read_window.close();
    }

    pub fn interrupts_sent(&self) -> u64 {
        self.interrupt.sent
    }

    /// Passes on the last notices.
    pub fn finish(&mut self, exits: ExitCounts) {
        self.pass_incidents_on();
        self.check_flushes(exits);
        // The clock backend is for hosts that have no cheaper one.
        let plan =
            (self.shared.plan.counters.as_ref()).filter(|it| it.backend == BackendKind::Perf);
        let (now, interrupts) = (time_stamp(), self.interrupt.sent);
        let traffic = plan.and_then(|it| self.traffic.judge(now, exits, interrupts, it.registers));
        self.shared.notifier.vcpu_ends(traffic);
    }

    /// Call this now and then.
    pub fn check_flushes(&mut self, exits: ExitCounts) {
        let accesses = exits.counter_registers + exits.rdpmc_traps;
        let distorts = |watch: &mut FlushWatch| watch.finds_distortion(accesses, &self.pmu);
        if self.flushes.take_if(distorts).is_some() {
            self.shared.notifier.tell_once(Notice::PredictorFlushes);
        }
    }

    /// Call this before each entry to the guest.
    #[inline]
    pub fn deliver_interrupt(&mut self, vcpu: &VcpuFd) -> Result<()> {
        if self.pmu.interrupt_is_due()
            && !(self.read_window.is_open() && self.waits_for_read(vcpu)?)
        {
            (self.pmu).deliver_interrupt(|| self.interrupt.send(&self.shared.vm, vcpu))?;
        }
        Ok(())
    }

    /// Returns whether there were any.
    #[inline]
    pub fn pass_incidents_on(&mut self) -> bool {
        let mut any = false;
        while let Some(incident) = self.pmu.take_incident() {
            self.shared.notifier.pass_on(self.id, incident);
            any = true;
        }
        any
    }

    #[inline]
    fn rdpmc_in_kernel(&mut self, operand: u32) -> Option<u64> {
        let value = self.pmu.rdpmc(operand, 0)?;
        self.read_window.note_read(operand, value, time_stamp);
        Some(value)
    }

    #[cold]
    fn waits_for_read(&mut self, vcpu: &VcpuFd) -> KvmResult<bool> {
        // KVM moves past the instruction only when it is next asked to run.
        let rip = vcpu.get_regs()?.rip;
        let sites = [rip, rip.wrapping_sub(RDPMC.len() as u64)];
        let is_at_the_read = sites.into_iter().any(|site| self.is_rewritten(site));
        let wait = self.read_window.wait(time_stamp(), is_at_the_read);
        Ok(wait.map(|wait| self.pmu.postpone_interrupt(wait)).is_some())
    }

    fn is_rewritten(&mut self, site: u64) -> bool {
        self.patches.is_rewritten(site) || self.refresh_patches().is_rewritten(site)
    }

    #[inline(never)]
    fn refresh_patches(&mut self) -> &Patches {
        let current = lock(&self.shared.patches);
        if self.patches != *current {
            self.patches.clone_from(&current);
        }
        &self.patches
    }

    #[inline(never)]
    fn arm_trap(&mut self, vcpu: &VcpuFd) -> KvmResult<()> {
        let special = vcpu.get_sregs()?;
        let armed = AddressSpace::of(&self.ram, &special)
            .ok_or(Unpatchable::NotLongMode)
            .and_then(|space| lock(&self.shared.patches).arm(&space, &special));
        self.refresh_patches();
        if let Err(cause) = armed {
            self.shared
                .notifier
                .tell_once(Notice::RdpmcWillFault(cause));
        }
        Ok(())
    }
}

/// Completes the MSR exit that the vCPU is stopped at, with a value or else with a fault.
pub fn answer_msr_exit(vcpu: &mut VcpuFd, value: Option<u64>) {
    let exit = &mut vcpu.get_kvm_run().__bindgen_anon_1;
    exit.msr.error = value.is_none().into();
    exit.msr.data = value.unwrap_or(0);
}

#[allow(unsafe_code, reason = "the intrinsic is declared unsafe")]
fn time_stamp() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

fn raise_single_step(vcpu: &mut VcpuFd) -> KvmResult<()> {
    let mut debug = vcpu.get_debug_regs()?;
    debug.dr6 = debug.dr6 & !x86::DR6_BREAKPOINTS_HIT | x86::DR6_SINGLE_STEP;
    vcpu.set_debug_regs(&debug)?;

    let mut events = vcpu.get_vcpu_events()?;
    // With no flags set, KVM leaves alone an NMI that another vCPU may have sent meanwhile.
    events.flags = 0;
    events.exception.injected = 1;
    events.exception.nr = x86::DEBUG_VECTOR;
    events.exception.has_error_code = 0;
    // KVM applies this block after the registers, whose write would discard the exception.
    vcpu.sync_regs_mut().events = events;
    vcpu.set_sync_dirty_reg(SyncReg::VcpuEvents);
    Ok(())
}
