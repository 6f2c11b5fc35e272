//! System calls on processes.

use alloc::vec::Vec;
use core::ffi::CStr;
use core::ptr;

use super::{Errno, Result};

pub fn set_umask(mask: u32) {
    _ = syscall!(95, mask);
}

pub fn set_limit(resource: u32, soft: u64, hard: u64) -> Result {
    let limit = [soft, hard];
    syscall!(160, resource, limit.as_ptr()).map(drop)
}

pub fn become_user(user: u32, group: u32, other_groups: &[u32]) -> Result {
    syscall!(116, other_groups.len(), other_groups.as_ptr())?;
    syscall!(106, group)?;
    syscall!(105, user).map(drop)
}

/// Blocks every signal, or none.
pub fn block_signals(blocked: bool) {
    let (replace, set) = (2usize, if blocked { u64::MAX } else { 0 });
    _ = syscall!(14, replace, &raw const set, 0, 8);
}

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() {
    let set_child_subreaper = 36usize;
    _ = syscall!(157, set_child_subreaper, 1);
}

pub fn own_id() -> usize {
    syscall!(39).unwrap_or(0)
}

pub fn start_session() -> Result {
    syscall!(112).map(drop)
}

/// The child's id in the parent, and 0 in the child.
pub fn fork() -> Result<usize> {
    syscall!(57)
}

/// Returns only if the program could not start.
pub fn execute(program: &CStr, arguments: &[&CStr], environment: &[&CStr]) -> Errno {
    let [arguments, environment] = [arguments, environment].map(|list| {
        let pointers = list.iter().map(|text| text.as_ptr());
        pointers.chain([ptr::null()]).collect::<Vec<_>>()
    });
    syscall!(
        59,
        program.as_ptr(),
        arguments.as_ptr(),
        environment.as_ptr()
    )
    .unwrap_err()
}

/// The id of a child that has ended, if any, and its status as a shell reports it.
pub fn reap() -> Result<Option<(usize, u8)>> {
    let (any_child, no_hang, mut status) = (usize::MAX, 1usize, [0u8; 4]);
    let id = syscall!(61, any_child, status.as_mut_ptr(), no_hang, 0)?;
    let status = match status[0] & 0x7f {
        0 => status[1],
        signal => 128 + signal,
    };
    Ok((id != 0).then_some((id, status)))
}

/// Returns false if there is none.
pub fn wait_for_a_child() -> bool {
    let (any_child, of_any_kind) = (usize::MAX, 0x4000_0000usize);
    syscall!(61, any_child, 0, of_any_kind, 0).is_ok()
}

/// Signals the process group that `leader` leads, or is about to.
pub fn signal_group(leader: usize, signal: u8) {
    _ = syscall!(62, leader.wrapping_neg(), signal).or_else(|_| syscall!(62, leader, signal));
}

pub fn signal(process: usize, signal: u8) {
    _ = syscall!(62, process, signal);
}

/// Spares the init too.
pub fn signal_all_others(signal: u8) {
    _ = syscall!(62, usize::MAX, signal);
}

pub fn exit(status: u8) -> ! {
    loop {
        _ = syscall!(231, status);
    }
}
