//! A made-up kernel with BTF and one process, for tests and for fuzzing.
//!
//! Each field of a structure gets the next eight-byte word, unless it is large.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kvm_bindings::{kvm_regs, kvm_sregs};

use super::btf::{Btf, ENUM, STRUCT, TYPEDEF, UNION};
use super::capture::{Capturer, Spaces};
use super::example::{Pieces, TEXT};
use super::layout::Layout;
use super::symbol_file::SymbolFile;
use super::{Kernel, Memory};
use crate::profiler::sample::{Program, Task};

/// A field is `name`, `name*words` or `name:type`. One without a name is an anonymous member.
const TYPES: &str = "
    task_struct pid tgid comm*2 group_leader flags mm stack
    x86_hw_tss sp0 sp1 sp2
    tss_struct x86_tss:x86_hw_tss
    mm_context_t ctx_id tlb_gen vdso
    maple_tree ma_flags ma_root
    rw_semaphore count
    mm_fields pgd mm_mt:maple_tree map_count exec_vm start_code start_stack mmap_lock:rw_semaphore
    mm_struct :mm_fields context:mm_context_t
    maple_range_64 parent pivot*15 slot*16
    maple_arange_64 parent pivot*9 slot*10
    vm_area_struct vm_start vm_end vm_flags vm_pgoff vm_file
    path mnt dentry
    file f_path:path f_inode
    inode i_ino i_size i_mtime_sec i_mtime_nsec i_mapping
    xarray xa_head
    address_space i_pages:xarray
    xa_node shift slots*64 tags
    page flags mapping index
    qstr len name
    dentry d_parent d_name:qstr d_sb
    super_block s_magic
    vfsmount mnt_root
    mount mnt_parent mnt_mountpoint mnt:vfsmount";
const ENUMERATIONS: &str = "
    pageflags PG_locked PG_uptodate
    vm_event_item PGPGIN PGPGOUT PSWPIN PSWPOUT PGFAULT PGMAJFAULT PGSCAN_KSWAPD PGSCAN_DIRECT
    node_stat_item NR_ANON PGSTEAL_KSWAPD
    zone_stat_item NR_FREE_PAGES";
/// Each has 64 bytes, from [`VARIABLES`] on.
const SYMBOLS: &str = "__per_cpu_offset nr_cpu_ids x86_cpu_to_apicid current_task \
    cpu_current_top_of_stack cpu_tss_rw vm_event_states vm_node_stat vm_zone_stat";

const VARIABLES: u64 = TEXT + (4 << 20);
pub const SYSTEM_CALL: u64 = TEXT + 0x100;
pub const WAY_BACK: u64 = TEXT + 0x200;
const DIRECT_MAP: u64 = 0xffff_8880_0000_0000;
const PAGES: u64 = 0xffff_ea00_0000_0000;
/// Each object has 1 KiB there.
const HEAP: u64 = DIRECT_MAP + (1 << 20);
/// The second CPU's variables follow the first's.
const SECOND_AREA: u64 = 0x400;
pub const KERNEL_STACK_TOP: u64 = object(32);
pub const TRAMPOLINE_TOP: u64 = object(40);
pub const MM: u64 = object(2);
pub const CODE: u64 = 0x40_1000;
/// The page above this one is absent.
pub const STACK: u64 = 0x7ffc_0000_0000;

const fn object(number: u64) -> u64 {
    HEAP + 1024 * number
}

impl Spaces for Pieces {
    fn of_process(&self, _: u64) -> impl Memory {
        self.clone()
    }
}

pub fn btf() -> Vec<u8> {
    let (mut types, mut strings, mut known) = (Vec::new(), vec![0], BTreeMap::new());
    let mut text = |name: &str| {
        let start = u32::try_from(strings.len()).unwrap();
        strings.extend(name.bytes().chain([0]));
        start
    };
    let entries = |list: &'static str| {
        list.trim()
            .lines()
            .map(|it| Vec::from_iter(it.split_whitespace()))
    };
    for (number, words) in (1..).step_by(2).zip(entries(TYPES)) {
        let (mut members, mut size) = (Vec::new(), 0);
        for field in &words[1..] {
            let (name, kind) = field.split_once(':').unwrap_or((field, ""));
            let (name, count) = name.split_once('*').unwrap_or((name, "1"));
            let (kind, bytes) = known
                .get(kind)
                .copied()
                .unwrap_or((0, 8 * count.parse::<u32>().unwrap()));
            members.extend([text(name), kind, 8 * size]);
            size += bytes;
        }
        let kind = if words[0] == "mm_fields" {
            UNION
        } else {
            STRUCT
        };
        types.extend([
            text(words[0]),
            kind << 24 | u32::try_from(words.len() - 1).unwrap(),
            size,
        ]);
        types.extend(members.into_iter().chain([0, TYPEDEF << 24, number]));
        known.insert(words[0], (number + 1, size));
    }
    for words in entries(ENUMERATIONS) {
        types.extend([
            text(words[0]),
            ENUM << 24 | u32::try_from(words.len() - 1).unwrap(),
            4,
        ]);
        types.extend(
            (0..)
                .zip(&words[1..])
                .flat_map(|(value, name)| [text(name), value]),
        );
    }
    let [length, text] = [4 * types.len(), strings.len()].map(|it| u32::try_from(it).unwrap());
    let words = [0x0001_eb9f, 24, 0, length, length, text]
        .into_iter()
        .chain(types);
    words.flat_map(u32::to_le_bytes).chain(strings).collect()
}

pub fn variable(name: &str) -> u64 {
    VARIABLES + 64 * SYMBOLS.split(' ').position(|it| it == name).unwrap() as u64
}

