//! The system calls that a running VM may make.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use super::Policy;

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Consoles, disks, snapshots and migrations, on open descriptors.
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev,
    SYS_lseek, SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fadvise64, SYS_close,
    SYS_fstat, SYS_newfstatat, SYS_statx,
    // The control socket.
    SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_setsockopt, SYS_shutdown,
    // To learn how passt has ended.
    SYS_wait4,
    // Waiting and time.
    SYS_futex, SYS_poll, SYS_ppoll, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_sched_yield,
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_restart_syscall,
    SYS_timer_create, SYS_timer_settime, SYS_timer_delete, SYS_timerfd_settime,
    // Signals, and whether the terminal is ours.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait, SYS_sigaltstack,
    SYS_getpid, SYS_gettid, SYS_getpgrp,
    // Memory, hash seeds, and a thread's start and end.
    SYS_brk, SYS_madvise, SYS_mremap, SYS_munmap, SYS_getrandom,
    SYS_rseq, SYS_set_robust_list, SYS_sched_getaffinity, SYS_exit, SYS_exit_group,
];

#[rustfmt::skip]
const TO_READ_FILES: &[c_long] = &[
    SYS_getdents64, SYS_readlinkat, SYS_fstatfs, SYS_faccessat,
];

#[rustfmt::skip]
const TO_WRITE_FILES: &[c_long] = &[
    SYS_openat, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_renameat2, SYS_unlinkat,
    SYS_fchmodat, SYS_fchownat, SYS_utimensat, SYS_fallocate,
];

#[rustfmt::skip]
const TO_TAKE_A_NAME: &[c_long] = &[
    SYS_bind, SYS_listen, SYS_connect, SYS_getsockopt, SYS_flock, SYS_chmod, SYS_unlink,
];

const IOCTL_TYPE: c_int = 0xff00;
const KVM_IOCTLS: c_int = 0xae00;
const PERF_IOCTLS: c_int = 0x2400;
/// For sockets and the terminal. Not TIOCSTI, which would type into the user's shell.
const OTHER_IOCTLS: [Ioctl; 7] = [
    FIONBIO, TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP, TIOCGWINSZ,
];
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const FCNTLS: [c_int; 8] = [
    F_GETFD,
    F_GETFL,
    F_SETFL,
    F_DUPFD_CLOEXEC,
    F_OFD_GETLK,
    F_OFD_SETLK,
    F_SETOWN_EX,
    F_SETSIG,
];
const ALL_BITS: c_int = !0;

/// Each call with its rules, of which one must hold if there are any.
pub fn allowed(policy: Policy) -> Result<BTreeMap<c_long, Vec<SeccompRule>>> {
    let (this_thread, this_process) = (0, std::process::id().cast_signed());
    // The call, an argument's place, a mask for it, and the value that must be left.
    let mut limited = vec![
        (SYS_ioctl, 1, IOCTL_TYPE, KVM_IOCTLS),
        (SYS_ioctl, 1, IOCTL_TYPE, PERF_IOCTLS),
        (SYS_perf_event_open, 1, ALL_BITS, this_thread),
        (SYS_sched_setaffinity, 0, ALL_BITS, this_thread),
        (SYS_tgkill, 0, ALL_BITS, this_process),
        (SYS_mmap, 2, PROT_EXEC, 0),
        (SYS_mprotect, 2, PROT_EXEC, 0),
        // The flags of `clone3` are out of a filter's sight, so the C library must use this one.
        (SYS_clone, 0, CLONE_THREAD, CLONE_THREAD),
        (SYS_prctl, 0, ALL_BITS, PR_SET_NAME),
    ];
    for request in OTHER_IOCTLS {
        limited.push((
            SYS_ioctl,
            1,
            ALL_BITS,
            u32::try_from(request)?.cast_signed(),
        ));
    }
    limited.extend(FCNTLS.map(|command| (SYS_fcntl, 1, ALL_BITS, command)));

    let mut free = ALWAYS.to_vec();
    if policy != Policy::NoFiles {
        limited.push((SYS_openat, 2, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY));
        free.extend(TO_READ_FILES);
    }
    if policy == Policy::WriteFiles {
        free.extend(TO_WRITE_FILES);
    }
    if policy == Policy::Sockets {
        free.extend(TO_TAKE_A_NAME);
        free.push(SYS_seccomp);
        limited.push((SYS_socket, 0, ALL_BITS, AF_UNIX));
        limited.push((SYS_prctl, 0, ALL_BITS, PR_SET_NO_NEW_PRIVS));
    }

    let mut calls = BTreeMap::<_, Vec<_>>::new();
    for (call, place, mask, value) in limited {
        let [mask, value] = [mask, value].map(|bits| u64::from(bits.cast_unsigned()));
        // The kernel reads no more than the low half of any of these arguments.
        let (length, test) = (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask));
        let rule = SeccompRule::new(vec![SeccompCondition::new(place, length, test, value)?])?;
        calls.entry(call).or_default().push(rule);
    }
    calls.extend(free.into_iter().map(|call| (call, Vec::new())));
    Ok(calls)
}
