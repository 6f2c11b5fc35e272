//! Sparse images that are damaged, too large, or of a kind that we do not serve.

use super::*;

#[test]
fn a_qcow2_image_that_cannot_be_served_is_refused_with_the_cause() {
    let folder = Folder::with("");
    let create = "qemu-img create -f qcow2";
    for (script, cause) in [
        (
            format!(
                "{create} --object secret,id=k,data=k -o encrypt.format=aes,encrypt.key-secret=k a.qcow2 1M"
            ),
            "it is encrypted",
        ),
        (
            format!("{create} -o data_file=d.raw a.qcow2 1M"),
            "external data file",
        ),
        (
            format!("{create} -o compression_type=zstd a.qcow2 1M"),
            "zstd",
        ),
        (
            format!("{create} -o extended_l2=on a.qcow2 1M"),
            "extended L2",
        ),
        (format!("{create} a.qcow2 65T"), "to 64 TiB"),
        (format!("{create} a.qcow2 0"), "has 0 bytes"),
        (
            format!("{create} -o cluster_size=512 a.qcow2 9G"),
            "L1 table has 2359296 bytes",
        ),
        (
            format!("{create} -u -b ./a.qcow2 -F qcow2 a.qcow2 1M"),
            "loops back",
        ),
        (
            format!("{create} -u -b data.raw -F qcow2 a.qcow2 1M"),
            "lacks that signature",
        ),
        (
            format!("{create} -u -b data.raw -F vmdk a.qcow2 1M"),
            "no VMDK descriptor",
        ),
        (
            format!("{create} -u -b data.raw -F vdi a.qcow2 1M"),
            "the format vdi",
        ),
        (
            format!("mkfifo pipe; {create} -u -b pipe -F raw a.qcow2 1M"),
            "neither a file",
        ),
    ] {
        folder.run(&script);
        folder.assert_refused("a.qcow2", cause);
    }
}

#[test]
fn a_chain_has_at_most_64_images() {
    let folder = Folder::with(
        "qemu-img create -f qcow2 -u -b 00.qcow2 -F qcow2 -o cluster_size=1k model 1M
         qemu-img convert -O qcow2 data.raw 00.qcow2",
    );
    let name_at = u64::from_be_bytes(folder.peek("model", 8));
    for number in 1..=64 {
        let name = format!("{number:02}.qcow2");
        fs::copy(folder.path("model"), folder.path(&name)).unwrap();
        folder.patch(&name, name_at, format!("{:02}", number - 1).as_bytes());
    }
    let data = fs::read(folder.path("data.raw")).unwrap();
    assert!(contents(&folder.open("63.qcow2")) == data[..1 << 20]);
    folder.assert_refused("64.qcow2", "more than 64 images");
}

#[test]
fn snapshots_and_bitmaps_in_a_qcow2_image_are_kept_from_writes() {
    for (command, cause) in [
        ("snapshot -c one plain.qcow2", "internal snapshots"),
        ("bitmap --add plain.qcow2 one", "dirty bitmaps"),
    ] {
        let folder = Folder::with(&format!("{}; qemu-img {command}", WRITABLE[0].1));
        folder.assert_refused("plain.qcow2", cause);
        folder.assert_refused("plain.qcow2", "--ephemeral");
        let data = fs::read(folder.path("data.raw")).unwrap();
        assert!(contents(&ephemeral(&folder.path("plain.qcow2"))) == data);
        folder.run("qemu-img create -f qcow2 -F qcow2 -b plain.qcow2 new.qcow2");
        assert!(contents(&folder.open("new.qcow2")) == data);
    }
}

