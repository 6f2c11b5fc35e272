//! What VMware expects of a sparse VMDK, and qemu-img neither writes nor checks.

use super::*;

const RGD_OFFSET: u64 = 48;
const GD_OFFSET: u64 = 56;
const UNCLEAN_SHUTDOWN: u64 = 72;
const SNAPSHOT: &str = "qemu-img convert -O vmdk data.raw 'base #1.vmdk'
    qemu-img create -f vmdk -b 'base #1.vmdk' -F vmdk -o subformat=twoGbMaxExtentSparse child.vmdk";

/// The offsets in `sparse.vmdk` of a directory and of its first table.
fn first_table(folder: &Folder, field: u64) -> (u64, u64) {
    let directory = u64::from_le_bytes(folder.peek("sparse.vmdk", field)) * 512;
    let sector = u32::from_le_bytes(folder.peek("sparse.vmdk", directory));
    (directory, u64::from(sector) * 512)
}

fn assert_clean_and_redundant(folder: &Folder) {
    let [primary, copy] = [GD_OFFSET, RGD_OFFSET].map(|field| first_table(folder, field).1);
    let table = |offset| folder.peek::<2048>("sparse.vmdk", offset);
    assert!(primary != copy && table(primary) == table(copy) && table(copy) != [0; 2048]);
    assert_eq!(folder.peek("sparse.vmdk", UNCLEAN_SHUTDOWN), [0]);
}

#[test]
fn both_copies_of_a_grain_table_are_written_and_made_if_they_are_missing() {
    for is_missing in [false, true] {
        let folder = Folder::with(&format!("qemu-img create -f vmdk sparse.vmdk {SIZE}"));
        for field in [GD_OFFSET, RGD_OFFSET].into_iter().filter(|_| is_missing) {
            folder.patch("sparse.vmdk", first_table(&folder, field).0, &[0; 4]);
        }
        let mut twin = vec![0; SIZE];
        scribble(&folder.open("sparse.vmdk"), &mut twin, 0, 20);
        assert_clean_and_redundant(&folder);
        assert!(folder.as_qemu_reads("sparse.vmdk") == twin);
    }
}

#[test]
fn an_unclean_shutdown_is_repaired_by_the_next_writer() {
    let folder = Folder::with(WRITABLE[7].1);
    folder.patch("sparse.vmdk", UNCLEAN_SHUTDOWN, &[1]);
    folder.patch("sparse.vmdk", first_table(&folder, RGD_OFFSET).1, &[0; 8]);
    let data = fs::read(folder.path("data.raw")).unwrap();
    assert!(contents(&ephemeral(&folder.path("sparse.vmdk"))) == data);
    assert_eq!(folder.peek("sparse.vmdk", UNCLEAN_SHUTDOWN), [1]);
    assert!(contents(&folder.open("sparse.vmdk")) == data);
    assert_clean_and_redundant(&folder);
}

#[test]
fn a_snapshot_notices_a_write_to_its_parent() {
    let folder = Folder::with(SNAPSHOT);
    contents(&folder.open("base #1.vmdk"));
    folder.open("child.vmdk").write_at(&[1; 512], 0).unwrap();
    folder.open("base #1.vmdk").write_at(&[1; 512], 0).unwrap();
    folder.assert_refused("child.vmdk", "has changed since the snapshot");
    folder.run("qemu-img check 'base #1.vmdk'");
}

#[test]
fn a_parent_is_found_after_its_vm_has_moved() {
    let folder = Folder::with(SNAPSHOT);
    let data = fs::read(folder.path("data.raw")).unwrap();
    let text = fs::read_to_string(folder.path("child.vmdk")).unwrap();
    let hint =
        |to: &str| fs::write(folder.path("child.vmdk"), text.replace("base #1", to)).unwrap();
    let absolute = folder.path("base #1").display().to_string();
    for place in [
        r"C:\Users\A User\Virtual Machines\base #1",
        r"\\server\vms\base #1",
        r".\base #1",
        r"..\old\base #1",
        "/vmfs/volumes/datastore1/vm/base #1",
        &absolute,
    ] {
        hint(place);
        assert!(contents(&folder.open("child.vmdk")) == data, "{place}");
    }
    hint(r"C:\VMs\gone");
    folder.assert_refused("child.vmdk", "/gone.vmdk: No such file");
}

#[test]
fn a_split_vmdk_whose_files_do_not_fit_together_is_refused() {
    let folder = Folder::with(SNAPSHOT);
    folder.assert_refused("child-s001.vmdk", "one extent of a split VMDK");
    for (edit, cause) in [
        ("/^RW/p", "twice"),
        (
            "s/^parentCID=.*/parentCID=ffffffff/",
            "names the parent base #1.vmdk",
        ),
        ("/^parentFileNameHint/d", "names no parent"),
        ("s/base #1/bad/", "loops back"),
        ("s/base #1/child-s001/", "one extent of a split VMDK"),
        ("s/-s001/-s002/", "child-s002.vmdk: No such file"),
    ] {
        folder.run(&format!("sed '{edit}' child.vmdk > bad.vmdk"));
        folder.assert_refused("bad.vmdk", cause);
    }
}

#[test]
fn a_stream_optimized_vmdk_is_read_with_or_without_a_footer() {
    let folder =
        Folder::with("qemu-img convert -O vmdk -o subformat=streamOptimized data.raw a.vmdk");
    let mut stream = fs::read(folder.path("a.vmdk")).unwrap();
    let (footer, mut marker) = (stream[..512].to_vec(), [0; 512]);
    (marker[0], marker[12]) = (1, 3);
    stream[56..64].fill(0xff);
    stream.resize(stream.len().next_multiple_of(512), 0);
    fs::write(
        folder.path("b.vmdk"),
        [&stream[..], &marker, &footer, &[0; 512]].concat(),
    )
    .unwrap();
    for name in ["a.vmdk", "b.vmdk"] {
        let (mut twin, disk) = (folder.as_qemu_reads(name), folder.open(name));
        assert!(disk.is_read_only() && contents(&disk) == twin, "{name}");
        scribble(&ephemeral(&folder.path(name)), &mut twin, 0, 20);
    }
    let first_grain = u64::from_le_bytes(folder.peek("a.vmdk", 64)) * 512;
    folder.patch("a.vmdk", first_grain + 100, &[0; 8]);
    let failure = folder.open("a.vmdk").read_at(&mut [0; 512], 0).unwrap_err();
    assert!(
        failure.to_string().contains("does not decompress"),
        "{failure}"
    );
}
