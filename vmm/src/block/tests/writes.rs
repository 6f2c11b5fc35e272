//! What is written stays written, in an image that QEMU finds sound.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use super::*;
use crate::base::sandbox::{Policy, confined};

/// Makes the test that is run again with it the writer to be killed: `FIRST_WRITE PATH`.
const VICTIM: &str = "PMCVM_TEST_WRITER";
const WRITES_PER_FLUSH: u64 = 4;

fn check_against_twins(seeds: Range<u64>, writes: usize) {
    for (name, recipe) in WRITABLE {
        let folder = Folder::with(recipe);
        let mut twin = folder.as_qemu_reads(name);
        for seed in seeds.clone() {
            let disk = folder.open(name);
            assert!(contents(&disk) == twin, "{name}");
            confined(Policy::NoFiles, || {
                scribble(&disk, &mut twin, seed, writes);
                disk.flush().unwrap();
            });
            // A VM's disks are never dropped, so the flush must have been enough.
            disk.release_locks();
            fs::write(folder.path("twin.raw"), &twin).unwrap();
            folder.run(&format!("qemu-img compare {name} twin.raw"));
            if !name.ends_with(".raw") {
                folder.run(&format!("qemu-img check {name}"));
            }
        }
    }
}

#[test]
fn random_writes_under_seccomp_agree_with_a_raw_twin() {
    check_against_twins(0..2, 60);
}

#[test]
#[ignore = "slow: makes 120,000 writes"]
fn many_random_writes_agree_with_a_raw_twin() {
    check_against_twins(2..22, 500);
}

#[test]
fn a_disk_with_more_tables_than_its_cache_holds_keeps_its_writes() {
    for (name, options) in [
        ("a.qcow2", "qcow2 -o cluster_size=4k"),
        ("a.vmdk", "vmdk -o subformat=twoGbMaxExtentSparse"),
    ] {
        let folder = Folder::with(&format!("qemu-img create -f {options} {name} 48G"));
        let disk = folder.open(name);
        // Places 32 GiB apart have the same slot in the cache of grain tables.
        let near = (0..70).map(|step| step * (100 << 20) + (2 << 30) - 512);
        let places = Vec::from_iter((1..).zip(near.flat_map(|at| [at, at + (32 << 30)])));
        for &(mark, at) in &places {
            disk.write_at(&[mark; 1024], at).unwrap();
        }
        let mut reads = String::new();
        for &(mark, at) in &places {
            let mut found = [0; 1024];
            disk.read_at(&mut found, at).unwrap();
            assert_eq!(found, [mark; 1024], "{name}");
            reads += &format!(" -c 'read -P {mark} {at} 1k'");
        }
        drop(disk);
        folder.run(&format!("qemu-img check {name}; qemu-io -r {reads} {name}"));
    }
}

#[test]
fn a_qcow2_image_is_sound_between_flushes_while_its_tables_grow() {
    let folder =
        Folder::with("qemu-img create -f qcow2 -o cluster_size=512,refcount_bits=64 a.qcow2 3M");
    let refcount_table = || folder.peek::<8>("a.qcow2", 48);
    let (disk, first_table) = (folder.open("a.qcow2"), refcount_table());
    disk.release_locks();
    for number in 0..24 {
        disk.write_at(&[1; 100 << 10], number * (128 << 10))
            .unwrap();
        folder.assert_sound("a.qcow2");
    }
    assert_ne!(refcount_table(), first_table);
}

#[test]
fn an_ephemeral_disk_of_any_format_changes_no_file() {
    for (name, recipe) in WRITABLE {
        let folder = Folder::with(recipe);
        let (mut twin, before) = (folder.as_qemu_reads(name), folder.files());
        let disks = [(); 2].map(|()| ephemeral(&folder.path(name)));
        let first_release = ["flat.vmdk", "copy.raw"].contains(&name);
        assert_eq!(disks[0].is_raw_or_flat(), first_release, "{name}");
        assert!(contents(&disks[1]) == twin, "{name}");
        scribble(&disks[0], &mut twin, 0, 20);
        drop(disks);
        assert!(folder.files() == before, "{name}");
    }
}

/// Write number `number` fills its sectors with that number.
fn numbered_write(number: u64, size: usize) -> (Range<usize>, Vec<u8>) {
    let range = random_range(&mut Rng::with_seed(number), size);
    let data = number.to_le_bytes().repeat(range.len() / 8);
    (range, data)
}

fn write_until_killed(order: &str) -> ! {
    let (first, path) = order.split_once(' ').unwrap();
    let (disk, mut number) = (open(path.as_ref()).unwrap(), first.parse().unwrap());
    loop {
        println!("\nflushed before {number}");
        for _ in 0..WRITES_PER_FLUSH {
            let (range, data) = numbered_write(number, disk.size().try_into().unwrap());
            disk.write_at(&data, range.start as u64).unwrap();
            number += 1;
        }
        disk.flush().unwrap();
    }
}

/// Returns the number of the first write that is not known to have been flushed.
fn kill_a_writer(path: &Path, first: u64, random: &mut Rng) -> u64 {
    let this_test = std::thread::current().name().unwrap().to_owned();
    let mut writer = Command::new(std::env::current_exe().unwrap())
        .args([&this_test, "--exact", "--include-ignored", "--nocapture"])
        .env(VICTIM, format!("{first} {}", path.display()))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(writer.stdout.take().unwrap()).lines();
    let mut flushed =
        lines.filter_map(|line| line.ok()?.strip_prefix("flushed before ")?.parse().ok());
    let seen: Option<u64> = flushed.nth(random.usize(..3));
    std::thread::sleep(Duration::from_micros(random.u64(..4000)));
    writer.kill().unwrap();
    assert_eq!(writer.wait().unwrap().code(), None, "it ended by itself");
    flushed.last().or(seen).unwrap()
}

fn check_kills(images: usize, kills_per_image: u64) {
    if let Ok(order) = std::env::var(VICTIM) {
        write_until_killed(&order);
    }
    let mut random = Rng::with_seed(1);
    for (name, recipe) in WRITABLE.repeat(images) {
        let folder = Folder::with(recipe);
        let mut twin = folder.as_qemu_reads(name);
        for _ in 0..kills_per_image {
            let first = random.u64(1..1 << 60);
            let unflushed = kill_a_writer(&folder.path(name), first, &mut random);
            if !name.ends_with(".raw") {
                folder.assert_sound(name);
            }
            let found = contents(&folder.open(name));
            for number in first..unflushed + WRITES_PER_FLUSH {
                let (range, data) = numbered_write(number, twin.len());
                for at in range.step_by(512) {
                    if number < unflushed || found[at..][..512] == data[..512] {
                        twin[at..][..512].copy_from_slice(&data[..512]);
                    }
                }
            }
            assert!(found == twin, "{name}: writes {first} to {unflushed}");
        }
        assert!(folder.as_qemu_reads(name) == twin, "{name}");
    }
}

#[test]
fn every_flushed_write_survives_sigkill() {
    check_kills(1, 4);
}

#[test]
#[ignore = "slow: kills 1,200 writers"]
fn every_flushed_write_survives_many_a_sigkill() {
    check_kills(20, 5);
}
