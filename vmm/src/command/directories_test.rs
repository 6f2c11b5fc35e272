use std::fs;

use super::*;

#[test]
fn writable_directories_are_real_and_distinct() {
    let top = tempfile::tempdir_in("/tmp").unwrap();
    let path = |name| top.path().canonicalize().unwrap().join(name);
    for name in ["a/inner", "a-b"] {
        fs::create_dir_all(path(name)).unwrap();
    }
    std::os::unix::fs::symlink("a", path("link")).unwrap();
    let named = ["a/inner", "a-b", "link", "a/inner/.."].map(path);
    assert_eq!(
        writable_directories(&named).unwrap(),
        ["a", "a-b"].map(path)
    );
}

#[test]
fn what_cannot_be_writable_is_refused_with_the_cause() {
    for (name, cause) in [
        ("/", "the root"),
        ("/usr/../proc/sys", "in /proc"),
        ("/dev", "in /dev"),
        ("/etc/passwd", "not a directory"),
        ("/no/such/place", "--rw /no/such/place: No such file"),
    ] {
        let message = format!("{:#}", writable_directories(&[name.into()]).unwrap_err());
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_guest_with_its_own_root_has_only_that_and_the_writable_directories() {
    let workspace = Workspace {
        root: Some("/images/alpine".into()),
        writable: vec!["/home/ada/work".into()],
        ..Workspace::default()
    };
    for (hosts, guests) in [
        ("/images/alpine", Some("/")),
        ("/images/alpine/usr/src", Some("/usr/src")),
        ("/home/ada/work/sub", Some("/home/ada/work/sub")),
        ("/home/ada", None),
        ("/images/alpine2", None),
    ] {
        assert_eq!(
            in_guest(&workspace, Path::new(hosts)),
            guests.map(PathBuf::from)
        );
    }
    assert_eq!(root_directory(Path::new("/usr/..")).unwrap(), None);
    assert!(root_directory(Path::new("/etc/passwd")).is_err());
}
