//! The x86-64 Linux system calls that the init makes.

#![allow(unsafe_code, reason = "system calls")]

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::time::Duration;
use core::{fmt, mem};

pub const O_RDONLY: usize = 0;
pub const O_WRONLY: usize = 1;
pub const O_RDWR: usize = 2;
pub const O_CREAT: usize = 0o100;
pub const O_NOCTTY: usize = 0o400;
pub const O_NONBLOCK: usize = 0o4000;
pub const O_DIRECTORY: usize = 0o200_000;
pub const O_NOFOLLOW: usize = 0o400_000;
pub const O_PATH: usize = 0o10_000_000;
const O_CLOEXEC: usize = 0o2_000_000;

pub const MS_RDONLY: usize = 1;
pub const MS_NOSUID: usize = 2;
pub const MS_REMOUNT: usize = 32;
pub const MS_BIND: usize = 4096;
pub const MS_MOVE: usize = 8192;
pub const MS_SILENT: usize = 32768;

pub const POLLIN: u16 = 1;
pub const POLLOUT: u16 = 4;

pub const SIGKILL: u8 = 9;
pub const SIGTERM: u8 = 15;
pub const SIGCHLD: u8 = 17;
pub const SIGCONT: u8 = 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(usize);

impl Errno {
    pub const NOT_FOUND: Self = Self(2);
    pub const NOT_A_PROGRAM: Self = Self(8);
    pub const NO_CHILD: Self = Self(10);
    pub const AGAIN: Self = Self(11);
    pub const EXISTS: Self = Self(17);
    pub const NOT_A_DIRECTORY: Self = Self(20);
    pub const NAME_TOO_LONG: Self = Self(36);
}

impl fmt::Display for Errno {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self.0 {
            1 => "Operation not permitted",
            2 => "No such file or directory",
            5 => "Input/output error",
            7 => "Argument list too long",
            8 => "Exec format error",
            11 => "Resource temporarily unavailable",
            12 => "Cannot allocate memory",
            13 => "Permission denied",
            19 => "No such device",
            20 => "Not a directory",
            22 => "Invalid argument",
            24 => "Too many open files",
            30 => "Read-only file system",
            other => return write!(out, "error {other}"),
        })
    }
}

pub type Result<T = ()> = core::result::Result<T, Errno>;

/// Makes a system call. Each use below passes pointers to memory of the size that its call expects.
macro_rules! syscall {
    ($number:expr $(, $argument:expr)*) => {{
        let given: &[usize] = &[$($argument as usize),*];
        let argument = |index: usize| given.get(index).copied().unwrap_or(0);
        let result: usize;
        // SAFETY: the kernel touches only the registers named here and the memory passed to it.
        unsafe {
            core::arch::asm!(
                "syscall",
                inlateout("rax") $number as usize => result,
                in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
                in("r10") argument(3), in("r8") argument(4),
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
        }
        match result.wrapping_neg() {
            errno @ 1..4096 => Err(Errno(errno)),
            _ => Ok(result),
        }
    }};
}

mod file;
mod process;

pub use file::{Fd, Request, Status, poll};
pub use process::*;

pub fn read_file(path: &CStr) -> Result<Vec<u8>> {
    // With room for a file in /proc, since the heap takes back only its latest block.
    let content = Vec::with_capacity(16 << 10);
    let (file, mut content, mut piece) = (Fd::open(path, O_RDONLY)?, content, [0; 4096]);
    loop {
        match file.read(&mut piece)? {
            0 => return Ok(content),
            count => content.extend_from_slice(&piece[..count]),
        }
    }
}

pub fn print_error(text: &str) {
    let error = mem::ManuallyDrop::new(Fd(2));
    _ = error.write(text.as_bytes());
    // The serial console would lose the end of it if the machine stopped now.
    _ = error.control(Request::DrainTerminal, &[]);
}

pub fn join(parts: &[&[u8]]) -> CString {
    CString::new(parts.concat()).expect("parts of C strings")
}

pub fn mount(source: &CStr, target: &CStr, kind: &CStr, flags: usize, options: &CStr) -> Result {
    let [source, target, kind, options] = [source, target, kind, options].map(CStr::as_ptr);
    syscall!(165, source, target, kind, flags, options).map(drop)
}

pub fn unmount(target: &CStr) -> Result {
    syscall!(166, target.as_ptr(), 0).map(drop)
}

/// Makes a mount point the root directory, in place of the initramfs.
pub fn switch_root(path: &CStr) -> Result {
    change_directory(path)?;
    mount(c".", c"/", c"", MS_MOVE, c"")?;
    syscall!(161, c".".as_ptr()).map(drop)
}

pub fn make_directory(path: &CStr) -> Result {
    syscall!(83, path.as_ptr(), 0o755).map(drop)
}

/// Makes the directories that are missing. Where that fails, so does whatever needs them.
pub fn make_directories(path: &CStr) {
    let path = path.to_bytes_with_nul();
    for end in (1..path.len()).filter(|&end| matches!(path[end], b'/' | 0)) {
        _ = make_directory(&join(&[&path[..end]]));
    }
}

pub fn set_mode(path: &CStr, mode: u32) -> Result {
    syscall!(90, path.as_ptr(), mode).map(drop)
}

pub fn change_directory(path: &CStr) -> Result {
    syscall!(80, path.as_ptr()).map(drop)
}

pub fn symlink(target: &CStr, link: &CStr) -> Result {
    syscall!(88, target.as_ptr(), link.as_ptr()).map(drop)
}

pub fn unlink(path: &CStr) -> Result {
    syscall!(87, path.as_ptr()).map(drop)
}

pub fn set_host_name(name: &CStr) -> Result {
    syscall!(170, name.as_ptr(), name.count_bytes()).map(drop)
}

pub fn sleep_a_millisecond() {
    let time = [0u64, 1_000_000];
    _ = syscall!(35, time.as_ptr(), 0);
}

#[derive(Clone, Copy)]
pub enum Clock {
    OfDay = 0,
    Monotonic = 1,
    /// The time of day, as files are stamped with it.
    OfFiles = 5,
}

pub fn now(clock: Clock) -> Duration {
    let mut time = [0u64; 2];
    _ = syscall!(228, clock, time.as_mut_ptr());
    Duration::from_secs(time[0]) + Duration::from_nanos(time[1])
}

pub fn set_time_of_day(time: Duration) {
    let time = [time.as_secs(), time.subsec_nanos().into()];
    _ = syscall!(227, Clock::OfDay, time.as_ptr());
}

pub fn sync() {
    _ = syscall!(162);
}

pub fn restart() {
    _ = syscall!(169, 0xfee1_dead_u32, 0x2812_1969, 0x0123_4567);
}
