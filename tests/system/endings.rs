//! Every way for a run to end: its exit status, and the state that it leaves the terminal in.

use std::sync::LazyLock;

use system_tests::{Results, Session, debian_kernel};

const SIGNALS: [(&str, i32); 4] = [("HUP", 129), ("INT", 130), ("TERM", 143), ("ABRT", 134)];

/// Runs `$1` on a terminal of its own, and then `$2` once the guest is up. Prints what happened.
const ON_TERMINAL: &str = r#"on_terminal() {
  rm -f keys pid screen before during after; mkfifo keys
  echo "stty -g >before; tty >tty; sh -c 'echo \$\$ >pid; exec $1'; echo status=\$?; stty -g >after" >job
  bare=$bare IN=$IN env --default-signal script -qfc 'bash job' /dev/null <keys >screen &
  exec 7>keys
  until grep -qs up= screen; do sleep 0.05; done
  stty -g -F "$(cat tty)" >during
  eval "$2"
  wait $!; exec 7>&-
  cat screen; cmp -s before during || echo was-raw; cmp -s before after && echo restored
}"#;

/// Runs `$1` while nothing reads the guest's console, and input is waiting for it.
const BLOCKED: &str = r#"while_blocked() {
  local -x XDG_RUNTIME_DIR=$PWD
  rm -f typed unread; mkfifo typed unread; exec 6<>typed 8<>unread
  head -c 65000 /dev/zero >&8
  GUEST --name blocked <&6 >&8 & vm=$!
  until grep -qs pipe_write /proc/$vm/task/*/wchan; do sleep 0.05; done
  echo >&6; sleep 0.1
  eval "$1" && wait $vm
}"#;

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = Session::new("endings");
    let waits = session.bare_command("waits", "up: tsc; print; key: wait; print; exit 7");
    let sleeps = session.bare_command("sleeps", "up: tsc; print; halt");
    let chatters = session.bare_command("chatters", &"line: tsc\n".repeat(20_000));
    let kernel = debian_kernel("6.12").join("vmlinuz");
    session.step("define", ON_TERMINAL);
    for (signal, _) in SIGNALS {
        session.step(
            signal,
            &format!("on_terminal '{sleeps}' 'kill -{signal} $(cat pid)'"),
        );
    }
    session
        .step(
            "ctrl-c",
            &format!(r#"on_terminal '{waits}' 'printf "\003" >&7'"#),
        )
        .step(
            "escape",
            &format!(r#"on_terminal '{sleeps}' 'printf "\001x" >&7'"#),
        )
        .step("timeout", &format!("on_terminal '{sleeps} --timeout 2' :"))
        .step(
            "nohup",
            &format!("(trap '' HUP; exec {sleeps} --timeout 1) & sleep 0.5; kill -HUP $!; wait $!"),
        )
        .step(
            "closed-pipe",
            &format!("{chatters} | head -n 1; (exit ${{PIPESTATUS[0]}})"),
        )
        .step("define-blocked", &BLOCKED.replace("GUEST", &chatters))
        .step("blocked-signal", "while_blocked 'kill $vm'")
        .step("blocked-stop", "while_blocked 'pmcvm stop blocked'")
        .bare("crash", "crash", "")
        .step(
            "small",
            &format!("pmcvm run --kernel {kernel:?} --initrd {kernel:?} --memory 32"),
        )
        .step(
            "long",
            &format!(
                "pmcvm run --kernel {kernel:?} --initrd {kernel:?} --append $(printf %04000d 0)"
            ),
        )
        .run()
});

#[test]
fn a_signal_restores_the_terminal_and_gives_the_shells_status() {
    for (signal, status) in SIGNALS {
        RESULTS
            .step(signal)
            .prints(&[&format!("status={status}"), "was-raw", "restored"]);
    }
}

#[test]
fn ctrl_c_goes_to_the_guest_whose_status_is_ours() {
    RESULTS
        .step("ctrl-c")
        .prints(&["key=3", "status=7", "restored"]);
}

#[test]
fn the_escape_stops_the_vm() {
    RESULTS.step("escape").prints(&["status=0", "restored"]);
}

#[test]
fn a_timeout_is_124() {
    RESULTS
        .step("timeout")
        .prints(&["status=124", "--timeout 2", "restored"]);
}

#[test]
fn an_ignored_signal_stays_ignored() {
    RESULTS.step("nohup").exits(124);
}

#[test]
fn a_closed_pipe_ends_the_run() {
    RESULTS.step("closed-pipe").exits(141);
}

#[test]
fn a_vm_whose_console_is_blocked_can_still_be_ended() {
    RESULTS.step("blocked-signal").exits(143);
    RESULTS.step("blocked-stop").exits(0);
}

#[test]
fn a_triple_fault_is_a_failure() {
    RESULTS.step("crash").exits(125).says(&["triple fault"]);
}

#[test]
fn what_does_not_fit_is_refused_before_the_guest_starts() {
    RESULTS
        .step("small")
        .exits(125)
        .says(&["has 32 MiB", "--memory"]);
    RESULTS
        .step("long")
        .exits(125)
        .says(&["command line", "2047", "--append"]);
}
