//! Disks that two processes have open: migrations, and shared backing files.

use super::*;
use crate::base::sandbox::{Policy, confined};

fn incoming(folder: &Folder, name: &str) -> Disk {
    let allowed = Allowed::new(&[folder.path("")]).unwrap();
    Disk::open_unlocked(&folder.path(name), false, &|path| allowed.admit(path)).unwrap()
}

#[test]
fn a_disk_goes_to_a_confined_receiver_and_back() {
    for (name, recipe) in WRITABLE {
        let folder = Folder::with(recipe);
        let mut twin = folder.as_qemu_reads(name);
        let disks = [folder.open(name), incoming(&folder, name)];
        confined(Policy::NoFiles, || {
            for (seed, [from, to]) in (0..).zip([[0, 1], [1, 0]]) {
                let (sender, receiver) = (&disks[from], &disks[to]);
                // Each time, the receiver's caches are filled and then made stale.
                contents(receiver);
                scribble(sender, &mut twin, seed, 15);
                sender.flush().unwrap();
                assert!(receiver.is_locked_by_another() && receiver.lock().is_err());
                assert!(
                    receiver.holds(&sender.fingerprint().unwrap().samples),
                    "{name}"
                );
                contents(receiver);
                scribble(sender, &mut twin, seed + 2, 15);
                sender.unlock();
                receiver.lock().unwrap();
                assert!(contents(receiver) == twin, "{name}");
            }
            scribble(&disks[0], &mut twin, 4, 15);
        });
        drop(disks);
        assert!(folder.as_qemu_reads(name) == twin, "{name}");
        if name.ends_with(".qcow2") {
            folder.run(&format!("qemu-img check {name}"));
        }
    }
}

#[test]
fn a_receiver_without_the_lock_writes_nothing() {
    for name in ["plain.qcow2", "sparse.vmdk"] {
        let folder = Folder::with(&[WRITABLE[0].1, WRITABLE[7].1].join("\n"));
        // As its sender leaves it for a moment in each flush.
        folder.patch("sparse.vmdk", 72, &[1]);
        let before = folder.files();
        let receiver = incoming(&folder, name);
        assert!(receiver.holds(&receiver.fingerprint().unwrap().samples));
        assert!(receiver.write_at(&[1; 512], 2 << 20).is_err());
        receiver.flush().unwrap();
        receiver.unlock();
        drop(receiver);
        assert!(folder.files() == before, "{name}");
    }
}

#[test]
fn a_backing_file_has_many_readers_and_no_writer() {
    for format in ["qcow2", "vmdk"] {
        let folder = Folder::with(&format!(
            "qemu-img convert -O {format} data.raw base.{format}
             for x in a b; do qemu-img create -f {format} -F {format} -b base.{format} $x.{format}; done"
        ));
        let [base, a, b] = ["base", "a", "b"].map(|name| format!("{name}.{format}"));
        let overlays = [folder.open(&a), folder.open(&b)];
        folder.assert_refused(&base, "in use");
        assert!(
            !folder
                .attempt(&format!("qemu-io -c 'write 0 1k' {base}"))
                .status
                .success()
        );
        drop(overlays);
        let _writer = folder.open(&base);
        folder.assert_refused(&a, "one of its backing files: it is in use");
    }
}

#[test]
fn a_disk_is_modified_when_its_backing_file_is() {
    let folder = Folder::with(&format!("{}\ntouch -d 2001-01-01 *", WRITABLE[4].1));
    let disk = folder.open("chain.qcow2");
    let before = disk.modified();
    folder.run("touch base.img");
    assert!(disk.modified() > before);
}

#[test]
fn a_disk_for_reading_shares_its_image_and_takes_no_write() {
    let folder = Folder::with(WRITABLE[0].1);
    for name in ["data.raw", "plain.qcow2"] {
        let read = || Disk::open(&folder.path(name), Access::Read, &Allowed::default()).unwrap();
        let disks = [read(), read()];
        assert!(disks[0].is_read_only() && disks[0].write_at(&[1; 512], 0).is_err());
        folder.assert_refused(name, "in use");
    }
}
