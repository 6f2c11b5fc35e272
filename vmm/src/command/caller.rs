//! Describes the command, and all that it inherits from our caller, for the guest's init.

use std::env;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sys::resource::Resource;
use pmcvm_protocol::command::{Command, Limit};

use super::directories;
use super::stream_kinds::Kinds;
use super::user::User;
use crate::base::rlimits;
use crate::monitor::Workspace;

/// Nobody expects what is written in these to last.
const THROWAWAY_FOLDERS: [&str; 7] = [
    // The init writes it.
    "/etc/resolv.conf",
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
pub fn describe(
    arguments: &[OsString],
    user: Option<&str>,
    workspace: &Workspace,
    kinds: Kinds,
) -> Result<Command> {
    let directory = directories::working_directory(workspace)?;
    directories::warn_of_shared_memory(arguments, workspace);
    let user = User::find(
        user.or(workspace.user.as_deref()),
        workspace.root.as_deref(),
    )?;
    let program = arguments.first().and_then(|it| Path::new(it).file_name());
    if program.is_some_and(|name| name == "sudo") && user.id != 0 {
        log::warn!(
            "sudo cannot read its rules in the guest, which has only your access to the host's files; \
             leave it out, and give `--user root`"
        );
    }
    let is_in_guest = |shell: &OsString| {
        let in_root = |root: &OsString| [root.as_os_str(), shell].join("/".as_ref());
        (workspace.root.iter()).all(|root| Path::new(&in_root(root)).symlink_metadata().is_ok())
    };
    let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty() && is_in_guest(shell));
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
        user: user.id,
        group: user.group,
        other_groups: user.other_groups,
        umask: crate::base::umask(),
        limits: limits.collect::<Result<_>>()?,
        unreported: unreported.map(c_string).collect::<Result<_>>()?,
        input: kinds.input,
        output: kinds.output,
        error: kinds.error,
        terminal: kinds.terminal,
        is_last: false,
    })
}

pub fn c_string(text: impl Into<OsString>) -> Result<CString> {
    Ok(CString::new(text.into().into_vec())?)
}
