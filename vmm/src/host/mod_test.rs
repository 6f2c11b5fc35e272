use std::collections::HashMap;
use std::io::{self, ErrorKind};

use vpmc::{CoreType, Cpuid, Pmu, Vendor};

use super::*;
use crate::config::Sources;

const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";
const WATCHDOG: &str = "/proc/sys/kernel/nmi_watchdog";
const AVX2: u32 = 1 << 5;

/// An Intel machine with four CPUs. If it is hybrid, the last two are E-cores.
struct Fake {
    signature: u32,
    is_hybrid: bool,
    allowed: Vec<usize>,
    files: HashMap<String, String>,
    /// The general counters that the host holds on each CPU.
    held: Result<[u8; 4], ErrorKind>,
    kvm_withholds: Result<u32, ErrorKind>,
}

impl Fake {
    fn skylake() -> Self {
        let fake = Self {
            signature: 0x506E3,
            is_hybrid: false,
            allowed: vec![0, 1, 2, 3],
            files: HashMap::new(),
            held: Ok([0; 4]),
            kvm_withholds: Ok(0),
        };
        fake.with("/sys/module/kvm_intel/parameters/nested", "Y")
            .with(PARANOID, "1")
            .with_source("cpu/type", "4")
    }

    fn alder_lake() -> Self {
        Self {
            signature: 0x90672,
            is_hybrid: true,
            ..Self::skylake()
        }
        .with_source("cpu_core/type", "4")
        .with_source("cpu_core/cpus", "0-1")
        .with_source("cpu_atom/type", "8")
        .with_source("cpu_atom/cpus", "2-3")
    }

    fn with(mut self, path: &str, text: &str) -> Self {
        self.files.insert(path.to_owned(), text.to_owned());
        self
    }

    fn with_source(self, path: &str, text: &str) -> Self {
        self.with(&format!("/sys/bus/event_source/devices/{path}"), text)
    }

    fn leaf(&self, cpu: usize, leaf: u32) -> [u32; 4] {
        match leaf {
            0 => [0x20, 0x756e_6547, 0x6c65_746e, 0x4965_6e69],
            1 => [self.signature, 0, 0, 1],
            7 => [0, AVX2, 0, u32::from(self.is_hybrid) << 15],
            0xA => [0x0730_0604, 0, 0, 3],
            0x1A => [if cpu < 2 { 0x4000_0001 } else { 0x2000_0001 }, 0, 0, 0],
            _ => [0; 4],
        }
    }

    fn plan(&self, assignments: &[&str]) -> Result<(Plan, Vec<usize>)> {
        let mut sources = Sources::default();
        assignments
            .iter()
            .try_for_each(|assignment| sources.assign(assignment))?;
        let config = Config::new(&sources)?;
        let plan = plan_on(self, &config, || GuestKernel::Other)?;
        let cpus = cpus_on(self, &config, &plan)?;
        Ok((plan, cpus))
    }

    fn counters(&self, assignments: &[&str]) -> CounterPlan {
        self.plan(assignments).unwrap().0.counters.unwrap()
    }

    fn refusal(&self, assignments: &[&str]) -> String {
        format!("{:#}", self.plan(assignments).unwrap_err())
    }

    fn problems(&self) -> String {
        Profile::survey(self, Depth::Counters)
            .unwrap()
            .problems()
            .join("\n")
    }
}

impl System for Fake {
    fn allowed_cpus(&self) -> io::Result<Vec<usize>> {
        Ok(self.allowed.clone())
    }

    fn cpuid(&self, cpu: usize) -> io::Result<Cpuid> {
        Ok(Cpuid::capture(cpu, |leaf, _| self.leaf(cpu, leaf)))
    }

    fn probe(&self, cpu: usize, pmu: &mut Pmu, _: Vendor) -> io::Result<()> {
        pmu.free_general -= self.held?[cpu];
        Ok(())
    }

    fn read(&self, path: &str) -> Option<String> {
        self.files.get(path).cloned()
    }

    fn kvm_perf_capabilities(&self) -> Option<u64> {
        None
    }

    fn kvm_cpuid(&self) -> io::Result<crate::hv::cpuid::Leaves> {
        let mut leaves = [0, 1, 7, 0xA].map(|leaf| ((leaf, 0), self.leaf(0, leaf)));
        leaves[2].1[1] &= !self.kvm_withholds?;
        // KVM adds these to what the processor says: not affected by SRSO or TSA.
        let synthesised = ((0x8000_0021, 0), [1 << 29 | 1 << 2, 0, 0b110, 0]);
        Ok(leaves.into_iter().chain([synthesised]).collect())
    }
}

