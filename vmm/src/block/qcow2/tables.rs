//! Finds the clusters that hold a qcow2 image's metadata, and checks what imago takes on trust.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

use super::header::{Header, damaged};
use crate::block::SECTOR_SIZE;
use crate::block::chain::at_most;
use crate::block::file::{ensure_reaches, length, read_part};

/// The bits of a table's entry that hold a cluster's offset.
pub const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metadata {
    /// The header, the L1 table or the refcount table.
    Root,
    L2Table,
    RefcountBlock,
}

/// Each cluster of metadata, by its offset.
pub type Clusters = BTreeMap<u64, Metadata>;

pub fn survey(file: &File, header: &Header) -> Result<Clusters> {
    let cluster_size = header.cluster_size();
    let mut clusters = Clusters::new();
    let mut add = |offset: u64, kind| {
        ensure!(
            offset.is_multiple_of(cluster_size) && clusters.insert(offset, kind).is_none(),
            damaged(&format!("its tables overlap at byte {offset}"))
        );
        Ok(())
    };
    for root in [&(0..1), &header.l1_table, &header.refcount_table] {
        let mut offsets = root.clone().step_by(cluster_size.try_into()?);
        offsets.try_for_each(|offset| add(offset, Metadata::Root))?;
    }
    for (root, name, kind) in [
        (&header.l1_table, "L2 tables", Metadata::L2Table),
        (&header.refcount_table, "refcounts", Metadata::RefcountBlock),
    ] {
        let offsets = entries(file, name, root)?
            .into_iter()
            .map(|entry| entry & OFFSET_MASK);
        let mut last = None;
        for offset in offsets.filter(|&offset| offset != 0) {
            add(offset, kind)?;
            last = last.max(Some(offset));
        }
        let Some(last) = last else { continue };
        ensure_reaches(file, name, last + cluster_size)?;
    }

    // Reading every L2 table would delay the boot. Refcounts past the end are a copy that was cut
    // short, or clusters that a crash has leaked, and only the tables tell which.
    let tables = (clusters.iter().rev()).filter(|(_, kind)| **kind == Metadata::L2Table);
    let to_read = if has_refcounts_past_end(file, header)? {
        usize::MAX
    } else {
        1
    };
    for (&table, _) in tables.take(to_read) {
        check_data(file, header, table)?;
    }
    Ok(clusters)
}

fn has_refcounts_past_end(file: &File, header: &Header) -> Result<bool> {
    let cluster_size = header.cluster_size();
    let first_bit = length(file)?.div_ceil(cluster_size) << header.refcount_order;
    let (index, within) = (first_bit / 8 / cluster_size, first_bit / 8 % cluster_size);
    let blocks = entries(file, "refcounts", &header.refcount_table)?;
    let Some(block @ 1..) = (blocks.get(at_most(index, usize::MAX))).map(|it| it & OFFSET_MASK)
    else {
        return Ok(false);
    };
    let mut rest = read_part(file, "refcounts", block + within, cluster_size - within)?;
    rest[0] >>= first_bit % 8;
    Ok(rest.iter().any(|&byte| byte != 0))
}

fn check_data(file: &File, header: &Header, l2_table: u64) -> Result<()> {
    let offset_bits = 62 - (header.cluster_bits - 8);
    let last_sector = |entry: u64| match entry & COMPRESSED {
        0 => entry & OFFSET_MASK,
        _ => {
            let further_sectors = (entry % COMPRESSED) >> offset_bits;
            (entry % (1 << offset_bits) / SECTOR_SIZE + further_sectors) * SECTOR_SIZE
        }
    };
    let table = l2_table..l2_table + header.cluster_size();
    let last = entries(file, "L2 tables", &table)?
        .into_iter()
        .map(last_sector)
        .max();
    ensure_reaches(file, "data", last.unwrap_or(0) + 1)
}

/// A cluster of metadata with a refcount of 0 would be given to the guest's data.
pub fn check_refcounts(file: &File, header: &Header, clusters: &Clusters) -> Result<()> {
    let blocks = entries(file, "refcounts", &header.refcount_table)?;
    let (width, block_bits) = (1 << header.refcount_order, header.cluster_size() * 8);
    for &offset in clusters.keys() {
        let bit = (offset >> header.cluster_bits) * width;
        let block = blocks.get(at_most(bit / block_bits, usize::MAX));
        let mut bytes = [0; 8];
        if let Some(block @ 1..) = block.map(|entry| entry & OFFSET_MASK) {
            let size = at_most(width.div_ceil(8), bytes.len());
            file.read_exact_at(&mut bytes[..size], block + bit % block_bits / 8)?;
        }
        ensure!(
            u64::from_le_bytes(bytes) >> (bit % 8) << (64 - width) != 0,
            damaged(&format!("its table at byte {offset} has a refcount of 0"))
        );
    }
    Ok(())
}

fn entries(file: &File, name: &str, table: &Range<u64>) -> Result<Vec<u64>> {
    let bytes = read_part(file, name, table.start, table.end - table.start)?;
    let entries = bytes.as_chunks().0.iter().copied();
    Ok(entries.map(u64::from_be_bytes).collect())
}
