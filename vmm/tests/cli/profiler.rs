//! What `stat`, `profile` and `tax` refuse before they reach a VM.

use crate::{Desk, resaved};

#[test]
fn a_name_or_a_command_is_needed_and_only_tax_has_the_statuses_of_run() {
    let desk = Desk::new();
    desk.run("stat").exits(2).says(&["<NAME>"]);
    desk.run("profile -t 1").exits(2).says(&["<NAME>"]);
    desk.run("tax").exits(125).says(&["<NAME>"]);
    desk.run("tax web -t 1")
        .exits(125)
        .says(&["no VM is named web"]);
    desk.run("tax --memory 0 -- true")
        .exits(125)
        .says(&["--memory"]);
    desk.run("stat --memory 0 -- true")
        .exits(2)
        .says(&["--memory"]);
    for verb in ["stat", "profile"] {
        desk.run(&format!("{verb} web"))
            .exits(2)
            .says(&["no VM is named web"]);
        desk.run(&format!("{verb} web --cpus 2"))
            .exits(2)
            .says(&["<COMMAND>"]);
    }
}

#[test]
fn bad_values_are_named() {
    let desk = Desk::new();
    desk.write("folder.svg/file", "");
    for (arguments, phrase) in [
        ("stat web -I 0", "--interval"),
        ("stat web --count 0", "--count"),
        ("stat web -o missing/file", "cannot write missing/file"),
        ("profile web -F 0", "1..=10000"),
        ("profile web -t nan", "seconds above zero"),
        ("profile web --delay=-1", "seconds"),
        ("profile web --max-size 5T", "500K, 64M or 1G"),
        ("profile web --idle -e cycles", "--idle needs the clock"),
        (
            "profile web -o perf.data",
            ".json.gz for the Firefox Profiler",
        ),
        ("profile web -o missing/a.svg", "its folder does not exist"),
        (
            "profile web --symfs missing",
            "--symfs missing must be a directory",
        ),
        ("profile web --stack-size 8192", "such as 8K"),
        ("profile web --pid app", "--pid"),
        ("stat -e nobody/home/ -- true", "no PMU called nobody"),
        ("profile web -o folder.svg", "it is a folder"),
    ] {
        desk.run(arguments).exits(2).says(&[phrase]);
    }
}

#[test]
fn a_failure_leaves_an_older_output_as_it_was() {
    let desk = Desk::new();
    for verb in ["stat", "profile"] {
        desk.write("old.folded", "main 1\n");
        desk.run(&format!("{verb} web -o old.folded")).exits(2);
        assert_eq!(
            std::fs::read(desk.0.path().join("old.folded")).unwrap(),
            b"main 1\n"
        );
    }
}

#[test]
fn a_symbol_file_is_judged_before_the_vm_is_looked_for() {
    let desk = Desk::new();
    let profile = |file: &str| desk.run(&format!("profile web --symbols {file}")).exits(2);
    for text in resaved("My kernel\n\nffffffff81000000 T _text\nffffffff81000100 t start\n") {
        desk.write("System.map", text);
        profile("System.map").says(&["no VM is named web"]);
    }
    profile(env!("CARGO_BIN_EXE_pmcvm")).says(&["no VM is named web"]);
    for (content, phrase) in [
        ("", "is empty"),
        ("0000000000000000 T _text\n", "copy /proc/kallsyms as root"),
        (
            "ffffffffffffffff B The real System.map is elsewhere\n",
            "-dbg package",
        ),
        ("\x7fELF", "--symbols bad"),
        ("MZ\0\0", "binary"),
    ] {
        desk.write("bad", content);
        profile("bad").says(&[phrase]);
    }
    profile("/dev/zero").says(&["larger than 64 MiB"]);
    profile("missing").says(&["--symbols missing"]);
}
