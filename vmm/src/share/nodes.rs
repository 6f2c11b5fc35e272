//! Keeps the server's descriptors within the process's limit.
//!
//! The server holds a descriptor for each file that it knows, and a guest may know any number: `perf
//! record` alone visits every kernel module. So this counts the guest's references, and remembers how
//! each file was reached. When too many are held, the server lets go of them, and finds each again
//! when it is next asked for. A file that the host has moved or replaced by then is stale, as on NFS.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::io;

use fuse_backend_rs::api::filesystem::{FileSystem, ROOT_ID};
use fuse_backend_rs::passthrough::PassthroughFs;
use nix::errno::Errno;

use super::AS_OURSELVES;

/// No path has more components. Moves on the host can make the remembered parents a cycle.
const DEEPEST: usize = 2048;

pub struct Nodes {
    known: HashMap<u64, Node>,
    /// Those that the server has one reference to. The root is always held, and never listed.
    held: HashSet<u64>,
    most_held: usize,
}

struct Node {
    parent: u64,
    name: CString,
    /// The guest's lookups, and the nodes that name this one as their parent.
    references: u64,
    /// An open file may lose its name, so it stays held.
    handles: u64,
}

impl Nodes {
    pub fn new(most_held: usize) -> Self {
        Self {
            known: HashMap::new(),
            held: HashSet::new(),
            most_held,
        }
    }

    /// Makes sure that the server knows these, until the next call.
    pub fn hold(&mut self, files: &PassthroughFs, inodes: &[u64]) -> io::Result<()> {
        if self.held.len() >= self.most_held {
            let is_idle = |inode: &u64| self.known[inode].handles == 0;
            for inode in self.held.extract_if(is_idle) {
                files.forget(AS_OURSELVES, inode, 1);
            }
        }
        inodes
            .iter()
            .try_for_each(|&inode| self.find_again(files, inode))
    }

    /// Takes over the reference from a lookup whose answer goes to the guest.
    pub fn add(&mut self, files: &PassthroughFs, inode: u64, parent: u64, name: &CStr) {
        if inode == ROOT_ID {
            return;
        }
        let node = self.known.entry(inode).or_insert(Node {
            parent: ROOT_ID,
            name: CString::default(),
            references: 0,
            handles: 0,
        });
        node.references += 1;
        if !self.held.insert(inode) {
            files.forget(AS_OURSELVES, inode, 1);
        }
        self.place(files, inode, parent, name);
    }

    /// Records the way to a file, if the guest knows it.
    pub fn place(&mut self, files: &PassthroughFs, inode: u64, parent: u64, name: &CStr) {
        if let Some(node) = self.known.get_mut(&inode) {
            node.name = name.into();
            let former_parent = std::mem::replace(&mut node.parent, parent);
            self.known.entry(parent).and_modify(|it| it.references += 1);
            self.forget(files, former_parent, 1);
        }
    }

    pub fn forget(&mut self, files: &PassthroughFs, mut inode: u64, mut count: u64) {
        while let Some(node) = self.known.get_mut(&inode) {
            node.references = node.references.saturating_sub(count);
            if node.references > 0 {
                break;
            }
            let parent = node.parent;
            if self.held.remove(&inode) {
                files.forget(AS_OURSELVES, inode, 1);
            }
            self.known.remove(&inode);
            (inode, count) = (parent, 1);
        }
    }

    pub fn count_handles(&mut self, inode: u64, change: i64) {
        if let Some(node) = self.known.get_mut(&inode) {
            node.handles = node.handles.saturating_add_signed(change);
        }
    }

    fn find_again(&mut self, files: &PassthroughFs, inode: u64) -> io::Result<()> {
        let (mut missing, mut next) = (Vec::new(), inode);
        while next != ROOT_ID && !self.held.contains(&next) {
            let node = self.known.get(&next).filter(|_| missing.len() < DEEPEST);
            missing.push(next);
            next = node.ok_or(Errno::ESTALE)?.parent;
        }
        for inode in missing.into_iter().rev() {
            let Node { parent, name, .. } = &self.known[&inode];
            let found = files
                .lookup(AS_OURSELVES, *parent, name)
                .or(Err(Errno::ESTALE))?;
            if found.inode != inode {
                files.forget(AS_OURSELVES, found.inode, 1);
                return Err(Errno::ESTALE.into());
            }
            self.held.insert(inode);
        }
        Ok(())
    }
}
