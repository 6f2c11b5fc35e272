//! What every layer needs, and which knows nothing of a VM's insides.

mod affinity;
pub mod compression;
mod exit;
pub mod format;
pub mod input;
pub mod json_lines;
pub mod logging;
pub mod rlimits;
pub mod sandbox;
pub mod signals;
mod sync;
pub mod text;
pub mod vmware;
pub mod x86;

pub use affinity::Pinned;
pub use exit::{ExitHandle, ExitReason};
pub use format::Format;
pub use sync::{lock, shared};

/// The reasons why a host cannot run a VM, as opposed to a failure in finding out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Incompatible(pub String);

/// The first call changes it for a moment, so no other thread may be creating files then.
pub fn umask() -> u32 {
    use nix::sys::stat::{Mode, umask};
    static MASK: std::sync::OnceLock<u32> = std::sync::OnceLock::new();
    *MASK.get_or_init(|| {
        let mask = umask(Mode::from_bits_truncate(0o077));
        umask(mask);
        mask.bits()
    })
}

/// A descriptor that becomes readable when the process ends.
pub fn pidfd(pid: u32) -> std::io::Result<std::os::fd::OwnedFd> {
    use rustix::process::{Pid, PidfdFlags, pidfd_open};
    // A peer in another PID namespace has the ID 0.
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(rustix::io::Errno::SRCH)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}
