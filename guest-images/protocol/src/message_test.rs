use std::io::Read;

use super::*;
use crate::frame::{Garbled, Inbox, MAX_FRAME, MAX_PAYLOAD};

#[test]
fn messages_survive_any_cutting_of_the_stream() {
    let large: Vec<u8> = (0..=250).cycle().take(MAX_PAYLOAD).collect();
    let sent = [
        ToHost::Ready,
        ToHost::Started,
        ToHost::Stale(b"/app"),
        ToHost::Notice(2, b"text"),
        ToHost::Data(Stream::Output, &large),
        ToHost::InputTaken(INPUT_WINDOW),
        ToHost::Data(Stream::Error, &large),
        ToHost::OutOfMemory,
        ToHost::Discarded(b"perf.data"),
        ToHost::Ended(141),
        ToHost::Lost(b"text"),
        ToHost::Hidden(b"/run/a"),
    ]
    .repeat(4);
    let mut bytes = Vec::new();
    sent.iter()
        .for_each(|message| message.encode(1, &mut bytes));

    for piece in [1, 2, 4096, MAX_FRAME + 1, usize::MAX] {
        let (mut inbox, mut source, mut expected) = (Inbox::default(), &bytes[..], sent.iter());
        while inbox
            .fill(|space| (&mut source).take(piece as u64).read(space))
            .unwrap()
            > 0
        {
            while let Some(message) = inbox.take::<ToHost>().unwrap() {
                assert_eq!(Some(&message), expected.next());
            }
        }
        assert_eq!(expected.next(), None);
    }
}

/// Returns an inbox that holds the message, for command 70,000.
fn holding<'a>(message: impl Message<'a>) -> Inbox {
    let (mut bytes, mut inbox) = (Vec::new(), Inbox::default());
    message.encode(70_000, &mut bytes);
    inbox.fill(|space| (&bytes[..]).read(space)).unwrap();
    inbox
}

#[test]
fn every_message_to_the_guest_decodes_to_itself_and_only_for_its_receiver() {
    let (rows, columns) = (50, 300);
    for message in [
        ToGuest::Describe(b"piece"),
        ToGuest::Go,
        ToGuest::Input(b"\0\xff"),
        ToGuest::InputEnded,
        ToGuest::OutputTaken(OUTPUT_WINDOW),
        ToGuest::Resize(WindowSize { rows, columns }),
        ToGuest::Signal(15),
        ToGuest::Close(Stream::Output),
        ToGuest::Close(Stream::Error),
    ] {
        assert_eq!(holding(message).take(), Ok(Some(message)));
        assert_eq!(holding(message).take::<ToInit>(), Err(Garbled));
    }
    for message in [
        ToInit::Open,
        ToInit::Time(1 << 60),
        ToInit::Hangup,
        ToInit::DropNames,
        ToInit::Changed(c"root", c""),
        ToInit::Changed(c"rw0", c"a/\xff"),
        ToInit::PowerOff,
    ] {
        assert_eq!(holding(message).take(), Ok(Some(message)));
        let number = holding(message).take::<Frame>().unwrap().unwrap().command;
        assert_eq!(number, 70_000);
    }
}

#[test]
fn nonsense_is_refused() {
    let (unknown_kind, too_long, no_status) = ([99, 0, 0], [1, 0xff, 0xff], [6, 0, 0]);
    for start in [unknown_kind, too_long, no_status] {
        let mut inbox = Inbox::default();
        let bytes = [&start[..], &[0; 4]].concat();
        inbox.fill(|space| (&bytes[..]).read(space)).unwrap();
        assert_eq!(inbox.take::<ToHost>(), Err(Garbled));
    }
}
