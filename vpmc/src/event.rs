//! What an event code means.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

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
