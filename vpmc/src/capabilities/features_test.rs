use super::*;
use crate::capabilities::fixtures::features;

fn everything() -> Features {
    Features::from_cpuid(|_, _| [u32::MAX; 4])
}

#[test]
fn names_and_bits_are_unique() {
    let bits: u32 = everything().0.iter().map(|word| word.count_ones()).sum();
    assert_eq!(BY_NAME.len(), table().count());
    assert_eq!(bits as usize, table().count());
}

#[test]
fn a_mask_keeps_the_named_bits_and_the_numbers() {
    let some = features(&["sse2", "xsave", "avx", "avx2", "lm", "avx_vnni"]);
    assert_eq!(
        some.mask(1, 0),
        [u32::MAX, u32::MAX, 1 << 26 | 1 << 28, 1 << 26]
    );
    assert_eq!(some.mask(7, 0), [u32::MAX, 1 << 5, 0, 0]);
    assert_eq!(some.mask(7, 1), [1 << 4, 0, 0, 0]);
    assert_eq!(some.mask(0xD, 0)[0], 0b111);
    assert_eq!(some.mask(0xD, 1), [0, u32::MAX, 0, 0]);
    assert_eq!(some.mask(0x8000_0001, 0), [u32::MAX, 0, 0, 1 << 29]);
    assert_eq!(some.mask(0x8000_0008, 0), [u32::MAX, 0, u32::MAX, 0]);
    assert_eq!(features(&["fpu"]).mask(0x8000_0001, 0)[EDX], 1);
    assert_eq!(everything().mask(0xD, 0)[0], 0x2E7);
}

#[test]
fn hidden_facilities_never_pass() {
    let hidden: [(u32, usize, &[u32]); 6] = [
        // DTES64, MONITOR, VMX, PDCM, OSXSAVE; DS
        (1, 2, &[2, 3, 5, 15, 27]),
        (1, 3, &[21]),
        // SGX, HLE, RTM, MPX, PT; TSX_FORCE_ABORT, hybrid, LBR, IBT, AMX
        (7, 1, &[2, 4, 11, 14, 25]),
        (7, 3, &[13, 15, 19, 20, 24]),
        // SVM, IBS, and the core, northbridge and cache counters; IRPERF, BRS
        (0x8000_0001, 2, &[2, 10, 23, 24, 28]),
        (0x8000_0008, 1, &[1, 31]),
    ];
    for (leaf, register, bits) in hidden {
        for bit in bits {
            assert_eq!(
                everything().mask(leaf, 0)[register] >> bit & 1,
                0,
                "{leaf:#x} bit {bit}"
            );
        }
    }
}

#[test]
fn sets_combine() {
    let (one, other) = (features(&["fpu", "avx"]), features(&["avx", "lm"]));
    assert_eq!(one.union(&other), features(&["fpu", "avx", "lm"]));
    assert_eq!(one.intersection(&other), features(&["avx"]));
    assert_eq!(format!("{:?}", one.difference(&other)), r#"{"fpu"}"#);
}

#[test]
fn the_stored_form_is_a_list_of_known_names() {
    assert_eq!(
        serde_json::to_string(&features(&["avx", "fpu"])).unwrap(),
        r#"["fpu","avx"]"#
    );
    let error = serde_json::from_str::<Features>(r#"["fpu","warp"]"#).unwrap_err();
    assert!(error.to_string().contains("warp"));
}
