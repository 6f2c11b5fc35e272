use std::io::Read;

use super::*;

#[test]
fn messages_survive_any_cutting_of_the_stream() {
    let large: Vec<u8> = (0..=250).cycle().take(MAX_PAYLOAD).collect();
    let sent = [
        ToHost::Started,
        ToHost::Data(Stream::Output, &large),
        ToHost::InputTaken(INPUT_WINDOW),
        ToHost::Data(Stream::Error, &large),
        ToHost::OutOfMemory,
        ToHost::Discarded(b"perf.data"),
        ToHost::Ended(141),
    ]
    .repeat(4);
    let mut bytes = Vec::new();
    sent.iter().for_each(|message| message.encode(&mut bytes));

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

#[test]
fn every_message_to_the_guest_decodes_to_itself() {
    let (rows, columns) = (50, 300);
    for message in [
        ToGuest::Input(b"\0\xff"),
        ToGuest::InputEnded,
        ToGuest::Resize(WindowSize { rows, columns }),
        ToGuest::Signal(15),
        ToGuest::Close(Stream::Output),
        ToGuest::Close(Stream::Error),
    ] {
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        assert_eq!(ToGuest::decode(bytes[0], &bytes[HEADER..]), Some(message));
    }
}

#[test]
fn nonsense_is_refused() {
    let (unknown_kind, too_long, no_status) = ([99, 0, 0], [1, 0xff, 0xff], [6, 0, 0]);
    for bytes in [unknown_kind, too_long, no_status] {
        let mut inbox = Inbox::default();
        inbox.fill(|space| (&bytes[..]).read(space)).unwrap();
        assert_eq!(inbox.take::<ToHost>(), Err(Garbled));
    }
}
