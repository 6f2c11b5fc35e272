use std::fs::{self, File};
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::thread;

use nix::sys::signal::kill;
use nix::sys::termios::tcgetsid;
use nix::unistd::getpid;

use super::{Policy, confined};

#[track_caller]
fn is_allowed<T>(result: io::Result<T>) -> bool {
    let error = result.err().map(|error| error.raw_os_error());
    assert!(
        matches!(error, None | Some(Some(libc::ENOSYS))),
        "{error:?}"
    );
    error.is_none()
}

#[test]
fn each_policy_allows_only_its_own_uses_of_a_path() {
    for (policy, expected) in [
        (Policy::NoFiles, [false, false, false, false, false]),
        (Policy::ReadFiles, [true, false, false, false, false]),
        (Policy::WriteFiles, [true, true, true, true, false]),
        (Policy::Sockets, [true, false, false, false, true]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("old"), "text").unwrap();
        let allowed = confined(policy, || {
            [
                is_allowed(fs::read(path("old"))),
                is_allowed(File::options().append(true).open(path("old"))),
                is_allowed(File::create_new(path("new"))),
                is_allowed(fs::hard_link(path("old"), path("link"))),
                is_allowed(UnixListener::bind(path("socket"))),
            ]
        });
        assert_eq!(allowed, expected, "{policy:?}");
    }
}

#[test]
fn no_policy_has_programs_networks_kill_or_unlisted_ioctls() {
    let allowed = confined(Policy::Sockets, || {
        [
            is_allowed(Command::new("true").status()),
            is_allowed(UdpSocket::bind("127.0.0.1:0")),
            is_allowed(kill(getpid(), None).map_err(Into::into)),
            is_allowed(tcgetsid(io::stdin()).map_err(Into::into)),
        ]
    });
    assert_eq!(allowed, [false; 4]);
}

#[test]
fn threads_and_open_files_work_and_a_new_thread_is_confined_too() {
    let mut file = tempfile::tempfile().unwrap();
    let written = confined(Policy::NoFiles, || {
        let thread = thread::spawn(move || {
            assert!(!is_allowed(File::open("/")));
            file.write_all(b"text").unwrap();
            file.metadata().unwrap().len()
        });
        thread.join().unwrap()
    });
    assert_eq!(written, 4);
}
