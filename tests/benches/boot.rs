//! `pmcvm run -- true` beside stock QEMU with KVM, which boots the same kernel to an init that
//! reboots at once. Times are the lab's, where an instruction takes a nanosecond.

use std::process::Command;

use system_tests::{Session, debian_kernel, install_packages, run};

const KERNELS: [&str; 4] = ["6.1-cloud", "6.12-cloud", "6.12", "6.1"];
const LARGEST_SHARE_OF_QEMU: f64 = 0.5;
const MOST_OWN_KIB: u64 = 10 * 1024;

const TRIVIAL_INIT: &str = "
.globl _start
_start: mov $169, %eax; mov $0xfee1dead, %edi; mov $0x28121969, %esi; mov $0x01234567, %edx; syscall
";

/// The lab skips time while it waits for one of this machine's files, even to open it. So what is timed
/// writes to memory, and its files are first copied there, which `touch` does in the lab's overlay.
const FUNCTIONS: &str = r#"
cd /srv; export XDG_CACHE_HOME=/run/cache
idle_ms() { local idle; read -r _ idle </proc/uptime; echo $(( 10#${idle/./} * 10 )); }
timed() {
    local idle=$(idle_ms) start=${EPOCHREALTIME/./}
    "${@:2}" >/dev/null || return
    echo "$1=$(( (${EPOCHREALTIME/./} - start) / 1000 )) $1-idle=$(( $(idle_ms) - idle ))"
}
qemu() {
    "$QEMU" -accel kvm -cpu host -m 512 -nodefaults -display none -no-reboot -serial stdio \
        -kernel "$1" -initrd "$IN/initrd" -append "console=ttyS0 quiet panic=-1" |
        grep 'Restarting system'
}
# The first run unpacks the kernel. Its time is until the command speaks, and its memory is all that is
# then resident but the guest's 512 MiB.
first_run() {
    local start=${EPOCHREALTIME/./}
    coproc VM { exec pmcvm run --kernel "$1" -- sh -c 'echo; read -r _'; }
    local id=$VM_PID
    read -r _ <&"${VM[0]}"
    echo "first=$(( (${EPOCHREALTIME/./} - start) / 1000 ))"
    # Whatever the kernel has merged into the guest's mapping counts as resident.
    awk '/^Size:/ {beyond = $2 - 512 * 1024} /^Rss:/ {kib += beyond < 0 ? $2 : beyond} END {print "own=" kib}' /proc/$id/smaps
    echo >&"${VM[1]}"; wait $id
}
warm_up() {
    local tree=${QEMU%/*}
    find "$tree"/usr/{bin,lib,share/seabios} "$tree"/usr/share/qemu/*.bin -type f -exec touch -c {} +
    ldd "$tree"/usr/bin/qemu-system-x86_64 "$tree"/usr/lib/*/*.so* /bin/grep | grep -o ' /[^ ]*' | sort -u | xargs touch -c
    touch -c "$QEMU" "$IN/initrd" "$1" /bin/{sh,grep,true} /etc/ld.so.cache /lib64/*
    XDG_CACHE_HOME= HOME= pmcvm run --kernel "$1" -- sh -c /bin/true && "$QEMU" --version
}
compare() {
    touch -c "$1" "${1%/*}"/lib/modules/*/{modules.*,kernel/{fs/{fuse,overlayfs},drivers/{virtio,char}}/*.ko*}
    { first_run "$1" && timed ours pmcvm run --kernel "$1" -- true && timed stock qemu "$1"; } >/run/figures 2>&1
    local status=$?
    cat /run/figures
    return $status
}
"#;

#[test]
fn a_trivial_command() {
    install_packages(&["cpio"]);
    let qemu = run(&mut Command::new("tests/stock-qemu"));
    let mut session = Session::in_lab("boot-time", "--exact");
    session.file("init.s", TRIVIAL_INIT);
    let pack = r#"cd "$0" && cc -nostdlib -static init.s -o init && echo init | cpio -oH newc --quiet >initrd"#;
    run(Command::new("sh").args(["-c", pack]).arg(session.input("")));

    let images = KERNELS.map(|version| debian_kernel(version).join("vmlinuz"));
    let warm_up = format!("QEMU={qemu:?}\n{FUNCTIONS}\nwarm_up {:?}", images[0]);
    session.step("warm-up", &warm_up);
    for (version, image) in KERNELS.iter().zip(&images) {
        session.step(version, &format!("compare {image:?}"));
    }
    let results = session.run();
    results.step("warm-up").exits(0);

    println!("kernel      pmcvm ms  QEMU ms  of which idle  share  first run ms  own KiB");
    let met = KERNELS.map(|version| {
        let output = results.step(version).exits(0);
        let [ours, stock, idle, first, own] =
            ["ours", "stock", "stock-idle", "first", "own"].map(|name| output.value(name));
        let share = ours as f64 / stock as f64;
        println!("{version:10}  {ours:8}  {stock:7}  {idle:13}  {share:5.2}  {first:12}  {own:7}");
        share <= LARGEST_SHARE_OF_QEMU && own < MOST_OWN_KIB
    });
    assert!(
        !met.contains(&false),
        "the targets are {LARGEST_SHARE_OF_QEMU} of QEMU's time and {MOST_OWN_KIB} KiB"
    );
}
