//! Where one build of Linux keeps what we read of its processes.

use std::ops::Range;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::btf::Btf;
use super::{Kernel, Memory};

/// Linux's own limit.
const MOST_CPUS: u32 = 8192;

/// Declares [`Offsets`]. A field that has been renamed has each of its names.
macro_rules! offsets {
    ($($field:ident: $path:literal $(| $other:literal)*,)*) => {
        /// Those that every supported kernel has.
        #[derive(Clone, Deserialize, Serialize)]
        pub struct Offsets {
            $(pub $field: u64,)*
        }

        impl Offsets {
            fn of(btf: &Btf) -> Result<Self> {
                Ok(Self {
                    $($field: btf.offset($path)$(.or_else(|| btf.offset($other)))*
                        .context(concat!("its BTF lacks ", $path))?,)*
                })
            }
        }
    };
}

offsets! {
    task_tid: "task_struct.pid",
    task_pid: "task_struct.tgid",
    task_name: "task_struct.comm",
    task_leader: "task_struct.group_leader",
    task_flags: "task_struct.flags",
    task_mm: "task_struct.mm",
    task_stack: "task_struct.stack",
    tss_trampoline: "tss_struct.x86_tss.sp0",
    tss_user_sp: "tss_struct.x86_tss.sp2",
    mm_root: "mm_struct.pgd",
    mm_id: "mm_struct.context.ctx_id",
    mm_flushes: "mm_struct.context.tlb_gen",
    mm_vdso: "mm_struct.context.vdso",
    mm_areas: "mm_struct.mm_mt.ma_root" | "mm_struct.mmap",
    mm_area_count: "mm_struct.map_count",
    mm_code_pages: "mm_struct.exec_vm",
    mm_code_start: "mm_struct.start_code",
    mm_stack_start: "mm_struct.start_stack",
    area_start: "vm_area_struct.vm_start",
    area_end: "vm_area_struct.vm_end",
    area_flags: "vm_area_struct.vm_flags" | "vm_area_struct.flags",
    area_page: "vm_area_struct.vm_pgoff",
    area_file: "vm_area_struct.vm_file",
    file_path: "file.f_path",
    file_inode: "file.f_inode",
    inode_number: "inode.i_ino",
    inode_size: "inode.i_size",
    inode_seconds: "inode.i_mtime_sec" | "inode.__i_mtime.tv_sec" | "inode.i_mtime.tv_sec",
    inode_nanos: "inode.i_mtime_nsec" | "inode.__i_mtime.tv_nsec" | "inode.i_mtime.tv_nsec",
    inode_cache: "inode.i_mapping",
    cache_pages: "address_space.i_pages.xa_head",
    node_shift: "xa_node.shift",
    node_slots: "xa_node.slots",
    node_slots_end: "xa_node.tags",
    page_cache: "page.mapping",
    page_index: "folio.index" | "page.index",
    path_mount: "path.mnt",
    path_dentry: "path.dentry",
    dentry_parent: "dentry.d_parent",
    dentry_name: "dentry.d_name.name",
    dentry_name_length: "dentry.d_name.len",
    dentry_system: "dentry.d_sb",
    system_magic: "super_block.s_magic",
    mount_public: "mount.mnt",
    mount_root: "mount.mnt.mnt_root",
    mount_parent: "mount.mnt_parent",
    mount_point: "mount.mnt_mountpoint",
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Layout {
    pub at: Offsets,
    pub cpus: Cpus,
    /// These four are per-CPU variables.
    pub apic_id: u64,
    pub current_task: u64,
    pub top_of_stack: u64,
    pub tss: u64,
    /// The code of a system call up to its return, and then that of the return.
    pub system_call: [Range<u64>; 2],
    pub areas: Areas,
    /// Absent on a real-time kernel, whose locks are of another kind.
    pub mm_lock: Option<u64>,
    /// Since Linux 6.7, where a file under an overlay has the path by which it was opened.
    pub file_user_path: Option<u64>,
    pub page_size: u64,
    pub up_to_date_bit: u64,
    /// Variables, unless the kernel was built with a fixed memory layout.
    pub direct_map: Option<u64>,
    pub page_array: Option<u64>,
}

/// How a process lists its mappings.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Areas {
    /// Since Linux 6.1. These are the offsets of the slots in the two kinds of node.
    MapleTree {
        plain: u64,
        with_gaps: u64,
    },
    List {
        next: u64,
    },
}

