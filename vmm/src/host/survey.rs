//! Finds out what a machine can offer.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vpmc::{CoreType, Cpuid, Features, Host, Pmu, Vendor};

use super::SideEffects;
use super::kvm_pmu::KvmPmu;
use crate::config::cpu_list;
use crate::hv::cpuid::Leaves;

const EVENT_SOURCES: &str = "/sys/bus/event_source/devices";
const CORE_TYPES: [CoreType; 2] = [CoreType::Performance, CoreType::Efficiency];

/// All that a survey asks of a machine.
pub trait System {
    /// The CPUs on which this process may run.
    fn allowed_cpus(&self) -> io::Result<Vec<usize>>;
    fn cpuid(&self, cpu: usize) -> io::Result<Cpuid>;
    /// Runs [`Pmu::probe`] on `cpu`.
    fn probe(&self, cpu: usize, pmu: &mut Pmu, vendor: Vendor) -> io::Result<()>;
    /// The trimmed text of a file under `/proc` or `/sys`.
    fn read(&self, path: &str) -> Option<String>;
    /// The leaves that KVM can show a guest.
    fn kvm_cpuid(&self) -> io::Result<Leaves>;
    /// What KVM supports in IA32_PERF_CAPABILITIES, if it knows that register.
    fn kvm_perf_capabilities(&self) -> Option<u64>;
}

/// How much to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Leave the counters alone.
    Processor,
    Counters,
    /// The counters as KVM's own PMU offers them.
    KvmCounters,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KvmAccess {
    Usable,
    Denied,
    Missing,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Kvm {
    pub access: KvmAccess,
    /// Whether it runs guests with VT-x or AMD-V, without which counters cannot tell them from the host.
    pub hardware_assisted: bool,
    /// The first release's profiles lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pmu: Option<KvmPmu>,
}

/// How the free counters were found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// By occupying them.
    Measured,
    /// By estimate, for lack of permission.
    Denied,
    /// Not at all, because a VM is using KVM's mediated PMU.
    ShutOut,
    /// There was nothing to probe, or no need.
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Perf {
    pub probe: Probe,
    /// `kernel.perf_event_paranoid`, which a kernel without perf lacks.
    pub paranoid: Option<i32>,
    pub nmi_watchdog: bool,
}

/// What `pmcvm host` reports.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Profile {
    pub cpu: Host,
    pub kvm: Kvm,
    pub perf: Perf,
    /// The first release's profiles lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub side_effects: Option<SideEffects>,
}

impl Profile {
    pub fn survey(system: &impl System, depth: Depth) -> Result<Self> {
        let cpus = one_cpu_of_each_type(system)?;
        let leaves: io::Result<Vec<_>> = cpus.iter().map(|&cpu| system.cpuid(cpu)).collect();
        let mut host = Host::from_cpuid(&leaves.context("cannot read CPUID")?, None)?;
        for pmu in &mut host.pmus {
            match pmu
                .core_type
                .and_then(|core_type| cpus_of(system, core_type))
            {
                Some(cpus) => pmu.cpus = cpus,
                // A kernel that sees one kind of core drives it as an ordinary PMU.
                None => (pmu.core_type, pmu.cpus) = (None, Vec::new()),
            }
        }
        let mut profile = Self {
            kvm: survey_kvm(system, &mut host, depth)?,
            cpu: host,
            side_effects: Some(SideEffects::of(system)),
            perf: Perf {
                probe: Probe::Skipped,
                paranoid: system
                    .read("/proc/sys/kernel/perf_event_paranoid")
                    .and_then(|text| text.parse().ok()),
                nmi_watchdog: system
                    .read("/proc/sys/kernel/nmi_watchdog")
                    .is_some_and(|text| text != "0"),
            },
        };
        profile.survey_counters(system, &cpus, depth)?;
        Ok(profile)
    }

    fn survey_counters(
        &mut self,
        system: &impl System,
        cpus: &[usize],
        depth: Depth,
    ) -> Result<()> {
        for (pmu, &cpu) in self.cpu.pmus.iter_mut().zip(cpus) {
            // This shows without any permission that there is nothing to be permitted.
            if !has_event_source(system) {
                pmu.set_counters(0, 0);
            }
            pmu.free_slots &= lists_slots(system);
            // Such a guest gets every counter, and a probe would keep another from starting.
            let is_mediated = (depth, self.kvm.pmu) == (Depth::KvmCounters, Some(KvmPmu::Mediated));
            if pmu.general == 0 || depth == Depth::Processor || is_mediated {
                continue;
            }
            self.perf.probe = match system.probe(cpu, pmu, self.cpu.identity.vendor) {
                Ok(()) => Probe::Measured,
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    if self.perf.nmi_watchdog {
                        allow_for_watchdog(pmu);
                    }
                    Probe::Denied
                }
                Err(error)
                    if error.raw_os_error() == Some(libc::EOPNOTSUPP)
                        && self.kvm.pmu == Some(KvmPmu::Mediated) =>
                {
                    Probe::ShutOut
                }
                Err(error) => return Err(error).context("cannot probe the host's counters"),
            };
        }
        Ok(())
    }
}

