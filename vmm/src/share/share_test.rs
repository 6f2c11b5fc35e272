//! These requests come straight to the server, as from a guest kernel that checks nothing.
//! The shares may hold one descriptor, so every file has to be found again for every request.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, ROOT_ID};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, FileSystem, FsOptions, SetattrValid, ZeroCopyReader,
};
use fuse_backend_rs::file_buf::FileVolatileSlice;
use fuse_backend_rs::file_traits::FileReadWriteVolatile;
use tempfile::TempDir;
use vm_memory::VolatileSlice;

use super::*;
use crate::share::Files;

const GUEST: &Context = &Context {
    uid: 4321,
    gid: 4321,
    pid: 1,
};
const TRUNCATE: u32 = (libc::O_WRONLY | libc::O_TRUNC).cast_unsigned();

/// `shared/` holds `file`, `directory/`, `private/` and links to `outside/` and `outside/file`.
struct Host(TempDir);

impl Host {
    fn new(access: Access) -> (Self, Share) {
        let host = Self(tempfile::tempdir().unwrap());
        for directory in ["outside", "shared/directory", "shared/private"] {
            fs::create_dir_all(host.path(directory)).unwrap();
        }
        for file in ["outside/file", "shared/file"] {
            fs::write(host.path(file), "intact").unwrap();
        }
        symlink(host.path("outside"), host.path("shared/to-directory")).unwrap();
        symlink("../outside/file", host.path("shared/to-file")).unwrap();
        let private = Private::new(&[host.path("shared/private")]);
        let share = Share::hiding(&host.path("shared"), access, 1, private).unwrap();
        share.init(FsOptions::all()).unwrap();
        (host, share)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Everything about the files in a directory that a change would alter.
    fn survey(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let describe = |path: PathBuf| {
            let it = path.symlink_metadata().unwrap();
            let facts = (it.mode(), it.nlink(), it.size(), it.mtime(), it.uid());
            format!("{path:?} {facts:?} {:?}", fs::read(&path).ok())
        };
        entries
            .map(|entry| describe(entry.unwrap().path()))
            .collect()
    }
}

struct Data(Vec<u8>);

impl io::Read for Data {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.as_slice().read(buffer)
    }
}

impl ZeroCopyReader for Data {
    fn read_to(
        &mut self,
        to: &mut dyn FileReadWriteVolatile,
        _: usize,
        at: u64,
    ) -> io::Result<usize> {
        let data = VolatileSlice::from(&mut self.0[..]);
        to.write_at_volatile(FileVolatileSlice::from_volatile_slice(&data), at)
    }
}

fn find(share: &Share, name: &CStr) -> u64 {
    share.lookup(GUEST, ROOT_ID, name).unwrap().inode
}

fn create(share: &Share, parent: u64, name: &CStr, flags: u32) -> io::Result<(u64, u64)> {
    let request = CreateIn {
        flags,
        mode: 0o666,
        ..CreateIn::default()
    };
    let (entry, handle, ..) = share.create(GUEST, parent, name, request)?;
    Ok((entry.inode, handle.unwrap()))
}

fn write(share: &Share, (inode, handle): (u64, u64), data: &str, flags: u32) -> io::Result<usize> {
    let data = &mut Data(data.into());
    share.write(GUEST, inode, handle, data, 0, 0, None, false, flags, 0)
}

/// Tries every request that adds or removes a name, and returns the errors.
fn change_name(share: &Share, parent: u64, name: &CStr) -> Vec<Option<i32>> {
    let file = find(share, c"file");
    let outcomes = [
        create(share, parent, name, TRUNCATE).map(drop),
        share.mkdir(GUEST, parent, name, 0o755, 0).map(drop),
        share
            .mknod(GUEST, parent, name, libc::S_IFIFO, 0, 0)
            .map(drop),
        share.symlink(GUEST, c"x", parent, name).map(drop),
        share.link(GUEST, file, parent, name).map(drop),
        share.rename(GUEST, ROOT_ID, c"file", parent, name, 0),
        share.rename(GUEST, parent, name, ROOT_ID, c"moved", 0),
        share.unlink(GUEST, parent, name),
        share.rmdir(GUEST, parent, name),
    ];
    outcomes.map(|outcome| outcome.err()?.raw_os_error()).into()
}