/// Finds each CPU's copy of the per-CPU variables.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Cpus {
    offsets: u64,
    count: u64,
}

impl Cpus {
    pub fn of(kernel: &Kernel) -> Option<Self> {
        Some(Self {
            offsets: kernel.address_of("__per_cpu_offset")?,
            count: kernel.address_of("nr_cpu_ids")?,
        })
    }

    /// What to add to a variable's address, for each CPU.
    pub fn areas(self, memory: &impl Memory) -> Vec<u64> {
        let count = memory.half_field(self.count, 0).unwrap_or(0).min(MOST_CPUS);
        memory.words(self.offsets, count as usize)
    }
}

impl Layout {
    /// The error says what the kernel lacks.
    pub fn of(kernel: &Kernel, btf: &Btf) -> Result<Self> {
        let lacks = |name| format!("its symbols lack {name}");
        let symbol = |name| kernel.address_of(name).with_context(|| lacks(name));
        // From Linux 6.2 to 6.14, the busiest per-CPU variables are fields of one.
        let hot = |field| {
            let offset = btf.offset(field)?;
            Some(kernel.address_of("pcpu_hot")?.wrapping_add(offset))
        };
        let tss = symbol("cpu_tss_rw")?;
        let top_of_stack = hot("pcpu_hot.top_of_stack")
            .or_else(|| kernel.address_of("cpu_current_top_of_stack"))
            .or_else(|| Some(tss.wrapping_add(btf.offset("tss_struct.x86_tss.sp1")?)));
        let tree = || {
            btf.offset("mm_struct.mm_mt")?;
            Some(Areas::MapleTree {
                plain: btf.offset("maple_range_64.slot")?,
                with_gaps: btf.offset("maple_arange_64.slot")?,
            })
        };
        let list = || (btf.offset("vm_area_struct.vm_next")).map(|next| Areas::List { next });
        let way_back = symbol("syscall_return_via_sysret")?;
        Ok(Self {
            at: Offsets::of(btf)?,
            cpus: Cpus::of(kernel).with_context(|| lacks("__per_cpu_offset"))?,
            apic_id: symbol("x86_cpu_to_apicid")?,
            current_task: hot("pcpu_hot.current_task")
                .map_or_else(|| symbol("current_task"), Ok)?,
            top_of_stack: top_of_stack.with_context(|| lacks("cpu_current_top_of_stack"))?,
            tss,
            system_call: [
                symbol("entry_SYSCALL_64")?..way_back,
                way_back..kernel.symbol_after(way_back),
            ],
            areas: (tree().or_else(list)).context("its BTF lacks maple_range_64")?,
            mm_lock: btf.offset("mm_struct.mmap_lock.count"),
            file_user_path: btf.offset("backing_file.user_path"),
            page_size: btf.size("page").context("its BTF lacks page")?,
            up_to_date_bit: (btf.constant("pageflags", "PG_uptodate"))
                .context("its BTF lacks pageflags")?,
            direct_map: kernel.address_of("page_offset_base"),
            page_array: kernel.address_of("vmemmap_base"),
        })
    }

    /// Where all physical memory is mapped.
    pub fn direct_map(&self, memory: &impl Memory) -> Option<u64> {
        (self.direct_map).map_or(Some(0xffff_8880_0000_0000), |it| memory.word(it))
    }

    /// Where the `struct page` of each physical page is.
    pub fn page_array(&self, memory: &impl Memory) -> Option<u64> {
        (self.page_array).map_or(Some(0xffff_ea00_0000_0000), |it| memory.word(it))
    }
}
