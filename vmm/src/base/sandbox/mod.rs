//! Takes from the process what a running VM does not need, so that a guest which breaks into the
//! VMM finds little there.
//!
//! One seccomp filter covers every thread, present and future. The threads share their memory, so
//! a filter for each would keep out no more than their union does.

mod calls;

use anyhow::{Context, Result, ensure};
use nix::unistd::{getegid, geteuid, getgid, getuid};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch, sock_filter};

/// What the process may still do by path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// It works on the descriptors that it has or is sent.
    NoFiles,
    /// It serves the host's files, read-only.
    ReadFiles,
    /// It serves a `--rw` directory.
    WriteFiles,
    /// Its VM is incoming, and it has yet to read a snapshot or take its name.
    Sockets,
}

/// Confines the process for good. A later call can only narrow it.
pub fn confine(policy: Policy) -> Result<()> {
    seccompiler::apply_filter_all_threads(&filter(policy)?).context(
        "the host refuses a seccomp filter; use a kernel with CONFIG_SECCOMP_FILTER, \
         or give --no-seccomp",
    )
}

fn filter(policy: Policy) -> Result<BpfProgram> {
    // A C library that is newer than our list falls back to an older call on this error, whereas
    // killing the process would lose the VM.
    let refusal = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let (allowed, allow) = (calls::allowed(policy)?, SeccompAction::Allow);
    let rest = SeccompFilter::new(allowed, refusal, allow, TargetArch::x86_64)?;
    Ok([shortcut_for_kvm_run(), rest.try_into()?].concat())
}

/// seccompiler tries the calls in the order of their numbers, and every exit of a guest would pay
/// for the dozen before `ioctl`.
fn shortcut_for_kvm_run() -> BpfProgram {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    // Offsets in `struct seccomp_data`, and the values that they hold for that call.
    const X86_64: (u32, u32) = (4, 0xc000_003e);
    const IOCTL: (u32, u32) = (0, 16);
    const KVM_RUN: (u32, u32) = (24, 0xae80);

    let step = |code, k, jf| sock_filter { code, jt: 0, jf, k };
    let mut program = vec![step(RETURN, libc::SECCOMP_RET_ALLOW, 0)];
    for ((offset, value), steps_to_end) in [KVM_RUN, IOCTL, X86_64].into_iter().zip([1, 3, 5]) {
        let test = step(JUMP_IF_EQUAL, value, steps_to_end);
        program.splice(..0, [step(LOAD_WORD, offset, 0), test]);
    }
    program
}

/// Runs `work` on a thread that alone has the filter.
#[cfg(test)]
pub fn confined<T: Send>(policy: Policy, work: impl FnOnce() -> T + Send) -> T {
    let program = filter(policy).unwrap();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            work()
        });
        thread.join().unwrap()
    })
}

/// Whoever runs us chooses the files that we open and the programs that we start.
pub fn refuse_borrowed_identity() -> Result<()> {
    let (caller, effective) = ((getuid(), getgid()), (geteuid(), getegid()));
    ensure!(
        caller == effective,
        "pmcvm is set-uid or set-gid: it was started by {}:{} and runs as {}:{}. Remove that with \
         `chmod ug-s`; `pmcvm host` says how to get access to KVM and perf",
        caller.0,
        caller.1,
        effective.0,
        effective.1
    );
    Ok(())
}

#[cfg(test)]
#[path = "sandbox_test.rs"]
mod tests;
