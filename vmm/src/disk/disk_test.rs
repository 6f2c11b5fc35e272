use std::fs;

use tempfile::TempDir;

use super::*;

const TWO_FILES: &str = r#"# Disk DescriptorFile
version=1
encoding="windows-1252"
parentCID=ffffffff
createType="twoGbMaxExtentFlat"

# Extent description
RW 2 FLAT "first part.vmdk" 1
RW 1 FLAT "é.vmdk" 0
RW 1 FLAT "first part.vmdk" 0

ddb.adapterType = "lsilogic"
"#;

struct Images(TempDir);

impl Images {
    fn new() -> Self {
        let images = Self(tempfile::tempdir().unwrap());
        images.add(
            "first part.vmdk",
            [[b'a'; 512], [b'b'; 512], [b'c'; 512]].concat(),
        );
        images.add("é.vmdk", [b'd'; 512]);
        images
    }

    fn add(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    fn descriptor(&self, text: &str) -> PathBuf {
        self.add("disk.vmdk", encoding_rs::WINDOWS_1252.encode(text).0)
    }
}

fn refusal(path: &Path) -> String {
    format!("{:#}", Disk::open(path).err().expect("a refusal"))
}

/// The first byte of each sector.
fn sectors(disk: &Disk) -> Vec<u8> {
    let mut content = vec![0; disk.size().try_into().unwrap()];
    disk.read_at(&mut content, 0).unwrap();
    content.into_iter().step_by(512).collect()
}

#[test]
fn extents_are_joined_in_order() {
    let images = Images::new();
    let disk = Disk::open(&images.descriptor(TWO_FILES)).unwrap();
    assert_eq!(sectors(&disk), b"bcda");
    disk.write_at(&[b'x'; 1024], 512).unwrap();
    disk.flush().unwrap();
    assert_eq!(sectors(&disk), b"bxxa");
    assert_eq!(
        fs::read(images.0.path().join("é.vmdk")).unwrap(),
        [b'x'; 512]
    );
    assert!(disk.write_at(&[0; 512], 2048).is_err());
}

#[test]
fn a_descriptor_may_be_saved_in_other_ways() {
    let images = Images::new();
    let utf16 = format!("\u{feff}{TWO_FILES}");
    let utf16 = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let plain = TWO_FILES.replace("windows-1252", "UTF-8");
    for content in [
        plain.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{plain}\0\0\0").into_bytes(),
        plain.to_lowercase().replace("rw ", "  rw\t ").into_bytes(),
        plain.replace(" 0\n", " # no offset\n").into_bytes(),
        utf16,
    ] {
        let disk = Disk::open(&images.add("DISK.VMDK", content)).unwrap();
        assert_eq!(sectors(&disk), b"bcda");
    }
}

#[test]
fn a_bad_descriptor_is_refused_with_the_cause() {
    let images = Images::new();
    for (from, to, cause) in [
        ("RW 2 FLAT", "RW 2 SPARSE", "qemu-img convert -O raw"),
        ("ffffffff", "1234abcd", "a snapshot of another VMDK"),
        (
            "RW 2",
            "RW 3",
            "has 1536 bytes, but the descriptor needs 2048",
        ),
        ("RW 2", "RW 99999999999999999", "line 8 is `RW 9"),
        ("RW 2", "RW two", "line 8 is `RW two"),
        ("RW 2", "WR 2", "line 8 is neither"),
        ("é", "gone", "gone.vmdk: No such file"),
        ("\nRW", "\n#RW", "lists no extent"),
    ] {
        let message = refusal(&images.descriptor(&TWO_FILES.replace(from, to)));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn other_files_are_refused_with_the_remedy() {
    let images = Images::new();
    let padded = |start: &[u8]| [start, &vec![0; (1 << 20) - start.len()]].concat();
    for (name, content, remedy) in [
        ("a.img", padded(b"QFI\xfb"), "qcow2 image"),
        ("a.vmdk", padded(b"KDMV"), "a.vmdk' '"),
        ("a.raw", padded(b"vhdxfile"), "a.converted.raw"),
        ("a.img", padded(b"\xfd7zXZ\0"), "xz -d"),
        ("a.img", vec![0; 1000], "truncate"),
        ("a.img", vec![], "has 0 bytes"),
        ("a.txt", TWO_FILES.into(), "ends in .vmdk"),
    ] {
        let message = refusal(&images.add(name, content));
        assert!(message.contains(remedy), "{message}");
    }
    assert!(refusal(images.0.path()).contains("neither a file nor a block device"));
}

#[test]
fn a_guest_cannot_turn_its_raw_disk_into_a_descriptor() {
    let images = Images::new();
    let mut content = b"createType=\"vmfs\"\nRW 1 FLAT \"first part.vmdk\" 0\n".to_vec();
    content.resize(1 << 20, 0);
    let disk = Disk::open(&images.add("disk-flat.vmdk", content)).unwrap();
    assert_eq!((disk.size(), sectors(&disk)[0]), (1 << 20, b'c'));
}

#[test]
fn a_disk_has_one_writer_or_many_readers() {
    let images = Images::new();
    let raw = images.add("data", [0; 512]);
    let writer = images.add("w.vmdk", "RW 1 VMFS \"data\"");
    let reader = images.add("r.vmdk", "RDONLY 1 VMFS \"data\"");

    let held = Disk::open(&writer).unwrap();
    for path in [&raw, &writer, &reader] {
        assert!(refusal(path).contains("in use"));
    }
    drop(held);
    let _readers = [&reader, &reader].map(|path| Disk::open(path).unwrap());
    assert!(refusal(&raw).contains("in use"));
}

#[test]
fn a_name_that_becomes_a_link_after_it_was_admitted_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [inside, outside] = ["inside", "outside"].map(|name| folder.path().join(name));
    for path in [&inside, &outside] {
        std::fs::write(path, [0; 512]).unwrap();
    }
    let admit_and_swap = |path: &Path| {
        let real = path.canonicalize()?;
        anyhow::ensure!(real.ends_with("inside"), "not allowed");
        std::fs::remove_file(&inside)?;
        std::os::unix::fs::symlink(&outside, &inside)?;
        Ok(real)
    };
    let refusal = Disk::open_unlocked(&inside, false, &admit_and_swap)
        .err()
        .unwrap();
    assert!(format!("{refusal:#}").contains("changed as it was opened"));
}
