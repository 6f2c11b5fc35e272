//! Which kind of PMU this host's KVM gives a VM with `vpmc.backend=kvm`.

use serde::{Deserialize, Serialize};
use vpmc::registers::intel::{CAPABILITY_LBR_FORMAT, CAPABILITY_PEBS};
use vpmc::{Host, Vendor};

use super::System;

/// While such a VM exists, the kernel refuses these events on the whole host.
pub const SHUT_OUT: &str =
    "the host refuses events that count a guest, because a VM is using KVM's mediated PMU";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KvmPmu {
    Off,
    /// With the host's perf events, since its kernel or its processor can do no better.
    Emulated,
    /// The same, but a module parameter would make it mediated.
    EmulatedByChoice,
    /// The guest has the hardware's counters to itself.
    Mediated,
}

impl KvmPmu {
    pub fn of(system: &impl System, host: &Host) -> Self {
        let parameter =
            |module, name| system.read(&format!("/sys/module/{module}/parameters/{name}"));
        let (module, least_version) = module_and_least_version(host.identity.vendor);
        let is_capable = host.pmus.iter().all(|pmu| pmu.version >= least_version);
        match parameter(module, "enable_mediated_pmu").as_deref() {
            _ if parameter("kvm", "enable_pmu").is_some_and(|it| it == "N") => Self::Off,
            Some("Y") => Self::Mediated,
            Some(_) if is_capable => Self::EmulatedByChoice,
            _ => Self::Emulated,
        }
    }

    pub fn describe(self, host: &Host) -> String {
        let (module, _) = module_and_least_version(host.identity.vendor);
        let has = |bits| host.pmus.iter().any(|pmu| pmu.kvm_records & bits != 0);
        let records = match (has(CAPABILITY_PEBS), has(CAPABILITY_LBR_FORMAT)) {
            (true, true) => ", with PEBS and LBR",
            (true, false) => ", with PEBS",
            (false, true) => ", with LBR",
            (false, false) => "",
        };
        match self {
            Self::Off => "off (kvm.enable_pmu is N)".into(),
            Self::Emulated => format!("emulated{records}; this kernel or CPU has no mediated PMU"),
            Self::EmulatedByChoice => {
                format!(
                    "emulated{records}; for the mediated PMU, load {module} with enable_mediated_pmu=1"
                )
            }
            Self::Mediated => "mediated".into(),
        }
    }
}

fn module_and_least_version(vendor: Vendor) -> (&'static str, u8) {
    match vendor {
        Vendor::Intel => ("kvm_intel", 4),
        _ => ("kvm_amd", 2),
    }
}
