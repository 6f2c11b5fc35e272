//! How a guest learns of its counters.

use crate::policy::{self, Rings};
use crate::translate::Translator;
use crate::{AmdInterface, Backing, CounterPlan, Plan, PortableEvent, Registers};

const INTEL_LEAF: u32 = 0xa;
const AMD_LEAF: u32 = 0x8000_0022;
/// Leaf 1, ECX: IA32_PERF_CAPABILITIES exists.
const PDCM: u32 = 1 << 15;
/// Leaf 0x80000001, ECX: the six core counters exist.
const PERFCTR_CORE: u32 = 1 << 23;
const PERFMON_V2: u32 = 1 << 0;
const INTEL_REFERENCE_CYCLES: u64 = 0x013c;

impl Plan {
    /// The CPUID bits that announce the counters, as leaf numbers with EAX, EBX, ECX and EDX.
    ///
    /// OR them into a CPUID that says nothing of counters. Add any leaf that it lacks, and raise
    /// its highest leaf to match.
    pub fn counter_cpuid(&self) -> Vec<(u32, [u32; 4])> {
        let Some(plan) = &self.counters else {
            return Vec::new();
        };
        let core_counters = (0x8000_0001, [0, 0, PERFCTR_CORE, 0]);
        match plan.registers {
            Registers::Intel { version, .. } => vec![
                (1, [0, 0, PDCM, 0]),
                (INTEL_LEAF, intel_leaf(self.identity.family, plan, version)),
            ],
            Registers::Amd(AmdInterface::Legacy) => Vec::new(),
            Registers::Amd(AmdInterface::Core) => vec![core_counters],
            Registers::Amd(AmdInterface::PerfMonV2) => vec![
                core_counters,
                (AMD_LEAF, [PERFMON_V2, count(&plan.general).into(), 0, 0]),
            ],
        }
    }
}

fn intel_leaf(family: u16, plan: &CounterPlan, version: u8) -> [u32; 4] {
    let events = Translator::new(family, plan);
    let architectural = [
        events.code(PortableEvent::Cycles),
        events.code(PortableEvent::Instructions),
        INTEL_REFERENCE_CYCLES,
        events.code(PortableEvent::CacheReferences),
        events.code(PortableEvent::CacheMisses),
        events.code(PortableEvent::Branches),
        events.code(PortableEvent::BranchMisses),
    ];
    // With its bit set, the guest's perf calls an event not supported and never programs it.
    let unavailable = architectural.iter().rev().fold(0, |bits, &code| {
        let countable = events.general(code, 0).is_ok_and(|event| {
            let counts = |&backing: &Backing| {
                policy::demand(plan.freeze_mode, backing, event, Rings::Both).is_ok()
            };
            plan.general.iter().any(counts)
        });
        bits << 1 | u32::from(!countable)
    });
    [
        u32::from_le_bytes([
            version,
            count(&plan.general),
            plan.width,
            count(&architectural),
        ]),
        unavailable,
        0,
        u32::from(plan.width) << 5 | u32::from(count(&plan.fixed)),
    ]
}

fn count<T>(items: &[T]) -> u8 {
    items.len().try_into().unwrap_or(u8::MAX)
}

#[cfg(test)]
#[path = "guest_cpuid_test.rs"]
mod tests;
