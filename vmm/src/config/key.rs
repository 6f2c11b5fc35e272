//! The `.vmx` keys that we use, and what to make of the ones that resemble them.

pub const ENABLE: &str = "vpmc.enable";
pub const FREEZE_MODE: &str = "vpmc.freezeMode";
pub const MODEL: &str = "vpmc.model";
pub const BACKEND: &str = "vpmc.backend";
pub const GENERAL_COUNTERS: &str = "vpmc.numGenCtrs";
pub const EVENTS: &str = "vpmc.events";
pub const UNAVAILABLE: &str = "vpmc.unavailable";
pub const STRICT: &str = "vpmc.strict";
pub const BASELINE: &str = "vpmc.baseline";
pub const NAME: &str = "displayName";
pub const MEMORY: &str = "memsize";
pub const VCPUS: &str = "numvcpus";
pub const AFFINITY: &str = "sched.cpu.affinity";
pub const EVC: &str = "evcCompatibilityMode";
pub const HARDWARE_VERSION: &str = "virtualHW.version";
pub const KERNEL: &str = "boot.kernel";
pub const INITRD: &str = "boot.initrd";
pub const BOOT_ARGS: &str = "boot.args";
pub const BOOT_FROM: &str = "boot.from";
pub const FIRMWARE: &str = "firmware";
pub const TRANSPORT: &str = "virtio.transport";
pub const NETWORK: &str = "ethernet0.backend";

pub(super) const VPMC: [&str; 9] = [
    ENABLE,
    FREEZE_MODE,
    MODEL,
    BACKEND,
    GENERAL_COUNTERS,
    EVENTS,
    UNAVAILABLE,
    STRICT,
    BASELINE,
];
const MACHINE: [&str; 13] = [
    NAME,
    MEMORY,
    VCPUS,
    AFFINITY,
    EVC,
    HARDWARE_VERSION,
    KERNEL,
    INITRD,
    BOOT_ARGS,
    BOOT_FROM,
    FIRMWARE,
    TRANSPORT,
    NETWORK,
];

pub(super) fn is_ours(key: &str) -> bool {
    VPMC.iter()
        .chain(&MACHINE)
        .any(|ours| ours.eq_ignore_ascii_case(key))
}

pub(super) fn is_vpmc(key: &str) -> bool {
    key.get(..5)
        .is_some_and(|prefix| prefix.eq_ignore_ascii_case("vpmc."))
}

/// The `vpmc.*` key that `key` is probably a slip for.
pub(super) fn near_miss(key: &str) -> Option<&'static str> {
    const LONGEST_SLIP: usize = 32;
    const SHORTEST_ABBREVIATION: usize = "vpmc.free".len();
    if key.len() > LONGEST_SLIP {
        return None;
    }
    let key = key.to_ascii_lowercase();
    // Outside our prefix, two edits already reach real keys of VMware's.
    let tolerance = if is_vpmc(&key) { 2 } else { 1 };
    let distance = |ours: &str| {
        let ours = ours.to_ascii_lowercase();
        let edits = strsim::osa_distance(&key, &ours);
        let abbreviates = key.len() >= SHORTEST_ABBREVIATION && ours.starts_with(&key);
        if abbreviates {
            edits.min(tolerance)
        } else {
            edits
        }
    };
    VPMC.into_iter()
        .min_by_key(|ours| distance(ours))
        .filter(|ours| distance(ours) <= tolerance)
}
