//! What an event code means.

use perf_event_open_sys::bindings as sys;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::Vendor;
use crate::backend::Source;

/// What each of Intel's fixed counters counts.
pub(crate) const FIXED_COUNTER_SOURCES: [Source; 3] = [
    Source::Portable(PortableEvent::Instructions),
    Source::Portable(PortableEvent::Cycles),
    Source::ReferenceCycles,
];

/// An event that every supported processor can count, named as perf names it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Deserialize,
    Display,
    EnumString,
    Serialize,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum PortableEvent {
    /// Core cycles while not halted.
    #[strum(to_string = "cycles", serialize = "cpu-cycles")]
    Cycles,
    /// Instructions retired.
    Instructions,
    /// Branches retired.
    #[strum(to_string = "branches", serialize = "branch-instructions")]
    Branches,
    /// Mispredicted branches retired.
    BranchMisses,
    /// Requests to the outer cache.
    CacheReferences,
    /// Requests that missed the outer cache.
    CacheMisses,
}

impl PortableEvent {
    /// The number of the event within `PERF_TYPE_HARDWARE`.
    pub(crate) fn generic_number(self) -> u32 {
        match self {
            Self::Cycles => sys::PERF_COUNT_HW_CPU_CYCLES,
            Self::Instructions => sys::PERF_COUNT_HW_INSTRUCTIONS,
            Self::Branches => sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
            Self::BranchMisses => sys::PERF_COUNT_HW_BRANCH_MISSES,
            Self::CacheReferences => sys::PERF_COUNT_HW_CACHE_REFERENCES,
            Self::CacheMisses => sys::PERF_COUNT_HW_CACHE_MISSES,
        }
    }

    /// The event's code in this vendor's event-select register. AMD's are those of Zen.
    pub(crate) fn code(self, vendor: Vendor) -> u64 {
        let (intel, amd) = match self {
            Self::Cycles => (0x003c, 0x0076),
            Self::Instructions => (0x00c0, 0x00c0),
            Self::Branches => (0x00c4, 0x00c2),
            Self::BranchMisses => (0x00c5, 0x00c3),
            Self::CacheReferences => (0x4f2e, 0xff60),
            Self::CacheMisses => (0x412e, 0x0964),
        };
        match vendor {
            Vendor::Intel => intel,
            Vendor::Amd => amd,
        }
    }
}
