//! A VM's disks, as a pause or a migration sees them.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::block::{Disk, Fingerprint};

pub struct Disks {
    pub all: Vec<Arc<Disk>>,
    /// While they are unlocked, when each was last written before that.
    as_left: Option<Vec<u64>>,
}

impl Disks {
    pub fn new(all: Vec<Arc<Disk>>) -> Self {
        Self { all, as_left: None }
    }

    /// Fails if another has written to one since [`Self::unlock`].
    pub fn lock(&mut self) -> Result<()> {
        self.all.iter().try_for_each(|disk| disk.lock())?;
        if let Some(changed) = (self.as_left.as_deref()).and_then(|times| self.changed_since(times))
        {
            let name = changed.path().display().to_string();
            self.unlock();
            bail!(
                "the disk {name} has been modified since this VM let go of it, and a guest that \
                 remembers its old contents would corrupt it; `pmcvm stop` this copy, or if only \
                 the timestamp differs, take a snapshot and restore it with --trust-disks"
            );
        }
        self.as_left = None;
        Ok(())
    }

    pub fn unlock(&mut self) {
        // First, as it changes their times.
        self.all.iter().for_each(|disk| disk.write_back());
        self.as_left = Some(self.times());
        self.all.iter().for_each(|disk| disk.unlock());
    }

    pub fn flush(&self) -> Result<()> {
        self.all.iter().try_for_each(|disk| {
            (disk.flush()).with_context(|| format!("cannot flush {}", disk.path().display()))
        })
    }

    /// Flushes them, so that another host can find the same.
    pub fn fingerprints(&self) -> Result<Vec<Fingerprint>> {
        self.flush()?;
        let take = |disk: &Arc<Disk>| {
            (disk.fingerprint()).with_context(|| format!("cannot read {}", disk.path().display()))
        };
        self.all.iter().map(take).collect()
    }

    /// The modification times of the contents that the guest knows.
    pub fn times(&self) -> Vec<u64> {
        let now = || self.all.iter().map(|disk| disk.modified()).collect();
        self.as_left.clone().unwrap_or_else(now)
    }

    pub fn changed_since(&self, times: &[u64]) -> Option<&Disk> {
        let mut times = times.iter();
        let changed = (self.all.iter()).find(|disk| times.next() != Some(&disk.modified()));
        changed.map(Arc::as_ref)
    }
}

#[cfg(test)]
#[path = "disks_test.rs"]
mod tests;
