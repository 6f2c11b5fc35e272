//! Drives a device as a guest would: through its registers and rings.
//!
//! The numbers are restated from the specification, so that a wrong constant cannot agree with itself.

use std::cell::RefCell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use vm_memory::{Bytes, GuestAddress};

use super::Device;
use super::mmio::Mmio;
use crate::base::ExitHandle;
use crate::devices::Device as _;
use crate::hv::memory::GuestRam;

pub const VERSION_1: u64 = 1 << 32;
pub const STATUS: u64 = 0x70;
pub const NEEDS_RESET: u32 = 64;
const RING_SIZE: u16 = 16;
const RING_AREA: u32 = 0x3000;
const BUFFERS: u64 = 0x10_0000;

pub enum Buffer<'a> {
    Readable(&'a [u8]),
    Writable(u32),
    /// Writable, at an address of the test's choice.
    At(u64, u32),
}

pub struct Driver {
    pub transport: RefCell<Mmio>,
    pub memory: GuestRam,
    /// For each queue, the requests submitted so far.
    submitted: [u16; 4],
    next_buffer: u64,
    room: [Vec<(u64, u32)>; 4],
}

impl Driver {
    pub fn new(device: impl Device + 'static) -> Self {
        let memory = GuestRam::from_ranges(&[(GuestAddress(0), 16 << 20)]).unwrap();
        let transport = Mmio::new(Box::new(device), memory.clone()).unwrap();
        transport.worker.spawn(ExitHandle::new().unwrap()).unwrap();
        Self {
            transport: RefCell::new(transport),
            memory,
            submitted: [0; 4],
            next_buffer: BUFFERS,
            room: Default::default(),
        }
    }

    pub fn get(&self, offset: u64) -> u32 {
        let mut data = [0; 4];
        self.transport.borrow_mut().read(offset, &mut data);
        u32::from_le_bytes(data)
    }

    pub fn set(&self, offset: u64, value: u32) {
        self.transport
            .borrow_mut()
            .write(offset, &value.to_le_bytes());
    }

    /// Resets the device and sets it up. Returns whether it took the features.
    pub fn start(&mut self, features: u64) -> bool {
        self.set(STATUS, 0);
        self.submitted = [0; 4];
        let empty_rings = vec![0; 5 * RING_AREA as usize];
        self.memory.write(&empty_rings, GuestAddress(0)).unwrap();
        self.set(STATUS, 1 | 2);
        for (page, half) in (0..).zip(features.to_le_bytes().as_chunks().0) {
            self.set(0x24, page);
            self.set(0x20, u32::from_le_bytes(*half));
        }
        self.set(STATUS, 1 | 2 | 8);
        for queue in 0..4 {
            self.set(0x30, queue.into());
            self.set(0x38, RING_SIZE.into());
            for (register, address) in [0x80, 0x90, 0xa0].into_iter().zip(rings(queue)) {
                self.set(register, address.try_into().unwrap());
            }
            self.set(0x44, 1);
        }
        self.set(STATUS, 1 | 2 | 8 | 4);
        self.get(STATUS) & 8 != 0
    }

    /// Submits a request. The one before it in this queue must be complete.
    pub fn submit(&mut self, queue: u8, buffers: &[Buffer]) {
        let ([table, available, _], index) = (rings(queue), usize::from(queue));
        self.room[index].clear();
        for (number, buffer) in (0u16..).zip(buffers) {
            let (address, length, writable) = match *buffer {
                Buffer::Readable(data) => {
                    self.put(self.next_buffer, data);
                    (self.next_buffer, data.len().try_into().unwrap(), false)
                }
                Buffer::Writable(length) => (self.next_buffer, length, true),
                Buffer::At(address, length) => (address, length, true),
            };
            self.next_buffer += u64::from(length);
            self.room[index].extend(writable.then_some((address, length)));
            let has_next = usize::from(number) + 1 < buffers.len();
            let flags = u16::from(has_next) | u16::from(writable) << 1;
            let descriptor = [
                &address.to_le_bytes()[..],
                &length.to_le_bytes(),
                &flags.to_le_bytes(),
                &(number + 1).to_le_bytes(),
            ];
            self.put(table + 16 * u64::from(number), &descriptor.concat());
        }
        // Every chain starts at descriptor 0, which is what the zeroed ring already says.
        self.submitted[index] += 1;
        let count = GuestAddress(available + 2);
        (self
            .memory
            .store(self.submitted[index], count, Ordering::Release))
        .unwrap();
        self.set(0x50, queue.into());
    }

    pub fn is_complete(&self, queue: u8) -> bool {
        let count = GuestAddress(rings(queue)[2] + 2);
        self.memory.load::<u16>(count, Ordering::Acquire).unwrap()
            == self.submitted[usize::from(queue)]
    }

    /// Waits for the latest request, and returns its writable buffers, joined, and the used length.
    pub fn completion(&self, queue: u8) -> (Vec<u8>, u32) {
        eventually(|| self.is_complete(queue));
        let slot = u64::from((self.submitted[usize::from(queue)] - 1) % RING_SIZE);
        let length = GuestAddress(rings(queue)[2] + 4 + 8 * slot + 4);
        let content = self.room[usize::from(queue)]
            .iter()
            .flat_map(|&(address, length)| {
                let mut data = vec![0; length as usize];
                self.memory
                    .read_slice(&mut data, GuestAddress(address))
                    .unwrap();
                data
            });
        (content.collect(), self.memory.read_obj(length).unwrap())
    }

    pub fn request(&mut self, queue: u8, buffers: &[Buffer]) -> (Vec<u8>, u32) {
        self.submit(queue, buffers);
        self.completion(queue)
    }

    fn put(&self, address: u64, data: &[u8]) {
        self.memory
            .write_slice(data, GuestAddress(address))
            .unwrap();
    }
}

/// The addresses of a queue's descriptor table, available ring and used ring.
pub fn rings(queue: u8) -> [u64; 3] {
    [0, 0x1000, 0x2000].map(|offset| u64::from(RING_AREA) * (u64::from(queue) + 1) + offset)
}

pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "the device hangs"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}
