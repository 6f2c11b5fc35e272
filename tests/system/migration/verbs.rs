//! The commands, when all goes well or a host says no.

use system_tests::{LAB_CPU, Session, assert_near};

use super::{RESULTS, assert_intact};

const MODES: [&str; 3] = ["guest", "hybrid", "vcpu"];
/// Cycles and instructions in all rings, and reference cycles from CPU time. The loop is long beside
/// the host's clean-up after each command, which runs in interrupts on the vCPU's thread.
const SPINNING: &str = "\
ready: tsc; print; wrmsr 0x38f 0x700000000; wrmsr 0x38d 0x333; user-spin 150000000
wrmsr 0x38f 0; instructions: rdmsr 0x309; cycles: rdmsr 0x30a; time: rdmsr 0x30b; end: tsc";
/// Nearly always in the middle of an exit: a read, a trapped RDPMC, or a write that is owed a fault.
const EXITING: &str = "\
pce 1; ready: tsc; print; wrmsr 0x186 0x4300c0; wrmsr 0x187 0x4100c4
repeat 10000 3; rdmsr 0xc1; user-rdpmc 1; status: wrmsr 0x38e 0
wrmsr 0x38f 0; instructions: rdmsr 0xc1; branches: rdmsr 0xc2";
const LONG_SPIN: u64 = 800_000_000;
const PAUSE_SECONDS: u64 = 5;
/// Keeps a command from taking turns with the vCPU, whose switches would be counted.
const AT_ONCE: &str = "chrt --fifo 1";

