//! Reads a qcow2 header, and refuses all that imago would misread or that is too large.

use std::fs::File;
use std::ops::Range;

use anyhow::{Result, anyhow, bail, ensure};

use crate::block::SECTOR_SIZE;
use crate::block::file::{field, read_padded, read_part};
use crate::block::format::Format;
use crate::block::layout::Backing;

const VERSION: usize = 4;
const BACKING_FILE_OFFSET: usize = 8;
const BACKING_FILE_SIZE: usize = 16;
const CLUSTER_BITS: usize = 20;
const SIZE: usize = 24;
const CRYPT_METHOD: usize = 32;
const L1_SIZE: usize = 36;
const L1_TABLE_OFFSET: usize = 40;
const REFCOUNT_TABLE_OFFSET: usize = 48;
const REFCOUNT_TABLE_CLUSTERS: usize = 56;
const NB_SNAPSHOTS: usize = 60;
pub const V2_LENGTH: usize = 72;
const INCOMPATIBLE_FEATURES: usize = 72;
const AUTOCLEAR_FEATURES: usize = 88;
const REFCOUNT_ORDER: usize = 96;
const HEADER_LENGTH: usize = 100;

const END_OF_EXTENSIONS: u32 = 0;
const BACKING_FORMAT: u32 = 0xe279_2aca;
const FEATURE_NAMES: u32 = 0x6803_f857;
const FEATURE_NAME_SIZE: usize = 48;

const REPAIR: &str = "Repair it with `qemu-img check -r all`";
const CONVERT: &str = "Make a plain copy with `qemu-img convert -O qcow2 OLD NEW.qcow2`";
/// The incompatible features, from bit 0 on, each with its remedy.
const FEATURES: [(&str, &str); 5] = [
    ("was not closed cleanly, and has lazy refcounts", REPAIR),
    ("is marked as corrupt", REPAIR),
    ("has an external data file", CONVERT),
    ("is compressed with zstd", CONVERT),
    ("has extended L2 entries", CONVERT),
];

pub const ENTRY_SIZE: u64 = 8;
const LARGEST_DISK: u64 = 64 << 40;
/// Of the L1 table and of the refcount table, which stay in memory.
const LARGEST_TABLE: u64 = 2 << 20;

pub struct Header {
    pub size: u64,
    pub cluster_bits: u32,
    pub refcount_order: u32,
    pub l1_table: Range<u64>,
    pub refcount_table: Range<u64>,
    pub backing: Option<Backing>,
    /// Why it must not be written, and how to change that.
    pub unwritable: Option<&'static str>,
}

impl Header {
    pub fn read(file: &File) -> Result<Self> {
        let start = read_part(file, "header", 0, SECTOR_SIZE)?;
        let word = |offset| u32::from_be_bytes(field(&start, offset));
        let long = |offset| u64::from_be_bytes(field(&start, offset));
        ensure!(
            start.starts_with(Format::Qcow2.signature()),
            "it is listed as qcow2, but lacks that signature. Correct the format with \
             `qemu-img rebase -u`."
        );
        let (features, autoclear, refcount_order, length) = match word(VERSION) {
            2 => (0, 0, 4, V2_LENGTH),
            3 => (
                long(INCOMPATIBLE_FEATURES),
                long(AUTOCLEAR_FEATURES),
                word(REFCOUNT_ORDER),
                word(HEADER_LENGTH).try_into()?,
            ),
            other => bail!("it has qcow version {other}, and pmcvm reads 2 and 3. {CONVERT}."),
        };
        ensure!(
            word(CRYPT_METHOD) == 0,
            "it is encrypted. {CONVERT}, giving that command the key with --object and --image-opts."
        );
        if features != 0 {
            let bit = features.trailing_zeros();
            match FEATURES.get(usize::try_from(bit)?) {
                Some((feature, remedy)) => bail!("it {feature}. {remedy}."),
                None => bail!("it has the unknown incompatible feature {bit}. {CONVERT}."),
            }
        }
        let (cluster_bits, size) = (word(CLUSTER_BITS), long(SIZE));
        ensure!(
            (9..=21).contains(&cluster_bits) && refcount_order <= 6,
            damaged(&format!(
                "its cluster_bits are {cluster_bits} and its refcount_order is {refcount_order}"
            ))
        );
        ensure!(
            (SECTOR_SIZE..=LARGEST_DISK).contains(&size),
            "its disk has {size} bytes, and must have {SECTOR_SIZE} bytes to {} TiB. \
             Change that with `qemu-img resize`.",
            LARGEST_DISK >> 40
        );
        let cluster_size = 1 << cluster_bits;
        let table = |name: &str, offset: u64, size: u64| {
            ensure!(
                size <= LARGEST_TABLE,
                "it is too large: its {name} has {size} bytes, and the limit is {LARGEST_TABLE}. \
                 {CONVERT}."
            );
            ensure!(
                size > 0 && (1..1 << 56).contains(&offset) && offset.is_multiple_of(cluster_size),
                damaged(&format!("its {name} has {size} bytes at byte {offset}"))
            );
            Ok(offset..offset + size)
        };
        let l1_entries = u64::from(word(L1_SIZE));
        let l1_table = table("L1 table", long(L1_TABLE_OFFSET), l1_entries * ENTRY_SIZE)?;
        ensure!(
            l1_entries >= size.div_ceil(cluster_size / ENTRY_SIZE * cluster_size),
            damaged(&format!("{l1_entries} L1 entries cannot map {size} bytes"))
        );
        let refcount_size = u64::from(word(REFCOUNT_TABLE_CLUSTERS)) * cluster_size;
        let mut cluster = vec![0; cluster_size.try_into()?];
        read_padded(file, &mut cluster, 0)?;
        Ok(Self {
            size: size / SECTOR_SIZE * SECTOR_SIZE,
            cluster_bits,
            refcount_order,
            l1_table,
            refcount_table: table("refcount table", long(REFCOUNT_TABLE_OFFSET), refcount_size)?,
            backing: backing(&cluster, length)?,
            unwritable: unwritable(word(NB_SNAPSHOTS), autoclear),
        })
    }

