//! Saved state and the migration stream, as far as a VM's arrival goes without KVM.

use std::io::{self, Read};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use arbitrary::Unstructured;
use serde_json::{Value, from_value, json};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};
use vpmc_kvm::Patches;

use super::virtio::Bench;
use super::{RAM_SIZE, contents, edits, hosts, small_ram};
use crate::base::ExitHandle;
use crate::devices::serial::SerialPort;
use crate::devices::{Device, DeviceState, Stateful};
use crate::migration::Manifest;
use crate::migration::snapshot::Snapshot;
use crate::migration::stream::{Message, Stream};

const RECORDING: &[u8] = include_bytes!("../../../tests/system/migration/data/stream-v1.gz");
const GREETING: &[u8] = b"pmcvm-migration\n\x01\0\0\0";
const PAGE: usize = 4096;

/// The manifest and the machine of a real migration, with a disk added.
static GOOD: LazyLock<(Value, Value)> = LazyLock::new(|| {
    let mut bytes = Vec::new();
    (flate2::read::GzDecoder::new(RECORDING).read_to_end(&mut bytes)).unwrap();
    let (mut stream, ram) = (
        Stream::new(&bytes[..], io::sink()),
        crate::hv::memory::allocate(64).unwrap(),
    );
    stream.expect_greeting().unwrap();
    let mut manifest = Value::Null;
    loop {
        match stream.receive(Some(&ram)).unwrap() {
            Message::Offer { manifest: it, .. } => manifest = json!(it),
            Message::State { machine, .. } => {
                let mut machine = json!(machine);
                let devices = machine["devices"].as_array_mut().unwrap();
                devices.push(json!(Bench::started_disk().transport.save()));
                manifest["disks"] = json!([{"path": "/a", "bytes": 512, "read_only": false}]);
                return (manifest, machine);
            }
            _ => {}
        }
    }
});

/// Edits all of `good` or, more often, one of the `parts` that our own code interprets.
fn edited(good: &Value, parts: &[&str], input: &mut Unstructured) -> Result<Value> {
    let mut whole = good.clone();
    let part = whole.pointer_mut(input.choose(parts)?).unwrap();
    *part = serde_json::from_slice(&edits::text(
        &format!("{part:#}"),
        hosts::VOCABULARY,
        input,
    )?)?;
    Ok(whole)
}

fn manifest(input: &mut Unstructured) -> Result<Value> {
    edited(&GOOD.0, &["", "/plan/counters", "/cpuid"], input)
}

fn machine(input: &mut Unstructured) -> Result<Value> {
    edited(&GOOD.1, &["", "/devices", "/devices", "/patches"], input)
}

pub fn saved_state(input: &mut Unstructured) -> Result<()> {
    let contents = json!({
        "manifest": manifest(input)?,
        "machine": machine(input)?,
        "memory_crc32": 0,
        "disks_modified": [0],
    });
    let damage = u32::from(input.ratio(1, 32)?);
    let crc32 = crc32fast::hash(contents.to_string().as_bytes()) ^ damage;
    let file =
        json!({"kind": "pmcvm-snapshot", "version": 1, "crc32": crc32, "contents": contents});
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("state.json"), file.to_string()).unwrap();

    let snapshot = Snapshot::read(folder.path())?;
    assert_eq!(damage, 0);
    let stored = json!(snapshot);
    assert_eq!(
        json!(from_value::<Snapshot>(stored.clone()).unwrap()),
        stored
    );
    consider(&snapshot.manifest)?;
    take_on(&stored["machine"], input)
}

/// What the receiver does with a valid manifest, on a host just like the sender's.
fn consider(manifest: &Manifest) -> Result<()> {
    static SENDER: LazyLock<Manifest> = LazyLock::new(|| from_value(GOOD.0.clone()).unwrap());
    let Manifest { plan, vcpus, .. } = manifest;
    for adopted in hosts::fleet().iter().flat_map(|host| host.adopt(plan)) {
        assert_eq!(
            adopted.counter_cpuid_subleaves(),
            plan.counter_cpuid_subleaves()
        );
    }
    let (cpuid, here) = (&manifest.processor.cpuid, &SENDER.processor.cpuid);
    assert!(!cpuid.brand().contains(char::is_control));
    cpuid.check_against(here)?;
    assert_eq!(cpuid.get(1, 0)[2..], here.get(1, 0)[2..], "features");
    (cpuid
        .for_vcpu(plan.identity.vendor, vcpus - 1, *vcpus)
        .to_kvm())
    .unwrap();
    Ok(())
}

