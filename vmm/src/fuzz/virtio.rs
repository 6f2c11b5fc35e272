//! Each virtio device, under a driver that starts out by the book and then does anything.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use arbitrary::Unstructured;
use serde_json::json;
use tempfile::TempDir;
use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemory, MmapRegion};

use super::{changes, contents, edits, file_of, network, small_ram};
use crate::block::{self, Allowed, Disk};
use crate::devices::virtio::mmio::Mmio;
use crate::devices::virtio::{Block, Channel, Device, FileSystem, Net, STANDARD};
use crate::devices::{Device as _, Stateful};
use crate::hv::memory::GuestRam;
use crate::share::{Access, Share};

const STATUS: u64 = 0x70;
const RING_SIZE: u16 = 8;
const BUFFERS: u64 = 0x4000;
/// The disk is the middle third of its file.
const DISK_SIZE: usize = 2048;

/// What is on the host's side of the device.
enum Backing {
    Disk {
        image: File,
        writable: bool,
    },
    Socket(UnixStream),
    Passt(UnixStream),
    Folder(TempDir),
    /// A standard device, of which only the number of queues is known.
    Unknown {
        last_queue: u8,
    },
}

pub struct Bench {
    pub transport: Mmio,
    ram: GuestRam,
    backing: Backing,
    submitted: [u16; 4],
}

pub fn queues(input: &mut Unstructured) -> Result<()> {
    let mut bench = match input.int_in_range(0..=4 + STANDARD.len())? {
        0 => Bench::disk(true),
        1 => Bench::disk(false),
        2 => {
            let (channel, socket) = Channel::new()?;
            socket.set_nonblocking(true)?;
            Bench::new(Box::new(channel), Backing::Socket(socket))
        }
        4 => {
            let (link, passt) = network::link()?;
            Bench::new(Box::new(Net::new(link)), Backing::Passt(passt))
        }
        number @ 5.. => {
            let device = (STANDARD[number - 5].create)();
            let last_queue = (device.describe().queue_count.min(4) - 1).try_into()?;
            Bench::new(device, Backing::Unknown { last_queue })
        }
        3 => {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join("a"), "intact").unwrap();
            let share = Share::new(folder.path(), Access::ReadOnly, 1).unwrap();
            Bench::new(
                Box::new(FileSystem::new(b"tag", share.into())),
                Backing::Folder(folder),
            )
        }
    };
    bench.start(input.arbitrary()?);
    for _ in 0..input.int_in_range(1..=24)? {
        bench.step(input)?;
    }
    let used = |queue| bench.ram.read_obj::<u16>(GuestAddress(rings(queue)[2] + 2));
    ensure!(
        (0..4).any(|queue| used(queue).is_ok_and(|count| count > 0)),
        "nothing was served"
    );
    Ok(())
}

/// A queue's descriptor table, available ring and used ring.
fn rings(queue: u8) -> [u64; 3] {
    [0, 0x400, 0x800].map(|offset| 0x1000 * u64::from(queue) + 0x100 + offset)
}

impl Bench {
    fn new(device: Box<dyn Device>, backing: Backing) -> Self {
        let ram = small_ram();
        Self {
            transport: Mmio::new(device, ram.clone()).unwrap(),
            ram,
            backing,
            submitted: [0; 4],
        }
    }

    fn disk(writable: bool) -> Self {
        let (image, path) = file_of(&[b'.'; 3 * DISK_SIZE]);
        let access = if writable { "RW" } else { "RDONLY" };
        let mut descriptor = tempfile::NamedTempFile::with_suffix(".vmdk").unwrap();
        write!(descriptor, "{access} 4 FLAT {path:?} 4").unwrap();
        let disk =
            Disk::open(descriptor.path(), block::Access::Write, &Allowed::default()).unwrap();
        Self::new(
            Box::new(Block::new(disk, 0)),
            Backing::Disk { image, writable },
        )
    }

    pub fn started_disk() -> Self {
        let mut bench = Self::disk(true);
        bench.start(u32::MAX);
        bench
    }

    fn set(&mut self, register: u64, value: u32) {
        self.transport.write(register, &value.to_le_bytes());
    }

    fn get(&mut self, register: u64) -> u32 {
        let mut value = [0; 4];
        self.transport.read(register, &mut value);
        u32::from_le_bytes(value)
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        _ = self.ram.write(bytes, GuestAddress(address));
    }

    /// Takes version 1, and those of `features` that are offered.
    fn start(&mut self, features: u32) {
        self.set(STATUS, 0);
        self.put(0, &[0; 0x4000]);
        self.submitted = [0; 4];
        let features = features & self.get(0x10);
        for (register, value) in [(0x20, features), (0x24, 1), (0x20, 1), (STATUS, 11)] {
            self.set(register, value);
        }
        for queue in 0..4 {
            self.set(0x30, queue.into());
            self.set(0x38, RING_SIZE.into());
            for (register, address) in [0x80, 0x90, 0xa0].into_iter().zip(rings(queue)) {
                self.set(register, address.try_into().unwrap());
            }
            self.set(0x44, 1);
        }
        self.set(STATUS, 15);
    }

