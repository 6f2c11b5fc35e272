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
const INTERVAL: Duration = Duration::from_millis(140);
/// While a counter is under suspicion.
const SHORT_INTERVAL: Duration = Duration::from_millis(10);
/// Two equal values may both be what the guest had just written, as it does at each task switch. And
/// only from the first repeat on do we check that the guest runs.
const REPEATS_TO_BE_SURE: u32 = 3;

/// Cycles, instructions and branches.
const INTEL_STEADY_EVENTS: [u64; 3] = [0x3c, 0xc0, 0xc4];
const AMD_STEADY_EVENTS: [u64; 3] = [0x76, 0xc0, 0xc2];

pub struct StallWatch {
    steady_events: [u64; 3],
    timer: KickTimer,
    interval: Duration,
    last_look: Duration,
    last_registers: kvm_regs,
    readings: Vec<Reading>,
}

/// Of a counter that should be moving.
struct Reading {
    msr: u32,
    value: u64,
    rings: u64,
    repeats: u32,
}

impl StallWatch {
    pub fn new(vendor: Vendor) -> Result<Self> {
        Ok(Self {
            steady_events: match vendor {
                Vendor::Intel => INTEL_STEADY_EVENTS,
                _ => AMD_STEADY_EVENTS,
            },
            timer: KickTimer::while_running(INTERVAL)?,
            interval: INTERVAL,
            last_look: Duration::ZERO,
            last_registers: kvm_regs::default(),
            readings: Vec::new(),
        })
    }

    pub fn forget(&mut self) {
        self.readings.clear();
    }

    pub fn finds_one(
        &mut self,
        vcpu: &VcpuFd,
        registers: &Registers,
        filter: Option<&EventFilter>,
    ) -> Result<bool> {
        let now =
            clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).context("cannot read the clock")?;
        if Duration::from(now) < self.last_look + self.interval / 2 {
            return Ok(false);
        }
        self.last_look = now.into();
        let mut steady = registers.read_controls(vcpu)?;
        steady.retain(|it| self.is_steady(it, filter));
        self.read(vcpu, &steady)?;
        if self.readings.iter().any(|it| it.repeats > 0) {
            self.excuse(vcpu)?;
        }

        let repeats = || self.readings.iter().map(|it| it.repeats);
        let interval = match repeats().any(|it| (1..REPEATS_TO_BE_SURE).contains(&it)) {
            true => SHORT_INTERVAL,
            false => INTERVAL,
        };
        if std::mem::replace(&mut self.interval, interval) != interval {
            self.timer.restart(interval)?;
        }
        Ok(repeats().any(|it| it == REPEATS_TO_BE_SURE))
    }

    fn read(&mut self, vcpu: &VcpuFd, counters: &[Control]) -> Result<()> {
        let earlier = std::mem::take(&mut self.readings);
        if counters.is_empty() {
            return Ok(());
        }
        let values = read_all(vcpu, counters.iter().map(|it| it.counter.value))?;
        for (control, (msr, value)) in counters.iter().zip(values) {
            let same = earlier.iter().find(|it| (it.msr, it.value) == (msr, value));
            self.readings.push(Reading {
                msr,
                value,
                rings: control.select & (USR | OS),
                repeats: same.map_or(0, |it| it.repeats.saturating_add(1)),
            });
        }
        Ok(())
    }

    /// Clears the counters whose rings may have run no code.
    fn excuse(&mut self, vcpu: &VcpuFd) -> Result<()> {
        let is_awake = vcpu.get_mp_state()?.mp_state == KVM_MP_STATE_RUNNABLE;
        let ring = match vcpu.get_sregs()?.ss.dpl {
            0 => OS,
            _ => USR,
        };
        let before = std::mem::replace(&mut self.last_registers, vcpu.get_regs()?);
        let has_run = has_retired(&before, &self.last_registers);
        for reading in &mut self.readings {
            // At a first repeat, `before` can be from any earlier time.
            if !is_awake || reading.rings & ring == 0 || reading.repeats > 1 && !has_run {
                reading.repeats = 0;
            }
        }
        Ok(())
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
