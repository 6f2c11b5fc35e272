use virtio_queue::{Reader, Writer};
use vm_memory::{Bytes, GuestAddress};

use super::super::test_driver::{
    Buffer::*, Driver, NEEDS_RESET, STATUS, VERSION_1, eventually, rings,
};
use super::super::{BrokenQueue, Description, Device, Queues};
use crate::devices::Device as _;

const INTERRUPT_STATUS: u64 = 0x60;

struct Echo;

impl Device for Echo {
    fn describe(&self) -> Description {
        Description {
            kind: 42,
            features: 1 << 3,
            queue_count: 1,
            queue_size: 32,
            config: vec![1, 2, 3, 4, 5],
        }
    }

    fn serve(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        let memory = queues.memory;
        queues.drain(0, |chain| {
            let mut to = Writer::new(memory, chain.clone())?;
            _ = std::io::copy(&mut Reader::new(memory, chain)?, &mut to);
            Ok(Some(to.bytes_written()))
        })
    }
}

fn echoes(driver: &mut Driver) -> bool {
    driver.request(0, &[Readable(b"hello"), Writable(5)]) == (b"hello".to_vec(), 5)
}

#[test]
fn identifies_itself() {
    let driver = Driver::new(Echo);
    assert_eq!([0, 4, 8].map(|at| driver.get(at)), [0x7472_6976, 2, 42]);
    assert_eq!(driver.get(0x10), 1 << 3 | 1 << 28 | 1 << 29);
    driver.set(0x14, 1);
    assert_eq!(driver.get(0x10), 1);
    assert_eq!(driver.get(0x34), 32);
    driver.set(0x30, 1);
    assert_eq!(driver.get(0x34), 0);
    assert_eq!(driver.get(0x103), 0x0504);
}

#[test]
fn takes_only_features_that_it_offered() {
    let mut driver = Driver::new(Echo);
    assert!(!driver.start(0));
    assert!(!driver.start(VERSION_1 | 1 << 4));
    assert!(driver.start(VERSION_1 | 1 << 3));
}

#[test]
fn interrupts_until_acknowledged() {
    let mut driver = Driver::new(Echo);
    driver.start(VERSION_1);
    assert!(echoes(&mut driver));
    eventually(|| {
        driver
            .transport
            .borrow()
            .worker
            .interrupts()
            .event
            .read()
            .is_ok()
    });
    assert_eq!(driver.get(INTERRUPT_STATUS), 1);
    driver.set(0x64, 1);
    assert_eq!(driver.get(INTERRUPT_STATUS), 0);
    assert!((0..100).all(|_| echoes(&mut driver)));
}

#[test]
fn a_broken_queue_stops_the_device_until_it_is_reset() {
    let outside_memory = |driver: &mut Driver| driver.submit(0, &[At(u64::MAX - 4, 16)]);
    let impossible_count = |driver: &mut Driver| {
        let count = GuestAddress(rings(0)[1] + 2);
        driver.memory.write_obj(1000u16, count).unwrap();
        driver.set(0x50, 0);
    };
    let mut driver = Driver::new(Echo);
    for mistake in [outside_memory, impossible_count] {
        driver.start(VERSION_1);
        assert!(echoes(&mut driver));
        mistake(&mut driver);
        eventually(|| driver.get(STATUS) & NEEDS_RESET != 0);
        assert_eq!(driver.get(INTERRUPT_STATUS) & 2, 2);
    }
}

#[test]
fn survives_any_access_to_any_register() {
    let mut driver = Driver::new(Echo);
    for value in [1, 0x0f, 0x8000_0000, u64::MAX] {
        driver.start(VERSION_1);
        driver.set(0x30, 0);
        driver.set(0x44, 0);
        for offset in (0..0x200).rev().chain([u64::MAX]) {
            for size in [1, 2, 4, 8] {
                driver
                    .transport
                    .borrow_mut()
                    .write(offset, &value.to_le_bytes()[..size]);
                driver
                    .transport
                    .borrow_mut()
                    .read(offset, &mut [0; 8][..size]);
            }
        }
    }
    driver.start(VERSION_1);
    assert!(echoes(&mut driver));
}
