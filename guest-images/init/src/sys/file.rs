//! System calls on open files.

use core::ffi::CStr;
use core::time::Duration;

use super::{Errno, O_CLOEXEC, O_DIRECTORY, O_NOCTTY, O_NOFOLLOW, O_NONBLOCK, O_RDWR, Result};

/// An open file, closed on drop and on exec.
pub struct Fd(pub(super) usize);

impl Drop for Fd {
    fn drop(&mut self) {
        _ = syscall!(3, self.0);
    }
}

/// The `ioctl` requests in use. None touches more than [`Fd::control`]'s buffer.
#[derive(Clone, Copy)]
pub enum Request {
    SetTerminalModes = 0x5402,
    DrainTerminal = 0x5409,
    TakeTerminal = 0x540E,
    SetWindowSize = 0x5414,
    SetNonBlocking = 0x5421,
    AddRoute = 0x890B,
    SetInterfaceFlags = 0x8914,
    SetAddress = 0x8916,
    SetNetmask = 0x891C,
    LockTerminalPeer = 0x4004_5431,
}

/// What tells one version of a file from another.
#[derive(Clone, Copy, PartialEq)]
pub struct Status {
    pub is_directory: bool,
    /// When its contents or its attributes were last changed.
    pub changed: Duration,
    inode: u64,
    size: u64,
}

impl Fd {
    pub fn open(path: &CStr, flags: usize) -> Result<Self> {
        syscall!(2, path.as_ptr(), flags | O_CLOEXEC, 0o644).map(Self)
    }

    pub fn open_directory(&self, name: &CStr) -> Result<Self> {
        self.open_at(name, O_DIRECTORY | O_NOFOLLOW)
    }

    pub fn open_at(&self, name: &CStr, flags: usize) -> Result<Self> {
        syscall!(257, self.0, name.as_ptr(), flags | O_CLOEXEC).map(Self)
    }

    pub fn unlink_at(&self, name: &CStr) -> Result {
        syscall!(263, self.0, name.as_ptr(), 0).map(drop)
    }

    /// Of `name` in this directory. With `afresh`, a file server is asked whatever is cached.
    pub fn status_at(&self, name: &CStr, afresh: bool) -> Result<Status> {
        let (no_follow, force_sync, basic_fields) = (0x100usize, 0x2000, 0x7ffusize);
        let flags = no_follow | if afresh { force_sync } else { 0 };
        // A `struct statx`.
        let mut words = [0u64; 32];
        syscall!(
            332,
            self.0,
            name.as_ptr(),
            flags,
            basic_fields,
            words.as_mut_ptr()
        )?;
        Ok(Status {
            is_directory: words[3] >> 32 & 0o170_000 == 0o040_000,
            changed: Duration::from_secs(words[12])
                .saturating_add(Duration::from_nanos(words[13] & 0xffff_ffff)),
            inode: words[4],
            size: words[5],
        })
    }

    /// The reading and the writing end.
    pub fn pipe() -> Result<(Self, Self)> {
        let mut ends = [0u32; 2];
        syscall!(293, ends.as_mut_ptr(), O_CLOEXEC)?;
        Ok((Self(ends[0] as usize), Self(ends[1] as usize)))
    }

    pub fn set_pipe_size(&self, bytes: usize) -> Result {
        syscall!(72, self.0, 1031, bytes).map(drop)
    }

    pub fn socket_pair() -> Result<(Self, Self)> {
        let (unix, stream, mut ends) = (1usize, 1usize, [0u32; 2]);
        syscall!(53, unix, stream | O_CLOEXEC, 0, ends.as_mut_ptr())?;
        Ok((Self(ends[0] as usize), Self(ends[1] as usize)))
    }

    /// The other end of a pseudo-terminal.
    pub fn terminal_peer(&self) -> Result<Self> {
        syscall!(16, self.0, 0x5441, O_RDWR | O_NOCTTY | O_CLOEXEC).map(Self)
    }

    pub fn datagram_socket() -> Result<Self> {
        let (inet, datagram) = (2usize, 2usize);
        syscall!(41, inet, datagram | O_CLOEXEC).map(Self)
    }

    /// Becomes readable when the signal, which must be blocked, is pending.
    pub fn for_signal(signal: u8) -> Result<Self> {
        let set = 1u64 << (signal - 1);
        syscall!(289, usize::MAX, &raw const set, 8, O_CLOEXEC | O_NONBLOCK).map(Self)
    }

    pub fn duplicate(&self) -> Result<Self> {
        let duplicate_close_on_exec = 1030usize;
        syscall!(72, self.0, duplicate_close_on_exec, 3).map(Self)
    }

    /// Makes this file a standard stream, which survives exec.
    pub fn install_as(&self, number: usize) -> Result {
        syscall!(33, self.0, number).map(drop)
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        syscall!(0, self.0, buffer.as_mut_ptr(), buffer.len())
    }

    pub fn write(&self, data: &[u8]) -> Result<usize> {
        syscall!(1, self.0, data.as_ptr(), data.len())
    }

    /// Gives `visit` the name and the `d_type` of each entry that is left in a directory.
    pub fn list(&self, mut visit: impl FnMut(&CStr, u8)) {
        let mut buffer = [0u8; 2048];
        while let Ok(count @ 1..) = syscall!(217, self.0, buffer.as_mut_ptr(), buffer.len()) {
            // Each is a `struct linux_dirent64`.
            let mut records = &buffer[..count];
            while !records.is_empty() {
                let name = CStr::from_bytes_until_nul(&records[19..]).unwrap_or_default();
                if !matches!(name.to_bytes(), b"." | b"..") {
                    visit(name, records[18]);
                }
                records = &records[u16::from_le_bytes([records[16], records[17]]).into()..];
            }
        }
    }

    pub fn control(&self, request: Request, argument: &[u8]) -> Result {
        let mut buffer = [0u8; 128];
        buffer[..argument.len()].copy_from_slice(argument);
        syscall!(16, self.0, request, buffer.as_mut_ptr()).map(drop)
    }

    pub fn set_owner(&self, user: u32, group: u32) -> Result {
        let empty_path = 0x1000usize;
        syscall!(260, self.0, c"".as_ptr(), user, group, empty_path).map(drop)
    }

    pub fn load_module(&self) -> Result {
        syscall!(313, self.0, c"".as_ptr(), 0).map(drop)
    }
}

/// Waits until one of the files is ready for its events, or has hung up, and tells which are.
pub fn poll<const N: usize>(
    files: [(Option<&Fd>, u16); N],
    limit: Option<Duration>,
) -> Result<[bool; N]> {
    // Each word is a `struct pollfd`: descriptor, events, returned events. The kernel skips -1.
    let mut list = files.map(|(file, events)| {
        file.map_or(u64::from(u32::MAX), |file| file.0 as u64) | u64::from(events) << 32
    });
    let milliseconds = limit.and_then(|limit| usize::try_from(limit.as_millis() + 1).ok());
    syscall!(7, list.as_mut_ptr(), N, milliseconds.unwrap_or(usize::MAX))?;
    Ok(list.map(|entry| entry >> 48 != 0))
}
