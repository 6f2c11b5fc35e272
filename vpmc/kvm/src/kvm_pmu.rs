//! Watches KVM's own PMU for losses.
//!
//! KVM tells a VMM of none. All that shows is a counter that is switched on and stands still, and
//! that proves a loss only for an event that any running code causes.

use std::sync::Arc;
use std::time::Duration;

use kvm_bindings::{KVM_MP_STATE_RUNNABLE, kvm_regs};
use kvm_ioctls::VcpuFd;
use nix::time::{ClockId, clock_gettime};
use vpmc::registers::select::{CONTROL, ENABLE, OS, USR};
use vpmc::registers::{amd, intel};
use vpmc::{AmdInterface, CounterPlan, Registers};

use crate::error::{Context, Error, Result};
use crate::vm::{Shared, one_msr};
use crate::{KickTimer, Notice};

/// Of the vCPU's running time.
const INTERVAL: Duration = Duration::from_millis(100);
/// Two equal values may both be what the guest had just written, as it does at each task switch.
const INTERVALS_TO_BE_SURE: u32 = 2;

/// Cycles, instructions and branches.
const INTEL_STEADY_EVENTS: [u64; 3] = [0x3c, 0xc0, 0xc4];
const AMD_STEADY_EVENTS: [u64; 3] = [0x76, 0xc0, 0xc2];

/// What to tell a user who asks for strictness with KVM's own PMU.
pub const KVM_PMU_LIMITS: &str = "\
with vpmc.backend=kvm, vpmc.strict can notice only a counter of cycles, instructions or branches \
that stands still for 0.3 s of a vCPU's running time. KVM reports no shorter loss, no other event's, \
and no throttling, and a very short sampling period can leave a Linux guest's count 2^48 too high; \
vpmc.backend=perf reports or prevents them all";

pub struct KvmPmu {
    shared: Arc<Shared>,
    plan: CounterPlan,
    _timer: KickTimer,
    last_look: Duration,
    last_registers: kvm_regs,
    /// Each counter that should have been moving: its MSR, its value, and for how many intervals.
    suspects: Vec<(u32, u64, u32)>,
}

impl KvmPmu {
    /// Call this on the vCPU's own thread, once the vCPU has its CPUID.
    pub fn new(shared: Arc<Shared>, plan: &CounterPlan, vcpu: &VcpuFd) -> Result<Self> {
        let capabilities = one_msr(
            intel::PERF_CAPABILITIES,
            intel::CAPABILITY_FULL_WIDTH_WRITES,
        );
        if matches!(plan.registers, Registers::Intel { .. }) && vcpu.set_msrs(&capabilities)? != 1 {
            return Err(Error::NoFullWidthWrites);
        }
        Ok(Self {
            shared,
            plan: plan.clone(),
            _timer: KickTimer::while_running(INTERVAL)?,
            last_look: Duration::ZERO,
            last_registers: kvm_regs::default(),
            suspects: Vec::new(),
        })
    }

    /// Call this whenever a signal has brought the vCPU out of the guest.
    #[inline(never)]
    pub fn look_for_stalls(&mut self, vcpu: &VcpuFd) -> Result<()> {
        let now = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
            .context("cannot read the clock")?
            .into();
        if now < self.last_look + INTERVAL / 2 {
            return Ok(());
        }
        self.last_look = now;
        let registers = vcpu.get_regs()?;
        let earlier = std::mem::take(&mut self.suspects);
        let has_run = has_retired(
            &std::mem::replace(&mut self.last_registers, registers),
            &registers,
        );
        if vcpu.get_mp_state()?.mp_state != KVM_MP_STATE_RUNNABLE {
            return Ok(());
        }
        for msr in self.steady_counters(vcpu)? {
            let value = read(vcpu, msr)?;
            let same = (earlier.iter()).find(|it| has_run && (it.0, it.1) == (msr, value));
            let intervals = same.map_or(0, |it| it.2.saturating_add(1));
            if intervals == INTERVALS_TO_BE_SURE {
                self.shared.notifier.tell_once(Notice::KvmCounterStalled);
            }
            self.suspects.push((msr, value, intervals));
        }
        Ok(())
    }

