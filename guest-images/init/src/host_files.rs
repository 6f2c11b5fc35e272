//! Makes the host's files the guest's root directory, under a layer that takes the writes.

use alloc::ffi::CString;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::ffi::CStr;

use pmcvm_protocol::job::{HostFiles, OUTPUT_TAG, ROOT_TAG, RUN_TAG};

use crate::failure::{Context, Result};
use crate::network;
use crate::sys::{self, Fd, MS_BIND, MS_MOVE, MS_NOSUID, MS_RDONLY};

/// The guest's own file systems: type, mount point, options.
const SYSTEM_MOUNTS: [(&CStr, &CStr, &CStr); 4] = [
    (c"proc", c"/proc", c""),
    (c"sysfs", c"/sys", c""),
    (c"tmpfs", c"/dev/shm", c"mode=1777"),
    (c"devpts", c"/dev/pts", c"mode=620,ptmxmode=666"),
];

/// Those that a distribution mounts, and that a kernel may have been built without.
const OPTIONAL_MOUNTS: [(&CStr, &CStr); 4] = [
    (c"cgroup2", c"/sys/fs/cgroup"),
    (c"bpf", c"/sys/fs/bpf"),
    (c"mqueue", c"/dev/mqueue"),
    (c"hugetlbfs", c"/dev/hugepages"),
];

const STREAM_LINKS: [(&CStr, &CStr); 4] = [
    (c"/proc/self/fd", c"/dev/fd"),
    (c"fd/0", c"/dev/stdin"),
    (c"fd/1", c"/dev/stdout"),
    (c"fd/2", c"/dev/stderr"),
];

/// The guest is the user's alone, so they may profile all of it, see the kernel's symbols and listen
/// on any port.
const SETTINGS: [(&CStr, &[u8]); 7] = [
    (c"/proc/sys/kernel/perf_event_paranoid", b"-1"),
    (c"/proc/sys/kernel/kptr_restrict", b"0"),
    (c"/proc/sys/kernel/dmesg_restrict", b"0"),
    (c"/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0"),
    (c"/proc/sys/net/ipv4/ping_group_range", b"0 2147483647"),
    // As systemd sets them, so that the caller's limit on open files can be passed on.
    (c"/proc/sys/fs/nr_open", b"2147483584"),
    (c"/proc/sys/fs/file-max", b"9223372036854775807"),
];

/// What the guest has of the host's.
pub struct Files {
    pub shares: Vec<Share>,
    /// The directory of the files that stand for the callers' standard outputs.
    pub outputs: Option<Fd>,
}

pub struct Share {
    pub tag: CString,
    pub root: Fd,
    /// A `--rw` directory has none.
    pub overlay: Option<Overlay>,
}

pub struct Overlay {
    pub path: &'static CStr,
    /// The layer that takes the writes.
    pub upper: Fd,
    /// Both layers, without anything that is mounted on them.
    pub merged: Fd,
}

impl Overlay {
    /// Its path with no final slash.
    pub fn prefix(&self) -> &[u8] {
        let path = self.path.to_bytes();
        path.strip_suffix(b"/").unwrap_or(path)
    }
}