    pub fn cluster_size(&self) -> u64 {
        1 << self.cluster_bits
    }
}

fn unwritable(snapshots: u32, autoclear_features: u64) -> Option<&'static str> {
    if snapshots != 0 {
        // imago releases a snapshot's L2 table in the same write that counts the table's copy.
        return Some(
            "it has internal snapshots, which a crash during a write could damage. Put an overlay \
             on it with `qemu-img create -f qcow2 -F qcow2 -b OLD NEW.qcow2`",
        );
    }
    (autoclear_features != 0).then_some(
        "it has dirty bitmaps, and its incremental backups would miss the guest's writes. Remove \
         them with `qemu-img bitmap --remove`",
    )
}

fn backing(cluster: &[u8], header_length: usize) -> Result<Option<Backing>> {
    let offset = usize::try_from(u64::from_be_bytes(field(cluster, BACKING_FILE_OFFSET)))?;
    let size = usize::try_from(u32::from_be_bytes(field(cluster, BACKING_FILE_SIZE)))?;
    // In an old image the name follows the header at once, with no end of extensions between.
    let end = if offset == 0 { cluster.len() } else { offset };
    let extensions = cluster.get(header_length..end);
    let format = backing_format(extensions.ok_or_else(|| damaged("its header has no end"))?)?;
    if offset == 0 || size == 0 {
        return Ok(None);
    }
    let name = cluster[offset..].get(..size).map(str::from_utf8);
    let Some(Ok(name)) = name else {
        return Err(damaged("the name of its backing file is not text"));
    };
    let format = match format {
        Some(b"raw" | b"file" | b"host_device") => None,
        Some(b"qcow2") => Some(Format::Qcow2),
        Some(b"vmdk") => Some(Format::Vmdk),
        Some(other) => bail!(
            "its backing file {name} has the format {}, which pmcvm does not read. {CONVERT}.",
            other[..other.len().min(16)].escape_ascii()
        ),
        None => bail!(
            "it does not say what format its backing file {name} has, and pmcvm does not guess. \
             Record it with `qemu-img rebase -u -b BACKING -F FORMAT IMAGE`."
        ),
    };
    Ok(Some(Backing {
        name: name.to_owned(),
        format,
        content_id: None,
    }))
}

fn backing_format(mut extensions: &[u8]) -> Result<Option<&[u8]>> {
    let mut format = None;
    while let Some((head, rest)) = extensions.split_first_chunk::<8>() {
        let kind = u32::from_be_bytes(field(head, 0));
        let size = usize::try_from(u32::from_be_bytes(field(head, 4)))?;
        // imago panics on part of a feature's name.
        let is_whole = kind != FEATURE_NAMES || size.is_multiple_of(FEATURE_NAME_SIZE);
        let data = rest.get(..size).filter(|_| is_whole);
        let fault = || damaged(&format!("its header extension {kind:#x} has {size} bytes"));
        match (kind, data) {
            (END_OF_EXTENSIONS, _) => break,
            (_, None) => return Err(fault()),
            (BACKING_FORMAT, _) => format = data,
            _ => {}
        }
        extensions = rest.get(size.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(format)
}

pub fn damaged(fault: &str) -> anyhow::Error {
    anyhow!("it is damaged: {fault}. Copy it again, or repair it with `qemu-img check -r all`.")
}
