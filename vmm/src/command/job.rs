//! Describes the command, and all that it inherits from our caller, for the guest's init.

use std::env;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{self, Gid};
use pmcvm_protocol::job::{Command, Limit};

use crate::share::PRIVATE_DIRECTORIES;

/// The limits that programs size themselves by. Those on memory and processes fit only the host.
const INHERITED_LIMITS: [Resource; 3] = [
    Resource::RLIMIT_NOFILE,
    Resource::RLIMIT_STACK,
    Resource::RLIMIT_CORE,
];

/// With no arguments, the command is the user's shell.
pub fn describe(arguments: &[OsString], umask: u32) -> Result<Command> {
    let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
    let shell = [shell.unwrap_or("/bin/sh".into())];
    let arguments = if arguments.is_empty() {
        &shell
    } else {
        arguments
    };

    let directory = env::current_dir().context("cannot tell the working directory")?;
    if let Some(private) = private_ancestor(&directory) {
        bail!(
            "the working directory, {}, is in {private}, which a guest never sees. Run from another.",
            directory.display()
        );
    }
    let limits = INHERITED_LIMITS.into_iter().map(|resource| {
        let (soft, hard) = getrlimit(resource)?;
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
        host_name: c_string(unistd::gethostname()?)?,
        ..Command::default()
    })
}

/// The real paths of the `--rw` directories, without those that lie inside another.
pub fn writable_directories(named: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let check = |name: &PathBuf| {
        let path = name.canonicalize()?;
        ensure!(
            path.is_dir(),
            "it is not a directory. Name the one that holds it."
        );
        ensure!(
            path.parent().is_some(),
            "the root cannot be made writable. Name the directories that the command writes to."
        );
        if let Some(private) = private_ancestor(&path) {
            bail!("it is in {private}, which a guest never sees. Use a directory elsewhere.");
        }
        Ok(path)
    };
    let checked = named
        .iter()
        .map(|name| check(name).with_context(|| format!("--rw {}", name.display())));
    let mut paths = checked.collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.dedup_by(|later, kept| later.starts_with(kept));
    Ok(paths)
}

pub fn c_string(text: impl Into<OsString>) -> Result<CString> {
    Ok(CString::new(text.into().into_vec())?)
}

fn private_ancestor(path: &Path) -> Option<&'static str> {
    PRIVATE_DIRECTORIES
        .into_iter()
        .find(|private| path.starts_with(private))
}

#[cfg(test)]
#[path = "job_test.rs"]
mod tests;
