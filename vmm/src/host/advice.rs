//! What a profile means to the person who runs the host.

use std::fmt;

use vpmc::{Pmu, Vendor};

use super::kvm_pmu::{KvmPmu, SHUT_OUT};
use super::stored::Description;
use super::survey::{Kvm, KvmAccess, Perf, Probe, Profile};

impl fmt::Display for Kvm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match (self.access, self.hardware_assisted) {
            (KvmAccess::Missing, _) => "missing",
            (KvmAccess::Denied, _) => "present, but this user may not open it",
            (KvmAccess::Usable, true) => "usable, hardware-assisted",
            (KvmAccess::Usable, false) => "usable, not hardware-assisted",
        })
    }
}

impl fmt::Display for Perf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let outcome = match self.probe {
            Probe::Measured => "granted",
            Probe::Denied => "denied",
            Probe::ShutOut => "shut out",
            Probe::Skipped => "not tried",
        };
        write!(
            f,
            "{outcome} (kernel.perf_event_paranoid is {})",
            self.level()
        )
    }
}

impl Perf {
    fn level(&self) -> String {
        self.paranoid
            .map_or("unreadable".to_owned(), |level| level.to_string())
    }

    /// Why perf events are refused, and the remedy.
    pub fn denial(&self) -> String {
        let level = self.level();
        match self.paranoid {
            Some(2..) => format!(
                "kernel.perf_event_paranoid is {level}, which forbids counting a guest; \
                 run `sudo sysctl kernel.perf_event_paranoid=1`"
            ),
            _ => format!(
                "perf_event_open is denied although kernel.perf_event_paranoid is {level}; \
                 allow it in the container's seccomp profile or in the security policy"
            ),
        }
    }
}

impl Profile {
    /// Everything that is missing, each with its remedy.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::from_iter(self.kvm_problem());
        if self.cpu.pmus.iter().all(|pmu| pmu.general == 0) {
            let remedy = if self.cpu.virtualized {
                "this host is itself a VM, so turn on its virtual counters or use bare metal"
            } else {
                "see what `dmesg | grep 'Performance Events'` says"
            };
            problems.push(format!("the kernel offers no hardware counters; {remedy}"));
        }
        if self.perf.probe == Probe::Denied {
            problems.push(format!(
                "{} (until then the free counters are an estimate)",
                self.perf.denial()
            ));
        }
        if self.perf.probe == Probe::ShutOut {
            problems.push(format!(
                "{SHUT_OUT}; until that VM ends, only vpmc.backend=kvm counts with hardware"
            ));
        }
        if self.kvm.pmu == Some(KvmPmu::Mediated) && self.perf.nmi_watchdog {
            problems.push("the NMI watchdog keeps any VM with vpmc.backend=kvm from starting; run `sudo sysctl kernel.nmi_watchdog=0`".to_owned());
        }
        let most_held = self.cpu.pmus.iter().map(held).max().unwrap_or(0);
        let by_watchdog = most_held.min(self.perf.nmi_watchdog.into());
        if by_watchdog > 0 {
            problems.push(
                "the NMI watchdog holds one counter; free it with `sudo sysctl kernel.nmi_watchdog=0`".to_owned(),
            );
        }
        if most_held > by_watchdog {
            problems.push(format!(
                "a system-wide profiler or the firmware probably holds {} of the counters; stop the \
                 profiler, or turn off processor monitoring in the firmware's setup",
                most_held - by_watchdog
            ));
        }
        problems
    }

    fn kvm_problem(&self) -> Option<String> {
        let (extension, module) = match self.cpu.identity.vendor {
            Vendor::Intel => ("VT-x", "kvm_intel"),
            _ => ("AMD-V", "kvm_amd"),
        };
        let switch = if self.cpu.virtualized {
            "nested virtualisation in the outer hypervisor".to_owned()
        } else {
            format!("{extension} in the firmware")
        };
        let remedy = format!("turn on {switch}, then run `sudo modprobe {module}`");
        match (self.kvm.access, self.kvm.hardware_assisted) {
            (KvmAccess::Usable, true) => None,
            (KvmAccess::Denied, true) => Some(
                "this user may not open /dev/kvm; run `sudo usermod -aG kvm $USER` and log in again".to_owned(),
            ),
            (KvmAccess::Missing, true) => {
                Some("/dev/kvm is missing although KVM is loaded; pass the device into the container".to_owned())
            }
            (KvmAccess::Missing, false) => Some(format!("/dev/kvm is missing; {remedy}")),
            (_, false) => Some(format!("KVM runs without {extension}, which counters need; {remedy}")),
        }
    }
}

fn held(pmu: &Pmu) -> usize {
    usize::from(pmu.general.saturating_sub(pmu.free_general)) + pmu.held_fixed().count()
}

impl Description {
    /// Why the host's KVM cannot run a VM, with the remedy. A dump does not show that.
    pub fn kvm_obstacle(&self, has_counters: bool) -> Option<String> {
        match self {
            Self::Profile(it) if has_counters || it.kvm.access != KvmAccess::Usable => {
                it.kvm_problem()
            }
            _ => None,
        }
    }

    /// What limits the worth of a verdict on this host.
    pub fn caveats(&self) -> Vec<String> {
        match self {
            Self::Profile(profile) => profile.problems(),
            Self::Dump(host) if host.virtualized => vec![
                "the dump was taken under a hypervisor, which may hide counters and features; \
                 take it on the host itself"
                    .to_owned(),
            ],
            Self::Dump(_) => Vec::new(),
        }
    }
}
