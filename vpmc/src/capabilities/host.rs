//! A description of one host's processor.

use std::io;

use serde::{Deserialize, Serialize};

use super::cpuid::{Aspect, Cpuid, CpuidError, EAX, EBX, ECX, EDX, EXTENDED, Reader};
use super::microarch::{self, ALDER_AND_RAPTOR_LAKE};
use crate::backend::{ProbeError, probe_counters};
use crate::registers::intel::{
    CAPABILITY_ADAPTIVE_PEBS, CAPABILITY_LBR_FORMAT, CAPABILITY_PEBS, CAPABILITY_PEBS_FORMAT,
    FIXED_SLOTS,
};
use crate::{CoreType, Features, Identity, Invalid, Vendor};

/// The counters of one kind of core.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Pmu {
    /// `None` unless the processor is hybrid.
    pub core_type: Option<CoreType>,
    /// The logical CPUs of that type. Empty unless the processor is hybrid.
    pub cpus: Vec<usize>,
    /// Intel's version in leaf 0xA. For AMD, 2 with PerfMonV2 and else 1.
    pub version: u8,
    /// Bits in a general counter.
    pub width: u8,
    /// General counters that exist.
    pub general: u8,
    /// Fixed counters that exist.
    pub fixed: u8,
    /// General counters that the host does not hold.
    pub free_general: u8,
    /// Whether the fixed counters of instructions, core cycles and reference cycles are free.
    pub free_fixed: [bool; 3],
    /// Whether the operating system offers the fixed counter of top-down slots, and it is free.
    #[serde(default)]
    pub free_slots: bool,
    /// The bits of IA32_PERF_CAPABILITIES for the PEBS and the LBR that KVM's own PMU offers.
    #[serde(default)]
    pub kvm_records: u16,
}

/// What a host can offer its guests.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Host {
    /// The processor.
    pub identity: Identity,
    /// Its marketing name.
    pub brand: String,
    /// Whether this host is itself a guest.
    pub virtualized: bool,
    /// The features that its guests can have.
    pub features: Features,
    /// One for each kind of core, with the preferred kind first.
    pub pmus: Vec<Pmu>,
}

impl Host {
    /// Describes the host that has these logical CPUs, and takes all its counters to be free.
    ///
    /// With `only`, the other aspect is left empty, and its leaves need not be known.
    pub fn from_cpuid(cpus: &[Cpuid], only: Option<Aspect>) -> Result<Self, CpuidError> {
        const HYPERVISOR: u32 = 31;
        let first = cpus.first().ok_or(CpuidError::NoLeaves)?;
        let identity = first.identity()?;
        let xsave_extensions = microarch::xsave_extensions(identity);
        let mut features: Option<Features> = None;
        let mut kinds: Vec<(u32, Pmu)> = Vec::new();
        for cpu in cpus {
            let own = cpu.identity()?;
            if (Identity {
                stepping: identity.stepping,
                ..own
            }) != identity
            {
                return Err(CpuidError::MixedModels(identity, own));
            }
            let mut reader = cpu.reader();
            if only != Some(Aspect::Counters) {
                let own = Features::read(&mut reader, xsave_extensions);
                features = Some(features.unwrap_or(own).intersection(&own));
            }
            if only != Some(Aspect::Cpu) {
                let (kind, pmu) = match identity.vendor {
                    Vendor::Intel => Pmu::read_intel(&mut reader, identity),
                    Vendor::Amd => (0, Pmu::read_amd(&mut reader)),
                };
                merge(&mut kinds, kind, pmu, cpu.number);
            }
            if !microarch::may_lack_extended_leaves(identity) {
                reader.finish()?;
            }
        }
        let mut pmus: Vec<_> = kinds.into_iter().map(|(_, pmu)| pmu).collect();
        if pmus.len() > 1 && pmus.iter().any(|pmu| pmu.core_type.is_none()) {
            return Err(CpuidError::MixedCores);
        }
        pmus.sort_by_key(|pmu| pmu.core_type == Some(CoreType::Efficiency));
        Ok(Self {
            identity,
            brand: first.brand(),
            virtualized: first.reader().bit(1, ECX, HYPERVISOR),
            features: features.unwrap_or_default(),
            pmus,
        })
    }