    pub fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let queue = match self.backing {
            Backing::Disk { .. } => 0,
            Backing::Folder(_) | Backing::Passt(_) => input.int_in_range(0..=1)?,
            Backing::Unknown { last_queue } => input.int_in_range(0..=last_queue)?,
            Backing::Socket(_) => input.int_in_range(0..=3)?,
        };
        match input.int_in_range(0..=15)? {
            0..=8 => self.submit(queue, input)?,
            9 | 10 => {
                let register = input.int_in_range(0..=0x44)? * 4;
                let value = edits::number(input)?.to_le_bytes();
                let size = *input.choose(&[4, 4, 4, 1, 8])?;
                self.transport.write(register, &value[..size]);
                self.transport.read(register, &mut [0; 8][..size]);
            }
            11 | 12 => {
                let address = input.choose(&rings(queue))? + 2 * input.int_in_range(0..=31)?;
                self.put(
                    address,
                    &edits::number(input)?.to_le_bytes()[..*input.choose(&[2, 8])?],
                );
            }
            13 => self.start(input.arbitrary()?),
            14 => {
                let saved = json!(self.transport.save());
                (self
                    .transport
                    .restore(serde_json::from_value(saved.clone())?))
                .unwrap();
                assert_eq!(json!(self.transport.save()), saved);
                self.transport.hold(false);
            }
            _ => {
                let mut bytes = edits::noise(input)?.to_vec();
                if let Backing::Passt(_) = self.backing {
                    bytes.resize(*input.choose(&[14, 500, 9000, 65_535])?, 0);
                    bytes.splice(..0, u32::try_from(bytes.len())?.to_be_bytes());
                }
                if let Backing::Socket(socket) | Backing::Passt(socket) = &mut self.backing {
                    _ = socket.write(&bytes);
                    _ = socket.read(&mut [0; 4096]);
                }
            }
        }
        self.take_turn();
        Ok(())
    }

    fn submit(&mut self, queue: u8, input: &mut Unstructured) -> Result<()> {
        let request = self.request(input)?;
        self.put(BUFFERS, &request);
        let sizes = [0, 1, 512, 513, 4096];
        let mut buffers = vec![(BUFFERS, request.len().try_into()?, 0)];
        if input.arbitrary()? {
            buffers.push((BUFFERS + 0x1000, *input.choose(&sizes)?, 0));
        }
        buffers.push((BUFFERS + 0x2f00, *input.choose(&sizes[1..])?, 2));
        let last = buffers.len();
        let mut chain = Vec::new();
        for (next, (address, length, flags)) in (1_u16..).zip(buffers) {
            chain.extend(descriptor(
                address,
                length,
                flags | u16::from(usize::from(next) < last),
                next,
            ));
        }
        if input.ratio(1, 4)? {
            chain = edits::binary(&chain, input)?;
        }
        let [table, available, _] = rings(queue);
        if input.ratio(1, 4)? {
            self.put(BUFFERS + 0x800, &chain);
            chain = descriptor(BUFFERS + 0x800, chain.len().try_into()?, 4, 0);
        }
        self.put(table, &chain);
        // Every chain starts at descriptor 0, which is what the zeroed ring says.
        self.submitted[usize::from(queue)] += 1;
        self.put(
            available + 2,
            &self.submitted[usize::from(queue)].to_le_bytes(),
        );
        Ok(())
    }

    fn request(&self, input: &mut Unstructured) -> Result<Vec<u8>> {
        Ok(match self.backing {
            Backing::Disk { .. } => {
                let kind = *input.choose(&[0, 1, 4, 8, 11])?;
                [kind, edits::number(input)?].map(u64::to_le_bytes).concat()
            }
            Backing::Passt(_) => [vec![0; 12], network::frame(input)?].concat(),
            Backing::Unknown { .. } => edits::noise(input)?.into(),
            Backing::Socket(_) => vec![0, 0, 0, 0, input.int_in_range(0..=7)?, 0, 1, 0],
            Backing::Folder(_) => {
                let mut body = Vec::new();
                for _ in 0..input.int_in_range(0..=11)? {
                    body.extend(edits::number(input)?.to_le_bytes());
                }
                body.extend(b"a\0b\0");
                // The length and the opcode, a number for the answer, the file, and the caller.
                let first = input.int_in_range(1..=52)? << 32 | (40 + body.len() as u64);
                let header = [first, 0, input.int_in_range(1..=2)?, 0, 0];
                [header.map(u64::to_le_bytes).concat(), body].concat()
            }
        })
    }

    fn take_turn(&mut self) {
        let region = self.ram.iter().next().unwrap();
        MmapRegion::bitmap(region).reset();
        let before = contents(&self.ram);
        let is_live = self.get(STATUS) & (4 | 8 | 64) == 4 | 8;
        self.transport.worker.take_turn();
        let changed = changes(&before, &contents(&self.ram));
        assert!(is_live || changed.is_empty());

        if let Backing::Disk { .. } | Backing::Passt(_) = self.backing {
            // A migration would miss a page that is written and not marked.
            let dirty = MmapRegion::bitmap(self.ram.iter().next().unwrap());
            assert!(changed.iter().all(|&address| dirty.dirty_at(address)));
        }

        match &self.backing {
            Backing::Disk { image, writable } => {
                let mut file = [0; 3 * DISK_SIZE + 1];
                assert_eq!(image.read_at(&mut file, 0).unwrap(), 3 * DISK_SIZE);
                let intact =
                    |third: usize| file[third * DISK_SIZE..][..DISK_SIZE] == [b'.'; DISK_SIZE];
                assert!(intact(0) && intact(2) && (*writable || intact(1)));
            }
            Backing::Folder(folder) => {
                assert_eq!(fs::read(folder.path().join("a")).unwrap(), b"intact");
                assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
            }
            Backing::Socket(_) | Backing::Passt(_) | Backing::Unknown { .. } => {}
        }
    }
}

fn descriptor(address: u64, length: u32, flags: u16, next: u16) -> Vec<u8> {
    let rest = u64::from(length) | u64::from(flags) << 32 | u64::from(next) << 48;
    [address, rest].map(u64::to_le_bytes).concat()
}
