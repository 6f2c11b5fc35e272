use std::fs;

use tempfile::NamedTempFile;
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion};

use super::super::test_driver::{Buffer::*, Driver, NEEDS_RESET, STATUS, VERSION_1, eventually};
use super::Block;
use crate::block::{Access, Allowed, Disk};

const SECTORS: u32 = 2048;
const FLUSH_FEATURE: u64 = 1 << 9;
const READ: u64 = 0;
const WRITE: u64 = 1;
const OK: u8 = 0;
const IO_ERROR: u8 = 1;

fn header(kind: u64, sector: u64) -> Vec<u8> {
    [kind, sector].map(u64::to_le_bytes).concat()
}

fn start(disk: &std::path::Path) -> Driver {
    let mut driver = Driver::new(Block::new(
        Disk::open(disk, Access::Write, &Allowed::default()).unwrap(),
        1,
    ));
    assert!(driver.start(VERSION_1 | FLUSH_FEATURE));
    driver
}

fn blank() -> (Driver, NamedTempFile) {
    let image = NamedTempFile::new().unwrap();
    image.as_file().set_len(u64::from(SECTORS) * 512).unwrap();
    (start(image.path()), image)
}

fn write(driver: &mut Driver, sector: u64, data: &[u8]) -> u8 {
    let header = header(WRITE, sector);
    let (first, second) = data.split_at(100);
    let buffers = [
        Readable(&header),
        Readable(first),
        Readable(second),
        Writable(1),
    ];
    driver.request(0, &buffers).0[0]
}

#[test]
fn data_reaches_the_file_and_comes_back() {
    let (mut driver, image) = blank();
    assert_eq!(driver.get(0x100), SECTORS);
    let data: Vec<u8> = (0..=250).cycle().take(1200 * 512).collect();
    assert_eq!(write(&mut driver, 3, &data), OK);
    let flush = driver.request(0, &[Readable(&header(4, 0)), Writable(1)]);
    assert_eq!(flush, (vec![OK], 1));
    assert!(fs::read(&image).unwrap()[3 * 512..].starts_with(&data));

    // The status may share a buffer with the data.
    let buffers = [
        Readable(&header(READ, 3)),
        Writable(7),
        Writable(1200 * 512 - 6),
    ];
    let expected = ([&data[..], &[OK]].concat(), 1200 * 512 + 1);
    assert!(driver.request(0, &buffers) == expected);
}

#[test]
fn a_read_marks_its_pages_dirty() {
    let (mut driver, _image) = blank();
    let target = 0x80_0000;
    driver.request(
        0,
        &[Readable(&header(READ, 0)), At(target, 8192), Writable(1)],
    );
    let bitmap = driver.memory.find_region(GuestAddress(0)).unwrap().bitmap();
    let dirty = [0x7f_f000, 0x80_0000, 0x80_1000, 0x80_2000].map(|page| bitmap.dirty_at(page));
    assert_eq!(dirty, [false, true, true, false]);
}

#[test]
fn requests_outside_the_disk_fail_and_change_nothing() {
    let (mut driver, image) = blank();
    let last = u64::from(SECTORS) - 1;
    for (sector, size) in [(last, 1024), (last + 1, 512), (1 << 55, 512), (0, 500)] {
        assert_eq!(write(&mut driver, sector, &vec![1; size]), IO_ERROR);
    }
    assert!(fs::read(&image).unwrap() == vec![0; SECTORS as usize * 512]);
    assert_eq!(write(&mut driver, last, &[1; 512]), OK);
}

#[test]
fn a_read_only_disk_says_so_and_refuses_writes() {
    let directory = tempfile::tempdir().unwrap();
    let descriptor = directory.path().join("a.vmdk");
    fs::write(&descriptor, "createType=\"vmfs\"\nRDONLY 1 VMFS \"data\"").unwrap();
    fs::write(directory.path().join("data"), [0; 512]).unwrap();
    let mut driver = start(&descriptor);
    assert_ne!(driver.get(0x10) & 1 << 5, 0);
    assert_eq!(write(&mut driver, 0, &[1; 512]), IO_ERROR);
}

#[test]
fn tells_its_serial_number_and_declines_the_unknown() {
    let (mut driver, _image) = blank();
    let (id, _) = driver.request(0, &[Readable(&header(8, 0)), Writable(21)]);
    assert_eq!(id, [&b"pmcvm1"[..], &[0; 15]].concat());
    let unknown = driver.request(0, &[Readable(&header(99, 0)), Writable(1)]);
    assert_eq!(unknown, (vec![2], 1));
}

#[test]
fn a_request_with_no_room_for_its_status_stops_the_device() {
    let (mut driver, _image) = blank();
    driver.submit(0, &[Readable(&header(READ, 0))]);
    eventually(|| driver.get(STATUS) & NEEDS_RESET != 0);
}

#[test]
fn a_write_that_is_partly_over_a_backing_file_lands_whole() {
    system_tests::install_packages(&["qemu-utils"]);
    let folder = tempfile::tempdir().unwrap();
    let in_folder = |script: &str| {
        let mut shell = std::process::Command::new("sh");
        system_tests::run(
            shell
                .args(["-ec", &format!("cd \"$0\"; {script}")])
                .arg(folder.path()),
        )
    };
    let mut expected = vec![7; 1 << 20];
    fs::write(folder.path().join("base.raw"), &expected).unwrap();
    in_folder("qemu-img create -f qcow2 -F raw -b base.raw top.qcow2");

    let mut driver = start(&folder.path().join("top.qcow2"));
    // The second starts in a cluster of the image's own.
    for (sector, sectors) in [(3, 1), (100, 700)] {
        let data = Vec::from_iter((0..=250).cycle().take(sectors * 512));
        assert_eq!(write(&mut driver, sector as u64, &data), OK);
        expected[sector * 512..][..data.len()].copy_from_slice(&data);
    }
    assert_eq!(
        driver.request(0, &[Readable(&header(4, 0)), Writable(1)]).0,
        [OK]
    );
    in_folder(
        "mkdir unlocked; cp *.* unlocked; qemu-img convert -O raw unlocked/top.qcow2 all.raw",
    );
    assert!(fs::read(folder.path().join("all.raw")).unwrap() == expected);
}