/// Tries every request that changes a file, and returns the errors.
fn change_file(share: &Share, inode: u64) -> Vec<Option<i32>> {
    let set = |valid| {
        share
            .setattr(GUEST, inode, Entry::default().attr, None, valid)
            .map(drop)
    };
    let outcomes = [
        share.open(GUEST, inode, TRUNCATE, 0).map(drop),
        share
            .open(GUEST, inode, libc::O_TRUNC.cast_unsigned(), 0)
            .map(drop),
        write(share, (inode, 0), "changed", 0).map(drop),
        share.fallocate(GUEST, inode, 0, 0, 0, 4096),
        set(SetattrValid::SIZE),
        set(SetattrValid::MODE),
        set(SetattrValid::MTIME),
        set(SetattrValid::UID),
    ];
    outcomes.map(|outcome| outcome.err()?.raw_os_error()).into()
}

#[test]
fn a_read_only_share_refuses_every_change() {
    let (host, share) = Host::new(Access::ReadOnly);
    let before = host.survey("shared");
    let errors = [
        change_name(&share, ROOT_ID, c"new"),
        change_name(&share, ROOT_ID, c"file"),
        change_name(&share, ROOT_ID, c"directory"),
        change_file(&share, find(&share, c"file")),
    ];
    assert!(
        errors
            .concat()
            .iter()
            .all(|&error| error == Some(libc::EROFS))
    );
    assert!(
        share
            .setxattr(GUEST, find(&share, c"file"), c"user.a", b"b", 0)
            .is_err()
    );
    assert_eq!(host.survey("shared"), before);
}

#[test]
fn no_name_leads_out_of_a_writable_share() {
    let (host, share) = Host::new(Access::ReadWrite);
    let before = host.survey("outside");
    let directory = find(&share, c"directory");
    for parent in [ROOT_ID, directory] {
        for name in [c"..", c"../outside/file", c"to-directory/new", c""] {
            assert!(share.lookup(GUEST, parent, name).is_err());
            assert!(!change_name(&share, parent, name).contains(&None));
        }
    }
    assert_eq!(host.survey("outside"), before);
}

#[test]
fn no_symbolic_link_leads_out_of_a_writable_share() {
    let (host, share) = Host::new(Access::ReadWrite);
    let before = host.survey("outside");
    let (to_directory, to_file) = (find(&share, c"to-directory"), find(&share, c"to-file"));
    assert!(share.lookup(GUEST, to_directory, c"file").is_err());
    for name in [c"file", c"new"] {
        assert!(!change_name(&share, to_directory, name).contains(&None));
    }
    assert!(create(&share, ROOT_ID, c"to-file", TRUNCATE).is_err());
    change_file(&share, to_file);
    let twin = share.link(GUEST, to_file, ROOT_ID, c"twin").unwrap();
    assert_eq!(twin.attr.st_mode & libc::S_IFMT, libc::S_IFLNK);

    let removed = find(&share, c"directory");
    share.rmdir(GUEST, ROOT_ID, c"directory").unwrap();
    (share.symlink(GUEST, c"../outside", ROOT_ID, c"directory (deleted)")).unwrap();
    assert!(!change_name(&share, removed, c"new").contains(&None));
    assert_eq!(host.survey("outside"), before);
}

#[test]
fn writes_go_through_with_the_guests_permissions_and_as_our_user_unless_that_is_root() {
    let (host, share) = Host::new(Access::ReadWrite);
    let new = create(&share, ROOT_ID, c"new", TRUNCATE).unwrap();
    assert_eq!(write(&share, new, "data", 0).unwrap(), 4);
    share.link(GUEST, new.0, ROOT_ID, c"twin").unwrap();
    assert_eq!(fs::read(host.path("shared/twin")).unwrap(), b"data");
    let created = host.path("shared/new").metadata().unwrap();
    let us = nix::unistd::geteuid();
    assert_eq!(
        created.uid(),
        if us.is_root() { GUEST.uid } else { us.as_raw() }
    );
    assert_eq!(created.permissions().mode() & 0o777, 0o666);

    let append = (libc::O_WRONLY | libc::O_APPEND).cast_unsigned();
    let existing = create(&share, ROOT_ID, c"file", append).unwrap();
    write(&share, existing, "!", append).unwrap();
    assert_eq!(fs::read(host.path("shared/file")).unwrap(), b"intact!");
}

#[test]
fn no_device_node_is_made() {
    let (_host, share) = Host::new(Access::ReadWrite);
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        let refusal = share.mknod(GUEST, ROOT_ID, c"node", kind | 0o600, 0, 0);
        assert_eq!(refusal.unwrap_err().raw_os_error(), Some(libc::EPERM));
    }
}

