//! How detached VMs have ended.
//!
//! A confined VM can create no file. So it makes its record as it detaches, keeps it locked for as
//! long as it lives, and adds a line of JSON when it has a name and another when it ends.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Directory;
use super::client::no_such_vm;
use super::directory::peer;

const SUFFIX: &str = "status";
const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);
/// As a shell reports SIGKILL.
const KILLED: u8 = 128 + 9;

#[derive(Deserialize, Serialize)]
struct Start {
    name: String,
    pid: u32,
    time: SystemTime,
}

#[derive(Deserialize, Serialize)]
pub struct Outcome {
    pub status: u8,
    pub failure: Option<String>,
    /// By a signal, or by its own `--timeout`.
    pub was_cut_off: bool,
}

/// The VM's end. Its file stays open, and so locked, until the process is gone.
#[derive(Clone, Copy)]
pub struct Recorder(&'static File);

impl Recorder {
    pub fn new(directory: &Directory) -> Result<Self> {
        let _alone = directory.lock()?;
        let file = tempfile::Builder::new()
            .prefix("vm")
            .suffix(&format!(".{SUFFIX}"))
            .tempfile_in(directory.path());
        let (file, _) = file?.keep()?;
        file.lock()?;
        Ok(Self(Box::leak(file.into())))
    }

    /// Only the first call counts.
    pub fn record_name(self, name: &str) {
        let (name, pid, time) = (name.into(), std::process::id(), SystemTime::now());
        self.add(&Start { name, pid, time });
    }

    pub fn record_end(self, outcome: &Outcome) {
        self.add(outcome);
    }

    fn add(mut self, line: &impl Serialize) {
        _ = self
            .0
            .write_all(format!("{}\n", serde_json::json!(line)).as_bytes());
    }
}

fn line_in<T: DeserializeOwned>(record: &Path) -> Option<T> {
    let text = fs::read_to_string(record).ok()?;
    text.lines()
        .find_map(|line| serde_json::from_str(line).ok())
}

/// The latest first.
fn records(directory: &Directory) -> Vec<(PathBuf, Option<Start>)> {
    let paths = directory.files_ending(SUFFIX).unwrap_or_default();
    let mut records = Vec::from_iter(
        paths
            .into_iter()
            .map(|path| (path.clone(), line_in::<Start>(&path))),
    );
    records.sort_by_key(|(_, start)| std::cmp::Reverse(start.as_ref().map(|it| it.time)));
    records
}

/// Of the VMs that have ended, keeps the latest of each name for a while. The caller has the lock.
pub(super) fn sweep(directory: &Directory) {
    let mut names = Vec::new();
    for (path, start) in records(directory) {
        let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
        let is_latest = start.as_ref().is_some_and(|it| !names.contains(&it.name));
        names.extend(start.map(|it| it.name));
        let has_ended = File::open(&path).is_ok_and(|file| file.try_lock().is_ok());
        if has_ended && (!is_latest || age() > Some(KEPT_FOR)) {
            _ = fs::remove_file(&path);
        }
    }
}

impl Outcome {
    /// Waits for it. Gives `None` if the VM was not detached.
    pub fn of_process(name: &str, pid: u32) -> Option<Self> {
        Self::of(&Directory::open().ok()?, name, Some(pid))
    }

    fn of(directory: &Directory, name: &str, pid: Option<u32>) -> Option<Self> {
        let matches = |it: &Start| it.name == name && pid.is_none_or(|pid| pid == it.pid);
        let (path, _) =
            (records(directory).into_iter()).find(|(_, it)| it.as_ref().is_some_and(matches))?;
        let file = File::open(path).ok()?;
        file.lock_shared().ok()?;
        // A later VM of the same name may have swept it away by now.
        Some(
            line_in(&crate::base::input::path_to(&file)).unwrap_or(Self {
                status: KILLED,
                failure: Some("its process was killed".into()),
                was_cut_off: true,
            }),
        )
    }
}

/// For the VM that has this name, or else the last that had it.
pub fn wait(name: &str) -> Result<Outcome> {
    let directory = Directory::open()?;
    let pid = directory.connect(name)?.map(|it| peer(&it)).transpose()?;
    // The ID is 0 from another PID namespace.
    match (
        Outcome::of(&directory, name, pid.filter(|&pid| pid != 0)),
        pid,
    ) {
        (Some(outcome), _) => Ok(outcome),
        (None, Some(pid)) => bail!(
            "{name} is not detached, so its status goes to whoever started process {pid}; start it \
             with --detach"
        ),
        (None, None) => Err(no_such_vm(name)),
    }
}