#[test]
fn a_hybrid_is_probed_and_pinned_by_core_type() {
    let system = Fake {
        held: Ok([1, 1, 2, 2]),
        ..Fake::alder_lake()
    };
    let confined = Fake {
        allowed: vec![3],
        ..Fake::alder_lake()
    };
    for (system, affinity, core_type, general, cpus) in [
        (&system, "all", CoreType::Performance, 7, &[0, 1][..]),
        (&system, "1-2", CoreType::Performance, 7, &[1]),
        (&system, "2,3", CoreType::Efficiency, 4, &[2, 3]),
        (&confined, "all", CoreType::Efficiency, 6, &[3]),
    ] {
        let (plan, pinned) = system
            .plan(&[&format!("sched.cpu.affinity={affinity}")])
            .unwrap();
        let counters = plan.counters.unwrap();
        assert_eq!(
            (counters.core_type, counters.general.len(), &pinned[..]),
            (Some(core_type), general, cpus)
        );
    }
    assert_eq!(
        system.plan(&["vpmc.enable=FALSE"]).unwrap().1,
        Vec::<usize>::new()
    );
}

#[test]
fn a_part_without_e_cores_is_no_hybrid_whatever_linux_calls_its_pmu() {
    let mut system = Fake {
        is_hybrid: false,
        ..Fake::alder_lake()
    }
    .with_source("cpu_core/cpus", "0-3")
    .with_source("cpu_atom/cpus", "");
    system.files.retain(|path, _| !path.ends_with("/cpu/type"));
    let counters = system.counters(&[]);
    assert_eq!(
        (counters.backend, counters.core_type),
        (BackendKind::Perf, None)
    );
}

#[test]
fn an_affinity_outside_the_allowed_cpus_is_refused() {
    assert!(
        Fake::skylake()
            .refusal(&["sched.cpu.affinity=3-4"])
            .contains("only on CPUs 0-3")
    );
}

#[test]
fn missing_permission_is_an_error_only_for_the_perf_backend() {
    let system = Fake {
        held: Err(ErrorKind::PermissionDenied),
        ..Fake::skylake()
    }
    .with(PARANOID, "3");
    let refusal = system.refusal(&[]);
    assert!(
        refusal.contains("paranoid is 3")
            && refusal.contains("sysctl kernel.perf_event_paranoid=1"),
        "{refusal}"
    );
    assert_eq!(
        system
            .counters(&["vpmc.backend=kvm", "vpmc.freezeMode=guest"])
            .backend,
        BackendKind::Kvm
    );
    assert_eq!(
        system.counters(&["vpmc.backend=clock"]).backend,
        BackendKind::Clock
    );
    assert!(system.with(PARANOID, "1").refusal(&[]).contains("seccomp"));
}

#[test]
fn a_host_without_counters_falls_back_to_the_clock_whatever_the_permission() {
    let mut system = Fake {
        held: Err(ErrorKind::PermissionDenied),
        ..Fake::skylake()
    };
    system
        .files
        .retain(|path, _| !path.contains("event_source"));
    assert_eq!(system.counters(&[]).backend, BackendKind::Clock);
    assert!(
        system
            .refusal(&["vpmc.backend=perf"])
            .contains("no hardware counters")
    );
}

#[test]
fn evc_old_hosts_and_a_disabled_kvm_pmu_are_refused() {
    assert!(
        Fake::skylake()
            .refusal(&["evcCompatibilityMode=TRUE"])
            .contains("pmcvm baseline")
    );
    assert!(
        Fake::skylake()
            .plan(&["evcCompatibilityMode=TRUE", "vpmc.enable=FALSE"])
            .is_ok()
    );
    assert!(
        Fake {
            signature: 0x10676,
            ..Fake::skylake()
        }
        .refusal(&[])
        .contains("older than Nehalem")
    );
    let disabled = Fake::skylake().with("/sys/module/kvm/parameters/enable_pmu", "N");
    assert!(
        disabled
            .refusal(&["vpmc.backend=kvm", "vpmc.freezeMode=guest"])
            .contains("enable_pmu")
    );
}

#[test]
fn a_guest_gets_no_feature_that_kvm_withholds() {
    let has_avx2 = |kvm_withholds| {
        Fake {
            kvm_withholds,
            ..Fake::skylake()
        }
        .plan(&[])
        .unwrap()
        .0
        .features
        .contains("avx2")
    };
    assert!(has_avx2(Ok(0)) && !has_avx2(Ok(AVX2)));
}

