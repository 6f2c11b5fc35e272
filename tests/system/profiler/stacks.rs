//! Profiles of the whole stack, and what else a watcher reads of a guest on the host's files.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use system_tests::{Results, Session, assert_near, debian_kernel, install_packages, root, run};

use super::tax::{PLACES, assert_agrees, metered};
use super::{can_be_unwound, has_entry, lines_of_json, number, session, share};
use crate::common::assert_known_loop;

const FIVE: [&str; 5] = ["first", "second", "third", "fourth", "fifth"];

pub fn stacks_session(name: &str, options: &str) -> Session {
    install_packages(&["make"]);
    let mut session = session(name, options);
    session.compile("layers", "-O2 -g -fomit-frame-pointer tests/guest/layers.c");
    session.compile(
        "known-loop",
        "-nostdlib -static guest-images/workloads/known-loop.S",
    );
    let flags = "--edition=2024 -Dwarnings -Copt-level=2 -g -Cforce-frame-pointers=no tests/guest/layers.rs -o";
    run(Command::new("rustc")
        .args(flags.split(' '))
        .arg(session.input("layers-rs")));
    let steps = root().join("tests/system/profiler/stacks.sh");
    session.step("stacks", &format!("source {steps:?}"));
    session
}

pub fn add_guest(session: &mut Session, version: &str) {
    let kernel = debian_kernel(version).join("vmlinuz");
    for (name, commands) in [
        ("whole", format!("whole_stacks {version} {kernel:?}")),
        ("start", format!("start_dev {kernel:?}")),
        (
            "perf",
            format!("guests_own_perf && mv \"$OUT\"/perf.data \"$OUT\"/{version}.data"),
        ),
        (
            "paging",
            format!("paging && mv \"$OUT\"/paging.json \"$OUT\"/{version}.paging"),
        ),
    ] {
        session.step(&format!("{name}-{version}"), &commands);
    }
}

const GUEST: &str = "6.12-cloud";

pub static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = stacks_session("watch-stacks", "--exact");
    add_guest(&mut session, GUEST);
    for (name, commands) in [
        (
            "jit",
            "while_profiled './layers jit 300000; ./short compute 100000' --comm layers --json",
        ),
        (
            "thread",
            "while_profiled './layers all 300000' --comm helper --by thread",
        ),
        (
            "pid",
            "while_profiled './layers compute 100000' --pid 999999",
        ),
        (
            "shallow",
            "while_profiled './layers compute 300000' --stack-size 200B",
        ),
        ("hidden", "with_little_access"),
        ("events", "host_events"),
        ("tax", "tax_of_dev"),
        ("tax-perf", "tax_beside_perf"),
        ("tax-paused", "pmcvm pause dev; pmcvm tax dev -t 0.05"),
        ("stop", "pmcvm stop dev"),
    ] {
        session.step(name, commands);
    }
    session.run()
});

/// The lines of one program's samples.
fn of_program(folded: &str, name: &str) -> String {
    let lines = folded
        .lines()
        .filter(|it| it.starts_with(&format!("{name};")));
    lines.map(|it| format!("{it}\n")).collect()
}

