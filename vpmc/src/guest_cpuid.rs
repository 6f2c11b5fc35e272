//! How a guest learns of its counters.

use crate::plan::INTEL_VERSION;
use crate::policy::{self, Rings};
use crate::translate::Translator;
use crate::{AmdInterface, Backing, CounterPlan, Identity, Plan, PortableEvent, Registers};

const INTEL_LEAF: u32 = 0xa;
const CORE_TYPE_LEAF: u32 = 0x1a;
const EXTENSIONS_LEAF: u32 = 0x23;
const AMD_LEAF: u32 = 0x8000_0022;
/// Leaf 1, ECX: IA32_PERF_CAPABILITIES exists.
const PDCM: u32 = 1 << 15;
/// Leaf 1, ECX and EDX: the debug store, in which PEBS puts its records.
const DTES64: u32 = 1 << 2;
const DEBUG_STORE: u32 = 1 << 21;
/// Leaf 7, EDX.
const HYBRID: u32 = 1 << 15;
/// Leaf 7, subleaf 1, EAX.
const HAS_EXTENSIONS_LEAF: u32 = 1 << 8;
/// Leaf 0xA, EDX.
const ANY_THREAD_DEPRECATED: u32 = 1 << 15;
/// Leaf 0x1A, EAX.
const P_CORE: u32 = 0x40 << 24;
/// Leaf 0x23, EAX and EBX.
const TWO_SUBLEAVES: u32 = 0b11;
const UMASK2_AND_EQUALITY: u32 = 0b11;
/// Leaf 0x80000001, ECX: the six core counters exist.
const PERFCTR_CORE: u32 = 1 << 23;
const PERFMON_V2: u32 = 1 << 0;
const INTEL_REFERENCE_CYCLES: u64 = 0x013c;
const INTEL_SLOTS: u64 = 0x01a4;

impl Plan {
    /// The CPUID bits that announce the counters, as leaf numbers with EAX, EBX, ECX and EDX.
    ///
    /// This is [`counter_cpuid_subleaves`](Self::counter_cpuid_subleaves) without subleaves above 0,
    /// which only the identities of Lunar Lake and Arrow Lake need.
    pub fn counter_cpuid(&self) -> Vec<(u32, [u32; 4])> {
        let mut leaves = self.counter_cpuid_subleaves();
        leaves.retain(|&((leaf, subleaf), _)| subleaf == 0 && leaf != EXTENSIONS_LEAF);
        let without_subleaf = |((leaf, _), registers)| (leaf, registers);
        leaves.into_iter().map(without_subleaf).collect()
    }

    /// The CPUID bits that announce the counters, as leaf and subleaf with EAX, EBX, ECX and EDX.
    ///
    /// OR them into a CPUID that says nothing of counters. Add any leaf that it lacks, and raise
    /// its highest leaf, and leaf 7's highest subleaf, to match.
    pub fn counter_cpuid_subleaves(&self) -> Vec<((u32, u32), [u32; 4])> {
        let Some(plan) = &self.counters else {
            return Vec::new();
        };
        let core_counters = ((0x8000_0001, 0), [0, 0, PERFCTR_CORE, 0]);
        match plan.registers {
            Registers::Intel { version, .. } => intel_leaves(self.identity, plan, version),
            Registers::IntelWithRecords { .. } => intel_leaves(self.identity, plan, INTEL_VERSION),
            Registers::Amd(AmdInterface::Legacy) => Vec::new(),
            Registers::Amd(AmdInterface::Core) => vec![core_counters],
            Registers::Amd(AmdInterface::PerfMonV2) => vec![
                core_counters,
                (
                    (AMD_LEAF, 0),
                    [PERFMON_V2, count(&plan.general).into(), 0, 0],
                ),
            ],
        }
    }
}

fn intel_leaves(
    identity: Identity,
    plan: &CounterPlan,
    version: u8,
) -> Vec<((u32, u32), [u32; 4])> {
    let design = plan.design(identity);
    let features = match plan.registers.pebs() {
        0 => [0, 0, PDCM, 0],
        _ => [0, 0, PDCM | DTES64, DEBUG_STORE],
    };
    let mut leaves = vec![
        ((1, 0), features),
        ((INTEL_LEAF, 0), intel_leaf(identity, plan, version)),
    ];
    if let Some(native_model) = design.native_model {
        leaves.push(((CORE_TYPE_LEAF, 0), [P_CORE | native_model, 0, 0, 0]));
    }
    if design.needs_hybrid_bit {
        leaves.push(((7, 0), [0, 0, 0, HYBRID]));
    }
    if design.extended_selects {
        leaves.extend([
            ((7, 1), [HAS_EXTENSIONS_LEAF, 0, 0, 0]),
            (
                (EXTENSIONS_LEAF, 0),
                [TWO_SUBLEAVES, UMASK2_AND_EQUALITY, 0, 0],
            ),
            (
                (EXTENSIONS_LEAF, 1),
                [mask(&plan.general), mask(&plan.fixed), 0, 0],
            ),
        ]);
    }
    leaves
}

fn intel_leaf(identity: Identity, plan: &CounterPlan, version: u8) -> [u32; 4] {
    let events = Translator::new(identity, plan);
    let mut architectural = vec![
        events.code(PortableEvent::Cycles),
        events.code(PortableEvent::Instructions),
        INTEL_REFERENCE_CYCLES,
        events.code(PortableEvent::CacheReferences),
        events.code(PortableEvent::CacheMisses),
        events.code(PortableEvent::Branches),
        events.code(PortableEvent::BranchMisses),
    ];
    let (mut fixed_mask, mut any_thread) = (0, 0);
    if plan.has_topdown() {
        architectural.push(INTEL_SLOTS);
        (fixed_mask, any_thread) = (mask(&plan.fixed), ANY_THREAD_DEPRECATED);
    }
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
        fixed_mask,
        any_thread | u32::from(plan.width) << 5 | u32::from(count(&plan.fixed)),
    ]
}

fn mask(counters: &[Backing]) -> u32 {
    counters.iter().fold(0, |bits, _| bits << 1 | 1)
}

fn count<T>(items: &[T]) -> u8 {
    items.len().try_into().unwrap_or(u8::MAX)
}

#[cfg(test)]
#[path = "guest_cpuid_test.rs"]
mod tests;
