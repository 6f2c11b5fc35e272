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
