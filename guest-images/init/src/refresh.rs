//! Makes the guest see what the host has changed, and leaves the rest of its caches alone.
//!
//! virtio-fs has no way for the host to say so, and an overlay expects no change below it. The host's
//! half is `vmm/src/share/changes.rs`.

use alloc::vec::Vec;
use core::ffi::CStr;
use core::time::Duration;

use crate::discarded::UNREPORTED_NAMES;
use crate::host_files::{Files, Overlay, Share};
use crate::sys::{self, Clock, Errno, Fd, Status};

const MOST_STALE_FILES: usize = 16;
/// With room for one more name. The heap would not get a `CString` back.
type Path = [u8; 4096 + 257];

/// The guest's clock starts late and stops in a pause, and its files' times are compared with the host's.
pub fn catch_up_with_clock(hosts: Duration) {
    if sys::now(Clock::OfDay) + Duration::from_millis(5) < hosts {
        sys::set_time_of_day(hosts);
    }
}

/// A remount drops the names that an overlay has cached and that are not in use. The files'
/// contents are cached in the layer below, and stay.
pub fn drop_names(files: &Files) {
    for overlay in files.shares.iter().filter_map(|it| it.overlay.as_ref()) {
        _ = sys::mount(c"", overlay.path, c"", sys::MS_REMOUNT, c"");
    }
}

/// The files of which the guest goes on seeing another version than the host's latest.
#[derive(Default)]
pub struct StaleFiles(Vec<StaleFile>);

#[derive(PartialEq)]
struct StaleFile {
    share: usize,
    path: Path,
    /// The version that the guest has written, if any.
    own: Option<Status>,
}

impl StaleFiles {
    /// For a file or a directory that the host has changed.
    pub fn catch_up(&mut self, files: &Files, tag: &CStr, path: &CStr) {
        let Some((number, share)) = (files.shares.iter().enumerate()).find(|it| *it.1.tag == *tag)
        else {
            return;
        };
        // The host answers ESTALE for a file that it has replaced, and Linux then looks the name up anew.
        let hosts = status(&share.root, path, true);
        let Some(overlay) = &share.overlay else {
            return;
        };
        let seen = status(&overlay.merged, path, false);
        if [hosts, seen]
            .iter()
            .all(|it| it.is_some_and(|it| it.is_directory))
        {
            // The host does not know of a name that the guest had first.
            let own = in_parent(&overlay.upper, path, Fd::open_directory);
            let slash = if path.is_empty() { &[][..] } else { b"/" };
            own.iter().for_each(|own| {
                own.list(|name, _| {
                    self.note(number, share, &[path.to_bytes(), slash, name.to_bytes()])
                });
            });
        } else if seen != hosts {
            _ = drop_name_in_use(overlay, path);
            self.note(number, share, &[path.to_bytes()]);
        }
    }

    fn note(&mut self, number: usize, share: &Share, parts: &[&[u8]]) {
        let mut path: Path = [0; _];
        (path.iter_mut().zip(parts.iter().copied().flatten())).for_each(|(to, from)| *to = *from);
        let Some((own, _)) = stale(share, &path) else {
            return;
        };
        let file = StaleFile {
            share: number,
            path,
            own,
        };
        if self.0.len() < MOST_STALE_FILES && !self.0.contains(&file) {
            self.0.push(file);
        }
    }

    /// Gives the whole path of each that still is.
    pub fn name_each(&mut self, files: &Files, mut found: impl FnMut(&[u8])) {
        self.0.retain(|file| {
            // The guest may have written it again, by a clock that is behind the host's.
            let still = stale(&files.shares[file.share], &file.path).filter(|it| it.0 == file.own);
            still.map(|(_, whole)| found(&whole)).is_some()
        });
    }
}

/// If it is stale, returns the guest's own version and its whole path.
fn stale(share: &Share, path: &Path) -> Option<(Option<Status>, Vec<u8>)> {
    let (overlay, path) = (
        share.overlay.as_ref()?,
        CStr::from_bytes_until_nul(path).ok()?,
    );
    let hosts = status(&share.root, path, true).filter(|it| !it.is_directory)?;
    let own = status(&overlay.upper, path, false);
    let is_stale = match own {
        Some(own) => own.changed < hosts.changed,
        None => status(&overlay.merged, path, false) != Some(hosts),
    };
    let mut names = path.to_bytes().split(|&byte| byte == b'/');
    (is_stale && !names.any(|name| UNREPORTED_NAMES.contains(&name)))
        .then(|| (own, [overlay.prefix(), b"/", path.to_bytes()].concat()))
}

fn status(top: &Fd, path: &CStr, afresh: bool) -> Option<Status> {
    in_parent(top, path, |parent, name| parent.status_at(name, afresh)).ok()
}

/// An overlay lets go of a running program's name only when that is removed. The whiteout which the
/// removal leaves is then taken out from under it.
fn drop_name_in_use(overlay: &Overlay, path: &CStr) -> sys::Result {
    if status(&overlay.upper, path, false).is_some() {
        // The guest has written or removed it.
        return Err(Errno::EXISTS);
    }
    in_parent(&overlay.merged, path, Fd::unlink_at)?;
    in_parent(&overlay.upper, path, Fd::unlink_at)
}

/// Follows no link on the way, which might lead into a `--rw` directory.
fn in_parent<T>(
    directory: &Fd,
    path: &CStr,
    work: impl FnOnce(&Fd, &CStr) -> sys::Result<T>,
) -> sys::Result<T> {
    let bytes = path.to_bytes();
    let Some(slash) = bytes.iter().position(|&byte| byte == b'/') else {
        return work(directory, if bytes.is_empty() { c"." } else { path });
    };
    let inner = {
        let mut name = [0; 256];
        (name.get_mut(..slash).ok_or(Errno::NAME_TOO_LONG)?).copy_from_slice(&bytes[..slash]);
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| Errno::NAME_TOO_LONG)?;
        directory.open_at(name, sys::O_PATH | sys::O_DIRECTORY | sys::O_NOFOLLOW)?
    };
    in_parent(&inner, &path[slash + 1..], work)
}
