//! `start`, `exec`, `shutdown` and `wait`, for a plain user.

use std::sync::LazyLock;

use system_tests::{LAB_CPU, Results, root};

use crate::common;

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = super::session("exec");
    session
        .allow(LAB_CPU.by_vendor(0, 1200))
        .step("project", &format!("PROJECT={:?}", root()));
    super::add_steps(
        &mut session,
        "the_session exact_counts against_the_meter idle twenty_at_once surroundings rebuilt
         written_on_both_sides paused_meanwhile killed unread_output root_gains_nothing shut_down another_root
         mistakes stubborn ended_by_sigterm",
    );
    session.step("refusals", common::REFUSALS).run()
});

#[test]
fn a_server_is_measured_under_load_from_the_host() {
    let output = RESULTS.step("the_session").exits(0);
    assert_eq!(output.value("intact"), 200);
    // No round trip through a kernel's TCP takes fewer.
    assert!(output.perf_count("instructions") > 200 * 1000, "{output}");
}

#[test]
fn counts_are_exact() {
    common::assert_known_loop(&RESULTS.step("exact_counts").exits(0));
    let counts = RESULTS.step("against_the_meter").exits(0);
    common::assert_row_of_the_table(&counts, "hybrid");
    common::assert_user_counts_ignore_the_mode(&counts);
}

#[test]
fn an_idle_vm_never_returns_to_user_space() {
    let meter = RESULTS.step("idle").exits(0);
    assert!(meter.value("exits") > 60, "{meter}");
    // That one is to the probe on the host.
    assert_eq!(meter.value("returns"), 1, "{meter}");
}

#[test]
fn twenty_at_once_keep_their_streams_and_statuses_apart() {
    let output = RESULTS.step("twenty_at_once");
    assert_eq!(output.stdout, "apart\n".repeat(20), "{output}");
}

#[test]
fn a_command_has_its_own_callers_surroundings() {
    let output = RESULTS.step("surroundings").exits(127);
    let output = output.says(&["--user root", "no-such-program: command not found"]);
    assert_eq!(output.stdout, "value /srv/outside nobody 0027\n0\n");
}

#[test]
fn a_rebuilt_program_is_seen_at_once_inside_rw_and_outside() {
    let output = RESULTS.step("rebuilt").exits(0);
    assert_eq!(output.stdout, "1\n2\n3\n4\n5\n6\n7\n".repeat(2), "{output}");
    assert_eq!(output.stderr, "");
}

#[test]
fn a_file_that_the_guest_has_overwritten_is_named_when_the_host_changes_it() {
    let output = RESULTS.step("written_on_both_sides").exits(0);
    let output = output.prints(&["guest\nguest\n"]).says(&[
        "only in the guest's memory: /srv/outside/",
        "the host has changed /srv/outside/",
    ]);
    let warning = output.stderr.lines().last().unwrap();
    assert!(
        warning.contains("/both") && warning.contains("/made"),
        "{output}"
    );
}

#[test]
fn a_change_during_a_pause_is_seen() {
    let output = RESULTS.step("paused_meanwhile").exits(0);
    assert_eq!((&*output.stdout, &*output.stderr), ("1\n2\n4\n", ""));
}

#[test]
fn shutdown_flushes_what_a_killed_command_wrote_and_wait_tells_of_the_latest_vm() {
    let output = RESULTS.step("stubborn").prints(&["flushed\n"]);
    output.exits(125).says(&["not a directory"]);
}

#[test]
fn killing_exec_ends_all_that_its_command_started() {
    let output = RESULTS.step("killed").exits(0);
    output.prints(&["it has ended\n", "a daemon stays\n"]);
}

#[test]
fn output_that_nobody_reads_holds_up_no_other_command() {
    RESULTS.step("unread_output").prints(&["not held up"]);
}

#[test]
fn root_in_the_guest_can_do_no_more_on_the_host_than_the_caller() {
    let expected = "refused\n".repeat(6) + "root in the guest\nunchanged\nmine belongs to nobody\n";
    assert_eq!(RESULTS.step("root_gains_nothing").stdout, expected);
}

#[test]
fn shutdown_lets_commands_finish_and_wait_tells_the_status() {
    let output = RESULTS.step("shut_down").exits(125).says(&["dev"]);
    let expected = "waited=0\ncommand=3\nserver=143\nafterwards=0\nlast words\n";
    assert_eq!(output.stdout, expected, "{output}");
}

#[test]
fn another_root_runs_its_own_perf_and_shows_nothing_else() {
    let output = RESULTS.step("another_root").exits(0).prints(&[
        "top: absolute bin dev etc lib lib64 proc relative run srv sys\n",
        "srv: work\n/srv/work\n",
        "\n70\nkept\n",
    ]);
    assert!(!output.stdout.contains("leak"), "{output}");
    common::assert_known_loop(&output);
}

#[test]
fn mistakes_are_named() {
    let words = [
        "not a directory",
        "has no such user",
        "leave --user out",
        "already",
    ];
    RESULTS.step("mistakes").exits(125).says(&words);
}

#[test]
fn sigterm_still_ends_the_vm_at_once() {
    let output = RESULTS.step("ended_by_sigterm").exits(128 + 15);
    output
        .prints(&["command=123"])
        .says(&["stopped before the command"]);
}

#[test]
fn the_seccomp_filter_refuses_nothing_that_exec_needs() {
    common::assert_nothing_needed_was_refused(&RESULTS.step("refusals"));
}
