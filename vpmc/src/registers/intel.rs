//! Intel's architectural performance monitoring, versions 2 and 5 (SDM volume 3B, "Performance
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
/// This came with version 4.
pub const PERF_GLOBAL_STATUS_SET: u32 = 0x391;
/// The general counters again, with full-width writes.
pub const A_PMC: Range<u32> = 0x4c1..0x4c9;

/// Those of version 2.
pub const SELECT_BITS: u64 =
    select::CODE & !select::EVENT_HIGH | select::CONTROL | select::PIN_CONTROL;

/// Versions 3 and 4 count the sibling thread too with this bit. Version 5 deprecates it.
pub const SELECT_ANY_THREAD: u64 = 1 << 21;
/// The equality bit and the second unit mask, which CPUID leaf 0x23 announces.
pub const SELECT_EXTENSIONS: u64 = 1 << 36 | 0xff << 40;

pub const LBR_SELECT: u32 = 0x1c8;
pub const PEBS_ENABLE: u32 = 0x3f1;
pub const DS_AREA: u32 = 0x600;

pub const CAPABILITY_LBR_FORMAT: u16 = 0x3f;
/// Its format, and whether it is a trap and saves the registers.
pub const CAPABILITY_PEBS: u16 = 0xfc0;
pub const CAPABILITY_PEBS_FORMAT: u16 = 0xf00;
pub const CAPABILITY_ADAPTIVE_PEBS: u16 = 1 << 14;
pub const CAPABILITY_FULL_WIDTH_WRITES: u64 = 1 << 13;
pub const CAPABILITY_METRICS: u64 = 1 << 15;

/// The fixed counter of top-down slots.
pub const FIXED_SLOTS: usize = 3;
/// PERF_METRICS has a byte for each category of level 1, and then for a part of each.
pub const LEVEL_1_METRICS: usize = 4;
pub const MOST_METRICS: usize = 8;

/// FIXED_CTR_CTRL has a field of this many bits for each counter.
pub const FIXED_FIELD_BITS: usize = 4;
pub const FIXED_OS: u64 = 1 << 0;
pub const FIXED_USR: u64 = 1 << 1;
pub const FIXED_ANY_THREAD: u64 = 1 << 2;
pub const FIXED_INTERRUPT: u64 = 1 << 3;

/// In the global registers, general counters start at bit 0 and fixed counters here.
pub const GLOBAL_FIRST_FIXED: usize = 32;
pub const GLOBAL_TOPDOWN_METRICS: u64 = 1 << 48;
/// While this is set, no counter counts.
pub const STATUS_COUNTERS_FROZEN: u64 = 1 << 59;
/// Version 4's other indicators: of the trace, the LBR's freeze, enclaves and the uncore.
pub const STATUS_OTHER_UNITS: u64 = 1 << 55 | 1 << 58 | 1 << 60 | 1 << 61;
pub const STATUS_BUFFER_OVERFLOW: u64 = 1 << 62;
pub const STATUS_CONDITION_CHANGED: u64 = 1 << 63;

/// In RDPMC's operand, this bit selects the fixed counters.
pub const RDPMC_FIXED: u32 = 1 << 30;
pub const RDPMC_METRICS: u32 = 1 << 29;