pub fn add_steps(session: &mut Session, start: &str) {
    let halting = session.bare_command("halting", "ready: tsc; print; halt");
    session
        .step(
            "detach",
            &format!("{halting} --name 'my vm' --detach --log console"),
        )
        .step("same-name", &format!("{halting} --name 'my vm' --detach"))
        .step(
            "socket",
            "eventually shows ready && stat -c %a pmcvm pmcvm/*.sock",
        )
        .step("list", "pmcvm pause 'my vm' && pmcvm list --json")
        .step(
            "stays-paused",
            "pmcvm migrate 'my vm' 'exec:pmcvm receive -' && pmcvm list",
        )
        .step("unknown", "pmcvm resume other")
        .step(
            "stop",
            "pmcvm resume 'my vm' && pmcvm stop 'my vm' && pmcvm wait 'my vm' && ls pmcvm",
        )
        .step(
            "killed",
            &format!("start {halting}; kill -9 $!; wait; pmcvm list --json && ls pmcvm >&2"),
        );

    let on_terminal = r#"export slowly="exec:meddle offer run 'sleep 0.3' | pmcvm receive -"
        TERM=xterm script -qec 'stty cols 80 rows 24; pmcvm migrate a "$slowly"' /dev/null"#;
    session.step("progress", &format!("{start}; {on_terminal}; pmcvm stop a"));

    session.step(
        "ends-at-once",
        &format!(
            "{start}; echo | pmcvm receive unix:move.sock --log console &
         eventually test -S move.sock; pmcvm migrate a unix:move.sock || pmcvm stop a; wait"
        ),
    );

    let spinning = session.bare_command("spinning", SPINNING);
    for mode in MODES {
        let run = format!("{spinning} --name a --set vpmc.model=intel --freeze-mode {mode}");
        session.step(&format!("{mode}-plain"), &run).step(
            &format!("{mode}-paused"),
            &format!(
                "start {run}; sleep 0.01; {AT_ONCE} pmcvm pause a && pmcvm snapshot a {mode}.snap &&
                 sleep {PAUSE_SECONDS} && {AT_ONCE} pmcvm resume a && wait && cat console"
            ),
        );
    }

    let exiting = session.bare_command("exiting", EXITING) + " --name a --set vpmc.model=intel";
    session.step("exits-plain", &exiting).step(
        "exits-moved",
        &format!(
            "start {exiting}; move a && move a && move a && move a && move a && wait && cat console"
        ),
    );

    for (model, select, value) in [
        ("amd", "0xc0010000 0x4100c2", 0xc001_0004_u32),
        ("intel", "0x186 0x4100c4", 0xc1),
    ] {
        let script = format!(
            "wrmsr {select}; ready: tsc; print; user-spin {LONG_SPIN}; count: rdmsr {value}"
        );
        let run = session.bare_command(model, &script);
        session.step(model, &format!(
            "start {run} --name a --cpus 2 --set vpmc.model={model}
             pmcvm pause a && pmcvm resume a && pmcvm snapshot a {model}.snap --stop && revive {model}.snap &&
             for _ in {{1..20}}; do move a || break; done; wait; cat console"
        ));
    }

    session
        .step("all", &format!("{start}; pmcvm check vm:a local"))
        .step("watchdog", "echo 1 >/proc/sys/kernel/nmi_watchdog; pmcvm snapshot a all.snap")
        .step("check-vm", "pmcvm check vm:a local --json")
        .step("check-snapshot", "pmcvm check all.snap local")
        .step("refused-restore", "pmcvm restore all.snap --name b")
        .step("refused", "pmcvm migrate a 'exec:tee offer | pmcvm receive - --name b 2>/dev/null'")
        .step("all-ends", "echo sent=$(wc -c <offer); finish")
        .step("dry-run", &format!(
            "{start} --set vpmc.numGenCtrs=4; listen --name b; pmcvm migrate a unix:move.sock --dry-run && pmcvm list"
        ))
        .step("give-up", "kill $!; wait $!; status=$?; ls; listen --name b; (exit $status)")
        .step("four", "pmcvm migrate a unix:move.sock && pmcvm list && finish")
        .step("watchdog-off", "echo 0 >/proc/sys/kernel/nmi_watchdog");

    let second = format!("{halting} --name other --disk disks/a.raw --detach");
    session
        .step(
            "disk",
            &format!("mkdir disks; truncate -s 1M disks/a.raw; {start} --disk disks/a.raw"),
        )
        .step(
            "not-allowed",
            "pmcvm migrate a 'exec:pmcvm receive - --allow bin 2>/dev/null'",
        )
        .step("lock-moves", &format!("move a --allow disks && {second}"))
        .step(
            "disk-in-use",
            "pmcvm snapshot a disk.snap && pmcvm restore disk.snap --name b --allow disks",
        )
        .step(
            "disk-changed",
            "pmcvm stop a; touch disks/a.raw; pmcvm restore disk.snap --allow disks",
        )
        .step(
            "disk-trusted",
            "revive disk.snap --allow disks --trust-disks && finish",
        );
}

#[test]
fn a_detached_vm_is_found_by_its_name() {
    assert_eq!(RESULTS.step("detach").exits(0).stdout, "my vm\n");
    RESULTS
        .step("same-name")
        .exits(125)
        .says(&["running already"]);
    assert_eq!(RESULTS.step("socket").stdout, "700\n600\n");
    let vm = &RESULTS.step("list").exits(0).json()["vms"][0];
    assert_eq!([&vm["name"], &vm["state"]], ["my vm", "paused"]);
    RESULTS.step("unknown").exits(2).says(&["you have my vm"]);
    // All that it leaves is its status, for `wait`.
    let left = RESULTS.step("stop").exits(0).prints(&[".status\n"]);
    assert_eq!(left.stdout.lines().count(), 1, "{left}");
}

#[test]
fn a_paused_vm_arrives_paused_and_keeps_its_name() {
    let moved = RESULTS.step("stays-paused").exits(0);
    moved.prints(&["Moved my vm", "my vm  paused"]);
}

#[test]
fn a_terminal_shows_the_progress_of_a_move() {
    RESULTS
        .step("progress")
        .prints(&["Round ", "iB of ", "Moved a"]);
}

#[test]
fn a_guest_that_ends_as_it_arrives_has_still_moved() {
    RESULTS.step("ends-at-once").exits(0).prints(&["Moved a"]);
}

