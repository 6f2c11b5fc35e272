//! The header of a hosted sparse extent.

use std::fs::File;
use std::ops::Range;

use anyhow::{Result, anyhow, ensure};

use crate::block::SECTOR_SIZE;
use crate::block::file::{field, length, read_part};
use crate::block::format::Format;

const VERSION: usize = 4;
const FLAGS: usize = 8;
const CAPACITY: usize = 12;
const GRAIN_SIZE: usize = 20;
const DESCRIPTOR_OFFSET: usize = 28;
const DESCRIPTOR_SIZE: usize = 36;
const GTES_PER_GT: usize = 44;
const RGD_OFFSET: usize = 48;
const GD_OFFSET: usize = 56;
const OVERHEAD: usize = 64;
pub const UNCLEAN_SHUTDOWN: usize = 72;
const LINE_ENDS: usize = 73;
const COMPRESS_ALGORITHM: usize = 77;

const HAS_LINE_ENDS: u32 = 1 << 0;
const HAS_REDUNDANT_TABLES: u32 = 1 << 1;
const HAS_ZEROED_GRAINS: u32 = 1 << 2;
const IS_COMPRESSED: u32 = 1 << 16;
const HAS_MARKERS: u32 = 1 << 17;

const GD_AT_END: [u8; 8] = [0xff; 8];
const DEFLATE: u16 = 1;
const LARGEST_GRAIN: u64 = 2 << 20;
/// The specification allows no other number.
pub const TABLE_ENTRIES: u64 = 512;

/// Every size and offset is in bytes.
#[derive(PartialEq)]
pub struct Header {
    pub capacity: u64,
    pub grain_size: u64,
    pub descriptor: Range<u64>,
    pub directory: u64,
    pub redundant_directory: Option<u64>,
    /// No grain lies before this.
    pub overhead: u64,
    pub has_zeroed_grains: bool,
    pub is_compressed: bool,
}

impl Header {
    pub fn read(file: &File) -> Result<Self> {
        let signature = Format::Vmdk.signature();
        let mut header = read_part(file, "header", 0, SECTOR_SIZE)?;
        ensure!(
            header.starts_with(signature),
            "it is listed as SPARSE, but lacks the signature KDMV. Copy it again, or correct the \
             descriptor."
        );
        if field(&header, GD_OFFSET) == GD_AT_END {
            // A stream ends with the real header and an end-of-stream marker.
            let footer = length(file)?.saturating_sub(2 * SECTOR_SIZE);
            header = read_part(file, "footer", footer, SECTOR_SIZE)?;
            ensure!(
                header.starts_with(signature) && field(&header, GD_OFFSET) != GD_AT_END,
                "it is cut short: its footer is missing. Copy it again."
            );
            // The end of any other kind is where a guest's next grain goes.
            let stream = Self::parse(&header)?;
            ensure!(
                stream.is_compressed,
                damaged("it has a footer, and is not a stream")
            );
            return Ok(stream);
        }
        Self::parse(&header)
    }

    fn parse(header: &[u8]) -> Result<Self> {
        let word = |offset| u32::from_le_bytes(field(header, offset));
        let bytes = |offset, name: &str| {
            let sectors = u64::from_le_bytes(field(header, offset));
            ensure!(
                sectors <= 1 << 40,
                damaged(&format!("its {name} is {sectors} sectors"))
            );
            Ok(sectors * SECTOR_SIZE)
        };
        let (version, has) = (word(VERSION), |flag| word(FLAGS) & flag != 0);
        let algorithm = u16::from_le_bytes(field(header, COMPRESS_ALGORITHM));
        let is_compressed = has(IS_COMPRESSED) || algorithm != 0;
        ensure!(
            (1..=3).contains(&version)
                && (!is_compressed || algorithm == DEFLATE && has(HAS_MARKERS)),
            "it has version {version}, flags {:#x} and compression {algorithm}, which pmcvm does \
             not read. Convert it with `vmware-vdiskmanager -r OLD -t 0 NEW`.",
            word(FLAGS)
        );
        ensure!(
            !has(HAS_LINE_ENDS) || field(header, LINE_ENDS) == *b"\n \r\n",
            "it is damaged: a transfer in text mode has changed its line ends. Copy it again as \
             binary."
        );
        let (grain_size, entries) = (bytes(GRAIN_SIZE, "grain size")?, word(GTES_PER_GT));
        ensure!(
            grain_size.is_power_of_two() && grain_size <= LARGEST_GRAIN,
            damaged(&format!(
                "its grains have {grain_size} bytes, not a power of two up to {LARGEST_GRAIN}"
            ))
        );
        ensure!(
            u64::from(entries) == TABLE_ENTRIES,
            damaged(&format!(
                "its grain tables have {entries} entries, not {TABLE_ENTRIES}"
            ))
        );
        let start = bytes(DESCRIPTOR_OFFSET, "descriptor's offset")?;
        let descriptor = match start {
            0 => SECTOR_SIZE..SECTOR_SIZE,
            _ => start..start + bytes(DESCRIPTOR_SIZE, "descriptor's size")?,
        };
        // Otherwise the descriptor could lie in a grain, which a guest writes.
        let overhead = bytes(OVERHEAD, "overhead")?;
        ensure!(
            descriptor.end <= overhead,
            damaged(&format!(
                "its grains start at byte {overhead}, within its descriptor"
            ))
        );
        let is_redundant = has(HAS_REDUNDANT_TABLES) && !is_compressed;
        let redundant = is_redundant.then(|| bytes(RGD_OFFSET, "redundant directory's offset"));
        Ok(Self {
            capacity: bytes(CAPACITY, "capacity")?,
            grain_size,
            descriptor,
            directory: bytes(GD_OFFSET, "grain directory's offset")?,
            redundant_directory: redundant.transpose()?.filter(|&offset| offset != 0),
            overhead,
            has_zeroed_grains: has(HAS_ZEROED_GRAINS),
            is_compressed,
        })
    }

    pub fn grain_tables(&self) -> u64 {
        self.capacity.div_ceil(self.table_span())
    }

    /// How much of the disk one grain table maps.
    pub fn table_span(&self) -> u64 {
        self.grain_size * TABLE_ENTRIES
    }
}

pub fn damaged(fault: &str) -> anyhow::Error {
    anyhow!("it is damaged: {fault}. Copy it again, or repair it with `vmware-vdiskmanager -R`.")
}
