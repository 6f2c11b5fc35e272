//! Neither a guest nor an image can reach a file that the user has not given it.

use super::*;

#[test]
fn an_image_opens_files_outside_its_folder_only_if_they_are_allowed() {
    let folder = Folder::with(
        "mkdir vm vm/below other; cp data.raw other; cp data.raw vm/below
         qemu-img convert -O vmdk data.raw other/base.vmdk
         qemu-img convert -O vmdk -o subformat=twoGbMaxExtentSparse data.raw other/split.vmdk
         qemu-img convert -O vmdk -o subformat=monolithicFlat data.raw other/flat.vmdk
         cd vm; ln -s ../other/data.raw link.raw; ln -s ../other folder
         overlay() { qemu-img create -f ${1#*.} -b $2 -F $3 $1; }
         overlay inside.qcow2 below/data.raw raw
         overlay dots.qcow2 ../other/data.raw raw
         overlay absolute.qcow2 $PWD/../other/data.raw raw
         overlay link.qcow2 link.raw raw
         overlay folder.qcow2 folder/data.raw raw
         overlay deep.qcow2 dots.qcow2 qcow2
         overlay parent.vmdk ../other/base.vmdk vmdk
         sed 's,split-s,../other/&,' ../other/split.vmdk > extent.vmdk
         sed 's,flat-flat,../other/&,' ../other/flat.vmdk > flat.vmdk
         overlay over.vmdk flat.vmdk vmdk
         overlay over.qcow2 flat.vmdk vmdk",
    );
    let data = fs::read(folder.path("data.raw")).unwrap();
    for name in ["vm/inside.qcow2", "vm/flat.vmdk"] {
        assert!(contents(&folder.open(name)) == data, "{name}");
    }
    let allowed = Allowed::new(&[folder.path("other")]).unwrap();
    for name in "dots.qcow2 absolute.qcow2 link.qcow2 folder.qcow2 deep.qcow2 parent.vmdk extent.vmdk over.vmdk over.qcow2".split(' ') {
        let name = format!("vm/{name}");
        folder.assert_refused(&name, "add `--allow ");
        let disk = Disk::open(&folder.path(&name), Access::Write, &allowed).unwrap();
        assert!(contents(&disk) == data, "{name}");
    }
    folder.run("rm vm/below/data.raw");
    folder.assert_refused("vm/inside.qcow2", "below/data.raw: No such file");
}

#[test]
fn a_header_that_a_guest_wrote_into_a_raw_disk_is_never_believed() {
    let folder = Folder::with(
        "qemu-img create -f qcow2 -b data.raw -F raw forged.qcow2
         qemu-img create -f vmdk forged.vmdk 1M",
    );
    for (forged, names) in [
        ("forged.qcow2", ["x.img", "x", "x.vmdk", "x-flat.vmdk"]),
        (
            "forged.vmdk",
            ["x.img", "x.qcow2", "x-f001.vmdk", "X-FLAT.VMDK"],
        ),
    ] {
        let header = folder.peek::<{ 64 << 10 }>(forged, 0);
        for name in names {
            folder.run(&format!("cp data.raw {name}"));
            folder.open(name).write_at(&header, 0).unwrap();
            folder.assert_refused(name, "its name does not say so");

            // Where another file says that it is raw, the guest gets its disk back.
            folder.run(&format!(
                "echo 'RW 4096 FLAT \"{name}\" 0' > on.vmdk
                 qemu-img create -f qcow2 -b {name} -F raw on.qcow2"
            ));
            for on in ["on.vmdk", "on.qcow2"] {
                assert!(
                    contents(&folder.open(on)).starts_with(&header),
                    "{on} {name}"
                );
            }
        }

        // With this name it would be believed, so it cannot be written.
        let name = forged.replace("forged", "raw");
        folder.run(&format!(
            "cp data.raw {name}; ln -sf {name} link; echo 'RW 4096 FLAT \"{name}\" 0' > on.vmdk"
        ));
        for way in [&name, "link", "on.vmdk"] {
            let disk = folder.open(way);
            let refusal = disk.write_at(&header, 0).unwrap_err().to_string();
            assert!(refusal.contains("ends in .raw"), "{refusal}");
            disk.write_at(&header, 512).unwrap();
            disk.write_at(&[1; 512], 0).unwrap();
        }
    }
}

#[test]
fn the_remedy_for_a_cloud_image_named_img_works() {
    let folder = Folder::with("qemu-img convert -c -O qcow2 data.raw \"it's noble.img\"");
    let message = refusal(&folder.path("it's noble.img"));
    folder.run(message.split('`').nth(1).unwrap());
    let disk = folder.open("it's noble.qcow2");
    assert!(contents(&disk) == fs::read(folder.path("data.raw")).unwrap());
}

#[test]
fn a_backing_files_format_is_not_guessed() {
    let folder = Folder::with("qemu-img create -f qcow2 -b data.raw -F raw a.qcow2");
    let header = folder.peek::<512>("a.qcow2", 0);
    let extension = memchr::memmem::find(&header, b"\xe2\x79\x2a\xca").unwrap();
    folder.patch("a.qcow2", extension as u64, b"none");
    folder.assert_refused("a.qcow2", "qemu-img rebase -u -b BACKING -F FORMAT IMAGE");
    folder.run("qemu-img rebase -u -b data.raw -F raw a.qcow2");
    assert_eq!(contents(&folder.open("a.qcow2")).len(), SIZE);
}