#[test]
fn a_damaged_header_or_table_is_refused_and_left_as_it_is() {
    let folder = Folder::with(&[WRITABLE[0].1, WRITABLE[7].1].join("\n"));
    let (qcow2, vmdk) = ("plain.qcow2", "sparse.vmdk");
    let long = |offset| u64::from_be_bytes(folder.peek(qcow2, offset));
    let (l1_table, refcounts) = (long(40), long(long(48)));
    let directory = u64::from_le_bytes(folder.peek(vmdk, 56)) * 512;
    let table = u64::from(u32::from_le_bytes(folder.peek(vmdk, directory))) * 512;
    let cases: [(_, _, &[u8], _); _] = [
        (qcow2, 7, &[1], "qcow version 1"),
        (qcow2, 23, &[64], "cluster_bits are 64"),
        (qcow2, 26, &[1], "L1 entries cannot map"),
        (qcow2, 36, &[0xff; 4], "too large: its L1 table"),
        (qcow2, 42, &[1], "cut short"),
        (qcow2, 56, &[0xff; 4], "too large: its refcount table"),
        (qcow2, 72, &[0x80], "unknown incompatible feature 63"),
        (qcow2, 79, &[1], "not closed cleanly"),
        (qcow2, 79, &[2], "marked as corrupt"),
        (qcow2, 100, &[0xff], "header has no end"),
        (
            qcow2,
            112,
            b"\x68\x03\xf8\x57\0\0\0\x01",
            "extension 0x6803f857 has 1 bytes",
        ),
        (qcow2, l1_table, &l1_table.to_be_bytes(), "tables overlap"),
        (qcow2, l1_table, &[0x81], "reserved bits"),
        (qcow2, refcounts, &[0; 2], "byte 0 has a refcount of 0"),
        (vmdk, 4, &[4], "version 4"),
        (
            vmdk,
            12,
            &[1, 0],
            "holds 512 bytes, and the descriptor says",
        ),
        (vmdk, 16, &[0xff], "more than 524288 grain tables"),
        (vmdk, 19, &[0xff], "its capacity is"),
        (vmdk, 20, &[0], "grains have 0 bytes"),
        (vmdk, 44, &[0, 0], "have 0 entries"),
        (vmdk, 56, &[0xff; 8], "footer is missing"),
        (vmdk, 64, &[2], "within its descriptor"),
        (vmdk, 75, b"\n", "text mode"),
        (vmdk, directory, &[2, 0], "tables overlap at byte 1024"),
        (vmdk, directory + 3, &[1], "cut short"),
        (vmdk, table, &[30, 0], "overlaps its tables"),
    ];
    for (good, offset, bytes, cause) in cases {
        let name = format!("bad-{good}");
        fs::copy(folder.path(good), folder.path(&name)).unwrap();
        folder.patch(&name, offset, bytes);
        let before = fs::read(folder.path(&name)).unwrap();
        folder.assert_refused(&name, cause);
        assert!(fs::read(folder.path(&name)).unwrap() == before, "{cause}");
    }
}

#[test]
fn an_image_that_was_cut_short_is_refused() {
    let folder = Folder::with("");
    for (name, options) in [
        ("a.qcow2", "qcow2"),
        ("b.qcow2", "qcow2 -c"),
        ("a.vmdk", "vmdk"),
    ] {
        folder.run(&format!("qemu-img convert -O {options} data.raw {name}"));
        let file = File::options().write(true).open(folder.path(name)).unwrap();
        for length in [file.metadata().unwrap().len() - 70_000, 66_000, 600, 4] {
            file.set_len(length).unwrap();
            folder.assert_refused(
                name,
                &format!("cut short or damaged: the file has {length}"),
            );
        }
    }
}

#[test]
fn a_used_qcow2_image_that_lacks_the_data_of_an_earlier_table_is_refused() {
    let folder = Folder::with(
        "qemu-img create -f qcow2 a.qcow2 2G
         qemu-io -c 'write 0 64k' -c 'write 1G 64k' -c 'write 1M 1M' a.qcow2; truncate -s 1M a.qcow2",
    );
    folder.assert_refused("a.qcow2", "cut short or damaged");
}

#[test]
fn a_chain_whose_tables_could_fill_the_memory_is_refused() {
    let folder = Folder::with(
        "new='qemu-img create -f qcow2 -o cluster_size=2M'; $new a.qcow2 64T
         $new -F qcow2 -b a.qcow2 b.qcow2; $new -F qcow2 -b b.qcow2 c.qcow2",
    );
    drop(folder.open("b.qcow2"));
    folder.assert_refused("c.qcow2", "more than 512 MiB of memory");
}

#[test]
fn only_a_stream_may_have_its_header_at_the_end() {
    let folder = Folder::with(&format!(
        "{}; head -c 1024 sparse.vmdk > footer; cat footer >> sparse.vmdk",
        WRITABLE[7].1
    ));
    folder.patch("sparse.vmdk", 56, &[0xff; 8]);
    folder.assert_refused("sparse.vmdk", "is not a stream");
}

#[test]
fn a_damaged_l2_entry_is_an_io_error_and_reaches_no_table() {
    let folder = Folder::with("qemu-img convert -O qcow2 -o cluster_size=4k data.raw a.qcow2");
    let long = |offset| u64::from_be_bytes(folder.peek("a.qcow2", offset));
    let (l1_table, exclusive, compressed) = (long(40), 1 << 63, 1 << 62);
    let entries = [
        exclusive | l1_table,
        exclusive | 1 << 40,
        compressed | l1_table,
    ];
    let entries = entries.map(u64::to_be_bytes).concat();
    folder.patch("a.qcow2", long(l1_table) - exclusive, &entries);
    let (before, disk) = (folder.files(), folder.open("a.qcow2"));
    for (offset, cause) in [(0, "overlaps a table"), (4096, "past the file's end")] {
        let message = disk.write_at(&[1; 512], offset).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let readable = [1, 2, 3].map(|cluster| disk.read_at(&mut [0; 512], cluster * 4096).is_ok());
    assert_eq!(readable, [false, false, true]);
    drop(disk);
    assert!(folder.files() == before);
}
