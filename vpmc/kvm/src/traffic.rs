//! Estimates how much of a vCPU's time goes on its counters, and names a setting that costs less.
//!
//! Timing each return would add to the cost. So the shortest time from the end of one write to a
//! counter register until the next is taken as the price of a return, and the returns are counted.
//! A typical return is slower than the best, so the estimate is low.

use std::fmt;

use vpmc::{AmdInterface, Registers};

use crate::ExitCounts;

const TOLERATED_PERCENT: u64 = 5;
/// A short run that does little else is not worth a word.
const LEAST_MILLISECONDS: u64 = 50;
/// In accesses. A trap is two exits, and moves all the registers both ways.
const TRAP_PRICE: u64 = 3;
/// In accesses, without those of the guest's handler: a return, a signal and two calls to KVM.
const INTERRUPT_PRICE: u64 = 4;

/// What a vCPU has spent on its counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    /// A low estimate, as a share of the time since the vCPU was made.
    pub percent: u64,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Samples,
    UserRdpmc,
    /// Of registers that start and stop only one counter at a time.
    SeparateAccesses,
    Accesses,
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const KVM: &str = "vpmc.backend=kvm with vpmc.freezeMode=guest";
        let percent = self.percent;
        write!(f, "counter traffic took {percent}% or more of a vCPU, ")?;
        match self.cause {
            Cause::Samples => write!(f, "mostly for samples. {KVM} is cheaper"),
            Cause::UserRdpmc => write!(f, "mostly for programs' RDPMCs. {KVM} is cheaper"),
            Cause::SeparateAccesses => f.write_str(
                "mostly to start and stop counters. vpmc.numGenCtrs=5 is cheaper, \
                 in a guest with Linux 5.19 or later",
            ),
            Cause::Accesses => write!(
                f,
                "mostly to start and stop counters. {KVM} is cheaper if KVM's PMU is mediated; \
                 `pmcvm host` says how"
            ),
        }
    }
}

/// Its times are in ticks of the time-stamp counter.
pub struct TrafficMeter {
    tsc_khz: u64,
    started: u64,
    last_write: u64,
    access_price: u64,
}

impl TrafficMeter {
    pub fn new(tsc_khz: u32, now: u64) -> Self {
        Self {
            tsc_khz: tsc_khz.into(),
            started: now,
            last_write: 0,
            access_price: u64::MAX,
        }
    }

    #[inline]
    pub fn note_write(&mut self, began: u64, ended: u64) {
        let gap = began.wrapping_sub(std::mem::replace(&mut self.last_write, ended));
        self.access_price = self.access_price.min(gap);
    }

    /// `None` unless it is worth a word.
    pub fn judge(
        &self,
        now: u64,
        exits: ExitCounts,
        interrupts: u64,
        registers: Registers,
    ) -> Option<Traffic> {
        let (accesses, traps) = (exits.counter_registers, exits.rdpmc_traps * TRAP_PRICE);
        let samples = interrupts * INTERRUPT_PRICE;
        let spent = self.access_price.checked_mul(accesses + traps + samples)?;
        let elapsed = now.checked_sub(self.started)?;
        // More than all the time means that no two writes came close together.
        let percent = spent.checked_div(elapsed / 100).filter(|&it| it <= 100)?;
        if spent <= elapsed / 100 * TOLERATED_PERCENT || spent < LEAST_MILLISECONDS * self.tsc_khz {
            return None;
        }
        // A handler makes up to eight accesses, which belong to its sample.
        let cause = match registers {
            _ if traps > samples.max(accesses) => Cause::UserRdpmc,
            _ if samples * 3 > accesses => Cause::Samples,
            Registers::Amd(AmdInterface::Legacy | AmdInterface::Core) => Cause::SeparateAccesses,
            _ => Cause::Accesses,
        };
        Some(Traffic { percent, cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORE: Registers = Registers::Amd(AmdInterface::Core);
    const MILLISECOND: u64 = 1_000_000;

    /// Where an access takes a microsecond.
    fn judge(
        millis: u64,
        [accesses, traps, interrupts]: [u64; 3],
        of: Registers,
    ) -> Option<Traffic> {
        let mut meter = TrafficMeter::new(1_000_000, 0);
        for now in [50_000, 90_000, 91_100, 99_000] {
            meter.note_write(now, now + 100);
        }
        let exits = ExitCounts {
            counter_registers: accesses,
            rdpmc_traps: traps,
            ..ExitCounts::default()
        };
        meter.judge(millis * MILLISECOND, exits, interrupts, of)
    }

    #[test]
    fn only_more_than_a_twentieth_of_a_run_and_more_than_a_moment_is_told() {
        let percent = |millis, accesses| judge(millis, [accesses, 0, 0], CORE).map(|it| it.percent);
        assert_eq!(percent(2000, 100_000), None);
        assert_eq!(percent(2000, 120_000), Some(6));
        assert_eq!(percent(100, 49_000), None);
        assert_eq!(percent(100, 50_000), Some(50));
    }

    #[test]
    fn the_advice_follows_the_largest_part() {
        let v2 = Registers::Amd(AmdInterface::PerfMonV2);
        for (counts, registers, cause) in [
            ([160_000, 0, 20_000], v2, Cause::Samples),
            ([900, 50_000, 10], CORE, Cause::UserRdpmc),
            ([200_000, 10, 100], CORE, Cause::SeparateAccesses),
            ([200_000, 10, 100], v2, Cause::Accesses),
        ] {
            assert_eq!(judge(1000, counts, registers).unwrap().cause, cause);
        }
    }

    #[test]
    fn without_two_writes_in_a_row_there_is_no_estimate() {
        let mut meter = TrafficMeter::new(1_000_000, 0);
        let exits = ExitCounts {
            counter_registers: 1000,
            ..ExitCounts::default()
        };
        assert_eq!(meter.judge(1000 * MILLISECOND, exits, 0, CORE), None);
        meter.note_write(500 * MILLISECOND, 501 * MILLISECOND);
        assert_eq!(meter.judge(1000 * MILLISECOND, exits, 0, CORE), None);
    }
}
