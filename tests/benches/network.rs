//! What traffic through a published port costs the host, beside stock QEMU with KVM and the same
//! passt, kernel and server. The lab's meter takes in the VMM, passt, the client and their kernel.

use std::process::Command;

use system_tests::{Guest, Session, debian_kernel, install_packages, run};

const LARGEST_SHARE_OF_QEMU: f64 = 1.0;
const KERNEL: &str = "6.1-cloud";
const MODULES: &str = "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci \
                       failover net_failover virtio_net";
const SERVES: &str =
    "ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up; peer serve 0.0.0.0 80";

/// A name, `peer`'s verb and count, and the units in that.
const LOADS: [(&str, &str, u64, u64); 3] = [
    ("megabyte to the guest", "up", 100_000_000, 100),
    ("megabyte from the guest", "down", 100_000_000, 100),
    ("round trip", "trips", 2000, 2000),
];

/// QEMU's passt gets the settings that pmcvm gave its own.
const FUNCTIONS: &str = r#"
cd /srv; cp $IN/{peer,probe} .; PATH=$PWD:$PATH; export METER=1
settle() { for _ in {1..10}; do peer down 127.0.0.1 8080 1000000 2>/dev/null && sleep 10 && return; sleep 1; done; false; }
ours() {
    pmcvm start dev --kernel "$1" --publish 8080:80 || return
    pmcvm exec dev -- peer serve 0.0.0.0 80 >/dev/null 2>&1 &
    settings=$(cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' ' | grep -o -- '--ipv4-only.*8080:80')
    settle
}
stock() {
    pmcvm shutdown dev && passt --quiet --one-off --socket /tmp/passt $settings || return
    "$@" -netdev stream,id=n,server=off,addr.type=unix,addr.path=/tmp/passt \
        -device virtio-net-pci,netdev=n,host_mtu=65520,romfile= >/run/console &
    until grep -qs ready /run/console; do sleep 1; kill -0 $! || return; done
    cat /run/console && settle
}
"#;

#[test]
fn through_a_published_port() {
    install_packages(&["passt"]);
    let qemu = run(&mut Command::new("tests/stock-qemu"));
    let mut session = Session::in_lab("network-cost", "--exact");
    let peer = session.compile("peer", "-O2 -static tests/guest/peer.c");
    session.compile(
        "probe",
        "-O2 -static tests/guest/probe.c guest-images/workloads/work.c",
    );
    let guest = Guest::new(KERNEL).with(&format!("{}=/usr/bin/peer", peer.display()));
    // passt learns the guest's address from a frame.
    let guest = guest
        .loading(KERNEL, MODULES)
        .then(&format!("(sleep 1; arping -c 3 10.0.2.2) & {SERVES}"));
    let starts = [
        (
            "ours",
            format!("{:?}", debian_kernel(KERNEL).join("vmlinuz")),
        ),
        ("stock", session.qemu_command("stock", &guest, &qemu)),
    ];
    session.step("functions", FUNCTIONS);
    for (vmm, arguments) in starts {
        session.step(vmm, &format!("{vmm} {arguments}"));
        for (_, verb, count, _) in LOADS {
            let load = format!("probe shell 'peer {verb} 127.0.0.1 8080 {count}'");
            session.step(&format!("{vmm}-{verb}"), &load);
        }
    }
    let results = session.run();

    println!("host instructions for each    pmcvm     QEMU  share");
    let met = LOADS.map(|(name, verb, _, units)| {
        let [ours, stock] = ["ours", "stock"].map(|vmm| {
            results.step(vmm).exits(0);
            let meter = results.step(&format!("{vmm}-{verb}")).exits(0);
            (meter.value("host_kernel.instructions") + meter.value("host_user.instructions"))
                / units
        });
        let share = ours as f64 / stock as f64;
        println!("{name:26} {ours:8} {stock:8} {share:6.2}");
        share <= LARGEST_SHARE_OF_QEMU
    });
    assert!(
        !met.contains(&false),
        "the target is {LARGEST_SHARE_OF_QEMU} of QEMU's"
    );
}
