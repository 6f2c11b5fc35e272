use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::super::test_driver::{Buffer::*, Driver, VERSION_1};
use super::Net;
use crate::network::frames::{GUEST, ipv4, udp};
use crate::network::{Filter, Link};

const MERGEABLE_BUFFERS: u64 = 1 << 15;

fn start(features: u64) -> (Driver, UnixStream) {
    let (socket, passt) = UnixStream::pair().unwrap();
    let link = Link::new(socket, Filter::new(&[], false)).unwrap();
    let mut driver = Driver::new(Net::new(link));
    assert!(driver.start(VERSION_1 | features));
    (driver, passt)
}

fn framed(frame: &[u8]) -> Vec<u8> {
    [&u32::try_from(frame.len()).unwrap().to_be_bytes(), frame].concat()
}

fn header(buffers: u8) -> [u8; 12] {
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, buffers, 0]
}

#[test]
fn only_frames_that_the_filter_admits_reach_passt() {
    let (mut driver, mut passt) = start(0);
    let [refused, admitted] = [[127, 0, 0, 1], [192, 0, 2, 1]].map(|to| udp((GUEST, 1), (to, 2)));
    for frame in [&refused[..], &[], &vec![8; 70_000], &admitted] {
        let (front, back) = frame.split_at(frame.len().min(31));
        driver.request(1, &[Readable(&[0; 12]), Readable(front), Readable(back)]);
    }
    let mut received = framed(&admitted);
    passt.read_exact(&mut received).unwrap();
    assert_eq!(received, framed(&admitted));
}

#[test]
fn frames_wait_for_a_slow_passt_and_arrive_whole() {
    let (mut driver, mut passt) = start(0);
    let frames = (0..40).map(|number| ipv4(GUEST, [192, 0, 2, 1], 17, &vec![number; 60_000]));
    let frames = Vec::from_iter(frames);
    let expected = Vec::from_iter(frames.iter().flat_map(|frame| framed(frame)));
    let reader = std::thread::spawn(move || {
        let mut received = vec![0; expected.len()];
        received
            .chunks_mut(100)
            .for_each(|piece| passt.read_exact(piece).unwrap());
        received == expected
    });
    for frame in frames {
        driver.request(1, &[Readable(&[0; 12]), Readable(&frame)]);
    }
    assert!(reader.join().unwrap());
}

#[test]
fn a_frame_waits_until_there_are_buffers_for_all_of_it() {
    let (mut driver, mut passt) = start(MERGEABLE_BUFFERS);
    passt.write_all(&framed(&[7; 100])).unwrap();
    driver.submit(0, &[Writable(60)]);
    driver.request(1, &[Readable(&[0; 12])]);
    assert!(!driver.is_complete(0));
    // The test's driver offers the same buffer again, which so ends with the frame's second part.
    let (second, length) = driver.request(0, &[Writable(60)]);
    assert_eq!((&second[..52], length), (&[7; 52][..], 52));

    passt.write_all(&framed(&[8; 20])).unwrap();
    let expected = [&header(1)[..], &[8; 20]].concat();
    assert_eq!(driver.request(0, &[Writable(32)]), (expected, 32));
}

#[test]
fn a_frame_that_cannot_fit_is_dropped() {
    let (mut driver, mut passt) = start(0);
    passt
        .write_all(&[framed(&[7; 100]), framed(&[8; 20])].concat())
        .unwrap();
    let expected = [&header(1)[..], &[8; 20]].concat();
    assert_eq!(driver.request(0, &[Writable(32)]), (expected, 32));
}

#[test]
fn the_card_outlives_passt() {
    let (mut driver, passt) = start(0);
    drop(passt);
    for _ in 0..2 {
        let frame = udp((GUEST, 1), ([192, 0, 2, 1], 2));
        assert_eq!(
            driver.request(1, &[Readable(&[0; 12]), Readable(&frame)]).1,
            0
        );
    }
}
