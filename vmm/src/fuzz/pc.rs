//! A PC's devices under any access and any saved state, and the search for a disk's boot loaders.

use std::cell::Cell;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use arbitrary::Unstructured;
use serde_json::json;

use super::{edits, small_ram};
use crate::base::{ExitHandle, lock, shared};
use crate::boot::firmware::boot_loaders::BootLoaders;
use crate::devices::chipset::{FakeChipset, IrqPin};
use crate::devices::pc::acpi_pm::AcpiPm;
use crate::devices::pc::flash::{FakeView, Flash};
use crate::devices::pc::fw_cfg::FwCfg;
use crate::devices::pc::rtc::Rtc;
use crate::devices::power::PowerButton;
use crate::devices::virtio::Channel;
use crate::devices::virtio::pci::Pci;
use crate::devices::{Bus, Stateful, pci};

const WINDOW: u32 = 0xd000_0000;
const FLASH_SIZE: usize = 8192;
/// Each place has a length, and values that mean something there.
const PLACES: [(u64, u64, &[u64]); 9] = [
    (0x70, 2, &[0, 4, 9, 0x0a, 0x0b, 0x0c, 0x32, 0x72, 0x99]),
    (0x510, 2, &[0, 0x19, 0x20]),
    (0x600, 12, &[0x2000, 0x100]),
    (
        0xcf8,
        1,
        &[
            0x8000_1004,
            0x8000_1010,
            0x8000_1040,
            0x8000_10a4,
            0x8000_10a8,
            0x8000_10ac,
        ],
    ),
    (0xcfc, 4, &[2, 4, 0x14, 0x8000, WINDOW as u64]),
    (0x1_0000, FLASH_SIZE as u64, &[0x10, 0x20, 0x70, 0xd0]),
    (WINDOW as u64, 0x38, &[1, 11, 15]),
    (WINDOW as u64 + 0x1000, 1, &[0]),
    (WINDOW as u64 + 0x4000, 0x60, &[0]),
];

pub fn devices(input: &mut Unstructured) -> Result<()> {
    let (chipset, mut ports, mut mmio) = (
        Arc::new(FakeChipset::default()),
        Bus::default(),
        Bus::default(),
    );
    let pin = |irq| IrqPin::new(chipset.clone(), irq);
    let (channel, _socket) = Channel::new()?;
    let virtio = shared(Pci::new(
        Box::new(channel),
        small_ram(),
        WINDOW,
        chipset.clone(),
        pin(16),
    )?);
    let root = pci::Root::new(vec![virtio.clone()], true).attach(
        &mut ports,
        &mut mmio,
        0,
        &mut Vec::new(),
    )?;
    let view: FakeView = shared((vec![0; FLASH_SIZE], false));
    let flash = shared(Flash::new(vec![0; FLASH_SIZE], view, None));
    let (clock, power) = (
        shared(Rtc::new(pin(8), &[])?),
        shared(AcpiPm::new(pin(9), ExitHandle::new()?)),
    );
    let config = shared(FwCfg::new(1, vec![("file", vec![1, 2, 3])])?);
    ports.attach(PLACES[0].0, PLACES[0].1, clock.clone());
    ports.attach(PLACES[1].0, PLACES[1].1, config.clone());
    ports.attach(PLACES[2].0, PLACES[2].1, power.clone());
    ports.attach(PLACES[5].0, PLACES[5].1, flash.clone());
    let stateful: [Arc<Mutex<dyn Stateful>>; 6] =
        [virtio.clone(), root, flash, clock, power.clone(), config];
    ports.write(0xcf8, &0x8000_1004u32.to_le_bytes());
    ports.write(0xcfc, &[2]);
    lock(&power).press();

    for _ in 0..input.int_in_range(1..=64)? {
        if input.ratio(1, 16)? {
            let mut device = lock(input.choose(&stateful)?);
            let state = edits::text(
                &format!("{:#}", json!(device.save())),
                "status erase true",
                input,
            )?;
            _ = serde_json::from_slice(&state).map(|state| device.restore(state));
            device.hold(false);
            continue;
        }
        let &(start, length, values) = input.choose(&PLACES)?;
        let bus = if start < WINDOW.into() { &ports } else { &mmio };
        let value = if input.ratio(3, 4)? {
            *input.choose(values)?
        } else {
            edits::number(input)?
        };
        let (address, size) = (
            start + input.int_in_range(0..=length - 1)?,
            *input.choose(&[1, 2, 4, 8])?,
        );
        bus.write(address, &value.to_le_bytes()[..size]);
        bus.read(address, &mut [0; 8][..size]);
        lock(&virtio).worker.take_turn();
    }
    stateful.iter().for_each(|device| lock(device).reset());
    assert!(lock(&chipset.high_lines).is_empty() && lock(&chipset.doorbells).is_empty());
    Ok(())
}

pub fn boot_loaders(input: &mut Unstructured) -> Result<()> {
    let mut disk = good_disk();
    for _ in 0..input.int_in_range(0..=3)? {
        let sector = &mut disk[input.int_in_range(0..=7)?];
        let edited = edits::binary(&sector[..96], input)?;
        sector
            .iter_mut()
            .zip(edited)
            .for_each(|(old, new)| *old = new);
    }
    let reads = Cell::new(0);
    let found = BootLoaders::on(|buffer, offset| {
        reads.set(reads.get() + 1);
        assert!(reads.get() < 4000, "the search is not bounded");
        // The disk repeats, so that no chain of clusters ends for want of sectors.
        let sector = disk.get(usize::try_from(offset / 512 % 8).unwrap());
        buffer.copy_from_slice(sector.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    });
    assert!(
        found
            .of_efi_vendors
            .iter()
            .all(|path| path.is_ascii() && path.len() < 80)
    );
    ensure!(found.for_efi(), "it has no boot loader");
    Ok(())
}

/// A GPT, and a FAT12 file system with `\EFI\A\GRUBX64.EFI`.
fn good_disk() -> [[u8; 512]; 8] {
    let entry = |name: &str, attributes: u8, cluster: u8| {
        [
            format!("{name:11}").as_bytes(),
            &[attributes],
            &[0; 14],
            &[cluster],
        ]
        .concat()
    };
    let system_partition = hex::decode("28732ac11ff8d211ba4b00a0c93ec93b").unwrap();
    let mut disk = [[0; 512]; 8];
    for (sector, offset, bytes) in [
        (0, 510, &[0x55, 0xaa][..]),
        (1, 0, b"EFI PART"),
        (1, 72, &[2]),
        (2, 0, &system_partition),
        (2, 32, &[3]),
        (3, 11, &[0, 2, 1, 1, 0, 1, 16, 0, 100, 0, 0xf8, 1]),
        (4, 0, &[0xff; 6]),
        (5, 0, &entry("EFI", 0x10, 2)),
        (6, 0, &entry("A", 0x10, 3)),
        (7, 0, &entry("GRUBX64 EFI", 0, 0)),
    ] {
        disk[sector][offset..][..bytes.len()].copy_from_slice(bytes);
    }
    disk
}
