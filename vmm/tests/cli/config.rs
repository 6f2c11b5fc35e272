use serde_json::{Value, json};
use system_tests::Output;

use crate::{Desk, resaved};

const WORKSTATION: &str = r#"#!/usr/bin/vmware
displayName = "Café |22#1|22"  # a comment
memSize=2048
numvcpus = "2"
sched.cpu.affinity = "3, 0-1"
virtualHW.version = "19"

vPMC.enable = "True"
vpmc.freezeMode=GUEST # as VMware's own text writes it
vpmc.numGenCtrs = "4"
vpmc.events = "r01c4, Cycles"
boot.kernel = "boot\vmlinuz"
boot.args = "quiet a=b"
annotation = "never closed
scsi0:10.fileName = "/images/data.img"
scsi0:2.fileName = "root.vmdk"
scsi0:2.present = "TRUE"
scsi0:3.fileName = "detached.vmdk"
scsi0:3.present = "FALSE"
sata0.present = "FALSE"
sata0:0.fileName = "orphan.vmdk"
ide1:0.present = "TRUE"
ide1:0.deviceType = "cdrom-image"
ide1:0.fileName = "installer.iso"
ide1:1.present = "TRUE"
ide1:1.fileName = "ejected.iso"
ide1:1.startConnected = "FALSE"
firmware = "EFI"
ethernet0.present = "TRUE"
sound.present = "FALSE"
pciBridge0.present = "TRUE"
scsi0:2.redo =
.encoding = "UTF-8"
"#;

fn config(content: impl AsRef<[u8]>, flags: &str) -> Output {
    let desk = Desk::new();
    desk.write("vm/a.vmx", content);
    desk.run(format!("config vm/a.vmx --json {flags}").trim())
}

fn workstation() -> Value {
    json!({
        "displayName": "Café \"#1\"", "memsize": 2048, "numvcpus": 2, "sched.cpu.affinity": "0-1,3",
        "virtualHW.version": 19, "evcCompatibilityMode": false,
        "vpmc.enable": true, "vpmc.freezeMode": "guest", "vpmc.model": "auto", "vpmc.backend": "auto",
        "vpmc.numGenCtrs": 4, "vpmc.events": "cycles,r01c4", "vpmc.unavailable": "hide",
        "vpmc.strict": false, "vpmc.baseline": null,
        "boot.kernel": "vm/boot\\vmlinuz", "boot.initrd": null, "boot.args": "quiet a=b",
        "scsi0:2.fileName": "vm/root.vmdk", "scsi0:10.fileName": "/images/data.img",
        "boot.from": "auto", "firmware": "efi", "virtio.transport": "auto", "ethernet0.backend": "none",
        "ide1:0.deviceType": "cdrom-image", "ide1:0.fileName": "vm/installer.iso",
    })
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let outcome = config(WORKSTATION, "").exits(0).says(&[
        "does not provide: ide1:1\n",
        "ethernet0 stays off; give --net user",
    ]);
    assert_eq!(
        (outcome.json(), outcome.stderr.lines().count()),
        (workstation(), 2)
    );
    let legacy = WORKSTATION.replace("UTF-8", "windows-1252");
    let legacy = encoding_rs::WINDOWS_1252.encode(&legacy).0.into_owned();
    for content in resaved(WORKSTATION).into_iter().chain([legacy]) {
        assert_eq!(config(content, "").exits(0).json(), workstation());
    }
}

#[test]
fn names_are_decoded_in_the_declared_encoding() {
    for (name, label, expected) in [
        (&b"\x95\x7c\x95\x5c"[..], "Shift_JIS", "怖表"),
        (b"\xc7\xd1", "windows-949-2000", "한"),
        (b"\xc2|CC", "windows-1251", "ВМ"),
        (b"|C3|A9|7C|", "UTF-8", "é||"),
    ] {
        let content = [
            b"displayName = \"",
            name,
            b"\"\njunk = \"\xff\n.encoding = ",
            label.as_bytes(),
        ]
        .concat();
        assert_eq!(config(content, "").exits(0).json()["displayName"], expected);
    }
}

#[test]
fn counters_are_on_by_default_only_without_a_file() {
    let defaults = Desk::new().run("config --json").exits(0).json();
    assert_eq!(
        (&defaults["vpmc.enable"], &defaults["memsize"]),
        (&json!(true), &json!(512))
    );
    assert_eq!(config("memsize = 64", "").json()["vpmc.enable"], false);
    assert_eq!(
        config("vpmc.enable = FALSE", "--freeze-mode vcpu").json()["vpmc.enable"],
        true
    );
}

#[test]
fn flags_win_over_the_file() {
    let flags = "--set VPMC.freezemode=vcpu --memory 128 --kernel k --append x=1 --disk d.img --set vpmc.events=portable";
    let settings = config(format!("{WORKSTATION}memsize = junk\n"), flags)
        .exits(0)
        .json();
    for (key, value) in [
        ("vpmc.freezeMode", json!("vcpu")),
        ("vpmc.events", json!("portable")),
        ("memsize", json!(128)),
        ("boot.kernel", json!("k")),
        ("boot.args", json!("quiet a=b x=1")),
        ("scsi0:0.fileName", json!("d.img")),
        ("scsi0:2.fileName", Value::Null),
    ] {
        assert_eq!(settings[key], value, "{key}");
    }
    assert_eq!(
        config("boot.kernel = 6.1.0-9-amd64", "").json()["boot.kernel"],
        "6.1.0-9-amd64"
    );
}