#[test]
fn private_directories_do_not_exist() {
    let (host, share) = Host::new(Access::ReadWrite);
    fs::rename(host.path("shared/private"), host.path("shared/renamed")).unwrap();
    assert!(share.lookup(GUEST, ROOT_ID, c"renamed").is_err());

    let root = Share::new(Path::new("/"), Access::ReadOnly, 1).unwrap();
    assert!(root.lookup(GUEST, ROOT_ID, c"usr").is_ok());
    for name in [c"proc", c"sys", c"dev", c"run"] {
        let error = root.lookup(GUEST, ROOT_ID, name).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::NotFound);
    }
    assert!(Share::new(Path::new("/proc/self"), Access::ReadOnly, 1).is_err());
}

#[test]
fn files_outnumber_descriptors_and_are_found_again_after_a_move() {
    let (host, share) = Host::new(Access::ReadWrite);
    for number in 0..300 {
        fs::write(
            host.path(&format!("shared/directory/{number}")),
            vec![0; number],
        )
        .unwrap();
    }
    let directory = find(&share, c"directory");
    let files: Vec<_> = (0..300)
        .map(|number| std::ffi::CString::new(format!("{number}")).unwrap())
        .map(|name| share.lookup(GUEST, directory, &name).unwrap().inode)
        .collect();
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let open = open.filter(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.starts_with(&host.0)));
    assert!(open.count() < 10);

    let size = |inode| share.getattr(GUEST, inode, None).map(|(it, _)| it.st_size);
    share
        .rename(GUEST, ROOT_ID, c"directory", ROOT_ID, c"moved", 0)
        .unwrap();
    share.forget(GUEST, directory, 1);
    let (nameless, _) = create(&share, ROOT_ID, c"temporary", TRUNCATE).unwrap();
    share.unlink(GUEST, ROOT_ID, c"temporary").unwrap();
    assert!(
        (0..)
            .zip(&files)
            .all(|(number, &inode)| size(inode).unwrap() == number)
    );
    assert_eq!(size(nameless).unwrap(), 0);

    fs::rename(host.path("outside/file"), host.path("shared/moved/7")).unwrap();
    assert_eq!(
        size(files[7]).unwrap_err().raw_os_error(),
        Some(libc::ESTALE)
    );
}

/// Reads seven entries at a time, as a guest with little room would.
fn list(
    share: &Share,
    inode: u64,
    with_attributes: bool,
    mut between: impl FnMut(&str),
) -> Vec<String> {
    let handle = share.opendir(GUEST, inode, 0).unwrap().0.unwrap();
    let (mut names, mut offset) = (Vec::new(), 0);
    loop {
        let (from, so_far) = (offset, names.len());
        let mut add = |listed: DirEntry| {
            if names.len() == so_far + 7 {
                return Ok(0);
            }
            assert!(listed.offset < 1 << 31 && listed.ino < 1 << 32);
            names.push(String::from_utf8_lossy(listed.name).into_owned());
            offset = listed.offset;
            Ok(1)
        };
        match with_attributes {
            false => share.readdir(GUEST, inode, handle, 4096, from, &mut add),
            true => share.readdirplus(GUEST, inode, handle, 4096, from, &mut |it, _| add(it)),
        }
        .unwrap();
        if names.len() == so_far {
            names.sort();
            return names;
        }
        names[so_far..].iter().for_each(|name| between(name));
    }
}

#[test]
fn a_listing_has_the_dots_and_leaves_out_what_is_private() {
    let (_host, share) = Host::new(Access::ReadOnly);
    let names = list(&share, ROOT_ID, true, |_| ());
    assert_eq!(
        names,
        [".", "..", "directory", "file", "to-directory", "to-file"]
    );
}

#[test]
fn a_listing_misses_nothing_while_its_entries_are_removed() {
    let (host, share) = Host::new(Access::ReadWrite);
    let path = |name: &str| host.path("shared/directory").join(name);
    (0..300).for_each(|number| fs::write(path(&number.to_string()), "").unwrap());
    let remove = |name: &str| _ = fs::remove_file(path(name));
    assert_eq!(
        list(&share, find(&share, c"directory"), true, remove).len(),
        302
    );
}

#[test]
fn a_listing_has_the_names_that_cannot_be_looked_up() {
    let (host, share) = Host::new(Access::ReadOnly);
    let inode = find(&share, c"directory");
    let expected: Vec<_> = (100..400).map(|number| number.to_string()).collect();
    for name in &expected {
        fs::write(host.path("shared/directory").join(name), "").unwrap();
    }
    let set_mode =
        |name, mode| fs::set_permissions(host.path(name), PermissionsExt::from_mode(mode));
    for (name, mode) in [("", 0o755), ("shared", 0o755), ("shared/directory", 0o444)] {
        set_mode(name, mode).unwrap();
    }
    // Root could look them up all the same. This changes one thread, and nothing for other users.
    let usual = nix::unistd::setfsuid(65534.into());
    assert!(share.lookup(GUEST, inode, c"100").is_err());
    for with_attributes in [false, true] {
        assert_eq!(list(&share, inode, with_attributes, |_| ())[2..], expected);
    }
    nix::unistd::setfsuid(usual);
    set_mode("shared/directory", 0o755).unwrap();
}

