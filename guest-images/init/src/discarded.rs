//! Finds the files that the command wrote and that are only in the guest's memory.

use alloc::vec::Vec;
use core::ffi::CStr;
use core::time::Duration;

use pmcvm_protocol::command::Command;

use crate::host_files::Files;
use crate::sys::Fd;

/// So many are named in the working directory, and so many outside it.
const MOST_FILES: usize = 10;
const LONGEST_PATH: usize = 1024;
/// Caches, of which `.debug` is perf's, and what shells and pagers remember.
pub const UNREPORTED_NAMES: [&[u8]; 8] = [
    b".cache",
    b".ccache",
    b".debug",
    b"__pycache__",
    b".bash_history",
    b".zsh_history",
    b".lesshst",
    b".viminfo",
];

struct Search<'a> {
    command: &'a Command,
    since: Duration,
    path: Vec<u8>,
    /// Outside the working directory, and in it.
    counts: [usize; 2],
    found: &'a mut dyn FnMut(&[u8]),
}

/// Leaves out those that have not changed `since` then.
pub fn name_some(files: &Files, command: &Command, since: Duration, found: &mut dyn FnMut(&[u8])) {
    let mut search = Search {
        command,
        since,
        path: Vec::with_capacity(2 * LONGEST_PATH),
        counts: [0; 2],
        found,
    };
    for overlay in files.shares.iter().filter_map(|it| it.overlay.as_ref()) {
        search.path.clear();
        search.path.extend_from_slice(overlay.prefix());
        // Every keeper has this descriptor, and so would share a position in it.
        _ = overlay
            .upper
            .open_directory(c".")
            .map(|it| search.walk(&it));
    }
}

fn is_in(path: &[u8], folder: &[u8]) -> bool {
    matches!(path.strip_prefix(folder), Some([] | [b'/', ..]))
}

impl Search<'_> {
    /// The working directory is always worth a look, wherever it is.
    fn is_worth_a_look(&self, name: &CStr) -> bool {
        let here = self.command.directory.to_bytes();
        let excuses = |folder: &[u8]| {
            is_in(&self.path, folder) && !(is_in(here, folder) && is_in(&self.path, here))
        };
        is_in(here, &self.path)
            || !UNREPORTED_NAMES.contains(&name.to_bytes())
                && !self
                    .command
                    .unreported
                    .iter()
                    .any(|it| excuses(it.to_bytes()))
    }

    fn walk(&mut self, directory: &Fd) {
        const DIRECTORY: u8 = 4;
        const FILE: u8 = 8;
        const LINK: u8 = 10;

        directory.list(|name, kind| {
            let since = self.since;
            let is_new = || {
                directory
                    .status_at(name, false)
                    .is_ok_and(|it| it.changed >= since)
            };
            let parent_length = self.path.len();
            self.path.push(b'/');
            self.path.extend_from_slice(name.to_bytes());
            match kind {
                _ if !self.is_worth_a_look(name) => {}
                DIRECTORY if self.path.len() < LONGEST_PATH => {
                    _ = directory
                        .open_directory(name)
                        .map(|inner| self.walk(&inner));
                }
                FILE | LINK | DIRECTORY if since.is_zero() || is_new() => self.name_it(),
                _ => {}
            }
            self.path.truncate(parent_length);
        });
    }

    fn name_it(&mut self) {
        let count =
            &mut self.counts[usize::from(is_in(&self.path, self.command.directory.to_bytes()))];
        *count += 1;
        if *count <= MOST_FILES {
            (self.found)(&self.path);
        }
    }
}