/// The watchdog counts cycles, on the fixed counter for them if there is one.
fn allow_for_watchdog(pmu: &mut Pmu) {
    if !std::mem::take(&mut pmu.free_fixed[1]) {
        pmu.free_general = pmu.free_general.saturating_sub(1);
    }
}

/// Also narrows `host` to what KVM passes on.
fn survey_kvm(system: &impl System, host: &mut Host, depth: Depth) -> Result<Kvm> {
    let module = ["kvm_intel", "kvm_amd"].iter().any(|module| {
        system
            .read(&format!("/sys/module/{module}/parameters/nested"))
            .is_some()
    });
    let pmu = module.then(|| KvmPmu::of(system, host));
    let access = match system.kvm_cpuid() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => KvmAccess::Denied,
        Err(_) => KvmAccess::Missing,
        Ok(leaves) => {
            let supported = |leaf, subleaf| leaves.get(leaf, subleaf);
            let in_both = host.features.intersection(&Features::from_cpuid(supported));
            host.features = in_both.union(&known_to_the_kernel(&leaves));
            if let ([pmu], Vendor::Intel) = (&mut host.pmus[..], host.identity.vendor) {
                pmu.set_kvm_capabilities(system.kvm_perf_capabilities().unwrap_or(0));
            }
            if depth == Depth::KvmCounters {
                narrow_to_kvm_pmu(system, host, &Cpuid::capture(0, supported))?;
            }
            KvmAccess::Usable
        }
    };
    Ok(Kvm {
        access,
        hardware_assisted: module,
        pmu,
    })
}

/// KVM says which of AMD's flaws a processor lacks, and which remedies it has, even where the
/// processor's own CPUID does not. A guest that is not told assumes the worst.
fn known_to_the_kernel(supported: &Leaves) -> Features {
    const LEAF: u32 = 0x8000_0021;
    const VERW_AND_SRSO_BITS: u32 = 1 << 5 | 0b1111 << 27;
    Features::from_cpuid(|leaf, subleaf| match supported.get(leaf, subleaf) {
        [eax, _, tsa_bits, _] if leaf == LEAF => [eax & VERW_AND_SRSO_BITS, 0, tsa_bits, 0],
        _ => [0; 4],
    })
}

fn narrow_to_kvm_pmu(system: &impl System, host: &mut Host, supported: &Cpuid) -> Result<()> {
    ensure!(
        system
            .read("/sys/module/kvm/parameters/enable_pmu")
            .is_none_or(|text| text != "N"),
        "vpmc.backend=kvm needs KVM's own PMU, and kvm.enable_pmu is N; load kvm with enable_pmu=1 on \
         a host that has counters and is not hybrid, or set vpmc.backend=auto"
    );
    let in_kvm = Host::from_cpuid(std::slice::from_ref(supported), None)?;
    for (pmu, in_kvm) in host.pmus.iter_mut().zip(&in_kvm.pmus) {
        pmu.version = pmu.version.min(in_kvm.version);
        pmu.set_counters(pmu.general.min(in_kvm.general), pmu.fixed.min(in_kvm.fixed));
    }
    Ok(())
}

/// Linux can name the PMU `cpu_core` even on a part that has no E-cores.
fn has_event_source(system: &impl System) -> bool {
    ["cpu", "cpu_core", "cpu_atom"].iter().any(|name| {
        system
            .read(&format!("{EVENT_SOURCES}/{name}/type"))
            .is_some()
    })
}

fn lists_slots(system: &impl System) -> bool {
    let slots = |name| system.read(&format!("{EVENT_SOURCES}/{name}/events/slots"));
    ["cpu", "cpu_core"].into_iter().find_map(slots).is_some()
}

/// The CPUs of one type. `None` unless the kernel drives this processor as a hybrid.
pub fn cpus_of(system: &impl System, core_type: CoreType) -> Option<Vec<usize>> {
    cpu_list(&read_pmu_file(system, core_type, "cpus")?).ok()
}

/// The `type` by which perf knows a hybrid processor's PMU.
pub fn pmu_number(system: &impl System, core_type: CoreType) -> Option<u32> {
    read_pmu_file(system, core_type, "type")?.parse().ok()
}

fn read_pmu_file(system: &impl System, core_type: CoreType, file: &str) -> Option<String> {
    let name = match core_type {
        CoreType::Performance => "cpu_core",
        _ => "cpu_atom",
    };
    system.read(&format!("{EVENT_SOURCES}/{name}/{file}"))
}

/// P-cores first, and only among the CPUs that this process may use.
fn one_cpu_of_each_type(system: &impl System) -> Result<Vec<usize>> {
    let allowed = system
        .allowed_cpus()
        .context("cannot read this process's CPU affinity")?;
    let of_type = |core_type| {
        cpus_of(system, core_type)?
            .into_iter()
            .find(|cpu| allowed.contains(cpu))
    };
    let hybrid: Vec<_> = CORE_TYPES.into_iter().filter_map(of_type).collect();
    Ok(if hybrid.is_empty() {
        allowed.into_iter().take(1).collect()
    } else {
        hybrid
    })
}
