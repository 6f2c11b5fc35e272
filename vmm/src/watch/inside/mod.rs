//! The VM's side of watching.

mod dialogue;
mod kvm_statistics;
mod ledger;
mod sampler;

use anyhow::Result;
use kvm_ioctls::VcpuFd;
use nix::time::{ClockId, clock_gettime};

pub use dialogue::Lookout;
use kvm_statistics::KvmStatistics;
pub use ledger::LOST;
use ledger::Ledger;
use sampler::Sampler;

use super::protocol::{Returns, VcpuTotals};
use crate::counters::VcpuCounters;
use crate::memory::GuestRam;

/// What one vCPU's thread keeps for those who watch it.
#[derive(Default)]
pub struct Post {
    pub returns: Returns,
    /// While there is one, it runs the vCPU.
    pub ledger: Option<Box<Ledger>>,
    sampler: Option<Box<Sampler>>,
    kvm: Option<KvmStatistics>,
}

impl Post {
    /// Call this whenever a signal has brought the vCPU out of the guest.
    #[inline]
    pub fn after_kick(&mut self, vcpu: &VcpuFd, ram: &GuestRam) {
        self.returns.signals += 1;
        if let Some(sampler) = &mut self.sampler {
            sampler.look(vcpu, ram);
        }
    }

    /// A pause is neither work nor idleness.
    pub fn after_pause(&mut self) {
        if let Some(sampler) = &mut self.sampler {
            sampler.skip_to_now();
        }
    }

    fn totals(&mut self, vcpu: &VcpuFd, counters: Option<&mut VcpuCounters>) -> Result<VcpuTotals> {
        let kvm = match &self.kvm {
            Some(kvm) => kvm,
            None => self.kvm.insert(KvmStatistics::of(vcpu)?),
        };
        Ok(VcpuTotals {
            cpu_time: clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?.into(),
            kvm: kvm.read()?,
            returns: self.returns,
            overflow_interrupts: counters.as_ref().map_or(0, |it| it.interrupts_sent()),
            counters: counters.map(|counters| counters.pmu().inspect()),
        })
    }
}
