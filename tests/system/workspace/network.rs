//! The network, on a host that has nothing but its loopback interface.

use std::sync::LazyLock;

use system_tests::{Guest, LAB_CPU, Results};

use crate::common;

const KERNEL: &str = "6.12-cloud";
const SERVES: &str = "\
ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up; peer serve 0.0.0.0 80";
const WAITS_FOR_BUTTON: &str = "\
for event in /sys/class/input/event*; do grep -q Power $event/device/name && break; done
exec 3</dev/input/${event##*/}; echo ready; head -c 24 <&3 >/dev/null && poweroff -f; sleep 1000";

static RESULTS: LazyLock<Results> = LazyLock::new(|| {
    let mut session = super::session("network");
    session.allow(LAB_CPU.by_vendor(0, 1500));
    let peer = format!("{}=/usr/bin/peer", session.input("peer").display());
    let mover = Guest::unpacked(KERNEL).with(&peer);
    let mover = mover
        .loading(
            KERNEL,
            "virtio_ring virtio virtio_mmio failover net_failover virtio_net",
        )
        .then(SERVES);
    let presser = Guest::unpacked(KERNEL).loading(KERNEL, "button evdev");
    for (name, guest) in [
        ("MOVER", mover),
        ("PRESSER", presser.then(WAITS_FOR_BUTTON)),
    ] {
        let command = session.boot_command(name, &guest);
        session.step(name, &format!("{name}={:?}", command + " --memory 256"));
    }
    super::add_steps(
        &mut session,
        "start_networked bulk_up bulk_down datagram names outbound server_speaks_first addresses loopback port_in_use
         udp_port_in_use missing_passt dead_passt off_by_default killed_vm moves power_button
         with_a_route",
    );
    session.step("refusals", common::REFUSALS).run()
});

#[test]
fn a_hundred_megabytes_pass_intact_each_way_on_a_host_with_no_route() {
    let start = RESULTS.step("start_networked").exits(0);
    assert!(!start.stdout.contains("default"), "{start}");
    for way in ["bulk_up", "bulk_down"] {
        assert_eq!(RESULTS.step(way).exits(0).value("intact"), 100_000_000);
    }
}

#[test]
fn it_works_on_a_host_with_a_route_too_and_on_pci() {
    let output = RESULTS.step("with_a_route").exits(0);
    assert_eq!(output.value("intact"), 1_000_000);
}

#[test]
fn a_udp_port_answers_and_so_does_a_resolver_on_loopback() {
    RESULTS.step("datagram").exits(0).prints(&["a datagram"]);
    RESULTS.step("names").exits(0).prints(&["192.0.2.7"]);
}

#[test]
fn a_server_may_speak_before_its_client() {
    let output = RESULTS.step("server_speaks_first").exits(0);
    assert_eq!(output.stdout, "greetings\n".repeat(30));
}

#[test]
fn a_port_is_published_on_its_address_alone() {
    let output = RESULTS.step("addresses").prints(&["intact=3"]);
    output.says(&[
        "192.0.2.1:8080: Connection refused",
        "127.0.0.1:8082: Connection refused",
    ]);
}

#[test]
fn the_guest_reaches_a_service_at_any_address_but_loopback() {
    let output = RESULTS.step("outbound").exits(0);
    output.prints(&["intact=1000000", "a datagram"]);
    let refusals = ["10.0.2.2", "127.0.0.1", "127.0.0.53"]
        .map(|address| format!("no tcp to {address}\nno udp to {address}\n"));
    let output = RESULTS.step("loopback").says(&["the host's loopback"]);
    assert_eq!(output.stdout, refusals.concat(), "{output}");
}

#[test]
fn what_goes_wrong_is_named() {
    for (step, status, words) in [
        ("port_in_use", 125, "port 8080 is in use"),
        ("udp_port_in_use", 125, "port 8081 is in use"),
        ("missing_passt", 125, "apt install passt"),
        ("dead_passt", 0, "passt has ended"),
        ("killed_vm", 128 + 9, "was killed"),
    ] {
        RESULTS.step(step).exits(status).says(&[words]);
    }
}

#[test]
fn it_is_off_by_default() {
    assert_eq!(RESULTS.step("off_by_default").exits(0).stdout, "lo\n");
}

#[test]
fn a_vm_keeps_its_ports_through_a_snapshot_and_a_migration() {
    RESULTS.step("moves").exits(0).prints(&[
        "restored answers\n",
        "migrated answers\nthe old connection is lost\nintact=1000000\n",
        "republished answers\n",
    ]);
}

#[test]
fn a_guest_with_its_own_init_has_a_power_button_and_no_exec() {
    RESULTS.step("power_button").exits(0);
    let deaf = RESULTS.step("moves").prints(&["unheard=2\nstill answers"]);
    deaf.says(&["has not powered off", "runs a system of its own"]);
}

#[test]
fn the_seccomp_filter_refuses_nothing_that_a_network_needs() {
    common::assert_nothing_needed_was_refused(&RESULTS.step("refusals"));
}
