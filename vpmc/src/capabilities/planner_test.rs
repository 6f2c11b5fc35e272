use super::*;
use crate::CoreType;
use crate::capabilities::fixtures::*;

fn plan(host: &Host, assignments: &str) -> Result<Plan, PlanError> {
    host.plan(Some(&settings(assignments)))
}

fn counters(host: &Host, assignments: &str) -> CounterPlan {
    plan(host, assignments).unwrap().counters.unwrap()
}

#[test]
fn free_counters_are_shared_out() {
    let k10 = host(Vendor::Amd, 0x10, 4, 4);
    for (host, assignments, expected) in [
        (haswell(), "", "HHHH HHH"),
        (intel(0xBD, 10), "", "HHHHHHHH HHH"),
        (ice_lake(), "numGenCtrs=3", "HHH HHH"),
        (haswell(), "numGenCtrs=8", "HHHH HHH"),
        (holding(haswell(), 0, &[1]), "", "HHH HHH"),
        (holding(haswell(), 0, &[2]), "", "HHHH HHC"),
        (holding(haswell(), 2, &[1]), "", "HH HCH"),
        (
            holding(haswell(), 1, &[0, 1, 2]),
            "unavailable=mark",
            "HHH- -CC",
        ),
        (haswell(), "model=amd", "HHHH"),
        (zen_2(), "model=intel", "HHHH HHC"),
        (holding(zen_2(), 1, &[]), "", "HHHHH"),
        (holding(zen_2(), 1, &[]), "unavailable=mark", "HHHHH-"),
        (
            holding(zen_2(), 1, &[]),
            "model=intel unavailable=mark",
            "HHH- HHC",
        ),
        (holding(k10, 1, &[]), "model=intel", "HH HCC"),
        (intel(0x3F, 0), "", "CCCC CCC"),
        (zen_2(), "backend=clock", "CCCC"),
    ] {
        assert_eq!(
            layout(&counters(&host, assignments)),
            expected,
            "{assignments} on {host:?}"
        );
    }
}

#[test]
fn auto_keeps_the_identity_only_where_guests_work_with_it() {
    for (host, assignments, model, offcore, is_native) in [
        (haswell(), "", 0x3F, true, true),
        (haswell(), "model=intel", 0xFA, false, false),
        (haswell(), "backend=clock", 0x3F, false, false),
        (ice_lake(), "", 0xFA, false, true),
        (ice_lake(), "model=host", 0x6A, true, true),
        (
            ice_lake(),
            "backend=kvm freezeMode=guest",
            0x6A,
            false,
            true,
        ),
        (alder_lake(), "", 0xFA, false, true),
        (intel(0xFE, 8), "", 0xFA, false, true),
        (zen_2(), "", 0x31, false, true),
        (zen_2(), "model=amd", 1, false, false),
    ] {
        let Plan {
            identity, counters, ..
        } = plan(&host, assignments).unwrap();
        let CounterPlan {
            registers, codes, ..
        } = counters.unwrap();
        let got = (
            identity.model,
            registers.has_offcore_response(),
            codes != EventCodes::Portable,
        );
        assert_eq!(
            got,
            (model, offcore, is_native),
            "{assignments} on {}",
            host.identity
        );
    }
    assert_eq!(ice_lake().plan(None).unwrap().identity.model, 0x6A);
}

#[test]
fn amd_guests_get_the_interface_with_the_fewest_exits() {
    let kvm = "backend=kvm freezeMode=guest numGenCtrs=5";
    for (host, assignments, interface, general) in [
        (zen_4(), "", AmdInterface::Core, 6),
        (zen_2(), "numGenCtrs=5", AmdInterface::PerfMonV2, 5),
        (zen_2(), "numGenCtrs=4", AmdInterface::Legacy, 4),
        (zen_4(), kvm, AmdInterface::PerfMonV2, 5),
        (zen_2(), kvm, AmdInterface::Legacy, 4),
        (
            zen_4(),
            "backend=kvm freezeMode=guest",
            AmdInterface::PerfMonV2,
            6,
        ),
    ] {
        let counters = counters(&host, assignments);
        assert_eq!(
            (counters.registers, counters.general.len()),
            (Registers::Amd(interface), general)
        );
    }
}

#[test]
fn a_hybrid_uses_e_cores_only_when_confined_to_them() {
    for (affinity, core_type, general) in [
        (&[][..], CoreType::Performance, 8),
        (&[1, 2], CoreType::Performance, 8),
        (&[2, 3], CoreType::Efficiency, 6),
    ] {
        let counters = counters(&alder_lake().restricted_to(affinity), "");
        assert_eq!(
            (counters.core_type, counters.general.len()),
            (Some(core_type), general)
        );
    }
}

#[test]
fn a_stand_in_identity_keeps_the_real_counters() {
    let plan = zen_2()
        .plan_as(haswell().identity, Some(&settings("")))
        .unwrap();
    let counters = plan.counters.unwrap();
    assert_eq!(
        (plan.identity, layout(&counters).as_str()),
        (haswell().identity, "HHHH HHC")
    );
    assert_eq!(counters.codes, EventCodes::Portable);
}

#[test]
fn what_cannot_be_backed_is_refused() {
    for (host, assignments, cause) in [
        (core_2(), "", "older than Nehalem"),
        (
            host(Vendor::Amd, 0xF, 0x43, 4),
            "backend=clock",
            "older than family 10h",
        ),
        (intel(0x3F, 0), "backend=perf", "no hardware counters"),
        (intel(0x3F, 0), "freezeMode=guest", "no hardware counters"),
        (holding(haswell(), 3, &[]), "", "only 1 of the host's 4"),
        (
            holding(zen_2(), 4, &[]),
            "model=intel",
            "only 2 of the host's 6",
        ),
        (haswell(), "numGenCtrs=1", "2 or more"),
        (
            haswell(),
            "backend=clock freezeMode=guest",
            "use hybrid or vcpu",
        ),
        (haswell(), "backend=kvm", "set vpmc.freezeMode=guest"),
        (
            haswell(),
            "backend=kvm freezeMode=guest model=intel",
            "host's identity",
        ),
        (alder_lake(), "backend=kvm freezeMode=guest", "hybrid CPU"),
        (
            holding(haswell(), 0, &[2]),
            "backend=kvm freezeMode=guest",
            "three fixed counters",
        ),
        (
            zen_2(),
            "backend=kvm freezeMode=guest numGenCtrs=3",
            "4 or 6",
        ),
    ] {
        let message = plan(&host, assignments).unwrap_err().to_string();
        assert!(message.contains(cause), "{assignments}: {message}");
    }
    assert!(core_2().plan(None).is_ok());
}
