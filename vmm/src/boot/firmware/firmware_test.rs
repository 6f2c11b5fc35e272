use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use system_tests::{install_packages, run};
use tempfile::TempDir;

use super::boot_loaders::BootLoaders;
use super::*;

fn message<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("a refusal"))
}

fn ovmf() -> Firmware {
    install_packages(&["ovmf"]);
    Firmware::find(&Choice::Efi).unwrap()
}

#[test]
fn missing_firmware_names_its_package() {
    let root = TempDir::new().unwrap();
    for (choice, package) in [
        (Choice::Bios, "package seabios"),
        (Choice::Efi, "package ovmf"),
    ] {
        assert!(message(Firmware::find_under(root.path(), &choice)).contains(package));
    }
}

#[test]
fn an_image_is_taken_whole_or_in_two_files() {
    let (firmware, folder) = (ovmf(), TempDir::new().unwrap());
    let store = &firmware.variables.as_ref().unwrap().contents;
    let find = |name: &str, parts: &[&[u8]]| {
        fs::write(folder.path().join(name), parts.concat()).unwrap();
        Firmware::find(&Choice::File(folder.path().join(name)))
    };
    assert!(message(find("my_CODE.fd", &[&firmware.code])).contains("without variables"));
    assert!(message(find("my_VARS.fd", &[store])).contains("no firmware"));
    assert!(message(find("notes", &[b"text"])).contains("multiple of 4 KiB"));
    for found in [
        find("my_CODE.fd", &[&firmware.code]),
        find("whole.fd", &[store, &firmware.code]),
    ] {
        let found = found.unwrap();
        assert!(found.code == firmware.code && found.variables.unwrap().contents == *store);
    }
}

#[test]
fn variables_come_back_from_their_file_and_another_firmwares_are_refused() {
    let (mut first, mut second) = (ovmf().variables.unwrap(), ovmf().variables.unwrap());
    let folder = TempDir::new().unwrap();
    let [path, link] = ["disk.efivars", "link.efivars"].map(|name| folder.path().join(name));
    assert!(!first.load(&path).unwrap());
    first.add_boot_options(&[r"\EFI\A\B.EFI".into()]).unwrap();
    first.keep_in(&path).unwrap();
    assert!(first.contents != second.contents && second.load(&path).unwrap());
    assert!(first.contents == second.contents && second.add_boot_options(&[]).is_none());

    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert!(second.reopen(&link).is_err() && message(second.load(&link)).contains("no link"));
    first.file.unwrap().set_len(4096).unwrap();
    assert!(message(second.load(&path)).contains("remove it") && second.reopen(&path).is_err());
}

/// A disk that sfdisk and mtools have made, whose second partition is a system partition.
fn loaders_on(label: &str, mib: u64, format_flags: &str, files: &[&str]) -> BootLoaders {
    const SCRIPT: &str = r#"set -e; cd "$0"; PATH=$PATH:/usr/sbin
        truncate -s $(($2 + 3))M disk; truncate -s $2M fat; mformat $3 -i fat ::
        printf 'label: %s\nsize=1MiB\nsize=%sMiB, type=uefi\n' $1 $2 | sed '2s/^/start=1MiB, /' | sfdisk -q disk
        shift 3; for file; do install -D /dev/null $file; done
        mcopy -s -i fat [Ee]* ::; dd if=fat of=disk bs=1M seek=2 conv=notrunc,sparse status=none"#;
    install_packages(&["fdisk", "mtools"]);
    let (folder, mut bash) = (TempDir::new().unwrap(), Command::new("bash"));
    bash.args(["-c", SCRIPT]).arg(folder.path());
    run(bash
        .args([label, &mib.to_string(), format_flags])
        .args(files));
    let disk = File::open(folder.path().join("disk")).unwrap();
    BootLoaders::on(|buffer, offset| disk.read_exact_at(buffer, offset))
}

#[test]
fn a_vendors_boot_loader_is_found_in_each_kind_of_fat() {
    // Whatever order they are copied in, some folder then takes more than one cluster.
    let mut files = Vec::from_iter((0..99).map(|it| format!("efi/almalinux/a-long-name-{it}")));
    files.extend(["shimx64.efi", "grubx64.efi"].map(|it| format!("efi/almalinux/{it}")));
    files.push("efi/BOOT/fbx64.efi".into());
    let files = Vec::from_iter(files.iter().map(String::as_str));
    for (label, mib, flags) in [("dos", 1, "-c 1"), ("gpt", 16, "-c 1"), ("gpt", 40, "-F")] {
        let expected = BootLoaders {
            of_efi_vendors: vec![r"\EFI\ALMALI~1\SHIMX64.EFI".into()],
            ..BootLoaders::default()
        };
        assert_eq!(loaders_on(label, mib, flags, &files), expected);
    }
    let found = loaders_on(
        "gpt",
        16,
        "",
        &["EFI/BOOT/BOOTX64.EFI", "EFI/arch/grubx64.efi"],
    );
    assert!(found.has_efi_fallback && found.of_efi_vendors == [r"\EFI\ARCH\GRUBX64.EFI"]);
}
