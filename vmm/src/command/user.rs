//! Who runs a command in the guest.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use nix::unistd::{self, Gid};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

const LARGEST_TABLE: u64 = 8 << 20;

#[derive(Debug, PartialEq)]
pub struct User {
    pub id: u32,
    pub group: u32,
    pub other_groups: Vec<u32>,
}

impl User {
    /// With no name, the caller. A guest with a `root` of its own has its own users too.
    pub fn find(name: Option<&str>, root: Option<&OsStr>) -> Result<Self> {
        let Some(name) = name else {
            return Ok(Self {
                id: unistd::geteuid().as_raw(),
                group: unistd::getegid().as_raw(),
                other_groups: unistd::getgroups()?.into_iter().map(Gid::as_raw).collect(),
            });
        };
        let number = if name == "root" {
            Some(0)
        } else {
            name.parse().ok().filter(|&id| id != u32::MAX)
        };
        let (listed, place) = match root {
            Some(root) => (
                Self::in_image(name, number, root),
                "the --root's /etc/passwd",
            ),
            None => (Self::on_host(name, number), "this host"),
        };
        let unlisted = number.map(|id| Self {
            id,
            group: id,
            other_groups: Vec::new(),
        });
        (listed.or(unlisted)).with_context(|| {
            format!("--user {name}: {place} has no such user; give root, or a number")
        })
    }

    fn on_host(name: &str, number: Option<u32>) -> Option<Self> {
        let user = match number {
            Some(id) => unistd::User::from_uid(id.into()),
            None => unistd::User::from_name(name),
        };
        let user = user.ok()??;
        let groups = unistd::getgrouplist(&CString::new(user.name).ok()?, user.gid);
        Some(Self {
            id: user.uid.as_raw(),
            group: user.gid.as_raw(),
            other_groups: groups.ok()?.into_iter().map(Gid::as_raw).collect(),
        })
    }

    fn in_image(name: &str, number: Option<u32>, root: &OsStr) -> Option<Self> {
        let users = table(root, "etc/passwd")?;
        let [name, _, id, group] = rows(&users)
            .find(|row| row[0] == name || number.is_some() && row[2].parse().ok() == number)?;
        let groups = table(root, "etc/group").unwrap_or_default();
        let groups = rows(&groups).filter(|row| row[3].split(',').any(|member| member == name));
        Some(Self {
            id: id.parse().ok()?,
            group: group.parse().ok()?,
            other_groups: groups.filter_map(|row| row[2].parse().ok()).collect(),
        })
    }
}

/// The image's links lead to its own files.
fn table(root: &OsStr, path: &str) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = openat2(
        File::open(root).ok()?,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::IN_ROOT,
    );
    let mut bytes = Vec::new();
    File::from(file.ok()?)
        .take(LARGEST_TABLE)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// Each line's first four fields.
fn rows(table: &str) -> impl Iterator<Item = [&str; 4]> {
    (table.lines()).filter_map(|line| {
        Vec::from_iter(line.trim().split(':').take(4))
            .try_into()
            .ok()
    })
}

#[test]
fn an_image_has_its_own_users() {
    let image = tempfile::tempdir().unwrap();
    let path = |name| image.path().join(name);
    std::fs::create_dir(path("etc")).unwrap();
    std::fs::write(path("users"), "\nada:x:70:71::/:/bin/sh\r\n").unwrap();
    std::os::unix::fs::symlink("/users", path("etc/passwd")).unwrap();
    std::fs::write(path("etc/group"), "db:x:5:bob,ada\r\nweb:x:6:adam\n").unwrap();
    let find = |name| User::find(Some(name), Some(image.path().as_os_str()));
    for (name, id, group, others) in [
        ("ada", 70, 71, &[5][..]),
        ("70", 70, 71, &[5]),
        ("root", 0, 0, &[]),
        ("9", 9, 9, &[]),
    ] {
        let other_groups = others.into();
        assert_eq!(
            find(name).unwrap(),
            User {
                id,
                group,
                other_groups
            }
        );
    }
    assert!(
        find("nobody")
            .unwrap_err()
            .to_string()
            .contains("--user nobody: the --root's")
    );
}
