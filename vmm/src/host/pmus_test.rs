use std::fs;

use anyhow::{Result, bail};

use super::{parse, split};
use crate::profiler::host_events::HostEvent;
use crate::profiler::protocol::EventCode;

/// On a host with two sockets, each with two memory channels.
fn event(name: &str) -> Result<HostEvent> {
    let devices = tempfile::tempdir().unwrap();
    let put = |path: String, text: &str| {
        let path = devices.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    for (pmu, kind) in [
        ("uncore_imc_0", "20"),
        ("uncore_imc_1", "21"),
        ("uncore_imc_free_running_0", "22"),
    ] {
        for (file, text) in [
            ("type", kind),
            ("cpumask", "0,28"),
            ("format/event", "config:0-7,32-35"),
            ("format/umask", "config:8-15"),
            ("format/edge", "config:18"),
            ("format/filter", "config1:4-7"),
        ] {
            put(format!("{pmu}/{file}"), text);
        }
    }
    for pmu in ["uncore_imc_0", "uncore_imc_1"] {
        put(
            format!("{pmu}/events/cas_count_read"),
            "event=0x04,umask=0x03",
        );
        put(
            format!("{pmu}/events/cas_count_read.scale"),
            "6.103515625e-5",
        );
        put(format!("{pmu}/events/cas_count_read.unit"), "MiB");
    }
    let of_core = |name: &str| match name {
        "cycles" => Ok(EventCode {
            kind: 0,
            config: 0,
            selector: 0,
        }),
        _ => bail!("not the core's"),
    };
    parse(devices.path(), name, &of_core)
}

#[test]
fn an_uncore_event_is_read_from_each_of_its_pmus_on_each_socket() {
    for name in [
        "uncore_imc/cas_count_read/",
        "imc/CAS_COUNT_READ/",
        "cas_count_read",
    ] {
        let event = event(name).unwrap();
        let parts = (event.parts.iter())
            .map(|it| (it.attributes.type_, it.attributes.config, &it.cpus[..]));
        assert_eq!(
            Vec::from_iter(parts),
            [(20, 0x304, &[0, 28][..]), (21, 0x304, &[0, 28])],
            "{name}"
        );
        assert_eq!(
            (event.scale, event.unit.as_deref()),
            (64.0 / 1_048_576.0, Some("MiB"))
        );
    }
    assert_eq!(event("uncore_imc_*/event=1/").unwrap().parts.len(), 3);
}

#[test]
fn terms_and_modifiers_go_to_their_bits() {
    let raw = event("uncore_imc_1/event=0x1c7, umask=2,edge,filter=9/").unwrap();
    let [part] = &raw.parts[..] else { panic!() };
    assert_eq!(
        (part.attributes.config, part.attributes.config1),
        (0x1_0004_02c7, 0x90)
    );

    let it = event("cycles:kG").unwrap().parts[0].attributes;
    let excluded = [
        it.exclude_user(),
        it.exclude_kernel(),
        it.exclude_guest(),
        it.exclude_host(),
    ];
    assert_eq!(excluded, [1, 0, 0, 1]);
    let it = event("cs").unwrap().parts[0].attributes;
    assert_eq!((it.type_, it.config), (1, 3));
    assert_eq!(
        Vec::from_iter(split("a, p/x=1,y=2/u,b")),
        ["a", "p/x=1,y=2/u", "b"]
    );
}

#[test]
fn a_mistake_is_named() {
    for (name, phrase) in [
        ("imd/event=1/", "it has uncore_imc_0, uncore_imc_1"),
        ("imc/event=0x1000/", "does not fit"),
        ("imc/event=many/", "must be a number"),
        ("imc/cas_count/", "no event or term called cas_count"),
        ("imc//", "no terms"),
        ("imc/event=1", "two slashes"),
        ("cycles:pp", "use u, k, G and H"),
    ] {
        let error = format!("{:#}", event(name).err().unwrap());
        assert!(error.contains(phrase), "{name}: {error}");
    }
}
