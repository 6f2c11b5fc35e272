//! The guest's clocks, which stand still while it is paused.
//!
//! KVM's clocks never stop, so they are read at the pause and set back at the resume. Time-stamp
//! counters are set through their offsets from the host's. That keeps the vCPUs exactly in step,
//! whereas KVM rounds a write of the register itself to what it guesses was meant.

use anyhow::{Context, Result};
use kvm_bindings::kvm_clock_data;
use serde::{Deserialize, Serialize};

use super::vcpu_threads::VcpuThreads;
use crate::hv::kvm;

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Clocks {
    kvmclock_ns: u64,
    pub(super) vcpus: Vec<VcpuClock>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct VcpuClock {
    tsc: u64,
    /// When the APIC's timer is due, or 0.
    tsc_deadline: u64,
}

impl Clocks {
    pub(super) fn read(threads: &VcpuThreads) -> Result<Self> {
        let (host_tsc, kvmclock_ns) = threads.on_first(|vcpu| {
            let host_tsc = host_tsc(vcpu.fd)?;
            Ok((host_tsc, vcpu.vm.get_clock()?.clock))
        })?;
        let vcpus = threads.on_each(move |vcpu| {
            Ok(VcpuClock {
                tsc: host_tsc.wrapping_add(kvm::tsc_offset(vcpu.fd)?),
                tsc_deadline: kvm::get_msr(vcpu.fd, TSC_DEADLINE)?.unwrap_or(0),
            })
        })?;
        Ok(Self { kvmclock_ns, vcpus })
    }

    pub(super) fn write(&self, threads: &VcpuThreads) -> Result<()> {
        let clock = kvm_clock_data {
            clock: self.kvmclock_ns,
            ..Default::default()
        };
        let host_tsc = threads.on_first(move |vcpu| {
            let host_tsc = host_tsc(vcpu.fd)?;
            vcpu.vm.set_clock(&clock)?;
            Ok(host_tsc)
        })?;
        let clocks = self.vcpus.clone();
        threads.on_each(move |vcpu| {
            let VcpuClock { tsc, tsc_deadline } = clocks[vcpu.index];
            kvm::set_tsc_offset(vcpu.fd, tsc.wrapping_sub(host_tsc))?;
            // KVM turns the deadline into a delay, so it comes after the counter.
            kvm::set_msr(vcpu.fd, TSC_DEADLINE, tsc_deadline)
        })?;
        Ok(())
    }
}

/// At a triple fault on AMD, KVM clears the processor's copy of the offset and keeps its own. The
/// guest would see the host's counter, and go back in time at the next pause.
pub(super) fn reload_tsc_offset(vcpu: &kvm_ioctls::VcpuFd) -> Result<()> {
    match kvm::tsc_offset(vcpu) {
        Ok(offset) => kvm::set_tsc_offset(vcpu, offset),
        // Before Linux 5.16.
        Err(_) => {
            (kvm::get_msr(vcpu, TSC)?).map_or(Ok(()), |tsc| kvm::set_msr(vcpu, TSC, tsc).map(drop))
        }
    }
}

/// The host's time-stamp counter, at the guest's rate.
fn host_tsc(vcpu: &kvm_ioctls::VcpuFd) -> Result<u64> {
    let offset = kvm::tsc_offset(vcpu)?;
    let tsc = kvm::get_msr(vcpu, TSC)?.context("KVM cannot read the time-stamp counter")?;
    Ok(tsc.wrapping_sub(offset))
}
