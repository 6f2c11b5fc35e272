//! Kernels and disk images.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use arbitrary::Unstructured;

use super::{edits, file_of};
use crate::block::{Access, Allowed, Disk};
use crate::boot::{Image, Kernel};
use crate::hv::memory;

const DESCRIPTOR: &str = r#"# Disk DescriptorFile
encoding="UTF-8"
CID=1
parentCID=ffffffff
createType="twoGbMaxExtentFlat"
RW 2 FLAT "data" 1
RW 2 ZERO
RW 3 VMFS "data"
"#;

pub fn kernel_or_disk(input: &mut Unstructured) -> Result<()> {
    let multiboot = |flags: u64| 0x1bad_b002 | flags << 32;
    let sum = |flags: u64| 0xe452_4ffe - flags;
    // Each as eight-byte fields at their offsets.
    let fields: &[(usize, u64)] = match input.int_in_range(0..=3)? {
        0 => return disk(input),
        // A bzImage: setup sectors, magic and version, initrd limit, flags, command line, size.
        1 => &[
            (0x1f1, 1),
            (0x202, 0x020f_5372_6448),
            (0x22c, 0x7fff_ffff),
            (0x236, 0x07ff_0001),
            (0x258, 0x10_0000),
            (0x260, 0x1000),
        ],
        // A Multiboot kernel that gives its own addresses.
        2 => &[
            (0, multiboot(1 << 16)),
            (8, sum(1 << 16) | 0x10_0000 << 32),
            (16, 0x10_0000),
            (24, 0x10_0000 << 32),
        ],
        // An ELF file with one segment.
        _ => &[
            (0, 0x0001_0102_464c_457f),
            (16, 0x1_003e_0002),
            (24, 0x10_0000),
            (32, 64),
            (52, 0x1_0038_0040),
            (64, 1),
            (88, 0x10_0000),
            (96, 0x100),
            (104, 0x200),
        ],
    };
    let mut image = vec![0; 0x500];
    for &(offset, value) in fields {
        image[offset..][..8].copy_from_slice(&value.to_le_bytes());
    }
    let header = fields[0].0 / 8 * 8..fields[fields.len() - 1].0 + 16;
    let edited = edits::binary(&image[header.clone()], input)?;
    image.splice(header, edited);

    let open = |bytes: &[u8]| Image::new(file_of(bytes).0, "the image".into());
    let initrd = input
        .arbitrary::<bool>()?
        .then(|| open(b"initrd"))
        .transpose()?;
    let ram = memory::allocate(4)?;
    Kernel::new(open(&image)?)?.load(&ram, initrd, "quiet")?;
    Ok(())
}

/// A descriptor that opens gives a disk that can be read to its end, and nothing past it.
fn disk(input: &mut Unstructured) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("disk.vmdk");
    let descriptor = edits::text(DESCRIPTOR, "RDONLY SPARSE data UTF-16 windows-1252", input)?;
    fs::write(&path, descriptor).unwrap();
    fs::write(folder.path().join("data"), [1; 8 * 512]).unwrap();
    let disk = open_confined(&path)?;
    let mut last = [0; 512];
    disk.read_at(&mut last, disk.size() - 512).unwrap();
    assert!(disk.size().is_multiple_of(512) && disk.read_at(&mut [0], disk.size()).is_err());
    // A write changes the descriptor's content ID, and must leave it a descriptor of the same disk.
    let (size, _) = (disk.size(), disk.write_at(&last, disk.size() - 512));
    drop(disk);
    assert_eq!(
        Disk::open(&path, Access::Ephemeral, &Allowed::default())
            .unwrap()
            .size(),
        size
    );
    Ok(())
}

/// Not even a flat extent may lie outside the image's folder.
fn open_confined(path: &Path) -> Result<Disk> {
    let allowed = Allowed::new(&[path.with_file_name("")])?;
    let disk = Disk::open_unlocked(path, false, &|path| allowed.admit(path))?;
    disk.lock()?;
    Ok(disk)
}

const SPARSE_DESCRIPTOR: &str = r#"CID=2
parentCID=1
parentFileNameHint="parent.vmdk"
RW 2000 SPARSE "disk.vmdk"
"#;

/// Sectors that start with these bytes.
fn sectors(starts: &[&[u8]], input: &mut Unstructured) -> Result<Vec<u8>> {
    let (mut image, is_sound) = (Vec::new(), input.ratio(1, 8)?);
    let damaged = input.choose_index(starts.len())?;
    for (number, start) in starts.iter().enumerate() {
        match number == damaged && !is_sound && !start.is_empty() {
            true => image.extend(edits::binary(start, input)?),
            false => image.extend(*start),
        }
        image.resize((number + 1) * 512, 0);
    }
    Ok(image)
}

