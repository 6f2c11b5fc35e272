use super::*;
use crate::capabilities::fixtures::*;

#[test]
fn a_baseline_is_the_most_that_all_hosts_have() {
    let few_counters = holding(zen_2(), 4, &[]);
    for (fleet, model, is_native, expected) in [
        (vec![intel(0x9E, 8), intel(0x5E, 4)], 0x5E, true, "HHHH HHH"),
        (vec![ice_lake(), haswell()], 0xFA, false, "HHHH HHH"),
        (vec![zen_2(), holding(zen_4(), 1, &[])], 1, false, "HHHHH"),
        (vec![ice_lake(), zen_2()], 0xFA, false, "HHHH HHC"),
        (vec![ice_lake(), few_counters], 1, false, "HH"),
        (vec![haswell(), intel(0x3F, 0)], 0x3F, false, "CCCC CCC"),
    ] {
        let Plan {
            identity, counters, ..
        } = Plan::baseline(&fleet).unwrap();
        let counters = counters.unwrap();
        let got = (
            identity.model,
            counters.codes != EventCodes::Portable,
            layout(&counters),
        );
        assert_eq!(got, (model, is_native, expected.to_owned()));
    }
}

#[test]
fn one_unfit_host_is_named() {
    assert!(matches!(
        Plan::baseline(&[haswell(), core_2()]),
        Err(NoBaseline::Unfit { host: 1, .. })
    ));
    assert_eq!(Plan::baseline(&[]), Err(NoBaseline::NoHosts));
}

#[test]
fn settings_narrow_a_baseline_and_never_widen_it() {
    let mut large = intel(0x3F, 8);
    large.features = features(&["fpu", "avx2"]);
    let baseline = Plan::baseline(&[large.clone(), haswell()]).unwrap();
    let within = |assignments| large.plan_within(&baseline, Some(&settings(assignments)));

    assert_eq!(within("").unwrap(), baseline);
    assert_eq!(within("numGenCtrs=8").unwrap(), baseline);
    let narrowed = within("numGenCtrs=2 events=cycles model=intel freezeMode=vcpu")
        .unwrap()
        .counters
        .unwrap();
    assert_eq!(
        (
            layout(&narrowed).as_str(),
            narrowed.events.to_string().as_str()
        ),
        ("HH HHH", "cycles")
    );
    assert_eq!(
        (narrowed.codes, narrowed.freeze_mode),
        (EventCodes::Portable, FreezeMode::Vcpu)
    );
    for wider in ["model=host", "model=amd"] {
        assert!(
            within(wider)
                .unwrap_err()
                .to_string()
                .contains("goes beyond the baseline"),
            "{wider}"
        );
    }

    let without_counters = large.plan_within(&baseline, None).unwrap();
    assert_eq!(
        (without_counters.features, without_counters.counters),
        (features(&["fpu"]), None)
    );
}

#[test]
fn kvms_own_pmu_keeps_within_a_baseline() {
    let kvm = settings("backend=kvm freezeMode=guest");
    let on_either = [with_slots(ice_lake()), with_slots(ice_lake())];
    for (hosts, general) in [([zen_4(), holding(zen_4(), 1, &[])], 4), (on_either, 8)] {
        let baseline = Plan::baseline(&hosts).unwrap();
        let plan = hosts[0].plan_within(&baseline, Some(&kvm)).unwrap();
        assert!(plan.validate().is_ok() && hosts[1].check(&plan).is_compatible());
        let counters = plan.counters.unwrap();
        assert_eq!(
            (counters.backend, counters.general.len()),
            (BackendKind::Kvm, general)
        );
    }
}

#[test]
fn a_host_below_the_baseline_is_refused() {
    let baseline = Plan::baseline(&[zen_2()]).unwrap();
    let error = holding(zen_2(), 1, &[])
        .plan_within(&baseline, Some(&settings("")))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("general counters: needs 6, finds 5"),
        "{error}"
    );
}

#[test]
fn a_baseline_has_a_core_type_or_selectors_only_if_every_host_does() {
    let counters = |fleet: &[Host]| Plan::baseline(fleet).unwrap().counters.unwrap();
    let core_type = |other| counters(&[alder_lake(), other]).core_type;
    assert_eq!(core_type(alder_lake()), Some(crate::CoreType::Performance));
    assert_eq!(core_type(intel(0x97, 8)), None);

    // These share an event list, but a guest on the second gets the generic identity.
    let (atom, e_cores) = (intel(0xBE, 6), alder_lake().restricted_to(&[2]));
    let has_selectors = |other| {
        counters(&[atom.clone(), other])
            .registers
            .has_offcore_response()
    };
    assert!(has_selectors(atom.clone()) && !has_selectors(e_cores));
}

#[test]
fn a_baseline_on_the_clock_has_no_guest_mode() {
    let baseline = Plan::baseline(&[intel(0x3F, 0)]).unwrap();
    let within = |assignments| haswell().plan_within(&baseline, Some(&settings(assignments)));
    assert_eq!(within("").unwrap(), baseline);
    let refusal = within("freezeMode=guest").unwrap_err().to_string();
    assert!(refusal.contains("the clock backend"), "{refusal}");
}

#[test]
fn a_baselines_list_of_events_can_only_get_shorter() {
    let baseline = haswell()
        .plan(Some(&settings("events=cycles,branches")))
        .unwrap();
    let events = |assignments| {
        let plan = haswell().plan_within(&baseline, Some(&settings(assignments)));
        Some(plan.ok()?.counters?.events.to_string())
    };
    assert_eq!(events("").unwrap(), "cycles,branches");
    assert_eq!(events("events=branches").unwrap(), "branches");
    assert_eq!(events("events=branches,instructions"), None);
}