#[test]
fn each_problem_comes_with_its_remedy() {
    assert_eq!(Fake::skylake().problems(), "");
    let busy = Fake {
        held: Ok([3; 4]),
        ..Fake::skylake()
    }
    .with(WATCHDOG, "1")
    .problems();
    assert!(
        busy.contains("nmi_watchdog=0") && busy.contains("probably holds 2"),
        "{busy}"
    );
    let denied = Fake {
        held: Err(ErrorKind::PermissionDenied),
        kvm_withholds: Err(ErrorKind::PermissionDenied),
        ..Fake::skylake()
    };
    let denied = denied.with(WATCHDOG, "1").problems();
    assert!(
        ["usermod -aG kvm", "an estimate", "nmi_watchdog=0"]
            .iter()
            .all(|part| denied.contains(part)),
        "{denied}"
    );
    let mut software = Fake::skylake();
    software.files.retain(|path, _| !path.contains("kvm_intel"));
    assert!(software.problems().contains("without VT-x"));
}

#[test]
fn counters_need_a_hardware_assisted_kvm() {
    let mut system = Fake::skylake();
    system.files.retain(|path, _| !path.contains("kvm_intel"));
    assert!(system.refusal(&[]).contains("without VT-x or AMD-V"));
    assert!(system.plan(&["vpmc.enable=FALSE"]).is_ok());
}

#[test]
fn huge_pages_are_off_only_if_the_switch_that_applies_says_so() {
    const FOLDER: &str = "/sys/kernel/mm/transparent_hugepage";
    for (general, by_size, expected) in [
        (
            "always [madvise] never",
            "always [inherit] madvise never",
            true,
        ),
        (
            "always madvise [never]",
            "always [inherit] madvise never",
            false,
        ),
        (
            "always madvise [never]",
            "[always] inherit madvise never",
            true,
        ),
        (
            "[always] madvise never",
            "always inherit madvise [never]",
            false,
        ),
    ] {
        let system = (Fake::skylake().with(&format!("{FOLDER}/enabled"), general))
            .with(&format!("{FOLDER}/hugepages-2048kB/enabled"), by_size);
        assert_eq!(SideEffects::of(&system).huge_pages, expected);
    }
    assert!(!SideEffects::of(&Fake::skylake()).huge_pages);
}

#[test]
fn an_old_guest_gets_a_number_of_amds_counters_that_it_knows() {
    let counters = |limit: u8, linux, strict: &str| {
        let mut sources = Sources::default();
        for assignment in [
            "vpmc.model=amd",
            &format!("vpmc.numGenCtrs={limit}"),
            strict,
        ] {
            sources.assign(assignment).unwrap();
        }
        let plan = plan_on(&Fake::skylake(), &Config::new(&sources).unwrap(), || linux);
        plan.ok().map(|plan| plan.counters.unwrap().general.len())
    };
    let (lax, strict) = ("vpmc.strict=FALSE", "vpmc.strict=TRUE");
    assert_eq!(counters(5, GuestKernel::Linux((5, 18)), strict), Some(4));
    assert_eq!(counters(5, GuestKernel::Linux((5, 19)), strict), Some(5));
    assert_eq!(counters(5, GuestKernel::Other, strict), Some(5));
    assert_eq!(counters(5, GuestKernel::OnItsDisk, strict), Some(5));
    assert_eq!(counters(3, GuestKernel::Linux((4, 19)), lax), Some(3));
    assert_eq!(counters(3, GuestKernel::Linux((4, 19)), strict), None);
}

#[test]
fn a_guest_gets_what_only_the_kernel_knows_of_the_processors_flaws() {
    let features = Fake::skylake().plan(&[]).unwrap().0.features;
    let has = ["srso_no", "tsa_sq_no", "tsa_l1_no", "lfence_rdtsc"].map(|it| features.contains(it));
    assert_eq!(has, [true, true, true, false]);
}

#[test]
fn a_guest_of_the_mediated_pmu_gets_every_counter_with_no_probe() {
    let kvm = ["vpmc.backend=kvm", "vpmc.freezeMode=guest"];
    let system = |mediated| {
        let held = Err(ErrorKind::Other);
        Fake {
            held,
            ..Fake::skylake()
        }
        .with(
            "/sys/module/kvm_intel/parameters/enable_mediated_pmu",
            mediated,
        )
    };
    assert!(system("N").refusal(&kvm).contains("cannot probe"));
    assert_eq!(system("Y").counters(&kvm).backend, BackendKind::Kvm);
}
