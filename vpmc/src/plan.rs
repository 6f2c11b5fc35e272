//! The processor and the counters that one VM gets, as plain data.

use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::capabilities::{CoreDesign, core_design};
use crate::registers::intel::{CAPABILITY_LBR_FORMAT, CAPABILITY_PEBS, FIXED_SLOTS};
use crate::{BackendKind, EventSelection, Features, FreezeMode, Identity, Unavailable, Vendor};

/// Bits in every counter that a guest gets. Host perf counts in 64 bits, whatever the hardware has.
pub(crate) const WIDTH: u8 = 48;
/// The first version with global registers, which is all that a guest without top-down uses.
pub(crate) const INTEL_VERSION: u8 = 2;
/// The version of the processors that have top-down metrics. Version 6 moves the registers.
const INTEL_TOPDOWN_VERSION: u8 = 5;
pub(crate) const MAX_GENERAL: u8 = 8;
pub(crate) const MAX_EVENTS: usize = 4096;

/// Which of AMD's register sets the guest is told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AmdInterface {
    /// The four counters of family 10h.
    Legacy,
    /// Six core counters.
    Core,
    /// Any number of core counters, and the global registers.
    PerfMonV2,
}

/// The register family that the guest programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Registers {
    /// Intel's architectural performance monitoring.
    Intel {
        /// The version in CPUID leaf 0xA.
        version: u8,
        /// Whether the IA32_A_PMCx aliases exist.
        full_width_writes: bool,
        /// Whether the two off-core response selectors exist.
        offcore_response: bool,
    },
    /// AMD's core counters.
    Amd(AmdInterface),
    /// Intel's version 2 with full-width writes, and with PEBS or the LBR. Only KVM's own PMU has it.
    IntelWithRecords {
        /// Their bits in IA32_PERF_CAPABILITIES.
        formats: u16,
    },
}

/// What stands behind one of the guest's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backing {
    /// One of the host's hardware counters.
    Hardware,
    /// The vCPU thread's CPU time, which serves for cycles only.
    Clock,
    /// Nothing: the host holds this counter, and it stands still.
    Held,
}

/// How the event codes that the guest writes reach the host.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventCodes {
    /// They pass through, and mean what they mean on processors with this event list.
    Native(String),
    /// Only the portable events exist, and they are translated.
    Portable,
}

/// One kind of core in a hybrid processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CoreType {
    /// P-cores, which Linux calls `cpu_core`.
    Performance,
    /// E-cores, which Linux calls `cpu_atom`.
    Efficiency,
}

/// The counters of every vCPU of one VM.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct CounterPlan {
    /// The register family.
    pub registers: Registers,
    /// The general counters, in order. There are at most 8.
    pub general: Vec<Backing>,
    /// Intel's fixed counters: instructions, core cycles, reference cycles, and perhaps top-down
    /// slots. Empty for AMD.
    pub fixed: Vec<Backing>,
    /// Bits in each counter.
    pub width: u8,
    /// What event codes mean.
    pub codes: EventCodes,
    /// Which events may be counted.
    pub events: EventSelection,
    /// What becomes of counters that the host holds, here and on any host that the VM moves to.
    pub unavailable: Unavailable,
    /// Whether the hypervisor's work is counted.
    pub freeze_mode: FreezeMode,
    /// Where counts come from. Never `Auto`.
    pub backend: BackendKind,
    /// On a hybrid host, the cores that the vCPUs must be pinned to.
    pub core_type: Option<CoreType>,
}

/// All that a guest is told about its processor. It stays the same for the life of the VM.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Which processor the guest believes it has.
    pub identity: Identity,
    /// The CPU features that the guest may use.
    pub features: Features,
    /// `None` when counters are off.
    pub counters: Option<CounterPlan>,
}