    /// Checks a description that came from a file.
    pub fn validate(&self) -> Result<(), Invalid> {
        let core_types: Vec<_> = self.pmus.iter().map(|pmu| pmu.core_type).collect();
        let (p_cores, e_cores) = (Some(CoreType::Performance), Some(CoreType::Efficiency));
        let free_exist = |pmu: &Pmu| {
            pmu.free_general <= pmu.general
                && (!pmu.free_slots || usize::from(pmu.fixed) > FIXED_SLOTS)
                && !pmu
                    .free_fixed
                    .iter()
                    .skip(pmu.fixed.into())
                    .any(|free| *free)
        };
        let is_printable = self.brand.len() <= 48 && !self.brand.contains(char::is_control);
        let fixed_fit =
            self.identity.vendor == Vendor::Intel || self.pmus.iter().all(|pmu| pmu.fixed == 0);
        Invalid::unless(&[
            (
                self.identity.is_valid(),
                "the family or stepping is out of range",
            ),
            (is_printable, "the brand is not a CPU's name"),
            (
                core_types.len() == 1 || core_types == [p_cores, e_cores],
                "there is not one PMU for each core type",
            ),
            (
                self.pmus.iter().all(free_exist),
                "more counters are free than exist",
            ),
            (fixed_fit, "an AMD processor has no fixed counters"),
        ])
    }

    /// The name of the event list of one kind of core, which is that of its microarchitecture.
    #[doc(hidden)]
    pub fn event_list(&self, core_type: Option<CoreType>) -> String {
        microarch::event_list(self.identity, core_type)
    }

    /// What Linux calls the PMU of the preferred kind of core.
    #[doc(hidden)]
    pub fn pmu_name(&self) -> &'static str {
        match self.pmu(None).core_type {
            Some(CoreType::Efficiency) => "cpu_atom",
            _ if microarch::is_hybrid(self.identity) => "cpu_core",
            _ => "cpu",
        }
    }

    /// This host as vCPUs that may run only on `cpus` find it. An empty list allows every CPU.
    ///
    /// On a hybrid processor that drops the P-cores if all of `cpus` are E-cores.
    #[must_use]
    pub fn restricted_to(&self, cpus: &[usize]) -> Self {
        let mut host = self.clone();
        if let [_, e_cores] = self.pmus.as_slice()
            && !cpus.is_empty()
            && cpus.iter().all(|cpu| e_cores.cpus.contains(cpu))
        {
            host.pmus.remove(0);
        }
        host
    }

    /// The PMU of this core type if there is one, and else the preferred one.
    pub(super) fn pmu(&self, core_type: Option<CoreType>) -> Pmu {
        let same = self.pmus.iter().find(|pmu| pmu.core_type == core_type);
        same.or(self.pmus.first()).cloned().unwrap_or_default()
    }
}

/// Adds one logical CPU to the PMU of its core type, which keeps what all its CPUs have.
fn merge(kinds: &mut Vec<(u32, Pmu)>, kind: u32, mut pmu: Pmu, cpu: usize) {
    pmu.cpus.extend(pmu.core_type.map(|_| cpu));
    match kinds
        .iter_mut()
        .find(|(_, known)| known.core_type == pmu.core_type)
    {
        None => kinds.push((kind, pmu)),
        Some((known_kind, known)) if *known_kind == kind => {
            known.cpus.append(&mut pmu.cpus);
            known.set_counters(known.general.min(pmu.general), known.fixed.min(pmu.fixed));
        }
        // The low-power E-cores of Arrow Lake are a third design, on which we run no counters.
        Some(_) => {}
    }
}

impl Pmu {
    /// Sets how many counters exist, and takes them all to be free.
    #[doc(hidden)]
    pub fn set_counters(&mut self, general: u8, fixed: u8) {
        (self.general, self.fixed) = (general, fixed);
        self.free_general = general;
        self.free_fixed = [0, 1, 2].map(|number| number < fixed);
        self.free_slots = usize::from(fixed) > FIXED_SLOTS;
    }