pub fn enter(job: &HostFiles, release: &CStr) -> Result<Files> {
    // These mounts stay behind in the initramfs.
    let outputs = (job.has_outputs).then(|| mount_share(OUTPUT_TAG, c"/outputs", 0));
    let outputs = outputs.transpose()?;
    mount(c"scratch", c"/scratch", c"tmpfs", 0, c"")?;
    let mut shares = vec![overlay(ROOT_TAG, c"host", c"/")?];
    if job.has_run {
        shares.push(overlay(RUN_TAG, c"run", c"/run")?);
    } else {
        mount(c"run", c"/new/run", c"tmpfs", MS_NOSUID, c"")?;
    }
    mount(c"/dev", c"/new/dev", c"", MS_MOVE, c"")?;
    sys::switch_root(c"/new").context("enter", c"the host's files")?;

    for (kind, path, options) in SYSTEM_MOUNTS {
        mount(kind, path, kind, MS_NOSUID, options)?;
    }
    for path in [c"/run", c"/run/lock"] {
        _ = sys::make_directory(path);
        _ = sys::set_mode(path, 0o1777);
    }
    network::start_loopback();
    job.network.iter().try_for_each(network::start_card)?;
    for share in &job.writable {
        shares.push(Share {
            tag: share.tag.clone(),
            root: mount_share(&share.tag, &share.path, 0)?,
            overlay: None,
        });
    }
    if let Some(modules) = &job.modules {
        let usual_place = sys::join(&[b"/lib/modules/", release.to_bytes()]);
        // Most commands need none, so this is no reason to give up.
        _ = mount(modules, &usual_place, c"", MS_BIND, c"");
    }
    for (target, link) in STREAM_LINKS {
        sys::symlink(target, link).context("create", link)?;
    }
    for disk in &job.disks {
        Fd::open(disk, sys::O_PATH)
            .and_then(|disk| disk.set_owner(job.user, job.group))
            .context("hand over", disk)?;
    }
    sys::set_host_name(&job.host_name).context("set the host name", &job.host_name)?;
    add_comforts(job);
    Ok(Files { shares, outputs })
}

fn mount_share(tag: &CStr, path: &CStr, flags: usize) -> Result<Fd> {
    mount(tag, path, c"virtiofs", flags, c"")?;
    open(path)
}

fn open(directory: &CStr) -> Result<Fd> {
    Fd::open(directory, sys::O_PATH).context("open", directory)
}

/// Mounts a share at `path` in the new root, under a layer that takes the writes.
fn overlay(tag: &CStr, name: &CStr, path: &'static CStr) -> Result<Share> {
    let folder = |role: &[u8]| sys::join(&[b"/scratch/", tag.to_bytes(), role]);
    let (lower, upper, work) = (folder(b"-lower"), folder(b"-upper"), folder(b"-work"));
    let root = mount_share(tag, &lower, MS_RDONLY)?;
    for folder in [&upper, &work] {
        sys::make_directory(folder).context("create", folder)?;
    }
    // `xino` would put a layer's number in the high bits of inode numbers, and 32-bit programs have none.
    let options = sys::join(&[
        b"redirect_dir=on,xino=off,lowerdir=",
        lower.to_bytes(),
        b",upperdir=",
        upper.to_bytes(),
        b",workdir=",
        work.to_bytes(),
    ]);
    let merged = folder(b"-merged");
    mount(name, &merged, c"overlay", 0, &options)?;
    mount(
        &merged,
        &sys::join(&[b"/new", path.to_bytes()]),
        c"",
        MS_BIND,
        c"",
    )?;
    Ok(Share {
        tag: tag.into(),
        root,
        overlay: Some(Overlay {
            path,
            upper: open(&upper)?,
            merged: open(&merged)?,
        }),
    })
}

/// What a kernel may have been built without, and most commands do not need.
fn add_comforts(job: &HostFiles) {
    for (path, value) in SETTINGS {
        _ = Fd::open(path, sys::O_WRONLY).and_then(|file| file.write(value));
    }
    for (kind, path) in OPTIONAL_MOUNTS {
        _ = mount(kind, path, kind, MS_NOSUID, c"");
    }
    // udev would open it to all.
    _ = sys::set_mode(c"/dev/fuse", 0o666);
    let owner = format!("uid={},gid={}", job.user, job.group);
    let owner = sys::join(&[owner.as_bytes()]);
    _ = sys::mount(c"tracefs", c"/sys/kernel/tracing", c"tracefs", 0, &owner);
    _ = sys::mount(c"debugfs", c"/sys/kernel/debug", c"debugfs", 0, &owner);
}

fn mount(source: &CStr, path: &CStr, kind: &CStr, flags: usize, options: &CStr) -> Result {
    sys::make_directories(path);
    let what = sys::join(&[kind.to_bytes(), b" at ", path.to_bytes()]);
    sys::mount(source, path, kind, flags, options).context("mount", &what)
}
