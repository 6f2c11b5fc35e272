use super::*;
use crate::base::{lock, shared};

const SIZE: usize = 8192;

fn flash(fill: u8) -> (Flash<FakeView>, FakeView, File) {
    let (view, file) = (
        shared((vec![fill; SIZE], false)),
        tempfile::tempfile().unwrap(),
    );
    file.write_all_at(&[fill; SIZE], 0).unwrap();
    (
        Flash::new(vec![fill; SIZE], view.clone(), file.try_clone().ok()),
        view,
        file,
    )
}

fn stored(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; SIZE];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn it_passes_ovmfs_test_for_writable_flash() {
    let (mut flash, view, _) = flash(0x8d);
    let mut after = |commands: &[u8]| {
        commands
            .iter()
            .for_each(|&command| flash.write(16, &[command]));
        let mut byte = [lock(&view).0[16]];
        if lock(&view).1 {
            flash.read(16, &mut byte);
        }
        byte[0]
    };
    assert_eq!([after(&[0x50]), after(&[0x70])], [0x8d, 0]);
    assert_eq!([after(&[0x10, 0x8d, 0x70]), after(&[0xff])], [0x80, 0x8d]);
}

#[test]
fn a_byte_and_an_erased_block_reach_the_guest_and_the_file() {
    let (mut flash, view, file) = flash(0);
    for (offset, byte) in [
        (5000, 0x20),
        (5000, 0xd0),
        (4100, 0x10),
        (4100, 0x20),
        (0, 0x20),
        (0, 0xff),
    ] {
        flash.write(offset, &[byte]);
    }
    let mut expected = [[0; 4096], [0xff; 4096]].concat();
    expected[4100] = 0x20;
    assert!(lock(&view).0 == expected && stored(&file) == expected);
}

#[test]
fn a_restored_array_replaces_the_file_only_once_the_guest_writes() {
    let ((source, ..), (mut flash, view, file)) = (flash(1), flash(2));
    flash.restore(source.save()).unwrap();
    assert!(lock(&view).0 == [1; SIZE] && stored(&file) == [2; SIZE]);
    flash.write(0, &[0x10]);
    flash.write(0, &[1]);
    assert!(stored(&file) == [1; SIZE]);
}