pub fn assert_whole_stacks(results: &Results, version: &str) {
    let step = results.step(&format!("whole-{version}")).exits(0);
    let (report, folded) = (step.json(), results.file(&format!("{version}.folded")));
    assert_eq!(report["warnings"], serde_json::json!([]), "{version}");
    for (program, main) in [
        ("layers", ";main;"),
        ("layers-rs", ";layers::main;"),
        ("short", ";main;"),
        ("own", ";main;"),
    ] {
        // Before `main` and after it, a stack ends in the loader, or the process has no memory.
        let is_outside = |it: &str| {
            [";ld-linux", "_dl_", ";do_exit;", "execve"]
                .iter()
                .any(|frame| it.contains(frame))
        };
        let lines = of_program(&folded, program);
        let inside = share(&lines, |it| !is_outside(it));
        let is_whole =
            |it: &str| it.contains(";[guest user];") && !it.contains("[stack cut short]");
        let whole = share(&lines, |it| !is_outside(it) && is_whole(it)) / inside;
        let in_main = share(&lines, |it| {
            it.contains(";[guest user];_start;") && it.contains(main)
        });
        println!(
            "{version}, {program}: {:.2}% of stacks are whole",
            100.0 * whole
        );
        assert!(
            whole >= 0.98 && in_main > 0.5,
            "{version}: {whole}, {in_main} in\n{lines}"
        );
    }
    for program in ["layers", "short"] {
        let lines = of_program(&folded, program);
        let within = |function: &str, above: &str| {
            let all = share(&lines, |it| it.contains(function));
            share(&lines, |it| {
                it.split_once(function)
                    .is_some_and(|it| it.1.contains(above))
            }) / all
        };
        for (function, above, least) in [
            (";main;run_cpuid", ";[hypervisor];[exit: CPUID];", 0.8),
            (";main;run_cpuid", ";kvm_vcpu_ioctl [host]", 0.8),
            (";main;read_file", ";vfs_read", 0.4),
            (";main;first;second;third", ";churn [inlined]", 0.9),
        ] {
            let share = within(function, above);
            assert!(
                share > least,
                "{version}: {share} of {function} has {above} in\n{lines}"
            );
        }
    }
    let lines = of_program(&folded, "layers");
    for frames in [
        ["main;read_clock;", "clock_gettime"],
        ["main;sort;", ";compare"],
        ["raise;", ";on_signal"],
        ["[guest user];", ";in_thread"],
    ] {
        let is_it =
            |it: &str| !it.contains("cut short") && frames.iter().all(|frame| it.contains(frame));
        assert!(
            share(&lines, is_it) > 0.0,
            "{version}: {frames:?} in\n{lines}"
        );
    }
    // A module's own table leads out of it.
    let in_module =
        |it: &str| (it.contains(" [virtio_") || it.contains(" [fuse]")) && can_be_unwound(it);
    let rooted = share(&folded, |it| in_module(it) && has_entry(it)) / share(&folded, in_module);
    println!("{version}: {:.2}% of stacks leave a module", 100.0 * rooted);
    assert!(rooted > 0.98, "{version}: {rooted} in\n{folded}");

    let mut functions = report["user_functions"].as_array().unwrap().iter();
    assert!(functions.any(|it| it["file"] == "vdso"), "{version}");
    let processes = report["processes"].as_array().unwrap().iter();
    assert_eq!(
        processes.filter(|it| it["name"] == "short").count(),
        12,
        "{version}"
    );
}

/// Compares each function's part of its program's own time in user space.
pub fn assert_agrees_with_perf(results: &Results, version: &str) {
    results.step(&format!("perf-{version}")).exits(0);
    let (data, folded) = (
        results.path(&format!("{version}.data")),
        results.file(&format!("{version}.folded")),
    );
    let programs = data.parent().unwrap().with_file_name("symfs");
    std::fs::create_dir_all(&programs).unwrap();
    let _ = std::os::unix::fs::symlink("../in", programs.join("srv"));
    let mut script = Command::new("perf");
    script.args([
        "script",
        "-fG",
        "-F",
        "pid,ip,sym,dso",
        "--no-demangle",
        "-i",
    ]);
    let samples = run(script.arg(&data).arg("--symfs").arg(programs));
    let pid_of = |line: &'_ str| line.split_whitespace().next().unwrap().to_owned();
    for program in ["layers", "layers-rs"] {
        let pid = pid_of(
            samples
                .lines()
                .find(|it| it.ends_with(&format!("/{program})")))
                .unwrap(),
        );
        let theirs = Vec::from_iter(samples.lines().filter(|it| pid_of(it) == pid));
        let lines = of_program(&folded, program);
        let is_user = |it: &str| {
            it.contains("[guest user]")
                && ![
                    ";[hypervisor]",
                    ";entry_SYSCALL",
                    ";syscall_return",
                    ";asm_",
                ]
                .iter()
                .any(|frame| it.contains(frame))
        };
        let own = |it: &'_ str| {
            it.rsplit(';')
                .find(|it| !it.ends_with("[inlined]"))
                .unwrap()
                .to_owned()
        };
        for function in FIVE {
            let ours = share(&lines, |it| is_user(it) && own(it).contains(function))
                / share(&lines, is_user);
            let perfs = theirs.iter().filter(|it| it.contains(function)).count() as f64
                / theirs.len() as f64;
            println!(
                "{version}, {program}, {function}: {:.1}%, and by perf {:.1}%",
                100.0 * ours,
                100.0 * perfs
            );
            assert!(
                perfs > 0.05 && (ours - perfs).abs() < 0.02,
                "{version}, {program}, {function}: {ours} and {perfs}"
            );
        }
    }
}

