//! The guest's own paging figures, from the counters that its `/proc/vmstat` is made of.

use serde::Serialize;

use super::btf::Btf;
use super::layout::Cpus;
use super::{Kernel, Memory, PAGE};

/// Linux has about a hundred of each kind.
const MOST_COUNTERS: usize = 512;

/// The counters that add up to each figure. A kernel must have the first, and may have the others.
const SOURCES: [&[&str]; 9] = [
    &["PGFAULT"],
    &["PGMAJFAULT"],
    &["PGPGIN"],
    &["PGPGOUT"],
    &["PSWPIN"],
    &["PSWPOUT"],
    &[
        "PGSCAN_KSWAPD",
        "PGSCAN_DIRECT",
        "PGSCAN_KHUGEPAGED",
        "PGSCAN_PROACTIVE",
    ],
    &[
        "PGSTEAL_KSWAPD",
        "PGSTEAL_DIRECT",
        "PGSTEAL_KHUGEPAGED",
        "PGSTEAL_PROACTIVE",
    ],
    &["NR_FREE_PAGES"],
];
/// Each array of counters, and the enumeration that names them. Each CPU has a copy of the first.
/// Newer kernels have moved some counters from one to another.
const ARRAYS: [(&str, &str); 3] = [
    ("vm_event_states", "vm_event_item"),
    ("vm_node_stat", "node_stat_item"),
    ("vm_zone_stat", "zone_stat_item"),
];

pub struct VmStat {
    cpus: Cpus,
    arrays: [u64; ARRAYS.len()],
    /// For each figure, the array and the place of its counters.
    counters: Vec<Vec<(usize, usize)>>,
}

/// Since the boot, in the order of [`SOURCES`].
#[derive(Clone, Copy)]
pub struct Totals([u64; SOURCES.len()]);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GuestPaging {
    pub minor_faults: u64,
    pub major_faults: u64,
    /// Read from block devices, and written to them.
    pub paged_in_bytes: u64,
    pub paged_out_bytes: u64,
    pub swapped_in_pages: u64,
    pub swapped_out_pages: u64,
    pub scanned_pages: u64,
    pub reclaimed_pages: u64,
    /// At the interval's end.
    pub free_bytes: u64,
}

impl VmStat {
    pub fn of(kernel: &Kernel, btf: &Btf) -> Option<Self> {
        let find = |name: &&str| {
            let place = |(array, (_, names))| {
                let place = usize::try_from(btf.constant(names, name)?).ok()?;
                (place < MOST_COUNTERS).then_some((array, place))
            };
            ARRAYS.into_iter().enumerate().find_map(place)
        };
        let counters = SOURCES.map(|names| {
            find(&names[0])?;
            Some(Vec::from_iter(names.iter().filter_map(find)))
        });
        let [events, nodes, zones] = ARRAYS.map(|(name, _)| kernel.address_of(name));
        Some(Self {
            cpus: Cpus::of(kernel)?,
            arrays: [events?, nodes?, zones?],
            counters: counters.into_iter().collect::<Option<_>>()?,
        })
    }

    pub fn read(&self, memory: &impl Memory) -> Option<Totals> {
        let mut totals = [0_u64; SOURCES.len()];
        let areas = Some(self.cpus.areas(memory)).filter(|it| !it.is_empty())?;
        let copies = areas.into_iter().map(|area| (0, area));
        for (array, area) in copies.chain([(1, 0), (2, 0)]) {
            let wanted = self.counters.iter().enumerate().flat_map(|(figure, all)| {
                (all.iter().filter(|it| it.0 == array)).map(move |it| (figure, it.1))
            });
            let count = wanted.clone().map(|(_, place)| place + 1).max();
            let words = memory.words(self.arrays[array].wrapping_add(area), count.unwrap_or(0));
            for (figure, place) in wanted {
                totals[figure] = totals[figure].wrapping_add(*words.get(place)?);
            }
        }
        Some(Totals(totals))
    }
}

impl Totals {
    /// Gives `None` if a count has fallen, as while a CPU goes offline.
    pub fn since(self, earlier: Self) -> Option<GuestPaging> {
        let rise = |figure: usize| self.0[figure].checked_sub(earlier.0[figure]);
        // The counters are in sectors, which `/proc/vmstat` turns into KiB.
        let bytes = |figure| rise(figure)?.checked_mul(512);
        // What the CPUs have yet to report can leave this below zero.
        let free = u64::try_from(self.0[8].cast_signed()).unwrap_or(0);
        Some(GuestPaging {
            // A fault is counted as major before it is over.
            minor_faults: rise(0)?.saturating_sub(rise(1)?),
            major_faults: rise(1)?,
            paged_in_bytes: bytes(2)?,
            paged_out_bytes: bytes(3)?,
            swapped_in_pages: rise(4)?,
            swapped_out_pages: rise(5)?,
            scanned_pages: rise(6)?,
            reclaimed_pages: rise(7)?,
            free_bytes: free.checked_mul(PAGE)?,
        })
    }
}
