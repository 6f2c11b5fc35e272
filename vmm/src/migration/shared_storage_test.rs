use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::*;
use crate::block::{Access, Allowed};

/// A sender's disk, and a copy of it that was made with its timestamp.
fn disk_and_copy(folder: &Path) -> Disk {
    let long_ago = SystemTime::now() - Duration::from_secs(60);
    for name in ["disk", "copy"] {
        fs::write(folder.join(name), vec![1; 1 << 20]).unwrap();
        let file = File::open(folder.join(name)).unwrap();
        file.set_modified(long_ago).unwrap();
        // Longer than a tick of the file system's clock.
        std::thread::sleep(Duration::from_millis(20));
    }
    Disk::open(&folder.join("disk"), Access::Write, &Allowed::default()).unwrap()
}

fn incoming(path: &Path, read_only: bool) -> [Arc<Disk>; 1] {
    [
        Disk::open_unlocked(path, read_only, &|path| Ok(path.into()))
            .unwrap()
            .into(),
    ]
}

fn migrates(sender: &Disk, receiver: &[Arc<Disk>], trusted: bool) -> Result<()> {
    let theirs = [sender.fingerprint()?];
    Unproven::at_offer(receiver, &theirs, false, trusted)?.settle(&theirs)
}

#[test]
fn the_same_file_passes_by_its_lock_or_else_by_its_time() {
    let folder = tempfile::tempdir().unwrap();
    let (sender, same) = (disk_and_copy(folder.path()), folder.path().join("disk"));
    let receiver = incoming(&same, false);
    Unproven::at_offer(&receiver, &[], false, false).unwrap();
    migrates(&sender, &receiver, false).unwrap();

    // As on storage whose locks stay on each host, with a guest that writes during the migration.
    sender.unlock();
    let offered = [sender.fingerprint().unwrap()];
    sender.write_at(&[2; 512], 5120).unwrap();
    let unproven = Unproven::at_offer(&receiver, &offered, false, false).unwrap();
    unproven.settle(&[sender.fingerprint().unwrap()]).unwrap();
}

#[test]
fn a_copy_is_refused_whatever_its_time_and_the_senders_release() {
    let folder = tempfile::tempdir().unwrap();
    let (sender, copy) = (disk_and_copy(folder.path()), folder.path().join("copy"));
    let receiver = incoming(&copy, false);
    let offered = [sender.fingerprint().unwrap()];
    assert!(Unproven::at_offer(&receiver, &[], false, false).is_err());
    assert!(Unproven::at_offer(&receiver, &offered, true, false).is_err());
    assert!(migrates(&sender, &receiver, false).is_err());
    migrates(&sender, &receiver, true).unwrap();

    // Between the spread samples.
    sender.write_at(&[2; 512], 5120).unwrap();
    let refusal = migrates(&sender, &receiver, true).unwrap_err().to_string();
    assert!(refusal.contains("holds other data"), "{refusal}");
    let offered = [sender.fingerprint().unwrap()];
    assert!(Unproven::at_offer(&receiver, &offered, true, true).is_err());
}

#[test]
fn a_true_copy_will_do_for_a_read_only_disk() {
    let folder = tempfile::tempdir().unwrap();
    let (sender, copy) = (disk_and_copy(folder.path()), folder.path().join("copy"));
    migrates(&sender, &incoming(&copy, true), false).unwrap();
    File::open(&copy)
        .unwrap()
        .set_modified(SystemTime::now())
        .unwrap();
    assert!(migrates(&sender, &incoming(&copy, true), false).is_err());
}

#[test]
fn another_vms_lock_on_a_copy_proves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (sender, copy) = (disk_and_copy(folder.path()), folder.path().join("copy"));
    let (other_vm, theirs) = (
        Disk::open(&copy, Access::Write, &Allowed::default()).unwrap(),
        [sender.fingerprint().unwrap()],
    );
    let unproven = Unproven::at_offer(&incoming(&copy, false), &theirs, false, false).unwrap();
    other_vm.unlock();
    assert!(unproven.settle(&theirs).is_err());
}