    /// Takes the value that KVM supports in IA32_PERF_CAPABILITIES.
    #[doc(hidden)]
    pub fn set_kvm_capabilities(&mut self, capabilities: u64) {
        let bits = (capabilities & 0xffff) as u16;
        // Until KVM withdrew it, adaptive PEBS let a guest read the host's branches.
        let has_pebs = bits & CAPABILITY_PEBS_FORMAT != 0 && bits & CAPABILITY_ADAPTIVE_PEBS == 0;
        self.kvm_records = bits & (CAPABILITY_LBR_FORMAT | (CAPABILITY_PEBS * u16::from(has_pebs)));
    }

    /// The numbers of the fixed counters that a guest could use and the host holds.
    #[doc(hidden)]
    pub fn held_fixed(&self) -> impl Iterator<Item = u8> {
        let counters = (0..self.fixed).zip(self.free_fixed);
        counters.filter_map(|(number, is_free)| (!is_free).then_some(number))
    }

    /// Finds which counters are really free, by occupying them for a moment.
    ///
    /// The calling thread must be pinned to this PMU's cores. Where the operating system offers
    /// no counters, none are left. The error's kind tells if permission is missing.
    pub fn probe(&mut self, vendor: Vendor) -> io::Result<()> {
        match probe_counters(vendor, self.core_type, self.general, self.fixed) {
            Ok(free) => {
                (self.free_general, self.free_fixed) = (free.general, free.fixed);
                self.free_slots = free.slots;
            }
            Err(ProbeError::NoCounters) => self.set_counters(0, 0),
            Err(ProbeError::Denied) => return Err(io::ErrorKind::PermissionDenied.into()),
            Err(ProbeError::Other(error)) => return Err(error),
        }
        Ok(())
    }

    /// Also returns the core's design, which is zero unless the processor is hybrid.
    fn read_intel(reader: &mut Reader, identity: Identity) -> (u32, Self) {
        const HYBRID: u32 = 15;
        const ATOM: u32 = 0x20;
        // Every dump goes on to the extended leaves. One that does not was cut.
        reader.leaf(EXTENDED, 0);
        let leaf = reader.leaf(0xA, 0);
        let [version, mut general, width, _] = leaf[EAX].to_le_bytes();
        let mut fixed = match version {
            0 | 1 => 0,
            2..=4 => (leaf[EDX] & 0x1F) as u8,
            _ => (leaf[EDX] & 0x1F)
                .max(leaf[ECX].trailing_ones())
                .to_le_bytes()[0],
        };
        let design = if reader.bit(7, EDX, HYBRID) {
            reader.leaf(0x1A, 0)[EAX]
        } else {
            0
        };
        let core_type = match design >> 24 {
            0 => None,
            ATOM => Some(CoreType::Efficiency),
            _ => Some(CoreType::Performance),
        };
        // Leaf 0xA shows what both core types share, and only P-cores count slots.
        if core_type == Some(CoreType::Performance)
            && microarch::core_design(identity).is_some()
            && fixed == 3
        {
            fixed = 4;
            if ALDER_AND_RAPTOR_LAKE.contains(&identity.model) && general == 6 {
                general = 8;
            }
        }
        let mut pmu = Self {
            core_type,
            version,
            width,
            ..Self::default()
        };
        pmu.set_counters(if version == 0 { 0 } else { general }, fixed);
        (design, pmu)
    }

    fn read_amd(reader: &mut Reader) -> Self {
        const PERFCTR_CORE: u32 = 23;
        const PERFMON: u32 = 0x8000_0022;
        let (version, general) = match (
            reader.bit(0x8000_0001, ECX, PERFCTR_CORE),
            reader.bit(PERFMON, EAX, 0),
        ) {
            (false, _) => (1, 4),
            (true, false) => (1, 6),
            (true, true) => (2, (reader.leaf(PERFMON, 0)[EBX] & 0xF) as u8),
        };
        let mut pmu = Self {
            version,
            width: 48,
            ..Self::default()
        };
        pmu.set_counters(general, 0);
        pmu
    }
}

#[cfg(test)]
#[path = "host_test.rs"]
mod tests;
