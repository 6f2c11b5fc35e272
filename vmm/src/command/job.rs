//! Describes the command, and all that it inherits from our caller, for the guest's init.

use std::env;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::Resource;
use nix::unistd::{self, Gid};
use pmcvm_protocol::job::{Command, Limit};

use super::run_view::is_below_run;
use crate::base::rlimits;
use crate::share::PRIVATE_DIRECTORIES;

const SHARED_MEMORY: &str = "/dev/shm";
/// Nobody expects what is written in these to last.
const THROWAWAY_FOLDERS: [&str; 6] = [
    "/tmp",
    "/var/tmp",
    "/var/cache",
    "/run/lock",
    "/run/mount",
    "/run/blkid",
];
const THROWAWAY_VARIABLES: [&str; 3] = ["TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"];

/// The limits that programs size themselves by. Those on memory and processes fit only the host.
const INHERITED_LIMITS: [Resource; 3] = [
    Resource::RLIMIT_NOFILE,
    Resource::RLIMIT_STACK,
    Resource::RLIMIT_CORE,
];

/// With no arguments, the command is the user's shell.
pub fn describe(arguments: &[OsString], directory: &Path, umask: u32) -> Result<Command> {
    let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
    let shell = [shell.unwrap_or("/bin/sh".into())];
    let arguments = if arguments.is_empty() {
        &shell
    } else {
        arguments
    };

    let unreported = (THROWAWAY_FOLDERS.into_iter().map(PathBuf::from)).chain(
        THROWAWAY_VARIABLES
            .iter()
            .filter_map(|it| Path::new(&env::var_os(it)?).canonicalize().ok()),
    );
    let limits = INHERITED_LIMITS.into_iter().map(|resource| {
        let (soft, hard) = rlimits::as_inherited(resource)?;
        let resource = resource as u32;
        Ok(Limit {
            resource,
            soft,
            hard,
        })
    });
    let variable = |(name, value): (OsString, OsString)| c_string([name, value].join("=".as_ref()));
    Ok(Command {
        arguments: arguments.iter().map(c_string).collect::<Result<_>>()?,
        environment: env::vars_os().map(variable).collect::<Result<_>>()?,
        directory: c_string(directory)?,
        user: unistd::geteuid().as_raw(),
        group: unistd::getegid().as_raw(),
        other_groups: unistd::getgroups()?.into_iter().map(Gid::as_raw).collect(),
        umask,
        limits: limits.collect::<Result<_>>()?,
        unreported: unreported.map(c_string).collect::<Result<_>>()?,
        host_name: c_string(unistd::gethostname()?)?,
        ..Command::default()
    })
}

pub fn working_directory(writable: &[PathBuf]) -> Result<PathBuf> {
    let directory = env::current_dir().context("cannot tell the working directory")?;
    let name = directory.display();
    if let Some(private) = private_ancestor(&directory) {
        bail!(
            "the working directory, {name}, is in {private}, which a guest never sees whole. Run from another."
        );
    }
    ensure!(
        !is_unshared_memory(&directory, writable),
        "the working directory, {name}, is in {SHARED_MEMORY}, and a guest has its own. Add `--rw .`"
    );
    Ok(directory)
}

/// The file server never hears of a look into the guest's own `/dev/shm`, so this is said up front.
pub fn warn_of_shared_memory(arguments: &[OsString], writable: &[PathBuf]) {
    let arguments = Vec::from_iter(arguments.iter().map(|it| it.to_string_lossy()));
    let words = arguments
        .iter()
        .flat_map(|it| it.split(|letter| " \t\n=:;,<>|&()'\"".contains(letter)));
    let is_missing = |path: &&Path| {
        is_unshared_memory(path, writable) && *path != Path::new(SHARED_MEMORY) && path.exists()
    };
    if let Some(path) = words.map(Path::new).find(is_missing) {
        log::warn!(
            "the guest has a {SHARED_MEMORY} of its own, and so no {}. Add `--rw {SHARED_MEMORY}` to share the host's.",
            path.display()
        );
    }
}

fn is_unshared_memory(path: &Path, writable: &[PathBuf]) -> bool {
    path.starts_with(SHARED_MEMORY) && !writable.iter().any(|shared| path.starts_with(shared))
}

/// The real paths of the `--rw` directories, without those that lie inside another.
pub fn writable_directories(named: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let check = |name: &PathBuf| {
        let path = name.canonicalize()?;
        check_writable(&path).map(|()| path)
    };
    let checked = named
        .iter()
        .map(|name| check(name).with_context(|| format!("--rw {}", name.display())));
    let mut paths = checked.collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.dedup_by(|later, kept| later.starts_with(kept));
    Ok(paths)
}

/// For a path with no symbolic link in it.
pub fn check_writable(path: &Path) -> Result<()> {
    ensure!(
        path.is_dir(),
        "it is not a directory. Name the one that holds it."
    );
    ensure!(
        path.parent().is_some(),
        "the root cannot be made writable. Name the directories that the command writes to."
    );
    if let Some(private) = private_ancestor(path) {
        bail!("it is in {private}, which a guest never sees whole. Use a directory elsewhere.");
    }
    Ok(())
}

pub fn c_string(text: impl Into<OsString>) -> Result<CString> {
    Ok(CString::new(text.into().into_vec())?)
}

/// Below `/run` and from `/dev/shm` on, there are ordinary files.
fn private_ancestor(path: &Path) -> Option<&'static str> {
    let is_ordinary = path.starts_with(SHARED_MEMORY) || is_below_run(path);
    (PRIVATE_DIRECTORIES.into_iter()).find(|private| path.starts_with(private) && !is_ordinary)
}

#[cfg(test)]
#[path = "job_test.rs"]
mod tests;
