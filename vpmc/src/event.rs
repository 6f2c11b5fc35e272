//! What an event code means.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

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
