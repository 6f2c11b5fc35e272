use std::collections::HashSet;

use super::*;

fn intel(signature: u32) -> Identity {
    Identity::from_signature(Vendor::Intel, signature)
}

fn amd(signature: u32) -> Identity {
    Identity::from_signature(Vendor::Amd, signature)
}

#[test]
fn signatures_lead_to_event_lists() {
    for (identity, list) in [
        (intel(0x506E3), "Skylake"),
        (intel(0x906EA), "Skylake"),
        (intel(0x50654), "Skylake-SP"),
        (intel(0x50657), "Cascade Lake"),
        (intel(0xB0671), "Alder Lake P-core"),
        (intel(0xF06E0), "Intel family 0x6 model 0xfe"),
        (amd(0x0010_0F42), "K10"),
        (amd(0x0080_0F82), "Zen"),
        (amd(0x00A0_0F11), "Zen 3"),
        (amd(0x00A1_0F11), "Zen 4"),
        (amd(0x00C0_0F00), "AMD family 0x1b model 0x0"),
    ] {
        assert_eq!(event_list(identity, None), list);
    }
    assert_eq!(
        event_list(intel(0x90672), Some(CoreType::Efficiency)),
        event_list(intel(0xB06E0), None)
    );
}

#[test]
fn age_does_not_follow_the_model_number() {
    // Core 2, Dunnington, the first Atom, Pentium 4, K8
    for old in [
        intel(0x10676),
        intel(0x106D1),
        intel(0x106C2),
        intel(0xF65),
        amd(0x40F33),
    ] {
        assert!(is_too_old(old), "{old}");
    }
    for new in [intel(0x106A5), intel(0x0030_0F10), amd(0x0010_0F42)] {
        assert!(!is_too_old(new), "{new}");
    }
}

#[test]
fn only_intels_newer_and_unknown_models_are_hidden_from_the_guest() {
    // Haswell, Ice Lake, an unknown Intel model, an unknown AMD one
    let identities = [
        intel(0x306F2),
        intel(0x606A6),
        intel(0xF06E0),
        amd(0x00C0_0F00),
    ];
    assert_eq!(
        identities.map(needs_generic_identity),
        [false, true, true, false]
    );
}

#[test]
fn no_model_is_listed_twice_and_the_generic_one_not_at_all() {
    let mut seen = HashSet::new();
    assert!(
        INTEL_FAMILY_6
            .iter()
            .flat_map(|row| row.0)
            .all(|model| seen.insert(model))
    );
    assert!(Microarch::of(Identity::generic(Vendor::Intel)).is_none());
}
