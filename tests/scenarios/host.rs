//! What the lab's host is made to do.
#![allow(
    unsafe_code,
    reason = "std has neither perf events nor scheduling policies"
)]

use std::fs::{self, File};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command};

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

const SKID_MSR: u64 = 0x4c41_4200;
const SAMPLE_RATE: &str = "/proc/sys/kernel/perf_event_max_sample_rate";
const HIGHEST_RATE: &str = "100000";

/// This program acts the moment that the guest gives its cue. Below it come the commands and the
/// VMM's other threads, then the vCPU, and only then the kernel's background work.
const OUR_PRIORITY: i32 = 4;
pub const COMMAND_PRIORITY: i32 = 3;
pub const VCPU_PRIORITY: i32 = 2;
const LOWEST_PRIORITY: i32 = 1;

pub fn prepare() {
    // Anywhere but in the lab this faults, before any of the machine's settings is changed.
    crate::meter::host_cycles();
    // The simulated processor can then keep its translations from one VM to the next.
    fs::write("/proc/sys/kernel/randomize_va_space", "0").unwrap();
    let _ = fs::remove_file(super::vm::GUEST);
    let mut save = Command::new("pmcvm");
    save.args(["selftest", "--save-guest", super::vm::GUEST]);
    assert!(save.status().unwrap().success());
    set_priority(0, OUR_PRIORITY);
    // With no event open, the host stalls at each VM's first.
    std::mem::forget(open(sys::PERF_TYPE_SOFTWARE, 0, -1));
}

/// A thread that has ended meanwhile is left out.
pub fn set_priority(thread: i32, sched_priority: i32) {
    // SAFETY: the call only reads the parameters.
    unsafe {
        libc::sched_setscheduler(
            thread,
            libc::SCHED_FIFO,
            &libc::sched_param { sched_priority },
        )
    };
}

/// Waits for a VM to end. The kernel would spin in `wait` for ever above one of its dying threads.
pub fn reap(vm: &mut Child) {
    set_priority(0, LOWEST_PRIORITY);
    vm.wait().unwrap();
    set_priority(0, OUR_PRIORITY);
}

pub fn set_skid(instructions: u64) {
    let registers = File::options().write(true).open("/dev/cpu/0/msr").unwrap();
    registers
        .write_all_at(&instructions.to_le_bytes(), SKID_MSR)
        .unwrap();
}

pub fn throttle() {
    fs::write(SAMPLE_RATE, "1").unwrap();
}

/// Returns whether the rate had been lowered. The kernel does that too, if its handler seems slow.
pub fn stop_throttling() -> bool {
    let lowered = fs::read_to_string(SAMPLE_RATE).unwrap().trim() != HIGHEST_RATE;
    fs::write(SAMPLE_RATE, HIGHEST_RATE).unwrap();
    lowered
}

/// Takes one hardware counter, as `perf stat -a -e cycles:D` does.
pub fn take_counter() -> OwnedFd {
    open(sys::PERF_TYPE_HARDWARE, -1, 0)
}

fn open(type_: u32, thread: i32, cpu: i32) -> OwnedFd {
    let mut attributes = perf_event_attr {
        type_,
        size: sys::PERF_ATTR_SIZE_VER1,
        ..Default::default()
    };
    attributes.set_pinned(1);
    let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` states its own size, and the descriptor that comes back is ours alone.
    unsafe {
        let fd = perf_event_open_sys::perf_event_open(&raw mut attributes, thread, cpu, -1, flags);
        assert!(fd >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd)
    }
}