pub fn assert_paging_agrees(results: &Results, version: &str) {
    let step = results.step(&format!("paging-{version}")).exits(0);
    let (before, after) = step.stdout.split_once("--\n").unwrap();
    let [before, after] = [before, after].map(|text| {
        let pairs = text.lines().filter_map(|it| it.split_once(' '));
        BTreeMap::from_iter(pairs.map(|(name, value)| (name, value.parse::<u64>().unwrap())))
    });
    let rise = |names: &[&str]| names.iter().map(|it| after[it] - before[it]).sum::<u64>();
    let intervals = lines_of_json(&results.file(&format!("{version}.paging")));
    let figure = |it: &Value, name: &str| number(&it["guest_paging"][name]);
    for (name, expected) in [
        ("minor_faults", rise(&["pgfault"]) - rise(&["pgmajfault"])),
        ("major_faults", rise(&["pgmajfault"])),
        ("paged_in_bytes", rise(&["pgpgin"]) << 10),
        ("paged_out_bytes", rise(&["pgpgout"]) << 10),
        ("swapped_in_pages", rise(&["pswpin"])),
        ("swapped_out_pages", rise(&["pswpout"])),
        ("scanned_pages", rise(&["pgscan_anon", "pgscan_file"])),
        ("reclaimed_pages", rise(&["pgsteal_anon", "pgsteal_file"])),
    ] {
        let ours = intervals.iter().map(|it| figure(it, name)).sum();
        println!("{version}, {name}: {ours}, and by /proc/vmstat {expected}");
        assert!(expected > 100, "{name}");
        assert_near(ours, expected, 1.0, name);
    }
    let free = figure(intervals.last().unwrap(), "free_bytes");
    assert_near(free, after["nr_free_pages"] << 12, 1.0, "free memory");
}

#[test]
fn stacks_reach_from_a_programs_start_to_the_hosts_kernel() {
    assert_whole_stacks(&RESULTS, GUEST);
}

#[test]
fn a_programs_top_five_functions_are_those_of_the_guests_own_perf() {
    assert_agrees_with_perf(&RESULTS, GUEST);
}

#[test]
fn the_guests_paging_is_that_of_its_own_vmstat() {
    assert_paging_agrees(&RESULTS, GUEST);
}

#[test]
fn a_jit_compilers_code_is_named_and_filters_choose_processes_and_threads() {
    let report = RESULTS.step("jit").exits(0).says(&["from no file"]).json();
    assert_eq!(report["user_functions"][0]["name"], "JS:*count down");
    let processes = report["processes"].as_array().unwrap();
    assert!(
        processes.iter().all(|it| it["name"] == "layers"),
        "{processes:?}"
    );

    let table = RESULTS
        .step("thread")
        .exits(0)
        .prints(&["PID/TID", "helper", "100.0%"]);
    assert!(!table.stdout.contains("layers"), "{table}");
    RESULTS.step("pid").exits(0).says(&["no sample matches"]);
}

#[test]
fn what_a_profile_lacks_is_said_once_with_its_remedy() {
    (RESULTS
        .step("shallow")
        .exits(0)
        .prints(&["first", "layers"]))
    .says(&["raise --stack-size"]);
    let hidden = RESULTS.step("hidden").prints(&["process", "layers"]);
    assert_eq!(
        hidden.stderr.matches("the host hides").count(),
        1,
        "{hidden}"
    );
    hidden.says(&["kvm_exit readable", "kptr_restrict=0"]);
    let folded = RESULTS.file("symbols-only.folded");
    assert!(folded.contains(";[hypervisor];[exit: CPUID];"), "{folded}");
}

/// The lab's time stamp counter ticks once in a nanosecond.
#[test]
fn host_events_are_counted_for_the_vm_or_marked_as_a_whole_sockets() {
    RESULTS.step("events").exits(0).prints(&[
        "this VM",
        "all of socket 0",
        "The guest's own paging",
    ]);
    let intervals = lines_of_json(&RESULTS.file("events.json"));
    let interval = &intervals[2];
    let [tsc, both, in_guest, clock] = &interval["host_events"].as_array().unwrap()[..] else {
        panic!("{interval}");
    };
    assert_eq!((&tsc["socket"], &both["socket"]), (&Value::Null, &0.into()));
    let rate = |it: &Value| it["count"].as_f64().unwrap() / it["seconds"].as_f64().unwrap();
    // The first interval too, in which the watcher has the most to do.
    for interval in &intervals {
        let both = rate(&interval["host_events"][1]);
        assert!((both / 2e9 - 1.0).abs() < 0.01, "{interval}");
    }
    let busy = interval["vcpus"][0]["busy"].as_f64().unwrap();
    for (event, expected) in [(tsc, busy), (clock, busy), (in_guest, busy), (both, 2.0)] {
        let ratio = rate(event) / expected / 1e9;
        assert!(
            (0.97..1.03).contains(&ratio) && event["counted_share"] == 1.0,
            "{ratio} for {event} in {interval}"
        );
    }
}

#[test]
fn a_running_vms_tax_agrees_with_the_meter_and_gives_way_to_its_guest() {
    let meter = RESULTS.step("tax").exits(0);
    let tax: Value = serde_json::from_str(&RESULTS.file("dev-tax.json")).unwrap();
    for place in PLACES {
        assert_agrees(
            number(&tax[place]["cycles"]),
            metered(&meter, &[place], "cycles"),
            place,
        );
    }
    let beside = RESULTS
        .step("tax-perf")
        .exits(125)
        .says(&["the guest took a hardware counter back"]);
    assert_known_loop(&beside);
    RESULTS
        .step("tax-paused")
        .exits(125)
        .says(&["paused or idle"]);
}
