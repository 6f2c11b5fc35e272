use super::*;
use crate::capabilities::fixtures::{alder_lake, haswell, holding};

const INTEL: [u32; 3] = [0x756e_6547, 0x6c65_746e, 0x4965_6e69];
const AMD: [u32; 3] = [0x6874_7541, 0x444d_4163, 0x6974_6e65];

/// A CPU whose highest leaves are `highest`, and whose other leaves are zero unless given.
fn cpu(
    [ebx, ecx, edx]: [u32; 3],
    signature: u32,
    highest: [u32; 2],
    leaves: &[(u32, [u32; 4])],
) -> Cpuid {
    let own = [
        (0, [highest[0], ebx, ecx, edx]),
        (1, [signature, 0, 0, 0]),
        (EXTENDED, [EXTENDED + highest[1], 0, 0, 0]),
    ];
    Cpuid::capture(0, |leaf, subleaf| {
        let given = leaves
            .iter()
            .chain(&own)
            .find(|given| (given.0, 0) == (leaf, subleaf));
        given.map_or([0; 4], |given| given.1)
    })
}

fn without(mut cpu: Cpuid, leaf: u32, subleaf: u32) -> Cpuid {
    cpu.leaves.remove(&(leaf, subleaf));
    cpu
}

fn missing(cpu: Cpuid, only: Option<Aspect>) -> Vec<String> {
    match Host::from_cpuid(&[cpu], only) {
        Ok(_) => Vec::new(),
        Err(CpuidError::MissingLeaves { leaves, .. }) => leaves,
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_hybrid_has_a_pmu_for_each_core_type() {
    let core = |number, design| Cpuid {
        number,
        ..cpu(
            INTEL,
            0x90672,
            [0x20, 8],
            &[
                (7, [0, 0, 0, 1 << 15]),
                (0xA, [0x0730_0605, 0, 7, 3]),
                (0x1A, [design, 0, 0, 0]),
            ],
        )
    };
    let cpus = [
        core(0, 0x2000_0001),
        core(1, 0x4000_0001),
        core(2, 0x2000_0001),
        core(3, 0x2000_0002),
    ];
    let host = Host::from_cpuid(&cpus, None).unwrap();
    let pmus: Vec<_> = host
        .pmus
        .iter()
        .map(|pmu| (pmu.core_type, pmu.general, pmu.fixed, &pmu.cpus[..]))
        .collect();
    assert_eq!(
        pmus,
        [
            (Some(CoreType::Performance), 8, 4, &[1][..]),
            (Some(CoreType::Efficiency), 6, 3, &[0, 2])
        ]
    );
    assert_eq!(missing(without(core(0, 0), 0x1A, 0), None), ["0x1a"]);
    assert_eq!(
        Host::from_cpuid(&[core(0, 0x4000_0001), core(1, 0)], None),
        Err(CpuidError::MixedCores)
    );
}

#[test]
fn intels_fixed_counters_are_found_as_each_version_lists_them() {
    // EDX has their number below their width. From version 5, ECX has a bit for each as well.
    for (version, ecx, fixed) in [
        (1, 0xF, 0),
        (2, 0xF, 3),
        (4, 0xF, 3),
        (5, 0xF, 4),
        (5, 0, 3),
    ] {
        let leaf = (0xA, [0x0730_0400 | version, 0, ecx, 48 << 5 | 3]);
        let host = Host::from_cpuid(&[cpu(INTEL, 0x306F2, [0xA, 8], &[leaf])], None).unwrap();
        let pmu = &host.pmus[0];
        assert_eq!(
            (pmu.version.into(), pmu.width, pmu.general, pmu.fixed),
            (version, 48, 4, fixed)
        );
    }
}

#[test]
fn held_fixed_counters_are_named() {
    assert_eq!(haswell().pmus[0].held_fixed().count(), 0);
    let busy = holding(haswell(), 0, &[1, 2]);
    assert_eq!(Vec::from_iter(busy.pmus[0].held_fixed()), [1, 2]);
}

#[test]
fn amd_counters_follow_the_interface() {
    let core = (0x8000_0001, [0, 0, 1 << 23, 0]);
    let perfmon = (0x8000_0022, [1, 5, 0, 0]);
    for (highest, leaves, expected) in [
        (0x1B, &[][..], (1, 4)),
        (0x22, &[core, perfmon], (2, 5)),
        (0x20, &[core, perfmon], (1, 6)),
    ] {
        let host = Host::from_cpuid(&[cpu(AMD, 0x00A1_0F11, [1, highest], leaves)], None).unwrap();
        assert_eq!((host.pmus[0].version, host.pmus[0].general), expected);
        assert_eq!(host.pmus[0].width, 48);
    }
}

#[test]
fn only_the_leaves_that_are_read_must_be_known() {
    let zen = cpu(AMD, 0x00A1_0F11, [0x10, 0x28], &[(7, [1, 0, 0, 0])]);
    let cut = without(without(without(zen, 0x8000_0022, 0), 7, 1), 0xB, 0);
    assert_eq!(missing(cut.clone(), None), ["0x7 subleaf 1", "0x80000022"]);
    assert_eq!(missing(cut.clone(), Some(Aspect::Counters)), ["0x80000022"]);
    assert_eq!(missing(cut, Some(Aspect::Cpu)), ["0x7 subleaf 1"]);
}

#[test]
fn only_the_oldest_processors_may_lack_extended_leaves() {
    let cut = |signature| {
        missing(
            without(cpu(INTEL, signature, [1, 0], &[]), EXTENDED, 0),
            None,
        )
    };
    // A Pentium and the last Pentium III; a Pentium M and a Pentium 4.
    for old in [0x543, 0x6B4] {
        assert_eq!(cut(old), [""; 0]);
    }
    for newer in [0x6D8, 0xF29] {
        assert_eq!(cut(newer), ["0x80000000"]);
    }
}

#[test]
fn the_gaps_that_dump_tools_leave_are_filled_only_from_facts() {
    let with_xsave = |signature| {
        let leaves = [
            (1, [signature, 0, 1 << 26, 0]),
            (0x8000_0001, [0, 0, 0, 1 << 29]),
        ];
        without(cpu(INTEL, signature, [0xD, 8], &leaves), 0xD, 1)
    };
    let sandy_bridge = Host::from_cpuid(&[with_xsave(0x206A7)], None).unwrap();
    assert_eq!(
        Vec::from_iter(sandy_bridge.features.names()),
        ["xsave", "xsaveopt", "syscall", "lm"]
    );
    assert_eq!(missing(with_xsave(0xF06E0), None), ["0xd subleaf 1"]);
}

#[test]
fn foreign_and_mixed_processors_are_refused() {
    let other = cpu([0x4141_4141; 3], 0x6F2, [1, 0], &[]);
    assert_eq!(
        Host::from_cpuid(&[other], None),
        Err(CpuidError::UnknownVendor("A".repeat(12)))
    );
    let mixed = [0x206A7, 0x306F2].map(|signature| cpu(INTEL, signature, [1, 0], &[]));
    assert!(matches!(
        Host::from_cpuid(&mixed, None),
        Err(CpuidError::MixedModels(..))
    ));
}

#[test]
fn steppings_may_be_mixed() {
    let cpus = [0x206D6, 0x206D7].map(|signature| cpu(INTEL, signature, [1, 0], &[]));
    assert_eq!(Host::from_cpuid(&cpus, None).unwrap().identity.stepping, 6);
}

#[test]
fn a_description_that_contradicts_itself_is_invalid() {
    assert_eq!(
        (haswell().validate(), alder_lake().validate()),
        (Ok(()), Ok(()))
    );
    let damages: [fn(&mut Host); 5] = [
        |host| host.pmus.clear(),
        |host| host.pmus[0].free_general = 5,
        |host| host.pmus[0].fixed = 2,
        |host| host.identity.vendor = Vendor::Amd,
        |host| host.brand.push('\x1b'),
    ];
    for (number, damage) in damages.iter().enumerate() {
        let mut host = haswell();
        damage(&mut host);
        assert!(host.validate().is_err(), "damage {number}");
    }
}
