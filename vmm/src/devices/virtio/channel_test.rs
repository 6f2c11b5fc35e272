use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::super::test_driver::{Buffer::*, Driver, VERSION_1};
use super::Channel;

fn start() -> (Driver, UnixStream) {
    let (channel, host) = Channel::new().unwrap();
    let mut driver = Driver::new(channel);
    assert!(driver.start(VERSION_1 | 1 << 1));
    (driver, host)
}

#[test]
fn adds_one_port_and_opens_it() {
    let (mut driver, _host) = start();
    let (device_ready, add, port_ready, open) = (0, 1, 3, 6);
    for (said, answer) in [(device_ready, add), (port_ready, open)] {
        driver.request(3, &[Readable(&[0, 0, 0, 0, said, 0, 1, 0])]);
        let expected = (vec![0, 0, 0, 0, answer, 0, 1, 0], 8);
        assert_eq!(driver.request(2, &[Writable(8)]), expected);
    }
}

#[test]
fn input_waits_for_a_buffer_and_a_buffer_for_input() {
    let (mut driver, mut host) = start();
    driver.submit(0, &[Writable(4)]);
    host.write_all(b"abcdef").unwrap();
    assert_eq!(driver.completion(0), (b"abcd".to_vec(), 4));
    assert_eq!(driver.request(0, &[Writable(4)]), (b"ef\0\0".to_vec(), 2));
}

#[test]
fn output_waits_for_a_slow_reader_without_holding_up_input() {
    let (mut driver, mut host) = start();
    let data: Vec<u8> = (0..=250).cycle().take(12 << 20).collect();
    driver.submit(1, &[Readable(&data)]);
    host.write_all(b"x").unwrap();
    assert_eq!(driver.request(0, &[Writable(1)]).0, b"x");
    assert!(!driver.is_complete(1));

    let mut received = vec![0; data.len()];
    host.read_exact(&mut received).unwrap();
    assert!(received == data);
    driver.completion(1);
}
