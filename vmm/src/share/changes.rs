//! Finds what the host has changed among the files that the guest may have cached.
//!
//! The guest's init then asks for each one's attributes. Its half is `guest-images/init/src/refresh.rs`.

use std::collections::HashSet;
use std::io::Result;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::{Statx, StatxTimestamp};
use rustix::io::Errno;

use super::Share;
use super::nodes::{Identity, Nodes, status};

const GUESTS_INIT: u32 = 1;
/// The coarsest timestamps of any file system.
const TICK: Duration = Duration::from_secs(2);
/// The same among those that have fractions of a second.
const FINE_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub struct Version {
    identity: Identity,
    /// The size, and the time of the last write.
    contents: (u64, Duration),
    /// The mode, the owner, the group and the number of links.
    attributes: [u32; 4],
    changed: Duration,
    /// It may change again within this tick, and then look the same.
    is_unsettled: bool,
}

impl Version {
    pub fn of(status: &Statx) -> Self {
        let time = |it: StatxTimestamp| {
            Duration::new(it.tv_sec.cast_unsigned(), it.tv_nsec % 1_000_000_000)
        };
        let (identity, changed) = (Identity::of(status), time(status.stx_ctime));
        let is_coarse = identity.kind().is_dir() || changed.subsec_nanos() == 0;
        let tick = if is_coarse { TICK } else { FINE_TICK };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            identity,
            contents: (status.stx_size, time(status.stx_mtime)),
            attributes: [
                status.stx_mode.into(),
                status.stx_uid,
                status.stx_gid,
                status.stx_nlink,
            ],
            changed,
            is_unsettled: now.abs_diff(changed) < tick,
        }
    }

    /// A change that nothing else explains is a write whose time was set back.
    fn has_other_contents_than(&self, former: &Self) -> bool {
        former.is_unsettled
            || self.contents != former.contents
            || self.changed != former.changed && self.attributes == former.attributes
    }
}

fn may_differ(former: Option<Version>, present: Option<Version>) -> bool {
    former != present || former.is_some_and(|it| it.is_unsettled)
}

impl Share {
    /// Gives each change once, as a path in the share, and a directory before what is in it.
    pub fn take_changes(&self) -> Vec<PathBuf> {
        // The guest's clock starts a little after ours.
        self.state().nodes.take_changes(2 * self.timeout())
    }

    /// The guest's clock has stood still, so its caches have not aged.
    pub fn note_resumption(&self) {
        let now = Instant::now();
        (self.state().nodes.known.values_mut()).for_each(|node| node.told = now);
    }
}

impl Nodes {
    fn take_changes(&mut self, cached_for: Duration) -> Vec<PathBuf> {
        let mut changes = Vec::new();
        let root = self.version_at(ROOT_ID, c"");
        if may_differ(std::mem::replace(&mut self.root_version, root), root) {
            changes.push(PathBuf::new());
        }
        let cached =
            (self.known.iter()).filter(|(_, it)| !it.is_retired && it.told.elapsed() < cached_for);
        let mut inodes = Vec::from_iter(cached.map(|(&inode, _)| inode));
        inodes.sort_unstable();

        let mut replaced = HashSet::new();
        for inode in inodes {
            let (parent, name) = (self.known[&inode].parent, self.known[&inode].name.clone());
            let is_cut_off = replaced.contains(&parent);
            let present = self.version_at(parent, &name).filter(|_| !is_cut_off);
            let Some(node) = self.known.get_mut(&inode) else {
                continue;
            };
            let former = std::mem::replace(&mut node.version, present);
            if !is_cut_off && !may_differ(former, present) {
                continue;
            }
            let (is_replaced, is_rewritten) = match former.zip(present) {
                Some((former, present)) => (
                    former.identity != present.identity,
                    present.has_other_contents_than(&former),
                ),
                None => (true, true),
            };
            node.is_outdated = is_replaced;
            if is_replaced {
                replaced.insert(inode);
            }
            // A `--rw` file keeps its node, because the guest may be writing to it.
            if (is_replaced || is_rewritten)
                && self.by_name.is_some()
                && !node.identity.kind().is_dir()
            {
                node.is_outdated = true;
                self.retire(inode);
            }
            changes.push(self.path(inode));
        }
        changes
    }

    fn version_at(&mut self, parent: u64, name: &std::ffi::CStr) -> Option<Version> {
        let found = status(&*self.file(parent).ok()?, name);
        found.ok().map(|it| Version::of(&it))
    }

    /// For a request for attributes by `process`. ESTALE makes Linux look the name up again, but
    /// would fail another program's `fstat`.
    pub fn tell(&mut self, inode: u64, process: u32) -> Result<()> {
        if let Some(node) = self.known.get_mut(&inode) {
            node.told = Instant::now();
            if process == GUESTS_INIT && std::mem::take(&mut node.is_outdated) {
                return Err(Errno::STALE.into());
            }
        }
        Ok(())
    }
}
