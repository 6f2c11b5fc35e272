use super::*;
use crate::command::{Command, StreamKind, Terminal};

#[test]
fn a_command_arrives_byte_for_byte_or_not_at_all() {
    let command = Command {
        arguments: vec![c"".into(), c"a b\n\xff'".into()],
        other_groups: vec![4, u32::MAX],
        input: StreamKind::Null,
        output: StreamKind::File,
        error: StreamKind::SameAsOutput,
        terminal: Some(Terminal {
            interactive: true,
            modes: vec![0, 1, 2],
            ..Terminal::default()
        }),
        ..Command::default()
    };
    let bytes = command.encode();
    assert_eq!(Command::decode(&bytes), Some(command));
    assert!((0..bytes.len()).all(|cut| Command::decode(&bytes[..cut]).is_none()));
    assert_eq!(Command::decode(&Command::default().encode()), None);
}

#[test]
fn a_job_arrives_byte_for_byte_or_not_at_all() {
    let files = HostFiles {
        disks: vec![c"/dev/vda".into()],
        network: Some(Network::default()),
        ..HostFiles::default()
    };
    let disk = RootDisk {
        device: Some(c"/dev/vda2".into()),
        ..RootDisk::default()
    };
    for task in [Task::Serve(files), Task::Boot(disk)] {
        let modules = vec![c"/overlay.ko".into()];
        let release = c"6.1".into();
        let job = Job {
            release,
            modules,
            task,
        };
        let bytes = job.encode();
        assert_eq!(Job::decode(&bytes), Some(job));
        assert!((0..bytes.len()).all(|cut| Job::decode(&bytes[..cut]).is_none()));
    }
}
