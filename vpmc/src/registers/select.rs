//! The event-select register, whose low half the two vendors share.

pub const EVENT: u64 = 0xff;
pub const UNIT_MASK: u64 = 0xff << 8;
/// Count in rings 1 to 3.
pub const USR: u64 = 1 << 16;
/// Count in ring 0.
pub const OS: u64 = 1 << 17;
pub const EDGE: u64 = 1 << 18;
/// Intel only, and without effect on a count.
pub const PIN_CONTROL: u64 = 1 << 19;
pub const INTERRUPT: u64 = 1 << 20;
pub const ENABLE: u64 = 1 << 22;
pub const INVERT: u64 = 1 << 23;
pub const COUNTER_MASK_SHIFT: u32 = 24;
pub const COUNTER_MASK: u64 = 0xff << COUNTER_MASK_SHIFT;
/// AMD only: bits 11:8 of the event number.
pub const EVENT_HIGH: u64 = 0xf << 32;
/// AMD only: count while this processor runs a guest of its own.
pub const GUEST_ONLY: u64 = 1 << 40;
/// AMD only: count while it does not.
pub const HOST_ONLY: u64 = 1 << 41;

/// The fields that say what is counted. perf calls them the raw code.
pub const CODE: u64 = EVENT | UNIT_MASK | EDGE | INVERT | COUNTER_MASK | EVENT_HIGH;
/// The fields that say when.
pub const CONTROL: u64 = USR | OS | INTERRUPT | ENABLE;