    /// KVM does this only as it creates a vCPU.
    pub fn reset(&mut self, vcpu: &VcpuFd) -> Result<()> {
        let Layout {
            selects,
            values,
            stride,
            global,
        } = Layout::of(&self.plan);
        let general = (0..).step_by(stride as usize).take(self.plan.general.len());
        let mut zeroed =
            Vec::from_iter(general.flat_map(|offset| [selects + offset, values + offset]));
        zeroed.extend(intel::FIXED_CTR.take(self.plan.fixed.len()));
        zeroed.extend(match self.plan.registers {
            Registers::Amd(_) => &[amd::GLOBAL_STATUS][..],
            _ => &[intel::FIXED_CTR_CTRL, intel::PERF_GLOBAL_STATUS],
        });
        let enabled = global.map(|msr| (msr, (1 << self.plan.general.len()) - 1));
        // KVM passes over a register that this vCPU lacks.
        for (msr, value) in zeroed.into_iter().map(|msr| (msr, 0)).chain(enabled) {
            (vcpu.set_msrs(&one_msr(msr, value))).context("cannot reset KVM's counters")?;
        }
        self.suspects.clear();
        Ok(())
    }

    /// The value registers of the counters that any code in the vCPU's present ring would move.
    fn steady_counters(&self, vcpu: &VcpuFd) -> Result<Vec<u32>> {
        let plan = &self.plan;
        let Layout {
            selects,
            values,
            stride,
            global,
        } = Layout::of(plan);
        let events = match plan.registers {
            Registers::Amd(_) => AMD_STEADY_EVENTS,
            _ => INTEL_STEADY_EVENTS,
        };
        let enabled = global.map_or(Ok(u64::MAX), |msr| read(vcpu, msr))?;
        let in_user = vcpu.get_sregs()?.ss.dpl != 0;
        let wanted = ENABLE | if in_user { USR } else { OS };

        let mut counters = Vec::new();
        for (number, _) in (0..).zip(&plan.general) {
            let select = read(vcpu, selects + stride * number)?;
            let code = select & !CONTROL;
            if enabled >> number & 1 == 1 && select & wanted == wanted && events.contains(&code) {
                counters.push(values + stride * number);
            }
        }
        for (number, _) in (0..).zip(&plan.fixed) {
            let ring_bit = read(vcpu, intel::FIXED_CTR_CTRL)? >> (4 * number + u32::from(in_user));
            if enabled >> (32 + number) & ring_bit & 1 == 1 {
                counters.push(intel::FIXED_CTR.start + number);
            }
        }
        Ok(counters)
    }
}

/// The MSRs of the first general counter, the step to the next one's, and any global control.
struct Layout {
    selects: u32,
    values: u32,
    stride: u32,
    global: Option<u32>,
}

impl Layout {
    fn of(plan: &CounterPlan) -> Self {
        let pairs = amd::CORE_PAIRS.start;
        let (selects, values, stride, global) = match plan.registers {
            Registers::Amd(AmdInterface::Legacy) => {
                (amd::LEGACY_CTL.start, amd::LEGACY_CTR.start, 1, None)
            }
            Registers::Amd(AmdInterface::Core) => (pairs, pairs + 1, 2, None),
            Registers::Amd(_) => (pairs, pairs + 1, 2, Some(amd::GLOBAL_CTL)),
            _ => (
                intel::PERFEVTSEL.start,
                intel::PMC.start,
                1,
                Some(intel::PERF_GLOBAL_CTRL),
            ),
        };
        Self {
            selects,
            values,
            stride,
            global,
        }
    }
}

/// A vCPU can be busy and retire nothing: while the host pages for it, or in one string instruction.
fn has_retired(before: &kvm_regs, after: &kvm_regs) -> bool {
    let may_be_in_a_string =
        before.rip == after.rip && (before.rsi, before.rdi) != (after.rsi, after.rdi);
    before != after && !may_be_in_a_string
}

/// A register that the vCPU lacks reads as zero.
fn read(vcpu: &VcpuFd, msr: u32) -> Result<u64> {
    let mut list = one_msr(msr, 0);
    (vcpu.get_msrs(&mut list)).context("cannot read KVM's counters")?;
    Ok(list.as_slice()[0].data)
}