#[test]
fn the_socket_of_a_killed_vm_is_cleaned_up() {
    let list = RESULTS.step("killed").exits(0);
    assert_eq!(list.json()["vms"], serde_json::json!([]));
    assert!(!list.stderr.contains(".sock"), "{list}");
}

#[test]
fn time_spent_paused_adds_nothing_in_any_mode() {
    for mode in MODES {
        let plain = RESULTS.step(&format!("{mode}-plain")).exits(0);
        let paused = RESULTS.step(&format!("{mode}-paused")).exits(0);
        let both = format!("{plain}{paused}");
        for event in ["instructions", "cycles", "time"] {
            let has_hypervisor =
                event == "time" || mode == "vcpu" || (mode, event) == ("hybrid", "cycles");
            // The commands compete for the host's one CPU, and switching to them is hypervisor work.
            let percent = if has_hypervisor { 0.5 } else { 0.0 };
            assert_near(paused.value(event), plain.value(event), percent, &both);
        }
        // The lab's time-stamp counter runs at 1 GHz.
        let nanoseconds = paused.value("end") - paused.value("ready");
        assert!(nanoseconds < PAUSE_SECONDS * 1_000_000_000 / 5, "{paused}");
    }
}

#[test]
fn no_instruction_is_lost_or_repeated_when_a_move_meets_an_exit() {
    let [plain, moved] = ["exits-plain", "exits-moved"].map(|name| RESULTS.step(name).exits(0));
    for event in ["instructions", "branches"] {
        assert!(plain.value(event) >= 10_000, "{plain}");
        assert_eq!(moved.value(event), plain.value(event), "{moved}");
    }
}

#[test]
fn one_long_count_is_exact_across_a_pause_a_snapshot_and_twenty_migrations() {
    for model in ["amd", "intel"] {
        let step = RESULTS.step(model);
        assert_eq!(step.stdout.matches("\"moved\": true").count(), 20, "{step}");
        // The loop's branches, a call and a return.
        assert_eq!(step.value("count"), LONG_SPIN + 2, "{step}");
    }
}

#[test]
fn all_counters_are_refused_where_the_watchdog_holds_one() {
    let (all, left) = (LAB_CPU.general, LAB_CPU.general - 1);
    let reasons: [&str; 2] = [
        &format!("general counters: needs {all}, finds {left}"),
        &format!("vpmc.numGenCtrs={left}"),
    ];
    RESULTS.step("all").exits(0);
    let verdict = RESULTS.step("check-vm").exits(1).json();
    assert_eq!(
        verdict["counters"]["mismatches"][0]["rule"],
        "general_counters"
    );
    RESULTS
        .step("check-snapshot")
        .exits(1)
        .prints(&reasons[1..]);
    RESULTS.step("refused-restore").exits(125).says(&reasons);
    let refused = RESULTS.step("refused").exits(1).says(&reasons);
    refused.says(&["watchdog", "a keeps running"]);
    let end = RESULTS.step("all-ends");
    assert!(end.value("sent") < 2 * 4096, "memory was sent: {end}");
    assert_intact(&end);
}

#[test]
fn four_counters_move_there() {
    RESULTS
        .step("dry-run")
        .exits(0)
        .prints(&["can run a", "\na     running"]);
    assert!(
        !RESULTS
            .step("give-up")
            .exits(143)
            .stdout
            .contains("move.sock")
    );
    assert_intact(&RESULTS.step("four").exits(0).prints(&["\nb     running"]));
}

#[test]
fn disks_are_opened_only_where_allowed_and_their_locks_move() {
    RESULTS
        .step("not-allowed")
        .exits(2)
        .says(&["--allow", "a keeps running"]);
    RESULTS.step("lock-moves").exits(125).says(&["in use"]);
    RESULTS.step("disk-in-use").exits(125).says(&["in use"]);
    RESULTS
        .step("disk-changed")
        .exits(125)
        .says(&["modified since"]);
    assert_intact(&RESULTS.step("disk-trusted").exits(0));
}
