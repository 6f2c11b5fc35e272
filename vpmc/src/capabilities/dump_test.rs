use super::*;

const RAW: &str = "CPU 0:
   0x00000000 0x00: eax=0x00000007 ebx=0x756e6547 ecx=0x6c65746e edx=0x49656e69
   0x00000007 0x00: eax=0x00000000 ebx=0x000000a1 ecx=0x000000b2 edx=0x000000c3
   0x80000001 0x00: eax=0x00000001 ebx=0x00000002 ecx=0x00000003 edx=0x00000004
";
const AIDA: &str = "CPUID Manufacturer : GenuineIntel
CPUID Revision     : 000306F2h
------[ Logical CPU #0 ]------
CPUID 00000000: 00000007-756E6547-6C65746E-49656E69 [GenuineIntel]
CPUID 00000007 \t00000000-000000A1-000000B2-000000C3 [SL 00] [note]
CPUID 80000001: 00000001-00000002-00000003-00000004
MSR 0000001B: 0000-0000-FEE0-0900
";
const LIBCPUID: &str = "version=0.7.0
basic_cpuid[0]=00000007 756e6547 6c65746e 49656e69
basic_cpuid[7]=00000000 000000a1 000000b2 000000c3
ext_cpuid[1]=00000001 00000002 00000003 00000004
intel_fn4[0]=00000001 00000001 00000001 00000001
--------
x86
";

#[test]
fn the_three_forms_give_the_same_leaves() {
    let expected = [
        ((0, 0), [7, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        ((7, 0), [0, 0xA1, 0xB2, 0xC3]),
        ((0x8000_0001, 0), [1, 2, 3, 4]),
    ];
    for text in [
        RAW,
        AIDA,
        LIBCPUID,
        &RAW.replace(" 0x00:", ":"),
        &AIDA.replace('\n', "\r"),
    ] {
        let cpus = Cpuid::parse_dump(&text.repeat(2)).unwrap();
        assert_eq!(cpus.len(), 2, "{text}");
        assert_eq!(
            (cpus[1].number, &cpus[1].leaves),
            (1, &expected.into()),
            "{text}"
        );
    }
}

#[test]
fn unnumbered_subleaves_are_told_apart() {
    let text = "CPUID 00000007: 00000001-00000000-00000000-00000000
        CPUID 00000007: 00000010-00000000-00000000-00000000
        CPUID 0000000D: 00000007-00000340-00000340-00000000
        CPUID 0000000D: 00000100-00000240-00000000-00000000";
    let cpus = Cpuid::parse_dump(text).unwrap();
    assert_eq!(
        Vec::from_iter(cpus[0].leaves.keys().copied()),
        [(7, 0), (7, 1), (0xD, 0), (0xD, 2)]
    );
}

#[test]
fn a_cut_is_found_within_a_line_and_between_lines() {
    assert_eq!(
        Cpuid::parse_dump(&RAW[..RAW.len() - 2]),
        Err(CpuidError::DamagedLine(4))
    );
    let two_lines: String = RAW.split_inclusive('\n').take(2).collect();
    assert_eq!(
        Cpuid::parse_dump(&format!("{RAW}{two_lines}")),
        Err(CpuidError::CutShort(1))
    );
    assert_eq!(
        Cpuid::parse_dump("processor : 0\n"),
        Err(CpuidError::NoLeaves)
    );
}
