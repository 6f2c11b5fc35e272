//! The directories that a guest gets: its root, the `--rw` ones and a command's working directory.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::run_view::is_below_run;
use crate::monitor::Workspace;
use crate::share::PRIVATE_DIRECTORIES;

const SHARED_MEMORY: &str = "/dev/shm";

/// The real path of `--root`, unless that is the host's own.
pub fn root_directory(named: &Path) -> Result<Option<PathBuf>> {
    let path = (named.canonicalize()).with_context(|| format!("--root {}", named.display()))?;
    ensure!(
        path.is_dir(),
        "--root {}: it is not a directory. Unpack the image, and name its top.",
        named.display()
    );
    Ok(path.parent().is_some().then_some(path))
}

/// Where the guest has one of the host's directories, if it has it.
pub fn in_guest(workspace: &Workspace, path: &Path) -> Option<PathBuf> {
    match workspace.root.as_ref().map(|root| path.strip_prefix(root)) {
        None => Some(path.into()),
        Some(Ok(inner)) => Some(Path::new("/").join(inner).components().collect()),
        Some(Err(_)) => is_writable(workspace, path).then(|| path.into()),
    }
}

fn is_writable(workspace: &Workspace, path: &Path) -> bool {
    workspace
        .writable
        .iter()
        .any(|shared| path.starts_with(shared))
}

/// As the guest knows it.
pub fn working_directory(workspace: &Workspace) -> Result<PathBuf> {
    let directory = env::current_dir().context("cannot tell the working directory")?;
    if workspace.root.is_some() {
        return Ok(in_guest(workspace, &directory).unwrap_or("/".into()));
    }
    let name = directory.display();
    if let Some(private) = private_ancestor(&directory) {
        bail!(
            "the working directory, {name}, is in {private}, which a guest never sees whole. Run from another."
        );
    }
    ensure!(
        !is_unshared_memory(&directory, workspace),
        "the working directory, {name}, is in {SHARED_MEMORY}, and a guest has its own. Add `--rw .`"
    );
    Ok(directory)
}

/// The file server never hears of a look into the guest's own `/dev/shm`, so this is said up front.
pub fn warn_of_shared_memory(arguments: &[OsString], workspace: &Workspace) {
    let arguments = Vec::from_iter(arguments.iter().map(|it| it.to_string_lossy()));
    let words = arguments
        .iter()
        .flat_map(|it| it.split(|letter| " \t\n=:;,<>|&()'\"".contains(letter)));
    let is_missing = |path: &&Path| {
        is_unshared_memory(path, workspace) && *path != Path::new(SHARED_MEMORY) && path.exists()
    };
    if let Some(path) = words.map(Path::new).find(is_missing) {
        log::warn!(
            "the guest has a {SHARED_MEMORY} of its own, and so no {}. Add `--rw {SHARED_MEMORY}` to share the host's.",
            path.display()
        );
    }
}

fn is_unshared_memory(path: &Path, workspace: &Workspace) -> bool {
    path.starts_with(SHARED_MEMORY) && !is_writable(workspace, path)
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

/// Below `/run` and from `/dev/shm` on, there are ordinary files.
fn private_ancestor(path: &Path) -> Option<&'static str> {
    let is_ordinary = path.starts_with(SHARED_MEMORY) || is_below_run(path);
    (PRIVATE_DIRECTORIES.into_iter()).find(|private| path.starts_with(private) && !is_ordinary)
}

#[cfg(test)]
#[path = "directories_test.rs"]
mod tests;
