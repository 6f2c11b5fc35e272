//! Opens files by paths that a guest has chosen, and only those that a share would give it.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::Result;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path};

use rustix::fs::{CWD, FileType, Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;

use super::nodes::Found;
use super::private::{PRIVATE_DIRECTORIES, Private};
use super::reopen;

/// Linux's own limit.
const MOST_LINKS: usize = 40;

pub struct Reader {
    top: Found,
    private: Private,
}

impl Reader {
    /// `directory` is as a process sees it whose root is `root`.
    pub fn new(root: &Path, directory: &Path) -> Result<Self> {
        let within = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self {
            top: Found::new(openat(CWD, within(directory), flags, Mode::empty())?.into())?,
            private: Private::new(&PRIVATE_DIRECTORIES.map(|it| within(it.as_ref()))),
        })
    }

    /// A regular file. The directory is the root for `path`, and for the symbolic links on the way.
    pub fn open(&self, path: &Path) -> Result<File> {
        let (mut pending, mut way) = (Vec::new(), Vec::<Found>::new());
        let follow = |path: &Path, pending: &mut Vec<OsString>| {
            let names = path
                .components()
                .rev()
                .filter(|it| *it != Component::CurDir);
            pending.extend(names.map(|it| it.as_os_str().into()));
        };
        follow(path, &mut pending);
        let mut links = 0..MOST_LINKS;
        while let Some(name) = pending.pop() {
            match name.as_encoded_bytes() {
                b"/" => way.clear(),
                b".." => drop(way.pop()),
                name => {
                    let directory = &way.last().unwrap_or(&self.top).file;
                    let found = Found::mounted(directory, &CString::new(name)?)?;
                    if self.private.contains(&found, Default::default) {
                        return Err(Errno::NOENT.into());
                    }
                    if !found.identity().kind().is_symlink() {
                        way.push(found);
                        continue;
                    }
                    links.next().ok_or(Errno::LOOP)?;
                    let target = readlinkat(&found.file, c"", Vec::new())?.into_bytes();
                    follow(OsString::from_vec(target).as_ref(), &mut pending);
                }
            }
        }
        let is_file = |it: &&Found| it.identity().kind() == FileType::RegularFile;
        let found = way.last().filter(is_file).ok_or(Errno::INVAL)?;
        reopen(&found.file, OFlags::RDONLY)
    }
}

#[test]
fn no_path_leads_out_of_the_directory_or_to_anything_but_a_file() {
    use std::os::unix::fs::symlink;
    let outer = tempfile::tempdir().unwrap();
    let inner = outer.path().join("inner");
    std::fs::create_dir_all(inner.join("lib")).unwrap();
    std::fs::write(outer.path().join("secret"), "outside").unwrap();
    std::fs::write(inner.join("lib/a.so"), "inside").unwrap();
    symlink("/lib", inner.join("absolute")).unwrap();
    symlink("../lib/./a.so", inner.join("lib/relative")).unwrap();
    symlink(outer.path(), inner.join("out")).unwrap();
    symlink("../secret", inner.join("up")).unwrap();
    symlink("circle", inner.join("circle")).unwrap();
    nix::unistd::mkfifo(&inner.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();

    let reader = Reader::new("/".as_ref(), &inner).unwrap();
    let read = |path: &str| std::io::read_to_string(reader.open(path.as_ref())?);
    for path in [
        "/lib/a.so",
        "absolute/a.so",
        "/lib/relative",
        "/../../lib/a.so",
    ] {
        assert_eq!(read(path).unwrap(), "inside", "{path}");
    }
    for path in [
        "../secret",
        "/out/secret",
        "up",
        "circle",
        "pipe",
        "lib",
        "",
        "a\0b",
    ] {
        assert!(read(path).is_err(), "{path}");
    }
    let host = Reader::new("/".as_ref(), "/".as_ref()).unwrap();
    assert!(host.open(&inner.join("lib/a.so")).is_ok());
    for path in [
        "/proc/self/environ",
        "/proc/version",
        "/dev/zero",
        "/sys/kernel/notes",
    ] {
        assert!(host.open(path.as_ref()).is_err(), "{path}");
    }
}
