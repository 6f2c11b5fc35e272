use std::fs;
use std::os::unix::fs::symlink;

use super::*;

#[test]
fn only_files_that_really_lie_under_an_allowed_folder_are_opened() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for folder in ["disks", "disks-private"] {
        fs::create_dir(path(folder)).unwrap();
        fs::write(path(folder).join("a.raw"), [1; 512]).unwrap();
    }
    symlink(path("disks-private/a.raw"), path("disks/link.raw")).unwrap();
    for (name, extent) in [("in", "a.raw"), ("out", "../disks-private/a.raw")] {
        let descriptor = format!("createType=\"monolithicFlat\"\nRW 1 FLAT \"{extent}\" 0\n");
        fs::write(path(&format!("disks/{name}.vmdk")), descriptor).unwrap();
    }
    let allowed = Allowed::new(&[path("disks")]).unwrap();
    let open = |name: &str, bytes| {
        let entry = DiskEntry {
            path: path(name),
            bytes,
            read_only: false,
            write_through: false,
        };
        (entry.open(&allowed).map(drop)).map_err(|error| format!("{error:#}"))
    };

    assert_eq!(open("disks/a.raw", 512), Ok(()));
    assert_eq!(open("disks/in.vmdk", 512), Ok(()));
    for name in [
        "disks-private/a.raw",
        "disks-private/none.raw",
        "disks/../disks-private/a.raw",
        "disks/link.raw",
        "disks/out.vmdk",
    ] {
        assert!(open(name, 512).unwrap_err().contains("--allow"), "{name}");
    }
    let resized = open("disks/a.raw", 1024).unwrap_err();
    assert!(resized.contains("512 bytes, writable here"), "{resized}");
}
