//! Intel's architectural performance monitoring, version 2 (SDM volume 3B, "Performance
//! Monitoring", and volume 4, "Architectural MSRs").

use std::ops::Range;

use super::select;

/// A write sign-extends the low 32 bits.
pub const PMC: Range<u32> = 0xc1..0xc9;
pub const PERFEVTSEL: Range<u32> = 0x186..0x18e;
pub const OFFCORE_RSP: Range<u32> = 0x1a6..0x1a8;
pub const FIXED_CTR: Range<u32> = 0x309..0x30d;
pub const PERF_CAPABILITIES: u32 = 0x345;
pub const FIXED_CTR_CTRL: u32 = 0x38d;
pub const PERF_GLOBAL_STATUS: u32 = 0x38e;
pub const PERF_GLOBAL_CTRL: u32 = 0x38f;
pub const PERF_GLOBAL_OVF_CTRL: u32 = 0x390;
/// The last of version 4's registers, none of which is offered.
pub const PERF_GLOBAL_INUSE: u32 = 0x392;
/// The general counters again, with full-width writes.
pub const A_PMC: Range<u32> = 0x4c1..0x4c9;

/// AnyThread (bit 21) is left out: it needs version 3, and would observe the sibling thread.
pub const SELECT_BITS: u64 =
    select::CODE & !select::EVENT_HIGH | select::CONTROL | select::PIN_CONTROL;

pub const CAPABILITY_FULL_WIDTH_WRITES: u64 = 1 << 13;

/// FIXED_CTR_CTRL has a field of this many bits for each counter.
pub const FIXED_FIELD_BITS: usize = 4;
pub const FIXED_OS: u64 = 1 << 0;
pub const FIXED_USR: u64 = 1 << 1;
pub const FIXED_INTERRUPT: u64 = 1 << 3;

/// In the global registers, general counters start at bit 0 and fixed counters here.
pub const GLOBAL_FIRST_FIXED: usize = 32;
pub const GLOBAL_TOPDOWN_METRICS: u64 = 1 << 48;
pub const STATUS_BUFFER_OVERFLOW: u64 = 1 << 62;
pub const STATUS_CONDITION_CHANGED: u64 = 1 << 63;

/// In RDPMC's operand, this bit selects the fixed counters.
pub const RDPMC_FIXED: u32 = 1 << 30;
