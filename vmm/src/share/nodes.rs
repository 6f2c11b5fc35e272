//! The files that the guest knows, each by a number that is never used again.
//!
//! A file is held by a descriptor, and a guest may know any number: `perf record` alone visits every
//! kernel module. So this also remembers how each was reached. When too many are held, it lets go of
//! them, and finds each again when it is next asked for. A file that the host has moved or replaced
//! by then is stale, as on NFS, and Linux looks its path up anew.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::Result;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use fuse_backend_rs::api::filesystem::ROOT_ID;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, makedev, openat, statx};
use rustix::io::Errno;

use super::Access;
use super::changes::Version;

/// No path has more components. Moves on the host can make the remembered parents a cycle.
const DEEPEST: usize = 2048;

/// A descriptor for a file itself, even if that is a symbolic link, and not for its contents.
pub struct Found {
    pub file: File,
    pub status: Statx,
}

/// Two mounts of one directory may have different mounts below them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
    mount: u64,
    kind: u32,
}

impl Found {
    pub fn new(file: File) -> Result<Self> {
        let status = status(&file, c"")?;
        Ok(Self { file, status })
    }

    pub fn at(directory: &File, name: &CStr) -> Result<Self> {
        Self::open(directory, name, OFlags::empty())
    }

    /// Asking for a directory is what makes an automounter mount it.
    pub fn mounted(directory: &File, name: &CStr) -> Result<Self> {
        let found = Self::at(directory, name)?;
        match found.identity().kind() {
            FileType::Directory => Self::open(directory, name, OFlags::DIRECTORY).or(Ok(found)),
            _ => Ok(found),
        }
    }

    fn open(directory: &File, name: &CStr, flags: OFlags) -> Result<Self> {
        let flags = flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(openat(directory, name, flags, Mode::empty())?.into())
    }

    pub fn identity(&self) -> Identity {
        Identity::of(&self.status)
    }
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        Self {
            device: makedev(status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            mount: status.stx_mnt_id,
            kind: u32::from(status.stx_mode) & libc::S_IFMT,
        }
    }

    pub fn kind(self) -> FileType {
        FileType::from_raw_mode(self.kind)
    }
}

/// Of `name` in a directory, or with an empty name of the file itself.
pub fn status(file: &File, name: &CStr) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    Ok(statx(
        file,
        name,
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::MNT_ID,
    )?)
}

pub struct Nodes {
    pub(super) known: HashMap<u64, Node>,
    by_identity: HashMap<Identity, u64>,
    /// In a read-only share, which has this in place of `by_identity`, a node stands for one name.
    /// The guest caches names there for good, so it must be told of each that the host changes.
    pub(super) by_name: Option<HashMap<(u64, CString), u64>>,
    pub(super) root_version: Option<Version>,
    root: Arc<File>,
    /// The others' descriptors.
    held: HashMap<u64, Arc<File>>,
    most_held: usize,
    /// So many stayed held the last time, because they were open.
    kept: usize,
    last: u64,
}

pub struct Node {
    pub identity: Identity,
    pub parent: u64,
    pub name: CString,
    /// The oldest that the guest may have cached. `None` once the name is gone.
    pub version: Option<Version>,
    /// When the guest last got its attributes.
    pub told: Instant,
    /// The guest's init is due to look its name up again.
    pub is_outdated: bool,
    /// Its name has a new node. Only a program that has it open still uses it.
    pub is_retired: bool,
    /// The guest's lookups, and the nodes that name this one as their parent.
    references: u64,
    /// An open file may lose its name, so it stays held.
    handles: u64,
    /// The guest has been told that the name leads elsewhere now.
    is_displaced: bool,
}

impl Nodes {
    pub fn new(root: Found, access: Access, most_held: usize) -> Self {
        Self {
            by_name: (access == Access::ReadOnly).then(HashMap::new),
            root_version: Some(Version::of(&root.status)),
            known: HashMap::new(),
            by_identity: HashMap::new(),
            root: root.file.into(),
            held: HashMap::new(),
            most_held,
            kept: 0,
            last: ROOT_ID,
        }
    }

    pub fn file(&mut self, inode: u64) -> Result<Arc<File>> {
        let (mut missing, mut next) = (Vec::new(), inode);
        let mut file = loop {
            if let Some(file) = (next == ROOT_ID)
                .then_some(&self.root)
                .or(self.held.get(&next))
            {
                break Arc::clone(file);
            }
            let node = self.known.get(&next).filter(|_| missing.len() < DEEPEST);
            missing.push(next);
            next = node.ok_or(Errno::STALE)?.parent;
        };
        for inode in missing.into_iter().rev() {
            let node = &self.known[&inode];
            let found = Found::mounted(&file, &node.name).ok();
            let found = found.filter(|it| it.identity() == node.identity);
            file = found.ok_or(Errno::STALE)?.file.into();
            self.hold(inode, Arc::clone(&file));
        }
        Ok(file)
    }

    /// For a request that reached the file by its name, which the guest may have cached while the
    /// host gave it to another file. Linux answers ESTALE by looking the name up and trying again.
    /// If it comes back to this file, it had a descriptor for it, so the second try is let through.
    pub fn file_if_in_place(&mut self, inode: u64) -> Result<Arc<File>> {
        let file = self.file(inode)?;
        let Some(node) = self.known.get(&inode).filter(|node| !node.is_displaced) else {
            return Ok(file);
        };
        let (identity, parent, name) = (node.identity, node.parent, node.name.clone());
        match self.file(parent).and_then(|parent| status(&parent, &name)) {
            Ok(found) if Identity::of(&found) == identity => Ok(file),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Ok(file),
            _ => {
                self.known
                    .entry(inode)
                    .and_modify(|node| node.is_displaced = true);
                Err(Errno::STALE.into())
            }
        }
    }