#[test]
fn a_link_to_a_private_file_system_is_only_a_link() {
    let (host, share) = Host::new(Access::ReadOnly);
    symlink("/proc/mounts", host.path("shared/to-proc")).unwrap();
    assert!(share.lookup(GUEST, ROOT_ID, c"to-proc").is_ok());
}

#[test]
fn an_open_by_a_name_that_the_host_has_given_away_is_sent_back_once() {
    let (host, _) = Host::new(Access::ReadWrite);
    let share = Share::new(&host.path("shared"), Access::ReadWrite, 100).unwrap();
    let old = find(&share, c"file");
    fs::rename(host.path("outside/file"), host.path("shared/file")).unwrap();
    let open = || {
        share
            .open(GUEST, old, 0, 0)
            .map(drop)
            .map_err(|it| it.raw_os_error())
    };
    assert_eq!([open(), open()], [Err(Some(libc::ESTALE)), Ok(())]);
    assert_ne!(find(&share, c"file"), old);
}

#[test]
fn a_file_with_no_name_can_be_given_one() {
    let (host, share) = Host::new(Access::ReadWrite);
    let asked = CreateIn {
        flags: libc::O_WRONLY.cast_unsigned(),
        mode: 0o600,
        ..CreateIn::default()
    };
    let (entry, handle) = share.tmpfile(GUEST, ROOT_ID, asked).unwrap();
    write(&share, (entry.inode, handle), "data", 0).unwrap();
    let link = || share.link(GUEST, entry.inode, ROOT_ID, c"named");
    link().or_else(|_| link()).unwrap();
    assert_eq!(fs::read(host.path("shared/named")).unwrap(), b"data");

    let (_host, read_only) = Host::new(Access::ReadOnly);
    assert!(read_only.tmpfile(GUEST, ROOT_ID, asked).is_err());
}

#[test]
fn a_change_of_nothing_sets_the_status_change_time() {
    let (_host, share) = Host::new(Access::ReadWrite);
    let before = share.lookup(GUEST, ROOT_ID, c"file").unwrap();
    // Longer than a tick of the file system's clock.
    std::thread::sleep(Duration::from_millis(20));
    let changed = share.setattr(
        GUEST,
        before.inode,
        before.attr,
        None,
        SetattrValid::empty(),
    );
    let time = |it: libc::stat64| (it.st_ctime, it.st_ctime_nsec);
    assert!(time(changed.unwrap().0) > time(before.attr));
}

#[test]
fn each_change_to_a_file_that_the_guest_knows_is_given_once() {
    for access in [Access::ReadOnly, Access::ReadWrite] {
        let (host, share) = Host::new(access);
        let (path, other) = (host.path("shared/file"), host.path("shared/other"));
        // A file that has only just changed is given again, since it could change unseen.
        let settle = || std::thread::sleep(Duration::from_millis(30));
        let is_changed = || share.take_changes().contains(&"file".into());
        let backdate = || File::open(&path)?.set_modified(std::time::UNIX_EPOCH);
        let changes: [&dyn Fn() -> io::Result<()>; 4] = [
            &|| fs::write(&path, "longer than before").and_then(|()| backdate()),
            &|| fs::set_permissions(&path, fs::Permissions::from_mode(0o700)),
            &|| fs::copy(&path, &other).and_then(|_| fs::rename(&other, &path)),
            &|| fs::remove_file(&path),
        ];
        for change in changes {
            settle();
            find(&share, c"file");
            assert!(!is_changed());
            change().unwrap();
            settle();
            assert!(is_changed() && !is_changed());
        }
    }
}

#[test]
fn a_rewritten_file_gets_a_new_node_unless_the_guest_may_be_writing_to_it() {
    for (access, is_new) in [(Access::ReadOnly, true), (Access::ReadWrite, false)] {
        let (host, share) = Host::new(access);
        let before = find(&share, c"file");
        fs::write(host.path("shared/file"), "rewritten").unwrap();
        share.take_changes();
        assert_eq!(find(&share, c"file") != before, is_new);
    }
}
