//! Booting a disk through firmware, and the cost of a disk request, beside stock QEMU with KVM on the
//! same images and firmware. Times are the lab's, where an instruction takes a nanosecond.

use std::process::Command;

use system_tests::{Guest, Output, Results, Session, debian_disks, run};

const LARGEST_SHARE_OF_QEMU: f64 = 1.0;

/// A name, what dd is given for `$disk`, and the number of requests.
const REQUESTS: [(&str, &str, u64); 6] = [
    (
        "first 4 KiB write",
        "if=/dev/zero of=$disk oflag=direct bs=4k",
        2000,
    ),
    (
        "4 KiB write",
        "if=/dev/zero of=$disk oflag=direct bs=4k",
        2000,
    ),
    (
        "4 KiB read",
        "if=$disk of=/dev/null iflag=direct bs=4k",
        2000,
    ),
    (
        "first 256 KiB write",
        "if=/dev/zero of=$disk oflag=direct bs=256k seek=32",
        400,
    ),
    (
        "256 KiB write",
        "if=/dev/zero of=$disk oflag=direct bs=256k seek=32",
        400,
    ),
    (
        "256 KiB read",
        "if=$disk of=/dev/null iflag=direct bs=256k skip=32",
        400,
    ),
];
const FORMATS: [(&str, &str); 2] = [("raw", "/dev/vdc"), ("qcow2", "/dev/vdd")];

/// The job starts some time after the init, and says how long.
const SINCE_INIT: &str = "\
init=$(systemctl show --value -p UserspaceTimestampMonotonic); read -r now _ </proc/uptime
echo since_init=$((${now%.*}${now#*.} * 10 - init / 1000))";

/// The meter takes in all of the host's work, so the system must leave its disks alone. udev would
/// read each one that dd has written, and the checks' output would reach the root at any time.
const QUIETEN: &str = "\
udevadm control --stop-exec-queue; touch /.out /run/out; mount --bind /run/out /.out
dd if=/dev/vdc of=/dev/null count=1 status=none; probe shell true >/dev/null; sync";

/// The lab's host works harder for one of this machine's files than for one in memory. So all are
/// first copied there, which `touch` does in the lab's overlay.
const FUNCTIONS: &str = r#"
BIOS=/usr/share/seabios/bios-256k.bin CODE=/usr/share/OVMF/OVMF_CODE_4M.fd
warm_up() {
    local tree=${QEMU%/*}
    find "$tree"/usr/{bin,lib} "$tree"/usr/share/qemu/*.bin -type f -exec touch -c {} +
    ldd "$tree"/usr/bin/qemu-system-x86_64 "$tree"/usr/lib/*/*.so* | grep -o ' /[^ ]*' | sort -u | xargs touch -c
    touch -c "$QEMU" $BIOS $CODE ${CODE/CODE/VARS} /bin/sh /etc/ld.so.cache /lib64/*
    cp "$IN/job.iso" . && "$QEMU" --version
}
fresh() {
    cp $DISKS/$1 .; rm -f data.*; truncate -s 128M data.raw; qemu-img create -q -f qcow2 data.qcow2 128M
}
timed() {
    local start=${EPOCHREALTIME/./} line
    "$@" | while IFS= read -r line; do
        [[ $line != *since_init=* ]] || echo "until_job=$(( (${EPOCHREALTIME/./} - start) / 1000 ))"
        printf '%s\n' "$line"
    done
}
ours() { timed pmcvm run --firmware $1 --disk $2 --disk job.iso --disk data.raw --disk data.qcow2; }
stock() {
    local firmware=(-bios $BIOS)
    # It gets the boot option that we have stored, or it would stop at the firmware's shell.
    [ $1 = bios ] || firmware=(-drive if=pflash,format=raw,readonly=on,file=$CODE -drive if=pflash,format=raw,file=$2.efivars)
    timed "$QEMU" -accel kvm -cpu host -m 512 -nodefaults -display none -serial stdio "${firmware[@]}" \
        -drive if=virtio,file=$2 -drive if=virtio,format=raw,file=job.iso \
        -drive if=virtio,format=raw,file=data.raw -drive if=virtio,file=data.qcow2
}
"#;

fn measure(firmware: &str, files: &str, image: &str) -> Results {
    let mut guest = Guest::on_disk().then(SINCE_INIT).then(QUIETEN);
    for (format, disk) in FORMATS {
        for (name, operands, count) in REQUESTS {
            let dd = format!(
                "dd status=none {} count={count}",
                operands.replace("$disk", disk)
            );
            guest = guest.check(&format!("{format} {name}"), &format!("probe shell '{dd}'"));
        }
    }
    let (qemu, disks) = (run(&mut Command::new("tests/stock-qemu")), debian_disks());
    let mut session = Session::in_lab(&format!("disk-{firmware}"), "--exact");
    session.job_disk("job", &guest.then("poweroff -f"));
    session.step(
        "warm-up",
        &format!("QEMU={qemu:?} DISKS={disks:?}\n{FUNCTIONS}\nwarm_up"),
    );
    for vmm in ["ours", "stock"] {
        session.step(vmm, &format!("fresh '{files}'; {vmm} {firmware} {image}"));
    }
    session.run()
}

fn compare(results: &Results) {
    let both = ["ours", "stock"].map(|vmm| results.step(vmm).exits(0));
    let mut missed = Vec::new();
    let mut row = |name: &str, figure: &dyn Fn(&Output) -> u64| {
        let [ours, stock] = both.each_ref().map(figure);
        let share = ours as f64 / stock as f64;
        println!("  {name:28} {ours:8} {stock:8} {share:6.2}");
        missed.extend((share > LARGEST_SHARE_OF_QEMU).then(|| name.to_owned()));
    };
    println!("  {:28}    pmcvm     QEMU  share", "");
    row("ms to the init", &|vm| {
        vm.value("until_job") - vm.value("since_init")
    });
    println!("  host instructions for each request:");
    for (format, _) in FORMATS {
        for (name, _, count) in REQUESTS {
            let name = format!("{format} {name}");
            row(&name, &|vm| {
                let meter = |ring| vm.check(&name).value(&format!("host_{ring}.instructions"));
                (meter("kernel") + meter("user")) / count
            });
        }
    }
    assert!(
        missed.is_empty(),
        "more than {LARGEST_SHARE_OF_QEMU} of QEMU's: {missed:?}"
    );
}

#[test]
fn under_bios() {
    println!("\nSeaBIOS and a split sparse VMDK");
    compare(&measure("bios", "vmware/*", "debian.vmdk"));
}

#[test]
fn under_uefi() {
    println!("\nOVMF and compressed qcow2");
    compare(&measure("efi", "debian.qcow2", "debian.qcow2"));
}
