//! The files that a guest has mapped: their paths, and what its page cache holds of them.

use super::layout::Layout;
use super::{Memory, PAGE};
use crate::profiler::sample::Inode;

const OVERLAY_MAGIC: u64 = 0x794c_7630;
const LONGEST_NAME: u32 = 255;
const LONGEST_PATH: usize = 4096;
const DEEPEST_PATH: usize = 256;
/// Enough for 64 bits of index.
const DEEPEST_ARRAY: usize = 16;

pub struct Files<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
}

impl<M: Memory> Files<'_, M> {
    pub fn inode_of(&self, file: u64) -> Option<Inode> {
        self.inode_at(self.memory.field(file, self.layout.at.file_inode)?)
    }

    pub fn inode_at(&self, address: u64) -> Option<Inode> {
        let (memory, at) = (self.memory, &self.layout.at);
        Some(Inode {
            address,
            number: memory.field(address, at.inode_number)?,
            size: memory.field(address, at.inode_size)?,
            modified: (
                memory.field(address, at.inode_seconds)?,
                memory.half_field(address, at.inode_nanos)?,
            ),
        })
    }

    /// From the root of its mount namespace, whatever `chroot` the process is in.
    pub fn path_of(&self, file: u64) -> Option<Vec<u8>> {
        let (memory, at) = (self.memory, &self.layout.at);
        // Other files end before that field, so what it leads to must show that it is one.
        let through_overlay = self.layout.file_user_path.filter(|&offset| {
            let steps = [at.path_dentry, at.dentry_system, at.system_magic];
            let start = file.wrapping_add(offset);
            steps
                .into_iter()
                .try_fold(start, |it, step| memory.field(it, step))
                == Some(OVERLAY_MAGIC)
        });
        let path = file.wrapping_add(through_overlay.unwrap_or(at.file_path));
        let mut dentry = memory.field(path, at.path_dentry)?;
        let mut mount = (memory.field(path, at.path_mount)?).wrapping_sub(at.mount_public);
        let mut text = Vec::new();
        for _ in 0..DEEPEST_PATH {
            if dentry == memory.field(mount, at.mount_root)? {
                let outer = memory.field(mount, at.mount_parent)?;
                if outer == mount {
                    return Some(text);
                }
                (dentry, mount) = (memory.field(mount, at.mount_point)?, outer);
                continue;
            }
            let length = memory.half_field(dentry, at.dentry_name_length)?;
            let name = memory.field(dentry, at.dentry_name)?;
            let name = memory.up_to(name, length.min(LONGEST_NAME) as usize);
            text = [b"/", &name[..], &text].concat();
            let parent = memory.field(dentry, at.dentry_parent)?;
            // A file such as a memfd is in no directory.
            if parent == dentry || text.len() > LONGEST_PATH {
                return Some(text).filter(|it| it.len() <= LONGEST_PATH);
            }
            dentry = parent;
        }
        None
    }

    /// One page of a file, if the guest has it in memory.
    pub fn page(&self, inode: &Inode, index: u64) -> Option<Vec<u8>> {
        let (memory, layout) = (self.memory, self.layout);
        let cache = memory.field(inode.address, layout.at.inode_cache)?;
        let folio = self.folio(cache, index)?;
        let place_in_folio = || {
            let is_ready = memory.word(folio)? >> (layout.up_to_date_bit % 64) & 1 != 0;
            let is_ours = memory.field(folio, layout.at.page_cache)? == cache;
            let first = memory.field(folio, layout.at.page_index)?;
            index.checked_sub(first).filter(|_| is_ready && is_ours)
        };
        let place = place_in_folio()?;
        let frame =
            (folio.checked_sub(layout.page_array(memory)?)?).checked_div(layout.page_size)?;
        let physical = frame.checked_add(place)?.checked_mul(PAGE)?;
        let bytes = memory.array::<4096>(layout.direct_map(memory)?.checked_add(physical)?)?;
        // The guest may be running, and have given the page to another file meanwhile.
        (place_in_folio()? == place).then(|| bytes.into())
    }

    /// Looks in an XArray. An entry that ends in binary 10 is a node or, if it is small, the number
    /// of the first slot of a large folio.
    fn folio(&self, cache: u64, index: u64) -> Option<u64> {
        let (memory, at) = (self.memory, &self.layout.at);
        let width = at.node_slots_end.checked_sub(at.node_slots)? / 8;
        let (mut entry, mut rest) = (memory.field(cache, at.cache_pages)?, index);
        // An array that has only the first page needs no node.
        if entry & 3 != 2 && index != 0 {
            return None;
        }
        for _ in 0..DEEPEST_ARRAY {
            if entry & 3 != 2 {
                return Some(entry).filter(|it| it & 3 == 0);
            }
            let node = entry - 2;
            let [shift] = memory.array(node.wrapping_add(at.node_shift))?;
            let slot = |number: u64| {
                let slots = node.wrapping_add(at.node_slots);
                (number < width).then(|| memory.field(slots, 8 * number))?
            };
            entry = slot(rest.checked_shr(shift.into())?)?;
            if entry & 3 == 2 && entry < PAGE {
                entry = slot(entry >> 2)?;
            }
            rest &= (1 << shift) - 1;
        }
        None
    }
}
