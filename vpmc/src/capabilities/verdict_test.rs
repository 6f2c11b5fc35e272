use super::*;
use crate::CoreType;
use crate::capabilities::fixtures::*;

fn reasons(source: &Host, target: &Host, assignments: &str) -> Vec<String> {
    let verdict = source
        .check_move(target, Some(&settings(assignments)), None)
        .unwrap();
    let describe = |Mismatch {
                        subject,
                        source,
                        target,
                        remedy,
                        ..
                    }: &Mismatch| {
        let remedy = remedy.map_or("none".to_owned(), |remedy| remedy.to_string());
        format!("{subject}: {source} > {target}: {remedy}")
    };
    verdict
        .counters
        .iter()
        .chain(&verdict.cpu)
        .map(describe)
        .collect()
}

#[test]
fn every_mismatch_is_listed_with_both_values() {
    let mut source = ice_lake();
    source.features = features(&["fpu", "avx512f"]);
    assert_eq!(
        reasons(&source, &holding(haswell(), 0, &[2]), ""),
        [
            "event list: Ice Lake-SP > Haswell-EP: vpmc.model=intel",
            "general counters: 8 > 4: vpmc.numGenCtrs=4",
            "fixed counter 2 (reference cycles): hardware > emulated from CPU time: vpmc.baseline=FILE",
            "avx512f: present > absent: vpmc.baseline=FILE",
        ]
    );
    assert_eq!(
        reasons(&zen_2(), &ice_lake(), "")[0],
        "vendor: AMD > Intel: vpmc.model=amd"
    );
}

#[test]
fn a_held_fixed_counter_costs_a_general_one_unless_it_is_marked() {
    let with_watchdog = holding(haswell(), 0, &[1]);
    assert_eq!(
        reasons(&haswell(), &with_watchdog, ""),
        ["general counters: 4 > 3: vpmc.numGenCtrs=3"]
    );
    assert!(reasons(&with_watchdog, &haswell(), "").is_empty());
    assert_eq!(
        reasons(&haswell(), &with_watchdog, "unavailable=mark"),
        ["fixed counter 1 (cycles): hardware > emulated from CPU time: vpmc.baseline=FILE"]
    );
}

#[test]
fn portable_models_cross_generations_and_vendors() {
    assert!(reasons(&haswell(), &ice_lake(), "model=intel").is_empty());
    assert!(reasons(&zen_2(), &haswell(), "model=intel").is_empty());
    assert!(reasons(&haswell(), &zen_4(), "model=amd").is_empty());
}

#[test]
fn old_hosts_qualify_on_neither_side() {
    let too_old =
        |source, target| format!("CPU generation: {source} > {target}: vpmc.enable=FALSE");
    let (old, new) = ("older than Nehalem", "Nehalem or newer");
    assert_eq!(reasons(&core_2(), &haswell(), ""), [too_old(old, new)]);
    assert_eq!(
        reasons(&haswell(), &core_2(), "backend=clock"),
        [too_old(new, old)]
    );
    assert!(
        core_2()
            .check_move(&core_2(), None, None)
            .unwrap()
            .is_compatible()
    );
}

#[test]
fn a_target_without_counters_takes_only_the_clock() {
    let cloud = intel(0x3F, 0);
    assert_eq!(
        reasons(&haswell(), &cloud, "")[0],
        "backend: perf > clock (no hardware counters): vpmc.backend=clock"
    );
    assert!(reasons(&haswell(), &cloud, "freezeMode=guest")[0].ends_with(": none"));
    assert!(reasons(&cloud, &haswell(), "").is_empty());
}

#[test]
fn widths_versions_and_capabilities_count() {
    let kvm = "backend=kvm freezeMode=guest numGenCtrs=5";
    let mut narrow = zen_4();
    (narrow.pmus[0].width, narrow.pmus[0].version) = (40, 1);
    assert_eq!(
        reasons(&zen_4(), &narrow, kvm),
        [
            "counter width: 48 > 40: vpmc.backend=perf",
            "register version: PerfMonV2 > core: vpmc.backend=perf"
        ]
    );

    let mut stored = haswell().plan(Some(&settings(kvm))).unwrap();
    stored.counters.as_mut().unwrap().registers = Registers::Intel {
        version: 5,
        full_width_writes: true,
        offcore_response: true,
    };
    let rules: Vec<_> = haswell()
        .check(&stored)
        .counters
        .iter()
        .map(|mismatch| mismatch.rule)
        .collect();
    assert_eq!(rules, [Rule::Version, Rule::Capability]);
}

