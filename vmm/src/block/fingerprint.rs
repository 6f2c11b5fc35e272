//! What tells a disk from an older copy of it, without reading all of either.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustix::fs::{Advice, AtFlags, FileType, Statx, StatxFlags, StatxTimestamp, fadvise, statx};
use serde::{Deserialize, Serialize};

use super::{Disk, SECTOR_SIZE};
use crate::base::lock;

const SAMPLE_SIZE: u64 = 4096;
/// Partition tables and superblocks lie near the start, and change at every mount.
const FIXED_SAMPLES: [u64; 3] = [0, 1 << 16, 1 << 20];
const SPREAD_SAMPLES: u64 = 16;
/// How many of the latest writes a disk remembers. An older copy lacks those above all.
pub const RECENT_WRITES: usize = 16;
const MOST_SAMPLES: usize = 64;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Fingerprint {
    /// The latest modification time of its files, in nanoseconds since 1970. A block device has 0.
    pub modified: u64,
    /// The same for the status change time, which no copy can be given.
    pub changed: u64,
    /// Offsets on the disk, each with the CRC-32 of the 4 KiB there.
    pub samples: Vec<(u64, u32)>,
}

impl Disk {
    pub fn fingerprint(&self) -> io::Result<Fingerprint> {
        self.refresh().map_err(io::Error::other)?;
        let stride = self.size() / SPREAD_SAMPLES / SECTOR_SIZE * SECTOR_SIZE;
        let mut offsets = Vec::from(lock(&self.state).recent.clone());
        offsets.extend((1..SPREAD_SAMPLES).map(|number| number * stride));
        offsets.extend(FIXED_SAMPLES.iter().filter(|&&at| at < self.size()));
        let samples = offsets.into_iter().map(|at| Ok((at, self.sample(at)?)));
        Ok(Fingerprint {
            modified: self.modified(),
            changed: self.changed(),
            samples: samples.collect::<io::Result<_>>()?,
        })
    }

    /// Whether the disk holds what these samples say, now that another host may have written it.
    pub fn holds(&self, samples: &[(u64, u32)]) -> bool {
        // A network file system revalidates its cache when asked for the times. A device does not.
        let is_device = |file: &&Arc<File>| status(file).is_none();
        for device in self.files.iter().filter(is_device) {
            let _ = fadvise(device, 0, None, Advice::DontNeed);
        }
        let mut samples = samples.iter().take(MOST_SAMPLES);
        self.refresh().is_ok()
            && samples.all(|&(at, checksum)| self.sample(at).is_ok_and(|found| found == checksum))
    }

    pub fn modified(&self) -> u64 {
        latest(&self.files, |file| file.stx_mtime)
    }

    /// Leaves out backing files, of which each host may have a true copy.
    pub fn changed(&self) -> u64 {
        latest(self.own_files(), |file| file.stx_ctime)
    }

    fn sample(&self, at: u64) -> io::Result<u32> {
        let size = self.size().saturating_sub(at).min(SAMPLE_SIZE);
        let mut data = vec![0; size.try_into().map_err(io::Error::other)?];
        match self.read_at(&mut data, at) {
            // The guest cannot read a NOACCESS extent either.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(0),
            read => read.map(|()| crc32fast::hash(&data)),
        }
    }
}

fn latest(files: &[Arc<File>], time: impl Fn(Statx) -> StatxTimestamp) -> u64 {
    let times = files.iter().filter_map(|file| status(file)).map(time);
    let nanoseconds = times.filter_map(|it| {
        let seconds = u64::try_from(it.tv_sec).ok()?;
        (seconds.checked_mul(1_000_000_000)?).checked_add(it.tv_nsec.into())
    });
    nanoseconds.max().unwrap_or(0)
}

/// Of a regular file, as its server has it and not as this host remembers it.
fn status(file: &File) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    let found = statx(file, c"", flags, StatxFlags::BASIC_STATS).ok()?;
    (FileType::from_raw_mode(found.stx_mode.into()).is_file()).then_some(found)
}