/// Restores each device, and lets a guest use it.
fn take_on(machine: &Value, input: &mut Unstructured) -> Result<()> {
    ensure!(from_value::<Patches>(machine["patches"].clone())?.is_within_limits());
    for state in from_value::<Vec<DeviceState>>(machine["devices"].clone())? {
        match state {
            DeviceState::Serial(_) => {
                let irq = EventFd::new(EFD_NONBLOCK)?;
                let mut port = SerialPort::new(irq, Box::new(io::sink()), ExitHandle::new()?)?;
                port.restore(state)?;
                port.hold(false);
                port.send_to_guest(edits::noise(input)?);
                for &[register, value] in edits::noise(input)?.as_chunks().0 {
                    port.write((register % 8).into(), &[value]);
                    port.read((register >> 5).into(), &mut [0]);
                }
            }
            DeviceState::VirtioMmio(_) => {
                let mut bench = Bench::started_disk();
                bench.transport.restore(state)?;
                bench.transport.hold(false);
                (0..4).try_for_each(|_| bench.step(input))?;
            }
            // The target `pc` has the others.
            _ => {}
        }
    }
    Ok(())
}

/// The format, restated from `docs/snapshots.md`.
#[derive(Default)]
struct Frames {
    bytes: Vec<u8>,
    checksum: crc32fast::Hasher,
}

impl Frames {
    fn add(&mut self, kind: u32, payload: &[u8]) {
        let header = [kind, payload.len().try_into().unwrap()].map(u32::to_le_bytes);
        for part in [header.as_flattened(), payload] {
            self.checksum.update(part);
            self.bytes.extend(part);
            (self.bytes).extend(self.checksum.clone().finalize().to_le_bytes());
        }
    }
}

pub fn stream(input: &mut Unstructured) -> Result<()> {
    let (mut frames, mut memory) = (Frames::default(), Some(vec![0; RAM_SIZE]));
    for _ in 0..input.int_in_range(0..=5)? {
        let message = match input.int_in_range(0..=11)? {
            0 => json!({"offer": {"manifest": manifest(input)?, "dry_run": false, "pid": 1}}),
            1 => json!({"state": {"machine": machine(input)?, "paused": false}}),
            2 => json!("sync"),
            3 => {
                frames.add(input.int_in_range(0..=3)?, edits::noise(input)?);
                memory = None;
                continue;
            }
            _ => {
                frames.add(2, &pages(&mut memory, input)?);
                continue;
            }
        };
        frames.add(1, message.to_string().as_bytes());
    }
    frames.add(1, b"\"go\"");
    let whole = [GREETING, &frames.bytes].concat();
    let mut sent = whole.clone();
    if input.ratio(1, 8)? {
        sent[input.choose_index(whole.len())?] ^= input.arbitrary::<u8>()?;
        sent.truncate(whole.len() - input.int_in_range(0..=1)?);
    }

    let (mut stream, ram) = (Stream::new(&sent[..], io::sink()), small_ram());
    ensure!(stream.expect_greeting()?);
    loop {
        match stream.receive(Some(&ram))? {
            Message::Offer { manifest, .. } => {
                manifest.validate()?;
                consider(&manifest)?;
            }
            Message::State { machine, .. } => take_on(&json!(machine), input)?,
            Message::Go => break,
            _ => {}
        }
    }
    if let Some(memory) = memory {
        assert!(sent == whole, "damage went unnoticed");
        assert!(contents(&ram) == memory, "the memory differs");
    }
    Ok(())
}

/// A frame's payload. `memory` follows it, and becomes unknown if the payload is malformed.
fn pages(memory: &mut Option<Vec<u8>>, input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    for _ in 0..input.int_in_range(0..=3)? {
        let (address, byte) = (
            input.choose_index(RAM_SIZE / PAGE)? * PAGE,
            input.arbitrary::<u8>()? % 4,
        );
        let mut label = address as u64 | u64::from(byte == 0);
        if input.ratio(1, 32)? {
            (label, *memory) = (edits::number(input)?, None);
        }
        payload.extend(label.to_le_bytes());
        payload.extend(if byte == 0 { vec![] } else { vec![byte; PAGE] });
        if let Some(memory) = memory {
            memory[address..][..PAGE].fill(byte);
        }
    }
    Ok(payload)
}
