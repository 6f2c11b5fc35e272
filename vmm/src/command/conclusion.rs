//! Tells the user what the command could not, and decides our exit status.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::streams::Report;
use super::{directories, run_view};
use crate::share::PRIVATE_DIRECTORIES;

const NAMED_FILES: usize = 3;

/// What a command's messages depend on.
#[derive(Clone)]
pub struct Setting {
    pub command_line: String,
    pub working_directory: PathBuf,
    /// Whether the guest's paths are the host's.
    pub has_hosts_root: bool,
    /// Whether the VM ends with the command.
    pub is_last: bool,
}

impl Setting {
    pub fn conclude(&self, report: &Report) -> Result<u8> {
        let has_lost_writes = report.findings.name_lost("the command");
        self.name_discarded(&report.discarded);
        self.name_hidden(&report.findings.hidden, report.status != 0);
        if !report.stale.is_empty() {
            log::warn!(
                "the host has changed {}, and the guest keeps the version that it wrote or has in use. \
                 Start the VM again to get the host's.",
                list(report.stale.iter().map(PathBuf::as_path))
            );
        }
        if report.out_of_memory {
            log::warn!("the guest ran out of memory and killed a process. Raise --memory.");
        }
        if let Some(cause) = &report.output_lost {
            bail!("cannot write the command's {cause}");
        }
        if has_lost_writes && report.status == 0 {
            bail!(
                "the command succeeded, but not all its writes did; mend the cause, and run it again"
            );
        }
        Ok(report.status)
    }

    fn name_discarded(&self, paths: &[PathBuf]) {
        let here = &self.working_directory;
        // `--rw /` is refused.
        let is_here = |path: &&PathBuf| path.starts_with(here) && here.parent().is_some();
        let (inside, outside): (Vec<_>, Vec<_>) = paths.iter().partition(is_here);
        let (fate, add) = match self.is_last {
            true => ("was thrown away", "Add"),
            false => ("is only in the guest's memory", "Start the VM with"),
        };
        if !inside.is_empty() {
            log::warn!(
                "what the command wrote in the working directory {fate}: {}. {add} `--rw .` to keep it.",
                list(
                    inside
                        .iter()
                        .filter_map(|path| path.strip_prefix(here).ok())
                )
            );
        }
        if let Some(first) = outside.first() {
            let folder = first.ancestors().skip(1).find(|folder| folder.is_dir());
            let remedy = match folder
                .filter(|it| self.has_hosts_root && directories::check_writable(it).is_ok())
            {
                Some(folder) => format!("{add} `--rw {}` to keep it.", folder.display()),
                None => "Have it write in a directory that you give with --rw.".to_owned(),
            };
            let paths = list(outside.iter().map(|path| path.as_path()));
            log::warn!("what the command wrote elsewhere {fate}: {paths}. {remedy}");
        }
    }

    /// Programs probe for much that they can do without, so that is named only after a failure.
    fn name_hidden(&self, hidden: &[PathBuf], has_failed: bool) {
        let mut hidden = Vec::from_iter(hidden.iter().map(PathBuf::as_path));
        // The init asks for the private directories, to mount the guest's own.
        hidden.retain(|&path| {
            let is_spelled_out = self.command_line.contains(&*path.to_string_lossy());
            !PRIVATE_DIRECTORIES.iter().any(|it| path == Path::new(it))
                && (is_spelled_out || has_failed && !run_view::is_routinely_missed(path))
        });
        if !hidden.is_empty() {
            log::warn!(
                "the command looked for {}, which the host has. A guest gets none of the host's /proc, \
                 /sys and /dev, and of /run only what {} or --rw names.",
                list(hidden.into_iter()),
                if self.is_last {
                    "the command's PATH, an argument"
                } else {
                    "the PATH of `start`"
                }
            );
        }
    }
}

fn list<'a>(mut paths: impl Iterator<Item = &'a Path>) -> String {
    let named = paths.by_ref().take(NAMED_FILES);
    let named = Vec::from_iter(named.map(|path| path.to_string_lossy().replace('\n', "\\n")));
    named.join(", ") + paths.next().map_or("", |_| " and more")
}
