//! The limits in `docs/limits.md`, and endless and junk input under a memory cap.

use std::path::Path;

use system_tests::{Output, intel_dump};

use crate::Desk;
use crate::bad_inputs::*;

const PMCVM: &str = env!("CARGO_BIN_EXE_pmcvm");

fn furnished() -> Desk {
    let desk = Desk::new();
    furnish(Path::new(PMCVM), desk.0.path());
    desk
}

fn capped(desk: &Desk, setup: &str, arguments: &str) -> Output {
    run_capped(Path::new(PMCVM), desk.0.path(), setup, arguments)
}

#[test]
fn endless_input_is_refused() {
    let desk = furnished();
    let initrd = [("run --kernel ./kernel --initrd input", 125)];
    for (arguments, status) in [&TEXT_READERS[..], &FILE_READERS, &initrd].concat() {
        for source in ENDLESS {
            let setup = format!("rm -f input; {source}");
            assert_refused(capped(&desk, &setup, arguments), status);
        }
    }
}

#[test]
fn what_must_be_a_file_does_not_wait_for_a_pipes_writer() {
    let desk = furnished();
    for (arguments, status) in FILE_READERS {
        assert_refused(
            capped(&desk, "rm -f input; mkfifo input", arguments),
            status,
        );
    }
}

#[test]
fn junk_is_refused() {
    let desk = furnished();
    for contents in junk(64 << 10) {
        desk.write("input", contents);
        for (arguments, status) in [&TEXT_READERS[..], &FILE_READERS].concat() {
            assert_refused(capped(&desk, "true", arguments), status);
        }
    }
}

#[test]
fn each_limit_is_named_when_it_is_passed() {
    let desk = furnished();
    let state = r#"{"kind":"pmcvm-snapshot","version":1,"crc32":0,"contents":["#;
    let events = Vec::from_iter((0..4097).map(|code| format!("r{code:x}"))).join(",");
    for (contents, arguments, limit) in [
        ("#".repeat((1 << 20) + 1), "config input", "1 MiB"),
        ("#".repeat((32 << 20) + 1), "baseline input", "32 MiB"),
        ("a=1\n".repeat(20_001), "config input", "20000"),
        ("memsize=16777217".into(), "config input", "16777216"),
        ("numvcpus=255".into(), "config input", "254"),
        ("sched.cpu.affinity=1024".into(), "config input", "1024"),
        (format!("vpmc.events={events}"), "config input", "4096"),
        (
            intel_dump(0x306f2)
                .split_inclusive('\n')
                .next()
                .unwrap()
                .repeat(8193),
            "baseline input",
            "8192",
        ),
        (
            format!("{state}{}0]}}", r#"{"":0},"#.repeat(1 << 20)),
            "check snapshot host",
            "250000",
        ),
    ] {
        desk.write("input", contents);
        capped(&desk, "true", arguments).exits(2).says(&[limit]);
    }
    desk.write(
        "input",
        "memsize=16777216\nnumvcpus=254\nsched.cpu.affinity=0-1023",
    );
    capped(&desk, "true", "config input").exits(0);
}