/// Stored data that this crate cannot have produced.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{0}")]
pub struct Invalid(&'static str);

impl Invalid {
    /// Fails with the first requirement that does not hold.
    pub(crate) fn unless(requirements: &[(bool, &'static str)]) -> Result<(), Self> {
        let broken = requirements.iter().find(|(holds, _)| !holds);
        broken.map_or(Ok(()), |(_, problem)| Err(Self(problem)))
    }
}

impl Plan {
    /// Checks a plan that came from a file or a peer. Do this before any other use of it.
    pub fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(&[(
            self.identity.is_valid(),
            "the family or stepping is out of range",
        )])?;
        self.counters
            .as_ref()
            .map_or(Ok(()), |counters| counters.validate(self.identity))
    }
}

impl Registers {
    pub(crate) fn of(vendor: Vendor, general: usize, fixed: usize, offcore_response: bool) -> Self {
        match (vendor, general) {
            (Vendor::Intel, _) => Self::Intel {
                version: match fixed > FIXED_SLOTS {
                    true => INTEL_TOPDOWN_VERSION,
                    false => INTEL_VERSION,
                },
                full_width_writes: true,
                offcore_response,
            },
            // A sample costs fewer exits without the global registers.
            (Vendor::Amd, 4) => Self::Amd(AmdInterface::Legacy),
            (Vendor::Amd, 6) => Self::Amd(AmdInterface::Core),
            (Vendor::Amd, _) => Self::Amd(AmdInterface::PerfMonV2),
        }
    }

    pub(crate) fn vendor(self) -> Vendor {
        match self {
            Self::Intel { .. } | Self::IntelWithRecords { .. } => Vendor::Intel,
            Self::Amd(_) => Vendor::Amd,
        }
    }

    /// The bits of IA32_PERF_CAPABILITIES that describe the guest's PEBS. Zero if it has none.
    pub fn pebs(self) -> u16 {
        self.formats() & CAPABILITY_PEBS
    }

    /// The format of the guest's last branch records. Zero if it has none.
    pub fn lbr(self) -> u16 {
        self.formats() & CAPABILITY_LBR_FORMAT
    }

    fn formats(self) -> u16 {
        match self {
            Self::IntelWithRecords { formats } => formats,
            _ => 0,
        }
    }

    pub(crate) fn with_records(self, formats: u16) -> Self {
        match formats & (CAPABILITY_PEBS | CAPABILITY_LBR_FORMAT) {
            formats @ 1.. if self.vendor() == Vendor::Intel => Self::IntelWithRecords { formats },
            _ => self,
        }
    }

    pub(crate) fn without_records(self) -> Self {
        match self {
            Self::IntelWithRecords { .. } => Self::of(Vendor::Intel, 0, 0, false),
            _ => self,
        }
    }

    pub(crate) fn has_offcore_response(self) -> bool {
        matches!(
            self,
            Self::Intel {
                offcore_response: true,
                ..
            }
        )
    }
}

/// The fewest general counters with which Linux accepts a vendor's registers.
pub(crate) fn min_general(vendor: Vendor) -> u8 {
    match vendor {
        Vendor::Intel => 2,
        Vendor::Amd => 1,
    }
}

impl CounterPlan {
    /// Whether the guest has Intel's slots counter and PERF_METRICS.
    pub fn has_topdown(&self) -> bool {
        self.fixed.len() > FIXED_SLOTS
    }

    /// What these counters offer beyond version 2, in a guest of this identity.
    pub(crate) fn design(&self, identity: Identity) -> CoreDesign {
        let design = core_design(identity).filter(|_| self.has_topdown());
        design.unwrap_or_default()
    }

    /// Chooses the registers that suit the counters.
    pub(crate) fn fit_registers(&mut self, offcore_response: bool) {
        let (vendor, general) = (self.registers.vendor(), self.general.len());
        self.registers = Registers::of(vendor, general, self.fixed.len(), offcore_response);
    }

    fn validate(&self, identity: Identity) -> Result<(), Invalid> {
        let (vendor, general) = (identity.vendor, self.general.len());
        let general_range = usize::from(min_general(vendor))..=usize::from(MAX_GENERAL);
        let topdown_fits = self.design(identity).metrics > 0
            && self.fixed.last() == Some(&Backing::Hardware)
            && self.backend == BackendKind::Perf
            && self.codes != EventCodes::Portable;
        let fixed = match vendor {
            Vendor::Intel => FIXED_SLOTS + usize::from(topdown_fits),
            Vendor::Amd => 0,
        };
        let offcore = self.registers.has_offcore_response();
        let formats = self.registers.formats() * u16::from(self.backend == BackendKind::Kvm);
        let registers_fit = self.registers
            == Registers::of(vendor, general, fixed, offcore).with_records(formats)
            || (vendor, self.registers) == (Vendor::Amd, Registers::Amd(AmdInterface::PerfMonV2));
        let all = |backing| {
            self.general
                .iter()
                .chain(&self.fixed)
                .all(|each| *each == backing)
        };
        let backend_fits = match self.backend {
            BackendKind::Auto => false,
            BackendKind::Perf => {
                !self.general.contains(&Backing::Clock)
                    && self
                        .general
                        .is_sorted_by_key(|backing| *backing == Backing::Held)
                    && self.fixed.first() != Some(&Backing::Clock)
                    && !self
                        .fixed
                        .iter()
                        .skip(1)
                        .any(|backing| *backing == Backing::Held)
            }
            BackendKind::Clock => {
                all(Backing::Clock)
                    && self.codes == EventCodes::Portable
                    && self.freeze_mode != FreezeMode::Guest
            }
            BackendKind::Kvm => {
                all(Backing::Hardware)
                    && self.codes != EventCodes::Portable
                    && self.events.suits_kvm()
                    && self.freeze_mode == FreezeMode::Guest
            }
        };
        let codes_fit = match &self.codes {
            EventCodes::Native(list) => {
                (1..=64).contains(&list.len())
                    && list.bytes().all(|byte| matches!(byte, b' '..=b'~'))
            }
            EventCodes::Portable => !offcore,
        };
        let events_fit = match &self.events {
            EventSelection::All => true,
            EventSelection::Only(names) => (1..=MAX_EVENTS).contains(&names.len()),
        };
        Invalid::unless(&[
            (
                general_range.contains(&general),
                "the number of general counters is out of range",
            ),
            (
                self.fixed.len() == fixed,
                "the number of fixed counters does not suit the vendor, the model and the backend",
            ),
            (self.width == WIDTH, "the counters are not 48 bits wide"),
            (
                registers_fit,
                "the registers do not suit the vendor and the number of counters",
            ),
            (
                backend_fits,
                "the backend cannot serve these counters, events and freeze mode",
            ),
            (
                codes_fit,
                "the event list is malformed or does not suit the registers",
            ),
            (events_fit, "the selection of events is empty or too long"),
        ])
    }
}

#[cfg(test)]
#[path = "plan_test.rs"]
mod tests;
