use std::io::Seek;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use pmcvm_protocol::frame::Message;

use super::*;

/// The test plays the guest's init.
struct Guest {
    channel: UnixStream,
    inbox: Inbox,
    host: JoinHandle<Result<Option<Report>>>,
}

impl Guest {
    fn start(input: Option<File>, output: File, error: File) -> Self {
        let (channel, host_end) = UnixStream::pair().unwrap();
        let (outbox, _) = Outbox::new(&host_end).unwrap();
        let streams = Streams {
            input,
            output,
            error,
        };
        let host = thread::spawn(move || relay(host_end, &outbox, streams, || true));
        let inbox = Inbox::default();
        let mut guest = Self {
            channel,
            inbox,
            host,
        };
        guest.say(ToHost::Started);
        guest.listen_until(|message| message == ToGuest::Go);
        guest
    }

    fn say(&mut self, message: ToHost) {
        let mut frame = Vec::new();
        message.encode(0, &mut frame);
        self.channel.write_all(&frame).unwrap();
    }

    fn listen_until(&mut self, mut enough: impl FnMut(ToGuest) -> bool) {
        loop {
            while let Some(message) = self.inbox.take().unwrap() {
                if enough(message) {
                    return;
                }
            }
            assert_ne!(
                self.inbox.fill(|space| self.channel.read(space)).unwrap(),
                0
            );
        }
    }

    fn end(mut self, status: u8) -> Report {
        self.say(ToHost::Ended(status));
        self.channel.shutdown(std::net::Shutdown::Write).unwrap();
        self.host.join().unwrap().unwrap().unwrap()
    }
}

fn file() -> File {
    tempfile::tempfile().unwrap()
}

#[test]
fn streams_stay_apart_and_the_ending_is_reported() {
    let sinks = [file(), file()];
    let [output, error] = sinks.each_ref().map(|sink| sink.try_clone().unwrap());
    let mut guest = Guest::start(None, output, error);
    guest.listen_until(|message| message == ToGuest::InputEnded);
    guest.say(ToHost::Data(Stream::Output, b"out"));
    guest.say(ToHost::Data(Stream::Error, b"err"));
    for _ in 0..2 * MOST_NAMED {
        guest.say(ToHost::Discarded(b"/a"));
    }
    let report = guest.end(7);
    assert_eq!(report.status, 7);
    assert_eq!(report.discarded, vec![PathBuf::from("/a"); MOST_NAMED]);
    let written = sinks.map(|mut sink| {
        sink.rewind()
            .and_then(|()| io::read_to_string(sink))
            .unwrap()
    });
    assert_eq!(written, ["out", "err"]);
}

#[test]
fn input_is_read_no_faster_than_the_command_takes_it() {
    let mut input = file();
    input.set_len(4 * INPUT_WINDOW as u64).unwrap();
    let mut guest = Guest::start(input.try_clone().ok(), file(), file());
    let mut received = 0;
    for allowed in [INPUT_WINDOW, INPUT_WINDOW + MAX_PAYLOAD] {
        guest.listen_until(|message| {
            match message {
                ToGuest::Input(data) => received += data.len(),
                ToGuest::Resize(_) => {}
                _ => panic!("{message:?}"),
            }
            received >= allowed
        });
        assert_eq!(input.stream_position().unwrap(), allowed as u64);
        guest.say(ToHost::InputTaken(MAX_PAYLOAD));
    }
}

#[test]
fn a_closed_pipe_is_passed_on_and_a_full_disk_is_also_reported() {
    let closed = File::from(OwnedFd::from(io::pipe().unwrap().1));
    let full = File::options().write(true).open("/dev/full").unwrap();
    for (output, is_loss) in [(closed, false), (full, true)] {
        let mut guest = Guest::start(None, output, file());
        guest.say(ToHost::Data(Stream::Output, b"out"));
        guest.listen_until(|message| message == ToGuest::Close(Stream::Output));
        assert_eq!(guest.end(0).output_lost.is_some(), is_loss);
    }
}

#[test]
fn a_channel_that_closes_or_carries_nonsense_gives_no_status() {
    let guest = Guest::start(None, file(), file());
    drop(guest.channel);
    assert_eq!(guest.host.join().unwrap().unwrap(), None);

    let mut guest = Guest::start(None, file(), file());
    guest.channel.write_all(b"hello\n").unwrap();
    guest.channel.write_all(&[b'x'; MAX_PAYLOAD]).unwrap_or(());
    assert!(guest.host.join().unwrap().is_err());
}
