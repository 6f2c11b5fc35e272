//! The limit on open files, which a VM's shares and split disks soon reach.

use std::sync::OnceLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// The caller's soft and hard limit, once we have changed them.
static CALLERS_OPEN_FILES: OnceLock<(u64, u64)> = OnceLock::new();

/// Raises the limit as far as it goes, and returns it.
pub fn allow_most_open_files() -> nix::Result<u64> {
    let callers @ (_, most) = as_inherited(Resource::RLIMIT_NOFILE)?;
    CALLERS_OPEN_FILES.get_or_init(|| callers);
    _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    Ok(most)
}

/// A soft and a hard limit, as they were when we were started.
pub fn as_inherited(resource: Resource) -> nix::Result<(u64, u64)> {
    match CALLERS_OPEN_FILES.get() {
        Some(&limits) if resource == Resource::RLIMIT_NOFILE => Ok(limits),
        _ => getrlimit(resource),
    }
}
