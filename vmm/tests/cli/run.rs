//! What `run` refuses before it needs KVM.

use crate::Desk;

/// A bzImage's setup header, for a kernel of one sector with a 64-bit entry point.
fn bzimage() -> Vec<u8> {
    let mut image = vec![0; 3 * 512];
    image[0x1f1] = 1;
    image[0x1f4] = 32;
    image[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
    image[0x236] = 1;
    image
}

#[test]
fn a_kernel_that_cannot_boot_is_named_with_the_cause() {
    let desk = Desk::new();
    let mut only_32_bit = bzimage();
    only_32_bit[0x236] = 0;
    desk.write("initrd", "x");
    desk.write("folder/file", "");
    desk.write("empty", "");
    desk.write("text", "not a kernel\n".repeat(1000));
    desk.write("cut", &bzimage()[..1200]);
    desk.write("old", only_32_bit);
    for (kernel, cause) in [
        ("./missing", "missing"),
        ("./folder", "is not a file"),
        ("/dev/zero", "is not a file"),
        ("./empty", "is empty"),
        ("./text", "not a bzImage"),
        ("./cut", "cut short"),
        ("./old", "no 64-bit entry point"),
    ] {
        desk.run(&format!("run --kernel {kernel} --initrd initrd"))
            .exits(125)
            .says(&[kernel, cause]);
    }
}

#[test]
fn a_disk_image_is_not_quietly_taken_for_something_else() {
    system_tests::install_packages(&["qemu-utils"]);
    let desk = Desk::new();
    desk.write("kernel", bzimage());
    desk.write("raw.qcow2", [0; 512]);
    for arguments in [
        "-f vmdk -o subformat=streamOptimized stream.vmdk 1M",
        "-f qcow2 cloud.img 1M",
    ] {
        let mut create = std::process::Command::new("qemu-img");
        create.args(["create", "-q"]).args(arguments.split(' '));
        assert!(create.current_dir(&desk.0).status().unwrap().success());
    }
    // As VMware writes it.
    let mut stream = std::fs::read(desk.0.path().join("stream.vmdk")).unwrap();
    let extent = b"description\nRW";
    let at = memchr::memmem::find(&stream, extent).unwrap();
    stream[at..][..extent.len()].copy_from_slice(b"       \nRDONLY");
    desk.write("stream.vmdk", stream);
    desk.run("run --kernel ./kernel --disk stream.vmdk --disk raw.qcow2 --disk cloud.img")
        .exits(125)
        .says(&[
            "stream.vmdk is a stream-optimised VMDK, so the guest gets a read-only disk; give --ephemeral",
            "raw.qcow2 has no qcow2 header",
            "ln -sr 'cloud.img' 'cloud.qcow2'",
        ]);
}

#[test]
fn a_missing_initrd_and_a_bad_timeout_are_refused() {
    let desk = Desk::new();
    desk.write("kernel", bzimage());
    desk.run("run --kernel ./kernel --initrd gone")
        .exits(125)
        .says(&["initrd gone", "--initrd"]);
    for timeout in ["0", "nan", "soon", "-1"] {
        desk.run(&format!("run --timeout={timeout}"))
            .exits(125)
            .says(&["seconds above zero"]);
    }
}

#[test]
fn evc_with_counters_is_refused_first() {
    let desk = Desk::new();
    desk.write(
        "vm.vmx",
        "vpmc.enable = TRUE\nevcCompatibilityMode = TRUE\n",
    );
    desk.run("run vm.vmx")
        .exits(125)
        .says(&["vm.vmx:2", "baseline"]);
}

#[test]
fn the_examples_are_valid() {
    let examples = system_tests::root().join("guest-images/examples");
    for (name, mode) in [
        ("hybrid", "hybrid"),
        ("untrusted", "guest"),
        ("portable", "vcpu"),
    ] {
        let desk = Desk::new();
        desk.write(
            "vm.vmx",
            std::fs::read(examples.join(name).with_extension("vmx")).unwrap(),
        );
        let output = desk.run("config vm.vmx --json").exits(0);
        assert_eq!(
            (output.json()["vpmc.freezeMode"].as_str(), &*output.stderr),
            (Some(mode), "")
        );
    }
}

/// A disk whose master boot record has code, or only its signature.
fn disk(has_code: bool) -> Vec<u8> {
    let mut disk = vec![0; 4096];
    (disk[0], disk[510], disk[511]) = (has_code.into(), 0x55, 0xaa);
    disk
}

#[test]
fn a_boot_by_firmware_that_cannot_work_is_refused() {
    system_tests::install_packages(&["seabios", "ovmf"]);
    let desk = Desk::new();
    desk.write("data.raw", disk(false));
    desk.write("system.raw", disk(true));
    desk.write(
        "odd.vmx",
        "firmware = coreboot\nscsi0:0.fileName = system.raw\n",
    );
    desk.write("system.raw.efivars", "cut short");
    for (arguments, cause) in [
        ("--firmware efi", "has no disk"),
        ("--boot floppy", "expected auto, disk or kernel"),
        (
            "--disk data.raw --boot disk",
            "data.raw, has no boot loader",
        ),
        (
            "--disk system.raw --boot disk -- true",
            "leave one of them out",
        ),
        (
            "--disk system.raw --boot disk --rw .",
            "--rw is for a command",
        ),
        (
            "--disk system.raw --boot disk --set virtio.transport=mmio",
            "only on PCI",
        ),
        ("--disk system.raw --firmware efl", "give bios, efi or"),
        (
            "--disk system.raw --firmware efi --memory 32",
            "UEFI needs 64",
        ),
        (
            "--disk system.raw --firmware efi",
            "system.raw.efivars does not hold",
        ),
        (
            "odd.vmx --boot disk",
            "odd.vmx:1: firmware = \"coreboot\": expected bios or efi",
        ),
    ] {
        desk.run(&format!("run {arguments}"))
            .exits(125)
            .says(&[cause]);
    }
}

/// Each of these ends at the kernel, which is missing.
#[test]
fn what_the_first_release_booted_directly_still_is_and_a_boot_loader_is_mentioned() {
    let desk = Desk::new();
    desk.write("system.raw", disk(true));
    desk.write("data.raw", disk(false));
    desk.write(
        "odd.vmx",
        "firmware = coreboot\nboot.kernel = ./gone\nscsi0:0.fileName = system.raw\n",
    );
    for (flags, is_mentioned) in [
        ("", true),
        (" --disk data.raw", false),
        (" --boot kernel", false),
        (" -- true", false),
    ] {
        let output = desk
            .run(&format!("run odd.vmx{flags}"))
            .says(&["cannot open the kernel"]);
        assert_eq!(
            output.stderr.contains("give --boot disk"),
            is_mentioned,
            "{output}"
        );
    }
}

#[test]
fn a_split_disk_may_have_more_files_than_the_soft_limit_allows() {
    let desk = Desk::new();
    let extent = |number| {
        desk.write(&format!("{number}.raw"), [0; 512]);
        format!("RW 1 FLAT \"{number}.raw\" 0\n")
    };
    desk.write("split.vmdk", String::from_iter((0..100).map(extent)));
    let script = r#"ulimit -Sn 50; exec "$0" run --disk split.vmdk --kernel ./gone"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_pmcvm")]);
    let messages = String::from_utf8(shell.current_dir(&desk.0).output().unwrap().stderr).unwrap();
    assert!(messages.contains("cannot open the kernel"), "{messages}");
}