#[test]
fn errors_name_the_file_the_line_and_the_key() {
    for (line, cause) in [
        (
            &b"vpmc.freezeMode = \"frozen\""[..],
            "vpmc.freezeMode = \"frozen\": expected one of hybrid, guest, vcpu",
        ),
        (
            b"vpmc.strict = maybe",
            "vpmc.strict = \"maybe\": expected TRUE or FALSE",
        ),
        (
            b"vpmc.enable = FALSE",
            "vpmc.enable = \"FALSE\" contradicts \"TRUE\" at vm/a.vmx:1",
        ),
        (
            b"vpmc.frezeMode = guest",
            "unknown key vpmc.frezeMode; did you mean vpmc.freezeMode?",
        ),
        (
            b"vmpc.model = amd",
            "unknown key vmpc.model; did you mean vpmc.model?",
        ),
        (
            b"vpmc.model: amd",
            "vpmc.model: the line is not of the form",
        ),
        (
            b"vpmc.events = cycles,flops",
            "vpmc.events = \"cycles,flops\": \"flops\" is not an event",
        ),
        (b"vpmc.backend = kvm", "vpmc.backend=kvm never counts"),
        (
            b"numvcpus = 255",
            "numvcpus = \"255\": expected a whole number from 1 to 254",
        ),
        (b"memsize = \"512", "memsize: the closing quote is missing"),
        (
            b"boot.args = \"a=\"b\"\"",
            "boot.args: text follows the closing quote",
        ),
        (b"boot.kernel = \"\xe9\"", "boot.kernel = "),
        (
            b"sched.cpu.affinity = 0-99999999999",
            "sched.cpu.affinity = ",
        ),
        (
            b"scsi0:0.present = TRUE",
            "scsi0:0.present is TRUE, but scsi0:0.fileName names no disk",
        ),
    ] {
        config([b"vpmc.enable = TRUE\n", line].concat(), "")
            .exits(2)
            .says(&[&format!("vm/a.vmx:2: {cause}")]);
    }
    config("vpmc.enable = TRUE\nVPMC.ENABLE = \"true\"", "").exits(0);
}

#[test]
fn doubtful_settings_get_a_warning() {
    for (content, warning) in [
        (
            "vpmc.freezeMode = guest",
            "a.vmx:1: vpmc.freezeMode has no effect",
        ),
        ("vpmc.sparkle = TRUE", "a.vmx:1: vpmc.sparkle is not a key"),
        (
            ".encoding = klingon",
            "a.vmx:1: .encoding = \"klingon\" is unknown",
        ),
        (
            "vpmc.enable = TRUE\nvirtualHW.version = 8",
            "a.vmx:2: virtualHW.version is 8",
        ),
        (
            "vpmc.enable = TRUE\nevcCompatibilityMode = TRUE",
            "pmcvm baseline",
        ),
        (
            "My VM\nmemsize = 64",
            "a.vmx:1: the line is not of the form",
        ),
    ] {
        config(content, "").exits(0).says(&["warning", warning]);
    }
    assert_eq!(
        config("virtualHW.version = 8\nvhv.enable = FALSE", "").stderr,
        ""
    );
}

#[test]
fn set_is_strict_about_counter_keys() {
    let desk = Desk::new();
    desk.run("config --set vpmc.sparkle=1")
        .exits(2)
        .says(&["unknown key vpmc.sparkle"]);
    desk.run("config --set vpmc.freeze=guest")
        .exits(2)
        .says(&["did you mean vpmc.freezeMode"]);
    desk.run("config --set memsize")
        .exits(2)
        .says(&["KEY=VALUE"]);
    desk.run("config --cpus 0")
        .exits(2)
        .says(&["--cpus: numvcpus"]);
    desk.run("config --set guestOS=other")
        .exits(0)
        .says(&["no effect"])
        .prints(&["vpmc.enable TRUE"]);
}

#[test]
fn other_kinds_of_file_are_told_apart() {
    for (content, cause) in [
        (
            &b"# Disk DescriptorFile\nversion=1\ncreateType=\"vmfs\"\nRW 8 VMFS \"a-flat.vmdk\"\n"
                [..],
            "virtual disk",
        ),
        (b"KDMV\x01\0\0\0", "virtual disk"),
        (b"\x7fELF\0", "binary"),
        (b"\n", "empty"),
        (b"Dear reader,\n", "expected a .vmx file"),
    ] {
        config(content, "").exits(2).says(&["vm/a.vmx", cause]);
    }
    Desk::new()
        .run("config /dev/zero")
        .exits(2)
        .says(&["larger than 1 MiB"]);
}

#[test]
fn run_fails_with_a_status_that_no_guest_command_has() {
    let desk = Desk::new();
    desk.run("run --bogus").exits(125).says(&["--bogus"]);
    desk.run("run --set memsize=lots")
        .exits(125)
        .says(&["memsize"]);
    desk.run("run --help").exits(0).prints(&["Examples:"]);
}
