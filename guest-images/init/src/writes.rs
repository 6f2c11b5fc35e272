//! Waits for what the guest has written to reach the host.

use crate::{procfs, sys};

pub fn flush_all() {
    sys::sync();
    wait_for_mapped_pages();
}

/// Up to Linux 6.15, FUSE copies a mapped page aside to write it, and nothing waits for the copy.
pub fn wait_for_mapped_pages() {
    while procfs::memory_statistic(b"nr_writeback_temp") > 0 {
        sys::sleep_a_millisecond();
    }
}