/// Has clusters of one sector: one of data, one of zeros and a compressed one, over a backing file.
fn qcow2_image(input: &mut Unstructured) -> Result<Vec<u8>> {
    const EXCLUSIVE: u64 = 1 << 63;
    let table = |entries: &[u64]| Vec::from_iter(entries.iter().flat_map(|it| it.to_be_bytes()));
    #[rustfmt::skip]
    let mut header = table(&[
        // Magic and version; the backing file's name, and cluster bits; size.
        0x5146_49fb_0000_0003, 128, 4 << 32 | 9, 1 << 16,
        // L1 table, refcount table, snapshots and features; refcount order and header length.
        2, 512, 1024, 1 << 32, 0, 0, 0, 0, 4 << 32 | 104,
        // The backing format, and the end of extensions.
        0xe279_2aca_0000_0003, u64::from_be_bytes(*b"raw\0\0\0\0\0"), 0,
    ]);
    header.extend(b"data");
    let mut packed = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
    packed.write_all(&[3; 512])?;
    let l1_table = table(&[EXCLUSIVE | 2048, 0]);
    let l2_table = table(&[EXCLUSIVE | 2560, 1, 1 << 62 | 3072, 0]);
    let (refcount_table, refcounts) = (table(&[1536, 0]), [0, 1].repeat(7));
    let (data, packed) = ([2; 8], packed.finish()?);
    sectors(
        &[
            &header,
            &l1_table,
            &refcount_table,
            &refcounts,
            &l2_table,
            &data,
            &packed,
        ],
        input,
    )
}

/// Has grains of one sector, of which one is in the file and one is zeroed, over a parent.
fn vmdk_image(input: &mut Unstructured) -> Result<Vec<u8>> {
    let table = |entries: &[u32]| Vec::from_iter(entries.iter().flat_map(|it| it.to_le_bytes()));
    let is_stream = input.ratio(1, 4)?;
    let flags = if is_stream { 0x3_0005 } else { 7 };
    #[rustfmt::skip]
    let mut header = table(&[
        // Magic, version and flags; capacity, grain size, and the descriptor's place.
        0x564d_444b, 2, flags, 2000, 0, 1, 0, 1, 0, 1, 0,
        // Entries in a table; the two directories, and overhead.
        512, 2, 0, 3, 0, 12, 0,
    ]);
    header.push(input.int_in_range(0..=1)?);
    header.extend([b'\n', b' ', b'\r', b'\n', is_stream.into(), 0]);
    let descriptor = match input.ratio(1, 4)? {
        true => edits::text(
            SPARSE_DESCRIPTOR,
            "RDONLY FLAT ZERO data disk ffffffff",
            input,
        )?,
        false => SPARSE_DESCRIPTOR.into(),
    };
    let mut packed = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    packed.write_all(&[3; 512])?;
    let packed = packed.finish()?;
    let grain = [table(&[0, 0, packed.len().try_into()?]), packed].concat();
    let (directories, grains) = ([4, 8].map(|at| table(&[at, 0, 0, 0])), table(&[12, 1, 0]));
    let mut starts: Vec<&[u8]> = vec![&header, &descriptor, &directories[0], &directories[1]];
    starts.extend([&grains[..], &[], &[], &[]].repeat(2));
    starts.push(&grain);
    sectors(&starts, input)
}

pub fn qcow2(input: &mut Unstructured) -> Result<()> {
    sparse_disk("disk.qcow2", &qcow2_image(input)?, input)
}

pub fn sparse_vmdk(input: &mut Unstructured) -> Result<()> {
    sparse_disk("disk.vmdk", &vmdk_image(input)?, input)
}

/// Any request may fail. But a write that succeeds can be read back, and the backing file stays.
fn sparse_disk(name: &str, image: &[u8], input: &mut Unstructured) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, data) = (folder.path().join(name), folder.path().join("data"));
    fs::write(&path, image).unwrap();
    fs::write(&data, [1; 8 * 512]).unwrap();
    fs::write(folder.path().join("parent.vmdk"), DESCRIPTOR).unwrap();
    let disk = open_confined(&path)?;
    let mut outcome = Ok(());
    for _ in 0..input.int_in_range(1..=8)? {
        let at = edits::number(input)? % (disk.size() / 512) * 512;
        let size = (disk.size() - at).min(input.int_in_range(1..=4)? * 512);
        let (written, mut found) = (vec![9; size.try_into()?], vec![0; size.try_into()?]);
        outcome = outcome.and(disk.read_at(&mut found, at));
        if !disk.is_read_only() && disk.write_at(&written, at).is_ok() {
            disk.read_at(&mut found, at).unwrap();
            assert_eq!(found, written);
        }
    }
    assert!(disk.read_at(&mut [0], disk.size()).is_err());
    outcome = outcome.and(disk.flush());
    assert!(fs::read(data).unwrap() == [1; 8 * 512]);
    Ok(outcome?)
}
