//! Watches KVM's own PMU for losses.
//!
//! KVM tells a VMM of none. All that shows is a counter that is switched on and stands still, and
//! that proves a loss only for an event that any running code causes.

use std::time::Duration;

use kvm_bindings::{KVM_MP_STATE_RUNNABLE, kvm_regs};
use kvm_ioctls::VcpuFd;
use nix::time::{ClockId, clock_gettime};
use vpmc::registers::select::{CONTROL, ENABLE, OS, USR};
use vpmc::{EventFilter, Vendor};

use super::registers::{Control, Registers, read_all};
use crate::KickTimer;
use crate::error::{Context, Result};

/// Of the vCPU's running time.
const INTERVAL: Duration = Duration::from_millis(100);
/// Two equal values may both be what the guest had just written, as it does at each task switch.
const INTERVALS_TO_BE_SURE: u32 = 2;

/// Cycles, instructions and branches.
const INTEL_STEADY_EVENTS: [u64; 3] = [0x3c, 0xc0, 0xc4];
const AMD_STEADY_EVENTS: [u64; 3] = [0x76, 0xc0, 0xc2];

pub struct StallWatch {
    steady_events: [u64; 3],
    _timer: KickTimer,
    last_look: Duration,
    last_registers: kvm_regs,
    /// Each counter that should have been moving: its MSR, its value, and for how many intervals.
    suspects: Vec<(u32, u64, u32)>,
}

impl StallWatch {
    pub fn new(vendor: Vendor) -> Result<Self> {
        Ok(Self {
            steady_events: match vendor {
                Vendor::Intel => INTEL_STEADY_EVENTS,
                _ => AMD_STEADY_EVENTS,
            },
            _timer: KickTimer::while_running(INTERVAL)?,
            last_look: Duration::ZERO,
            last_registers: kvm_regs::default(),
            suspects: Vec::new(),
        })
    }

    pub fn forget(&mut self) {
        self.suspects.clear();
    }

    pub fn finds_one(
        &mut self,
        vcpu: &VcpuFd,
        registers: &Registers,
        filter: Option<&EventFilter>,
    ) -> Result<bool> {
        let now =
            clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).context("cannot read the clock")?;
        if Duration::from(now) < self.last_look + INTERVAL / 2 {
            return Ok(false);
        }
        self.last_look = now.into();
        let (earlier, mut steady) = (
            std::mem::take(&mut self.suspects),
            registers.read_controls(vcpu)?,
        );
        steady.retain(|it| self.is_steady(it, filter));
        if steady.is_empty() || vcpu.get_mp_state()?.mp_state != KVM_MP_STATE_RUNNABLE {
            return Ok(false);
        }
        if steady.iter().any(|it| it.select & (USR | OS) != USR | OS) {
            let ring = if vcpu.get_sregs()?.ss.dpl == 0 {
                OS
            } else {
                USR
            };
            steady.retain(|it| it.select & ring != 0);
        }
        let before = std::mem::replace(&mut self.last_registers, vcpu.get_regs()?);
        let has_run = has_retired(&before, &self.last_registers);
        for (msr, value) in read_all(vcpu, steady.iter().map(|it| it.counter.value))? {
            let same = (earlier.iter()).find(|it| has_run && (it.0, it.1) == (msr, value));
            self.suspects
                .push((msr, value, same.map_or(0, |it| it.2.saturating_add(1))));
        }
        Ok(self.suspects.iter().any(|it| it.2 == INTERVALS_TO_BE_SURE))
    }

    /// Whether any code in its rings would move the counter.
    fn is_steady(&self, control: &Control, filter: Option<&EventFilter>) -> bool {
        let code = control.select & !CONTROL;
        let is_on = control.is_globally_enabled
            && control.select & ENABLE != 0
            && control.select & (USR | OS) != 0;
        is_on
            && match control.counter.fixed {
                Some(number) => filter.is_none_or(|it| it.fixed >> number & 1 == 1),
                None => {
                    self.steady_events.contains(&code)
                        && filter.is_none_or(|it| it.codes.contains(&code))
                }
            }
    }
}

/// A vCPU can be busy and retire nothing: while the host pages for it, or in one string instruction.
fn has_retired(before: &kvm_regs, after: &kvm_regs) -> bool {
    let may_be_in_a_string =
        before.rip == after.rip && (before.rsi, before.rdi) != (after.rsi, after.rdi);
    before != after && !may_be_in_a_string
}
