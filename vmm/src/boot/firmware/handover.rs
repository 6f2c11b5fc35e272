//! What SeaBIOS and OVMF are told of the machine, through fw_cfg and the CMOS.

use anyhow::Result;
use vm_memory::{GuestMemory, GuestMemoryRegion};

use crate::boot::acpi::{Hardware, TABLE_ALIGNMENT, Tables};
use crate::devices::pc::fw_cfg::{File, padded};
use crate::devices::serial;
use crate::hv::memory::{self, GuestRam, MIB, layout};

const ROOT_FILE: &str = "etc/acpi/rsdp";
const TABLES_FILE: &str = "etc/acpi/tables";
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const TABLE_CHECKSUM: usize = 9;

/// `devices` is the AML that describes them.
pub fn files(ram: &GuestRam, vcpus: u8, devices: &[u8]) -> Result<Vec<File>> {
    let mut tables = Tables::new(Hardware::Pc, 0, vcpus, devices);
    Ok(vec![
        ("etc/e820", memory_map(ram)),
        ("etc/table-loader", loader_for(&mut tables)?),
        (ROOT_FILE, tables.root),
        (TABLES_FILE, tables.bytes),
        // There is no screen, so SeaBIOS sends a boot loader's text to this port.
        ("etc/sercon-port", serial::PORT.to_le_bytes().into()),
    ])
}

/// Older builds of OVMF take the size of memory from here.
pub fn cmos(ram: &GuestRam) -> Vec<(usize, u8)> {
    let low = memory::low_end(ram);
    let high = ram.iter().map(GuestMemoryRegion::len).sum::<u64>() - low;
    let in_64_kib = |bytes: u64| (bytes >> 16).to_le_bytes();
    let above_16_mib = (0x34..=0x35).zip(in_64_kib(low.saturating_sub(16 * MIB)));
    above_16_mib
        .chain((0x5b..=0x5d).zip(in_64_kib(high)))
        .collect()
}

fn memory_map(ram: &GuestRam) -> Vec<u8> {
    let kvms = (
        layout::KVM_PAGES.into(),
        layout::KVM_PAGES_SIZE.into(),
        E820_RESERVED,
    );
    let ranges = ram.iter().map(|it| (it.start_addr().0, it.len(), E820_RAM));
    let entry = |(start, size, kind): (u64, u64, u32)| {
        [
            &start.to_le_bytes()[..],
            &size.to_le_bytes(),
            &kind.to_le_bytes(),
        ]
        .concat()
    };
    ranges.chain([kvms]).flat_map(entry).collect()
}

/// The commands by which firmware places the tables, corrects their pointers and sums them again.
/// QEMU's `hw/acpi/bios-linker-loader.c` defines them.
fn loader_for(tables: &mut Tables) -> Result<Vec<u8>> {
    const ANYWHERE: u8 = 1;
    const WHERE_KERNELS_SEARCH: u8 = 2;
    let mut loader = Loader::default();
    loader.allocate(ROOT_FILE, WHERE_KERNELS_SEARCH);
    loader.allocate(TABLES_FILE, ANYWHERE);
    for (start, length, pointers) in &tables.pointing {
        for pointer in pointers {
            loader.add_pointer(TABLES_FILE, start + pointer)?;
        }
        loader.add_checksum(
            TABLES_FILE,
            &mut tables.bytes,
            [start + TABLE_CHECKSUM, *start, *length],
        )?;
    }
    // The root pointer has one sum for the 20 bytes of its first version, and one for all.
    loader.add_pointer(ROOT_FILE, 24)?;
    for place in [[8, 0, 20], [32, 0, tables.root.len()]] {
        loader.add_checksum(ROOT_FILE, &mut tables.root, place)?;
    }
    Ok(loader.0)
}

#[derive(Default)]
struct Loader(Vec<u8>);

impl Loader {
    fn command(&mut self, number: u32, fields: &[&[u8]]) {
        const SIZE: usize = 128;
        self.0.extend(number.to_le_bytes());
        self.0.extend(fields.concat());
        self.0.resize(self.0.len().next_multiple_of(SIZE), 0);
    }

    fn allocate(&mut self, file: &str, zone: u8) {
        self.command(1, &[&padded(file), &TABLE_ALIGNMENT.to_le_bytes(), &[zone]]);
    }

    /// The eight bytes at `offset` hold an offset among the tables.
    fn add_pointer(&mut self, file: &str, offset: usize) -> Result<()> {
        let offset = u32::try_from(offset)?.to_le_bytes();
        self.command(2, &[&padded(file), &padded(TABLES_FILE), &offset, &[8]]);
        Ok(())
    }

    /// `place` is the sum's offset, and the start and length of what it covers.
    fn add_checksum(&mut self, file: &str, contents: &mut [u8], place: [usize; 3]) -> Result<()> {
        // OVMF takes the old sum into the new one.
        contents[place[0]] = 0;
        let mut fields = padded(file);
        for number in place {
            fields.extend(u32::try_from(number)?.to_le_bytes());
        }
        self.command(3, &[&fields]);
        Ok(())
    }
}
