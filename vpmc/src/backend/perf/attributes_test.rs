use super::*;
use crate::PortableEvent;

fn hybrid_pmu(core_type: CoreType) -> HostPmu {
    let devices = tempfile::tempdir().unwrap();
    for (name, number) in [("cpu_core", "4\n"), ("cpu_atom", "10\n")] {
        fs::create_dir(devices.path().join(name)).unwrap();
        fs::write(devices.path().join(name).join("type"), number).unwrap();
    }
    HostPmu::find_in(devices.path(), Some(core_type)).unwrap()
}

fn encoding(pmu: HostPmu, source: Source) -> (u32, u64, u64) {
    let scope = Scope::Guest;
    let attributes = pmu.attributes(Request { source, scope }).unwrap();
    (attributes.type_, attributes.config, attributes.config1)
}

#[test]
fn a_hybrid_host_is_told_which_core_type_counts() {
    let raw = Source::Raw {
        code: 0x01b7,
        selector: 0x10001,
    };
    let branches = Source::Portable(PortableEvent::Branches);
    let atom = hybrid_pmu(CoreType::Efficiency);
    assert_eq!(encoding(atom, raw), (10, 0x01b7, 0x10001));
    assert_eq!(encoding(atom, branches), (0, 10 << 32 | 4, 0));
    let core = hybrid_pmu(CoreType::Performance);
    assert_eq!(encoding(core, branches), (0, 4 << 32 | 4, 0));
    assert_eq!(encoding(HostPmu(None), raw), (4, 0x01b7, 0x10001));
    assert_eq!(encoding(HostPmu(None), Source::ReferenceCycles), (0, 9, 0));
}