pub fn kernel() -> Kernel {
    let code = [
        ("_text", TEXT),
        ("entry_SYSCALL_64", SYSTEM_CALL),
        ("syscall_return_via_sysret", WAY_BACK),
        ("rest", WAY_BACK + 0x100),
    ];
    let all = code
        .into_iter()
        .chain(SYMBOLS.split(' ').map(|it| (it, variable(it))));
    let file = SymbolFile::parse(&String::from_iter(
        all.map(|(name, at)| format!("{at:x} T {name}\n")),
    ));
    Kernel::find(&Pieces(vec![(TEXT, vec![0; 8])]), Some(&file.unwrap())).unwrap()
}

impl Pieces {
    /// Changes words that are there already.
    pub fn set(&mut self, address: u64, words: &[u64]) {
        let holds = |(start, piece): &&mut (u64, Vec<u8>)| {
            address.wrapping_sub(*start) < piece.len() as u64
        };
        let (start, piece) = self.0.iter_mut().find(holds).unwrap();
        let place = &mut piece[usize::try_from(address - *start).unwrap()..];
        (place
            .iter_mut()
            .zip(words.iter().flat_map(|it| it.to_le_bytes())))
        .for_each(|(to, from)| *to = from);
    }
}

/// The CPU with APIC ID 0 is Linux's second. It runs thread 8 of process 7, which has `/usr/app`
/// mapped from a mount at `/usr`. The guest has pages 0, 2 and 3 of that file, the last two in one folio.
pub fn memory() -> Pieces {
    let mut memory = Pieces::default();
    memory.put(HEAP, vec![0; 40 << 10]);
    memory.put(VARIABLES, vec![0; 0x800]);
    memory.put(PAGES, vec![0; 24 * 8]);
    memory.put(
        DIRECT_MAP,
        Vec::from_iter((0..8).flat_map(|frame| [frame; 4096])),
    );
    memory.put(STACK, vec![0xaa; 4096]);
    memory.put(STACK + 0x2000, vec![0xbb; 4096]);

    let [
        task,
        leader,
        _,
        root,
        leaf,
        code,
        stack,
        file,
        inode,
        cache,
        node,
        ..,
    ] = std::array::from_fn::<_, 11, _>(|it| object(it as u64));
    let [app, usr, top, inner_top, mount, inner_mount, names] =
        [11, 12, 13, 14, 15, 16, 17].map(object);
    let name = |text: &[u8; 8]| u64::from_le_bytes(*text);
    let own = |it| variable(it) + SECOND_AREA;
    for (address, words) in [
        (variable("__per_cpu_offset"), &[0, SECOND_AREA][..]),
        (variable("nr_cpu_ids"), &[2]),
        (variable("x86_cpu_to_apicid"), &[1]),
        (own("current_task"), &[task]),
        (own("cpu_current_top_of_stack"), &[KERNEL_STACK_TOP]),
        (own("cpu_tss_rw"), &[TRAMPOLINE_TOP, 0, STACK + 0x200]),
        (
            task,
            &[8, 7, name(b"worker\0x"), 0, leader, 0, MM, object(20)],
        ),
        (leader, &[7, 7, name(b"app\0\0\0\0\0")]),
        (
            MM,
            &[
                DIRECT_MAP,
                0,
                root | 3 << 3 | 2,
                2,
                1,
                CODE,
                STACK + 0x2800,
                0,
                5,
                1,
                0,
            ],
        ),
        (root, &[0, u64::MAX]),
        (root + 80, &[leaf | 1 << 3 | 4]),
        (
            leaf,
            &[
                0,
                CODE - 1,
                CODE + 0xfff,
                STACK - 1,
                STACK + 0x2fff,
                u64::MAX,
            ],
        ),
        (leaf + 128, &[0, code, 0, stack, 0, code]),
        (code, &[CODE, CODE + 0x1000, 5, 1, file]),
        (stack, &[STACK, STACK + 0x3000, 3]),
        (file, &[inner_mount + 16, app, inode]),
        (inode, &[99, 4 * 4096, 0, 0, cache]),
        (cache, &[node | 2]),
        (node, &[0, PAGES + 24, 1, PAGES + 24 * 4, 2 << 2 | 2]),
        (PAGES + 24, &[2, cache, 0]),
        (PAGES + 24 * 4, &[2, cache, 2]),
        (app, &[inner_top, 3, names]),
        (usr, &[top, 3, names + 3]),
        (names, &[name(b"appusr\0\0")]),
        (inner_mount, &[mount, usr, inner_top]),
        (mount, &[mount, top, top]),
        (
            KERNEL_STACK_TOP - 40,
            &[CODE + 0x10, 0x33, 0, STACK + 0x300],
        ),
        (TRAMPOLINE_TOP - 40, &[CODE + 0x20, 0x33, 0, STACK + 0x400]),
    ] {
        memory.set(address, words);
    }
    memory
}

pub fn layout(btf: &[u8]) -> Result<Layout> {
    Layout::of(&kernel(), &Btf::parse(btf).context("it is not BTF")?)
}

/// For a CPU in this ring, with this RIP and RSP.
pub fn capture(
    capturer: &mut Capturer,
    memory: &Pieces,
    (ring, rip, rsp): (u8, u64, u64),
) -> Option<(Task, Option<Program>)> {
    let mut special = kvm_sregs {
        cr3: 0x5001,
        ..Default::default()
    };
    (special.ss.dpl, special.cs.l) = (ring, 1);
    let general = kvm_regs {
        rip,
        rsp,
        rcx: CODE + 0x30,
        ..Default::default()
    };
    capturer.capture(memory, &general, &special)
}
