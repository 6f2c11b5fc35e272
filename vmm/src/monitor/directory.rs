//! The folder with one socket for each of a user's VMs. A VM's name is its claim on a socket.
//!
//! A VM under its seccomp filter can remove no file, so the commands tidy up after it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;

const SUFFIX: &str = "sock";
const LOG_SUFFIX: &str = "log";
/// A socket's whole path must fit in 107 bytes.
const LONGEST_STEM: usize = 32;
const LONGEST_NAME: usize = 255;

#[derive(Clone)]
pub struct Directory(PathBuf);

impl Directory {
    /// Makes it if need be.
    pub fn open() -> Result<Self> {
        let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        Self::at(match runtime.filter(|path| path.is_absolute()) {
            Some(runtime) => runtime.join("pmcvm"),
            None => format!("/tmp/pmcvm-{}", geteuid()).into(),
        })
    }

    fn at(path: PathBuf) -> Result<Self> {
        let remedy = "set XDG_RUNTIME_DIR to a folder of your own";
        let name = path.display();
        match fs::DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                anyhow::bail!("cannot make {name} for control sockets: {error}; {remedy}")
            }
            _ => {}
        }
        let found = path.symlink_metadata()?;
        ensure!(
            found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0,
            "{name} must be a folder that only you can use, but it has owner {} and mode {:o}; \
             remove it, or {remedy}",
            found.uid(),
            found.mode() & 0o7777
        );
        Ok(Self(path))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the file for the messages of this process, if it is detached and has no `--log`.
    pub fn spare_log(&self) -> Result<(PathBuf, File)> {
        let (path, _alone) = (self.log_of(std::process::id()), self.lock()?);
        let file = (File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path))
        .with_context(|| format!("cannot open the log {}", path.display()))?;
        // The lock says that it is in use.
        file.lock_shared()?;
        Ok((path, file))
    }

    fn log_of(&self, pid: u32) -> PathBuf {
        self.0.join(format!("{pid}.{LOG_SUFFIX}"))
    }

    /// Removes the sockets, the empty logs and the old records of VMs that have ended.
    pub fn sweep(&self) -> Result<()> {
        let _alone = self.lock()?;
        for socket in self.sockets()? {
            let _ = connect_or_remove(&socket);
        }
        super::outcome::sweep(self);
        for log in self.files_ending(LOG_SUFFIX)? {
            // A user's own --log may lie here too, and has no lock.
            let is_spare = (log.file_stem().and_then(|stem| stem.to_str()))
                .is_some_and(|stem| stem.parse::<u32>().is_ok());
            if is_spare && File::open(&log).is_ok_and(|file| file.try_lock().is_ok()) {
                remove_if_empty(&log);
            }
        }
        Ok(())
    }

    /// Removes what a process leaves as it ends, unless another has taken its name.
    pub(super) fn release(&self, name: &str, pid: u32) {
        let (socket, _alone) = (self.socket(name), self.lock());
        if let Ok(Some(holder)) = connect_or_remove(&socket)
            && peer(&holder).is_ok_and(|holder| holder == pid)
        {
            let _ = fs::remove_file(socket);
        }
        if pid != std::process::id() {
            remove_if_empty(&self.log_of(pid));
        }
    }

    /// Any name gives a file of its own in the folder.
    fn socket(&self, name: &str) -> PathBuf {
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
        let mut stem: String = name.chars().filter(is_plain).take(LONGEST_STEM).collect();
        if stem != name {
            stem += &format!("+{:08x}", crc32fast::hash(name.as_bytes()));
        }
        self.0.join(format!("{stem}.{SUFFIX}"))
    }

    pub(super) fn sockets(&self) -> io::Result<Vec<PathBuf>> {
        self.files_ending(SUFFIX)
    }

    pub(super) fn files_ending(&self, suffix: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = (fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())))
            .collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|found| found == suffix));
        Ok(paths)
    }

    /// Gives `None` if no VM has that name.
    pub fn connect(&self, name: &str) -> Result<Option<UnixStream>> {
        self.connect_to(&self.socket(name))
    }

    pub(super) fn connect_to(&self, socket: &Path) -> Result<Option<UnixStream>> {
        let _alone = self.lock()?;
        connect_or_remove(socket)
    }

    /// Fails unless the name is free, or the process `from` has it. Returns that process if it does.
    pub fn check_free(&self, name: &str, from: Option<u32>) -> Result<Option<u32>> {
        let _alone = self.lock()?;
        self.holder_among(name, from)
    }

    fn holder_among(&self, name: &str, from: Option<u32>) -> Result<Option<u32>> {
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(char::is_control),
            "a VM's name is 1 to {LONGEST_NAME} bytes of printable text; give another --name"
        );
        let Some(holder) = connect_or_remove(&self.socket(name))? else {
            return Ok(None);
        };
        let pid = peer(&holder)?;
        ensure!(
            from == Some(pid),
            "a VM named {name} is running already, as process {pid}; \
             give another --name, or stop that one"
        );
        Ok(from)
    }

    /// Takes a name that is free, or that the process `from` has.
    pub fn claim(&self, name: &str, from: Option<u32>) -> Result<UnixListener> {
        let (socket, _alone) = (self.socket(name), self.lock()?);
        if self.holder_among(name, from)?.is_some() {
            fs::remove_file(&socket)?;
        }
        let listener = UnixListener::bind(&socket)
            .with_context(|| format!("cannot make the control socket {}", socket.display()))?;
        fs::set_permissions(&socket, fs::Permissions::from_mode(0o600))?;
        Ok(listener)
    }

    /// A socket looks stale between its `bind` and its `listen`, so all who judge one take turns.
    pub(super) fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.0)?;
        folder.lock()?;
        Ok(folder)
    }
}

/// Gives a name up when it is dropped, if the process is not confined by then.
pub struct Claim {
    pub directory: Directory,
    pub name: String,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.directory.release(&self.name, std::process::id());
    }
}

fn remove_if_empty(log: &Path) {
    if log.metadata().is_ok_and(|file| file.len() == 0) {
        let _ = fs::remove_file(log);
    }
}

/// A socket that nobody listens on was left by a VM that has ended.
fn connect_or_remove(socket: &Path) -> Result<Option<UnixStream>> {
    match UnixStream::connect(socket) {
        Ok(connection) => Ok(Some(connection)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(socket)?;
            Ok(None)
        }
        Err(error) => Err(error).with_context(|| format!("cannot reach {}", socket.display())),
    }
}

pub(super) fn peer(connection: &UnixStream) -> Result<u32> {
    Ok((getsockopt(connection, sockopt::PeerCredentials)?.pid()).cast_unsigned())
}

#[cfg(test)]
#[path = "directory_test.rs"]
mod tests;
