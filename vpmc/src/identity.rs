//! Which processor a CPU says it is.

use serde::{Deserialize, Serialize};

/// The maker of a processor, which decides the layout of its counter registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Vendor {
    /// `GenuineIntel`.
    Intel,
    /// `AuthenticAMD`.
    Amd,
}

/// A vendor, family, model and stepping, with CPUID's extended fields already folded in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Identity {
    /// From the vendor string of leaf 0.
    pub vendor: Vendor,
    /// The display family.
    pub family: u16,
    /// The display model.
    pub model: u8,
    /// The revision of that model.
    pub stepping: u8,
}
