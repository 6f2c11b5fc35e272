//! Makes the host's files the guest's root directory, under a layer that takes the writes.

use alloc::vec::Vec;
use core::ffi::CStr;

use pmcvm_protocol::job::{Command, OUTPUT_TAG, ROOT_TAG};

use crate::failure::{Context, Result};
use crate::sys::{self, Fd, MS_MOVE, MS_NOSUID, MS_RDONLY, Request};

/// The guest's own file systems: type, mount point, options.
const SYSTEM_MOUNTS: [(&CStr, &CStr, &CStr); 5] = [
    (c"proc", c"/proc", c""),
    (c"sysfs", c"/sys", c""),
    (c"tmpfs", c"/run", c"mode=1777"),
    (c"tmpfs", c"/dev/shm", c"mode=1777"),
    (c"devpts", c"/dev/pts", c"mode=620,ptmxmode=666"),
];

const STREAM_LINKS: [(&CStr, &CStr); 4] = [
    (c"/proc/self/fd", c"/dev/fd"),
    (c"fd/0", c"/dev/stdin"),
    (c"fd/1", c"/dev/stdout"),
    (c"fd/2", c"/dev/stderr"),
];

/// The guest is the user's alone, so they may profile all of it and see the kernel's symbols.
const SETTINGS: [(&CStr, &[u8]); 3] = [
    (c"/proc/sys/kernel/perf_event_paranoid", b"-1"),
    (c"/proc/sys/kernel/kptr_restrict", b"0"),
    (c"/proc/sys/kernel/dmesg_restrict", b"0"),
];

/// The top of the layer that holds the writes which are thrown away.
pub struct Scratch(Fd);

/// Opens the file that stands for the host's standard output. Its mount stays behind in the initramfs.
pub fn open_output() -> Result<Fd> {
    mount(OUTPUT_TAG, c"/output", c"virtiofs", 0, c"")?;
    let path = sys::join(&[b"/output/", OUTPUT_TAG.to_bytes()]);
    Fd::open(&path, sys::O_WRONLY).context("open", &path)
}

pub fn enter(command: &Command) -> Result<Scratch> {
    mount(ROOT_TAG, c"/host", c"virtiofs", MS_RDONLY, c"")?;
    mount(c"scratch", c"/scratch", c"tmpfs", 0, c"")?;
    for path in [c"/scratch/upper", c"/scratch/work"] {
        sys::make_directory(path).context("create", path)?;
    }
    let scratch = Fd::open(c"/scratch/upper", sys::O_DIRECTORY).context("open", c"/scratch")?;
    // The host's inode numbers use their high bits, which leaves none for `xino`.
    let layers =
        c"lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on,xino=off";
    mount(c"host", c"/new", c"overlay", 0, layers)?;
    mount(c"/dev", c"/new/dev", c"", MS_MOVE, c"")?;
    sys::switch_root(c"/new").context("enter", c"the host's files")?;

    for (kind, path, options) in SYSTEM_MOUNTS {
        mount(kind, path, kind, MS_NOSUID, options)?;
    }
    for share in &command.writable {
        mount(&share.tag, &share.path, c"virtiofs", 0, c"")?;
    }
    for (target, link) in STREAM_LINKS {
        sys::symlink(target, link).context("create", link)?;
    }
    for disk in &command.disks {
        Fd::open(disk, sys::O_PATH)
            .and_then(|disk| disk.set_owner(command.user, command.group))
            .context("hand over", disk)?;
    }
    sys::set_host_name(&command.host_name).context("set the host name", &command.host_name)?;
    add_comforts(command);
    Ok(Scratch(scratch))
}

/// What a kernel may have been built without, and most commands do not need.
fn add_comforts(command: &Command) {
    for (path, value) in SETTINGS {
        _ = Fd::open(path, sys::O_WRONLY).and_then(|file| file.write(value));
    }
    let owner = alloc::format!("uid={},gid={}", command.user, command.group);
    let owner = sys::join(&[owner.as_bytes()]);
    _ = sys::mount(c"tracefs", c"/sys/kernel/tracing", c"tracefs", 0, &owner);
    let loopback_up = b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01";
    _ = Fd::datagram_socket().and_then(|net| net.control(Request::SetInterfaceFlags, loopback_up));
}

fn mount(source: &CStr, path: &CStr, kind: &CStr, flags: usize, options: &CStr) -> Result {
    // Where this fails for any other reason than that it exists, so does the mount.
    _ = sys::make_directory(path);
    let what = sys::join(&[kind.to_bytes(), b" at ", path.to_bytes()]);
    sys::mount(source, path, kind, flags, options).context("mount", &what)
}

impl Scratch {
    /// Calls `found` with each file that was written under `directory`, relative to it.
    pub fn written_under(&self, directory: &CStr, found: &mut dyn FnMut(&[u8])) {
        let relative = sys::join(&[b".", directory.to_bytes()]);
        if let Ok(top) = self.0.open_directory(&relative) {
            walk(&top, &mut Vec::new(), found);
        }
    }
}

fn walk(directory: &Fd, path: &mut Vec<u8>, found: &mut dyn FnMut(&[u8])) {
    const DIRECTORY: u8 = 4;
    const FILE: u8 = 8;
    const LINK: u8 = 10;
    const LONGEST_PATH: usize = 1024;

    let mut buffer = [0; 2048];
    while let Ok(count @ 1..) = directory.read_entries(&mut buffer) {
        let mut records = &buffer[..count];
        while !records.is_empty() {
            let length = u16::from_le_bytes([records[16], records[17]]);
            let kind = records[18];
            let name = CStr::from_bytes_until_nul(&records[19..]).unwrap_or_default();
            records = &records[length.into()..];

            let parent_length = path.len();
            path.extend_from_slice(name.to_bytes());
            if kind == FILE || kind == LINK {
                found(path);
            } else if kind == DIRECTORY
                && !matches!(name.to_bytes(), b"." | b"..")
                && path.len() < LONGEST_PATH
                && let Ok(inner) = directory.open_directory(name)
            {
                path.push(b'/');
                walk(&inner, path, found);
            }
            path.truncate(parent_length);
        }
    }
}
