//! The bytes of a program's file, wherever it is.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use crate::profiler::linux::PAGE;
use crate::profiler::protocol::MOST_PAGES_AT_ONCE;
use crate::profiler::sample::Inode;

const LARGEST_TABLE: u64 = 256 << 20;
const MOST_TABLE_BYTES: u64 = 2 << 30;

/// Part of a file, of which the guest may have only some pages in memory.
#[derive(Default)]
pub struct Sparse {
    /// Zero in the holes.
    pub bytes: Vec<u8>,
    /// In order.
    pub holes: Vec<Range<usize>>,
}

impl Sparse {
    pub fn has(&self, part: Range<usize>) -> bool {
        let next = self.holes.partition_point(|hole| hole.end <= part.start);
        part.end <= self.bytes.len() && self.holes.get(next).is_none_or(|it| it.start >= part.end)
    }

    pub fn whole(self) -> Option<Vec<u8>> {
        self.holes.is_empty().then_some(self.bytes)
    }
}

impl From<Vec<u8>> for Sparse {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            holes: Vec::new(),
        }
    }
}

/// The room that is left for the tables of all files. A guest chooses how large they claim to be.
pub struct Allowance(Cell<u64>);

impl Default for Allowance {
    fn default() -> Self {
        Self(MOST_TABLE_BYTES.into())
    }
}

impl Allowance {
    pub fn take(&self, bytes: u64) -> Option<usize> {
        let left = (self.0.get().checked_sub(bytes)).filter(|_| bytes <= LARGEST_TABLE)?;
        self.0.set(left);
        bytes.try_into().ok()
    }
}

/// A guest's page cache.
pub trait PageCache {
    /// As the answer to [`Query::ReadFile`](crate::profiler::protocol::Query::ReadFile).
    fn pages(&self, inode: Inode, first_page: u64, pages: u16) -> Vec<u8>;
}

pub enum Contents<'a> {
    /// It reads as absent once it has been changed.
    OnHost(File, (u64, SystemTime)),
    InGuest(&'a dyn PageCache, Inode),
    Bytes(Vec<u8>),
}

impl Contents<'_> {
    pub fn on_host(file: File) -> Option<Self> {
        version_of(&file).map(|version| Self::OnHost(file, version))
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::OnHost(_, (size, _)) => *size,
            Self::InGuest(_, inode) => inode.size,
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }

    pub fn read(&self, offset: u64, length: u64, allowance: &Allowance) -> Option<Sparse> {
        let end = (offset.checked_add(length)).filter(|&end| end <= self.size())?;
        let mut part = Sparse::from(vec![0; allowance.take(length)?]);
        match self {
            Self::OnHost(file, version) => {
                file.read_exact_at(&mut part.bytes, offset).ok()?;
                version_of(file).filter(|now| now == version)?;
            }
            Self::InGuest(cache, inode) => fill(&mut part, offset..end, *cache, *inode)?,
            Self::Bytes(bytes) => {
                (part.bytes).copy_from_slice(&bytes[offset.try_into().ok()?..end.try_into().ok()?]);
            }
        }
        Some(part)
    }
}

fn version_of(file: &File) -> Option<(u64, SystemTime)> {
    let status = file.metadata().ok()?;
    Some((status.len(), status.modified().ok()?))
}

fn fill(part: &mut Sparse, wanted: Range<u64>, cache: &dyn PageCache, inode: Inode) -> Option<()> {
    let pages = wanted.start / PAGE..wanted.end.div_ceil(PAGE);
    let (mut skip, mut done) = ((wanted.start % PAGE) as usize, 0);
    for first in pages.clone().step_by(MOST_PAGES_AT_ONCE.into()) {
        let count = (pages.end - first).min(MOST_PAGES_AT_ONCE.into());
        let answer = cache.pages(inode, first, count.try_into().ok()?);
        let mut rest = &answer[..];
        for _ in 0..count {
            let place = done..part.bytes.len().min(done + 4096 - skip);
            if *rest.split_off_first()? == 0 {
                part.holes.push(place.clone());
            } else {
                let page = rest.split_off(..4096)?;
                part.bytes[place.clone()].copy_from_slice(&page[skip..][..place.len()]);
            }
            (skip, done) = (0, place.end);
        }
    }
    Some(())
}