#[test]
fn an_adopted_plan_changes_only_its_core_type() {
    let mut plan = intel(0x97, 8).plan(Some(&settings(""))).unwrap();
    let adopted = alder_lake().adopt(&plan).unwrap();
    plan.counters.as_mut().unwrap().core_type = Some(CoreType::Performance);
    assert_eq!(adopted, plan);

    let on_e_cores = alder_lake()
        .restricted_to(&[2])
        .plan(Some(&settings("")))
        .unwrap();
    assert_eq!(alder_lake().adopt(&on_e_cores).unwrap(), on_e_cores);
    let refusal = intel(0x97, 8).adopt(&on_e_cores).unwrap_err().to_string();
    assert_eq!(
        refusal,
        "event list: needs Alder Lake E-core, finds Alder Lake P-core"
    );
}

const KVM: &str = "backend=kvm freezeMode=guest";

fn with_avx2(mut host: Host) -> Host {
    host.features = host.features.union(&features(&["avx2"]));
    host
}

#[test]
fn amds_global_registers_need_the_hardware_only_under_kvms_pmu() {
    let five = "numGenCtrs=5";
    assert!(reasons(&zen_2(), &zen_2(), five).is_empty());
    assert!(reasons(&zen_4(), &zen_4(), &format!("{KVM} {five}")).is_empty());
}

#[test]
fn pebs_and_the_lbr_need_the_same_format_and_model_unless_a_baseline_drops_them() {
    let offering = |model, capabilities| {
        let mut host = intel(model, 4);
        host.pmus[0].set_kvm_capabilities(capabilities);
        host
    };
    let (both, neither) = (offering(0x5E, 0x24c5), offering(0x5E, 0x2000));
    assert!(both.plan(Some(&settings(KVM))).unwrap().validate().is_ok());
    for (source, target, assignments) in [
        (&both, &both, KVM),
        (&neither, &both, KVM),
        (&both, &neither, ""),
    ] {
        assert!(reasons(source, target, assignments).is_empty());
    }
    let lost = [
        "PEBS: format 0x4c0 > absent: vpmc.baseline=FILE",
        "LBR: format 0x5 > absent: vpmc.baseline=FILE",
    ];
    assert_eq!(reasons(&both, &neither, KVM), lost);
    assert_eq!(reasons(&both, &offering(0x9E, 0x24c5), KVM), lost);
    assert_eq!(reasons(&both, &offering(0x5E, 0x64c5), KVM), lost[..1]);
}

#[test]
fn a_target_needs_full_width_writes_if_the_source_has_them() {
    let with = haswell()
        .plan(Some(&settings("")))
        .unwrap()
        .counters
        .unwrap();
    let mut without = with.clone();
    without.registers = Registers::Intel {
        version: 2,
        full_width_writes: false,
        offcore_response: true,
    };
    assert_eq!(
        rule_table::mismatches(&with, &without)[0].subject,
        "full-width writes"
    );
    assert_eq!(rule_table::mismatches(&without, &with), []);
}

#[test]
fn no_setting_is_suggested_that_kvms_pmu_would_refuse() {
    assert_eq!(
        reasons(&zen_2(), &holding(zen_2(), 3, &[]), KVM),
        ["general counters: 6 > 3: none"]
    );
    assert_eq!(
        reasons(&with_avx2(haswell()), &ice_lake(), KVM),
        [
            "event list: Haswell-EP > Ice Lake-SP: none",
            "avx2: present > absent: none"
        ]
    );
}

#[test]
fn a_running_vm_is_told_of_a_baseline_only_if_the_target_can_join_one() {
    let cloud = || intel(0x3F, 0);
    for (target, assignments, helps) in [
        (haswell(), "", true),
        (haswell(), "freezeMode=guest", true),
        (haswell(), KVM, true),
        (ice_lake(), KVM, false),
        (cloud(), "", true),
        (cloud(), "freezeMode=guest", false),
        (core_2(), "", false),
    ] {
        let plan = with_avx2(haswell()).plan(Some(&settings(assignments)));
        let remedy = target.check(&plan.unwrap()).cpu[0].remedy;
        assert_eq!(
            remedy,
            helps.then_some(Remedy::Baseline),
            "{assignments} to {target:?}"
        );
    }
}

#[test]
fn a_suggested_baseline_has_been_tried_with_the_vms_model() {
    assert_eq!(
        reasons(&with_avx2(haswell()), &haswell(), "model=host"),
        ["avx2: present > absent: vpmc.baseline=FILE vpmc.model=auto"]
    );
    let baseline = Plan::baseline(&[haswell()]).unwrap();
    let verdict = haswell().check_move(&ice_lake(), Some(&settings("")), Some(&baseline));
    assert_eq!(verdict.unwrap().counters[0].remedy, Some(Remedy::Baseline));
}
