//! One vCPU's counters, when the plan leaves them to KVM's own PMU.

mod overflows;
mod precise;
mod registers;
mod stalls;
mod tap;

use std::sync::Arc;

use kvm_ioctls::VcpuFd;
use vpmc::registers::{intel, select};
use vpmc::{Inspection, Onlooker, Vendor};

pub use registers::SavedKvmCounters;
use registers::{Control, Registers};
use stalls::StallWatch;
pub use tap::Tap;

use crate::Notice;
use crate::emulated::answer_msr_exit;
use crate::error::{Error, Result};
use crate::kick::KickFlag;
use crate::vm::{Shared, one_msr};

/// What to tell a user who asks for strictness with KVM's own PMU.
pub const KVM_PMU_LIMITS: &str = "\
with vpmc.backend=kvm, vpmc.strict can notice only a counter of cycles, instructions or branches \
that stands still for 0.3 s of a vCPU's running time. KVM reports no shorter loss, no other event's, \
and no throttling, and a very short sampling period can leave a Linux guest's count 2^48 too high; \
vpmc.backend=perf reports or prevents them all";

pub struct KvmPmu {
    id: u8,
    shared: Arc<Shared>,
    onlooker: Onlooker,
    registers: Registers,
    stalls: StallWatch,
}

impl KvmPmu {
    /// Call this on the vCPU's own thread, once the vCPU has its CPUID.
    pub fn new(shared: Arc<Shared>, onlooker: Onlooker, vcpu: &VcpuFd, id: u8) -> Result<Self> {
        let vendor = shared.plan.identity.vendor;
        let registers = shared.plan.counters.as_ref().map(|it| it.registers);
        let (pebs, lbr) = registers.map_or((0, 0), |it| (it.pebs(), it.lbr()));
        let capabilities = intel::CAPABILITY_FULL_WIDTH_WRITES | u64::from(pebs | lbr);
        let capabilities = one_msr(intel::PERF_CAPABILITIES, capabilities);
        // IA32_DEBUGCTL, which switches the LBR on, is the VMM's to save. The records are lost.
        let of_records = [
            (intel::DS_AREA, pebs),
            (intel::PEBS_ENABLE, pebs),
            (intel::LBR_SELECT, lbr),
        ];
        let of_records = of_records
            .into_iter()
            .filter_map(|(msr, format)| (format != 0).then_some(msr));
        if vendor == Vendor::Intel && vcpu.set_msrs(&capabilities)? != 1 {
            return Err(Error::NoFullWidthWrites);
        }
        Ok(Self {
            id,
            shared,
            registers: Registers::of(&onlooker, of_records),
            onlooker,
            stalls: StallWatch::new(vendor)?,
        })
    }

    pub fn follows(&self, msr: u32) -> bool {
        self.shared.tap.as_ref().is_some_and(|it| it.passes_on(msr))
    }

    /// Completes a write that the tap has passed to us.
    #[inline(never)]
    pub fn write_msr(&mut self, vcpu: &mut VcpuFd, msr: u32, value: u64) {
        let is_watched = self.shared.tap.as_ref().is_some_and(Tap::is_watched);
        let read = is_watched.then_some(|msr| read(vcpu, msr));
        let pass_on = |value| vcpu.set_msrs(&one_msr(msr, value)) == Ok(1);
        let is_accepted = self.onlooker.write(msr, value, read, pass_on);
        answer_msr_exit(vcpu, is_accepted.then_some(value));
        if is_accepted && msr == intel::PEBS_ENABLE {
            self.note_pebs(value);
        }
        self.pass_incidents_on();
    }

    /// Call this whenever a signal has brought the vCPU out of the guest.
    #[inline(never)]
    pub fn look_for_stalls(&mut self, vcpu: &VcpuFd) -> Result<()> {
        if self
            .stalls
            .finds_one(vcpu, &self.registers, self.onlooker.filter())?
        {
            self.shared.notifier.tell_once(Notice::KvmCounterStalled);
        }
        Ok(())
    }

    pub fn collect_overflows(&self, vcpu: &VcpuFd, kick: &mut KickFlag) -> Result<()> {
        // PEBS interrupts without the counter's own interrupt bit.
        let is_used = |it: &Control| it.select & (select::USR | select::OS) != 0;
        match self.registers.read_controls(vcpu)?.iter().any(is_used) {
            true => overflows::collect(vcpu, kick),
            false => Ok(()),
        }
    }

    pub fn save(&self, vcpu: &VcpuFd) -> Result<SavedKvmCounters> {
        self.registers.save(vcpu)
    }

    pub fn restore(&mut self, vcpu: &VcpuFd, saved: &SavedKvmCounters) -> Result<()> {
        self.registers.restore(vcpu, saved)?;
        self.start_afresh(vcpu);
        Ok(())
    }

    pub fn reset(&mut self, vcpu: &VcpuFd) -> Result<()> {
        self.registers.reset(vcpu)?;
        self.start_afresh(vcpu);
        Ok(())
    }

    pub fn inspect(&mut self, vcpu: &VcpuFd) -> Inspection {
        self.onlooker.inspect(|msr| read(vcpu, msr))
    }

    fn start_afresh(&mut self, vcpu: &VcpuFd) {
        self.stalls.forget();
        self.onlooker.start_afresh(|msr| read(vcpu, msr));
        if let Some(msr) = precise::followed_msr(&self.shared.plan) {
            self.note_pebs(read(vcpu, msr));
        }
        self.pass_incidents_on();
    }

    fn note_pebs(&self, enabled: u64) {
        if precise::loses_samples(enabled) {
            self.shared
                .notifier
                .tell_once(Notice::KvmLosesPreciseSamples);
        }
    }

    fn pass_incidents_on(&mut self) {
        while let Some(incident) = self.onlooker.take_incident() {
            self.shared.notifier.pass_on(self.id, incident);
        }
    }
}

/// For a total that is only shown. A register that the vCPU lacks reads as zero.
fn read(vcpu: &VcpuFd, msr: u32) -> u64 {
    let mut list = one_msr(msr, 0);
    _ = vcpu.get_msrs(&mut list);
    list.as_slice()[0].data
}
