//! `pmcvm run -- true` beside stock QEMU with KVM, which boots the same kernel to an init that
//! reboots at once. Times are the lab's, where an instruction takes a nanosecond.

use std::process::Command;
use std::{env, fs};

use system_tests::{Output, Session, debian_kernel, install_packages, root, run};

const KERNELS: [&str; 4] = ["6.1-cloud", "6.12-cloud", "6.12", "6.1"];
const LARGEST_SHARE_OF_QEMU: f64 = 0.5;
const MOST_OWN_KIB: u64 = 10 * 1024;
/// The host's background work can only add to a run, so the fastest of these is the truest.
const ROUNDS: u32 = 5;
/// Names another build of pmcvm, which takes turns with this one and must not be faster.
const EARLIER_BUILD: &str = "PMCVM_BENCH_BEFORE";

const TRIVIAL_INIT: &str = "
.globl _start
_start: mov $169, %eax; mov $0xfee1dead, %edi; mov $0x28121969, %esi; mov $0x01234567, %edx; syscall
";

/// The lab's host works harder for one of this machine's files than for one in memory. So what is timed
/// writes to memory, and its files are first copied there, which `touch` does in the lab's overlay.
const FUNCTIONS: &str = r#"
cd /srv; export XDG_CACHE_HOME=/run/cache
elapsed() { echo "$1=$(( (${EPOCHREALTIME/./} - start) / 1000 ))"; }
timed() {
    local start=${EPOCHREALTIME/./}
    "${@:2}" >/dev/null && elapsed "$1"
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
    elapsed first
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
rounds() {
    local round
    # Each build may have its own unpacked copy of the kernel.
    [ ! -e /run/before ] || /run/before run --kernel "$1" -- true || return
    for ((round = 0; round < ROUNDS; round++)); do
        timed ours-$round pmcvm run --kernel "$1" -- true || return
        [ ! -e /run/before ] || timed before-$round /run/before run --kernel "$1" -- true || return
    done
}
compare() {
    touch -c "$1" "${1%/*}"/lib/modules/*/{modules.*,kernel/{fs/{fuse,overlayfs},drivers/{virtio,char}}/*.ko*}
    { first_run "$1" && rounds "$1" && timed stock qemu "$1"; } >/run/figures 2>&1
    local status=$?
    cat /run/figures
    return $status
}
"#;

fn fastest(output: &Output, build: &str) -> u64 {
    let times = (0..ROUNDS).map(|round| output.value(&format!("{build}-{round}")));
    times.min().unwrap()
}

#[test]
fn a_trivial_command() {
    install_packages(&["cpio"]);
    let qemu = run(&mut Command::new("tests/stock-qemu"));
    let mut session = Session::in_lab("boot-time", "--exact");
    session.file("init.s", TRIVIAL_INIT);
    let pack = r#"cd "$0" && cc -nostdlib -static init.s -o init && echo init | cpio -oH newc --quiet >initrd"#;
    run(Command::new("sh").args(["-c", pack]).arg(session.input("")));

    let images = KERNELS.map(|version| debian_kernel(version).join("vmlinuz"));
    let earlier_build = env::var_os(EARLIER_BUILD).map(|path| root().join(path));
    if let Some(path) = &earlier_build {
        fs::copy(path, session.input("before")).expect(EARLIER_BUILD);
        session.step("before", "cp \"$IN\"/before /run");
    }
    let settings = format!("QEMU={qemu:?} ROUNDS={ROUNDS}");
    session.step(
        "warm-up",
        &format!("{settings}\n{FUNCTIONS}\nwarm_up {:?}", images[0]),
    );
    for (version, image) in KERNELS.iter().zip(&images) {
        session.step(version, &format!("compare {image:?}"));
    }
    let results = session.run();
    results.step("warm-up").exits(0);

    println!("kernel      pmcvm ms  QEMU ms  share  first run ms  own KiB  earlier build ms");
    let met = KERNELS.map(|version| {
        let output = results.step(version).exits(0);
        let (ours, own) = (fastest(&output, "ours"), output.value("own"));
        let [first, stock] = ["first", "stock"].map(|it| output.value(it));
        let share = ours as f64 / stock as f64;
        let before = earlier_build.is_some().then(|| fastest(&output, "before"));
        let shown = before.map_or("-".into(), |time| time.to_string());
        println!(
            "{version:10}  {ours:8}  {stock:7}  {share:5.2}  {first:12}  {own:7}  {shown:>16}"
        );
        share <= LARGEST_SHARE_OF_QEMU && own < MOST_OWN_KIB && before.is_none_or(|it| ours <= it)
    });
    assert!(
        !met.contains(&false),
        "the targets are {LARGEST_SHARE_OF_QEMU} of QEMU's time, {MOST_OWN_KIB} KiB, and no more \
         time than an earlier build takes"
    );
}
