//! Raw images and flat VMDKs.

use std::fs;

use tempfile::TempDir;

use super::*;

const TWO_FILES: &str = r#"# Disk DescriptorFile
CID=fffffffe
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

/// The first byte of each sector.
fn sectors(disk: &Disk) -> Vec<u8> {
    let mut content = vec![0; disk.size().try_into().unwrap()];
    disk.read_at(&mut content, 0).unwrap();
    content.into_iter().step_by(512).collect()
}

#[test]
fn extents_are_joined_in_order() {
    let images = Images::new();
    let disk = open(&images.descriptor(TWO_FILES)).unwrap();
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
        plain.replace('\n', "\r").into_bytes(),
        plain.replace("ffffffff", "\"0xFFFFFFFF\"").into_bytes(),
        plain
            .replace(" 0\n", " 0 partitionUUID @a1b2\nRW 0 FLAT \"none\" 0\n")
            .into_bytes(),
        plain.replace("FLAT", "VMFSRAW").into_bytes(),
        plain.replace("\"é", "\".\\é").into_bytes(),
        utf16,
    ] {
        let disk = open(&images.add("DISK.VMDK", content)).unwrap();
        assert_eq!(sectors(&disk), b"bcda");
    }
}

#[test]
fn a_bad_descriptor_is_refused_with_the_cause() {
    let images = Images::new();
    for (from, to, cause) in [
        ("RW 2 FLAT", "RW 2 SPARSE", "line 8 is `RW 2 SPARSE"),
        (
            "RW 1 FLAT \"é",
            "RW 1 SPARSE \"é",
            "lacks the signature KDMV",
        ),
        ("RW 2 FLAT", "RW 2 VMFSSPARSE", "qemu-img convert -O raw"),
        ("ffffffff", "1234abcd", "a snapshot of another VMDK"),
        (
            "RW 2",
            "RW 3",
            "has 1536 bytes, but the descriptor needs 2048",
        ),
        ("RW 2", "RW 99999999999999999", "line 8 is `RW 9"),
        ("RW 2", "RW two", "line 8 is `RW two"),
        ("RW 2", "WR 2", "line 8 is neither"),
        ("RW 2", "RW=2", "line 8 is neither"),
        ("RW 1 FLAT \"é", "WR 1 FLAT \"=é", "line 9 is neither"),
        ("RW 2 FLAT", "RW 2 FALT", "line 8 is `RW 2 FALT"),
        ("vmdk\" 1", "vmdk\" 0 1", "line 8 is `RW 2"),
        ("ffffffff", "fffffff", "correct that to parentCID=ffffffff"),
        (
            "RW 2 FLAT",
            "RW 1 ZERO\nRW 2 SESPARSE",
            "qemu-img leaves out",
        ),
        ("windows-1252", "UTF-8", "line 9 is not valid UTF-8"),
        ("ddb.adapterType", "changeTrackPath", "incremental backups"),
        ("ddb.adapterType", "encryptionKeys", "it is encrypted"),
        (
            "adapterType = \"lsilogic",
            "logicalSectorSize = \"4096",
            "is 4096",
        ),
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
        ("a-flat.vmdk", padded(b"KDMV"), "a-flat.vmdk' '"),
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
    let disk = open(&images.add("disk-flat.vmdk", content)).unwrap();
    assert_eq!((disk.size(), sectors(&disk)[0]), (1 << 20, b'c'));
}

#[test]
fn a_disk_has_one_writer_or_many_readers() {
    let images = Images::new();
    let raw = images.add("data", [0; 512]);
    let writer = images.add("w.vmdk", "RW 1 VMFS \"data\"");
    let reader = images.add("r.vmdk", "RDONLY 1 VMFS \"data\"");

    let held = open(&writer).unwrap();
    for path in [&raw, &writer, &reader] {
        assert!(refusal(path).contains("in use"));
    }
    drop(held);
    let _readers = [&reader, &reader].map(|path| open(path).unwrap());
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

#[test]
fn extents_without_a_file_keep_their_place_and_lose_no_write() {
    let images = Images::new();
    let text = "RW 1 FLAT \"first part.vmdk\" 1\nRW 2 ZERO\nRW 1 FLAT \"a \"b\".vmdk\" 0\n";
    images.add("a \"b\".vmdk", [b'q'; 512]);
    let disk = open(&images.descriptor(text)).unwrap();
    assert_eq!(sectors(&disk), b"b\0\0q");
    disk.write_at(&[0; 512], 512).unwrap();
    assert!(disk.write_at(&[1; 512], 512).is_err() && disk.has_lost_a_write());
    drop(disk);

    let disk = open(&images.descriptor(&text.replace("RW 2", "NOACCESS 2"))).unwrap();
    let readable = [0, 1, 3].map(|sector| disk.read_at(&mut [0; 512], sector * 512).is_ok());
    assert_eq!(readable, [true, false, true]);
}

#[test]
fn the_first_write_changes_the_content_ids_and_nothing_else() {
    let images = Images::new();
    let text = format!(
        "{TWO_FILES}ddb.longContentID = \"{}fffffffe\"\n",
        "5".repeat(24)
    );
    let utf16 = format!("\u{feff}{text}");
    let short = text.replacen("fffffffe", "1", 1).replace('\n', "\r") + "\0\0";
    for content in [
        encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
        encoding_rs::WINDOWS_1252.encode(&short).0.into_owned(),
        utf16.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        let path = images.add("disk.vmdk", &content);
        let lines = |bytes: &[u8]| {
            let text = encoding_rs::WINDOWS_1252.decode(bytes).0;
            Vec::from_iter(text.split(['\r', '\n']).map(String::from))
        };
        let disk = open(&path).unwrap();
        sectors(&disk);
        assert_eq!(fs::read(&path).unwrap(), content);

        disk.write_at(&[0; 512], 0).unwrap();
        let written = fs::read(&path).unwrap();
        let (old, mut changed) = (lines(&content), lines(&written));
        assert_eq!(old.len(), changed.len());
        changed.retain(|line| !old.contains(line));
        let [id, long_id] = &changed[..] else {
            panic!("{changed:?}");
        };
        let id = id.strip_prefix("CID=").unwrap();
        assert!(
            id.len() == 8 && long_id.ends_with(&format!("{id}\"")),
            "{changed:?}"
        );
        disk.write_at(&[0; 512], 0).unwrap();
        assert_eq!(fs::read(&path).unwrap(), written);
    }
}

#[test]
fn ephemeral_disks_share_an_image_and_each_reads_its_own_writes() {
    let images = Images::new();
    let mut random = fastrand::Rng::with_seed(1);
    let image = Vec::from_iter((0..64 * 512).map(|_| random.u8(..)));
    let data = images.add("data", &image);
    let text = "CID=12345678\nchangeTrackPath=\"ctk\"\nRDONLY 64 FLAT \"data\" 0\nRW 8 ZERO\n";
    let path = images.descriptor(text);
    let disks =
        [(); 2].map(|()| Disk::open(&path, Access::Ephemeral, &Allowed::default()).unwrap());
    let mut expected = [(); 2].map(|()| [&image[..], &[0; 8 * 512]].concat());
    for _ in 0..200 {
        let (which, start) = (random.usize(..2), random.usize(..72));
        let range = start * 512..random.usize(start..(start + 9).min(73)) * 512;
        let (at, piece) = (range.start as u64, &mut expected[which][range]);
        if random.u8(..4) == 0 {
            random.fill(piece);
            disks[which].write_at(piece, at).unwrap();
        }
        let mut found = vec![1; piece.len()];
        disks[which].read_at(&mut found, at).unwrap();
        assert!(found == piece);
    }
    assert!(!disks[0].is_read_only() && refusal(&data).contains("in use"));
    assert!(fs::read(data).unwrap() == image && fs::read(path).unwrap() == text.as_bytes());
}

#[test]
fn a_disk_that_vmware_has_open_is_not_written() {
    let images = Images::new();
    let path = images.descriptor(TWO_FILES);
    fs::create_dir(path.with_extension("vmdk.lck")).unwrap();
    drop(open(&path).unwrap());
    images.add("disk.vmdk.lck/M12345.lck", "");
    assert!(refusal(&path).contains("in use by VMware"));
}
