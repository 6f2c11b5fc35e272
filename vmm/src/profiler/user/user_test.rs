use std::fs;
use std::path::Path;

use super::Cut;
use super::example::{Example, run};
use super::sources::Sources;
use crate::profiler::protocol::Shares;
use crate::share::Reader;

const WITH_DWARF: [&str; 6] = [
    "_start",
    "main",
    "with_alloca",
    "handler",
    "folded_in [inlined]",
    "report",
];
const WITH_SYMBOLS: [&str; 5] = ["_start", "main", "with_alloca", "handler", "report"];

fn symfs(folder: &Path) -> Sources {
    Sources::new(Some(Reader::new("/".as_ref(), folder).unwrap()))
}

fn sharing(root: &Path) -> Sources {
    let mut sources = Sources::default();
    let shares = Shares {
        root: root.into(),
        writable: Vec::new(),
    };
    sources.add_shares(&shares, std::process::id());
    sources
}

#[track_caller]
fn assert_whole((frames, end): (Vec<String>, Result<(), Cut>), expected: &[&str]) {
    assert_eq!(
        (frames, end),
        (expected.iter().map(|&it| it.into()).collect(), Ok(()))
    );
}

#[track_caller]
fn assert_nameless((frames, end): (Vec<String>, Result<(), Cut>)) {
    assert!(
        frames.len() == 5 && frames.iter().all(|it| it.starts_with("app+0x")),
        "{frames:?}"
    );
    assert_eq!(end, Ok(()));
}

#[test]
fn a_stack_is_whole_through_a_signal_and_the_c_library_however_it_was_built() {
    let folder = tempfile::tempdir().unwrap();
    let app = folder.path().join("app");
    for flags in [
        "-g",
        "-g -gz",
        "-gdwarf-4 -no-pie",
        "-g -Wl,--build-id=none",
    ] {
        let mut example = Example::new(&app, flags);
        assert_whole(example.stack(&Sources::default()), &WITH_DWARF);
        example.absent_pages = (0..100).collect();
        assert_whole(example.stack(&sharing("/".as_ref())), &WITH_DWARF);
    }
    assert_whole(
        Example::new(&app, "").stack(&Sources::default()),
        &WITH_SYMBOLS,
    );
    let (frames, end) = Example::new(&app, "-static").stack(&Sources::default());
    assert!(
        end.is_ok() && WITH_SYMBOLS.iter().all(|&it| frames.contains(&it.into())),
        "{frames:?}"
    );
}

#[test]
fn a_stripped_program_gets_its_names_only_from_its_own_build() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (app, copy) = (folder.path().join("app"), elsewhere.path().join("app"));
    let mut example = Example::new(&app, "-g");
    fs::copy(&app, &copy).unwrap();
    let split = "cd \"$0\"; objcopy --only-keep-debug app app.dbg; objcopy -S --add-gnu-debuglink=app.dbg app";
    run("sh", &[&"-ec", &split, &folder.path()]);
    example.files[0].2 = fs::read(&app).unwrap();

    assert_nameless(example.stack(&Sources::default()));
    assert_whole(example.stack(&sharing("/".as_ref())), &WITH_DWARF);
    assert_whole(example.stack(&symfs(elsewhere.path())), &WITH_DWARF);

    let by_id = "id=$(readelf -n \"$1\"/app | sed -n 's/.*Build ID: //p'); rest=${id#??}
                 place=$0/usr/lib/debug/.build-id/${id%$rest}; mkdir -p $place; cp \"$1\"/app.dbg $place/$rest.debug";
    Example::new(&copy, "-g -O1");
    assert_nameless(example.stack(&symfs(elsewhere.path())));
    // The guest's root has neither file, so both stay unread.
    assert_nameless(example.stack(&sharing(elsewhere.path())));
    run("sh", &[&"-ec", &by_id, &elsewhere.path(), &folder.path()]);
    assert_whole(example.stack(&symfs(elsewhere.path())), &WITH_DWARF);
}

#[test]
fn what_is_missing_cuts_a_stack_short_and_is_never_guessed() {
    let folder = tempfile::tempdir().unwrap();
    let app = folder.path().join("app");
    let whole = Example::new(&app, "");
    for length in (0..whole.stack.len() - 64).step_by(200) {
        let mut example = whole.clone();
        example.stack.truncate(length);
        let (frames, end) = example.stack(&Sources::default());
        assert_eq!(end, Err(Cut::NoData));
        assert_eq!(frames, WITH_SYMBOLS[5 - frames.len()..]);
    }
    for page in 1..whole.files[0].2.len() as u64 / 4096 {
        let example = Example {
            absent_pages: vec![page],
            ..whole.clone()
        };
        let (frames, end) = example.stack(&Sources::default());
        let mut pairs = frames.iter().rev().zip(WITH_SYMBOLS.iter().rev());
        assert!(
            pairs.all(|(found, name)| found == name || found.starts_with("app+0x")),
            "{frames:?}"
        );
        assert_eq!(end.is_ok(), frames.len() == 5);
    }
    let tableless = Example::new(
        &app,
        "-fno-asynchronous-unwind-tables -fno-omit-frame-pointer",
    );
    assert_eq!(
        tableless.stack(&Sources::default()),
        (vec!["report".into()], Err(Cut::NoRule(Some(0))))
    );
}