    fn hold(&mut self, inode: u64, file: Arc<File>) {
        if self.held.len() >= self.most_held + self.kept {
            let is_irreplaceable = |node: &Node| node.handles > 0 || node.is_retired;
            self.held
                .retain(|inode, _| is_irreplaceable(&self.known[inode]));
            self.kept = self.held.len();
        }
        self.held.insert(inode, file);
    }

    /// Counts a lookup whose answer goes to the guest.
    pub fn add(&mut self, found: Found, parent: u64, name: &CStr) -> u64 {
        let identity = found.identity();
        let is_directory = |identity: Identity| identity.kind().is_dir();
        let known = match &self.by_name {
            // An overlay cannot let go of a directory that is in use, so its node follows its name.
            Some(by_name) => by_name.get(&(parent, name.into())).filter(|inode| {
                let former = self.known[inode].identity;
                former == identity || is_directory(former) && is_directory(identity)
            }),
            None => self.by_identity.get(&identity),
        };
        let inode = known.copied().unwrap_or(self.last + 1);
        self.last = self.last.max(inode);
        let node = self.known.entry(inode).or_insert_with(|| Node {
            identity,
            parent: ROOT_ID,
            name: CString::default(),
            version: Some(Version::of(&found.status)),
            told: Instant::now(),
            is_outdated: false,
            is_retired: false,
            references: 0,
            handles: 0,
            is_displaced: false,
        });
        node.references += 1;
        (node.identity, node.told, node.is_outdated) = (identity, Instant::now(), false);
        match &mut self.by_name {
            Some(by_name) => by_name.insert((parent, name.into()), inode),
            None => self.by_identity.insert(identity, inode),
        };
        self.hold(inode, found.file.into());
        self.move_to(inode, parent, name);
        inode
    }

    /// Records the way to a file, if the guest knows it.
    pub fn place(&mut self, identity: Identity, parent: u64, name: &CStr) {
        if let Some(&inode) = self.by_identity.get(&identity) {
            self.move_to(inode, parent, name);
        }
    }

    fn move_to(&mut self, inode: u64, parent: u64, name: &CStr) {
        if let Some(node) = self.known.get_mut(&inode) {
            (node.name, node.is_displaced) = (name.into(), false);
            let former_parent = std::mem::replace(&mut node.parent, parent);
            self.known.entry(parent).and_modify(|it| it.references += 1);
            self.forget(former_parent, 1);
        }
    }

    /// For a file that is about to lose its last name, or has. Our descriptor would keep its space
    /// in use until the guest forgets it, and on NFS keep its directory from being removed.
    pub fn let_go_unless_open(&mut self, status: &Statx) {
        let identity = Identity::of(status);
        if let Some(inode) = self.by_identity.get(&identity)
            && identity.kind().is_file()
            && self.known[inode].handles == 0
        {
            self.held.remove(inode);
        }
    }

    /// The host may give a removed file's inode number to a new one at once.
    pub fn note_removal(&mut self, status: &Statx) {
        let identity = Identity::of(status);
        if (self.by_identity.get(&identity)).is_some_and(|inode| !self.held.contains_key(inode)) {
            self.by_identity.remove(&identity);
        }
    }

    pub fn forget(&mut self, mut inode: u64, mut count: u64) {
        while let Some(node) = self.known.get_mut(&inode) {
            node.references = node.references.saturating_sub(count);
            if node.references > 0 {
                break;
            }
            let parent = node.parent;
            if self.by_identity.get(&node.identity) == Some(&inode) {
                self.by_identity.remove(&node.identity);
            }
            self.retire(inode);
            self.held.remove(&inode);
            self.known.remove(&inode);
            (inode, count) = (parent, 1);
        }
    }

    /// In a read-only share, the next lookup of its name makes a new node, with nothing cached.
    pub fn retire(&mut self, inode: u64) {
        if let (Some(by_name), Some(node)) = (&mut self.by_name, self.known.get_mut(&inode)) {
            let place = (node.parent, node.name.clone());
            if by_name.get(&place) == Some(&inode) {
                by_name.remove(&place);
            }
            node.is_retired = true;
        }
    }

    pub fn count_handles(&mut self, inode: u64, change: i64) {
        if let Some(node) = self.known.get_mut(&inode) {
            node.handles = node.handles.saturating_add_signed(change);
        }
    }

    pub fn is_open(&self, inode: u64) -> bool {
        self.known.get(&inode).is_some_and(|node| node.handles > 0)
    }

    pub fn kind(&self, inode: u64) -> FileType {
        (self.known.get(&inode)).map_or(FileType::Directory, |node| node.identity.kind())
    }

    /// From the share's root, as the guest last reached it.
    pub fn path(&self, inode: u64) -> PathBuf {
        let nodes = std::iter::successors(self.known.get(&inode), |it| self.known.get(&it.parent));
        let names = Vec::from_iter(
            nodes
                .take(DEEPEST)
                .map(|it| OsStr::from_bytes(it.name.to_bytes())),
        );
        names.into_iter().rev().collect()
    }
}
