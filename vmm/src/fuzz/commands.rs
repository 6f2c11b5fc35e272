//! What a guest writes to its commands' channel.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::Result;
use arbitrary::Unstructured;
use pmcvm_protocol::frame::{HEADER, Inbox, Message, NO_COMMAND};
use pmcvm_protocol::message::{Stream, ToHost};

use super::edits;
use crate::command::Hub;
use crate::monitor::Commands;

pub fn channel(input: &mut Unstructured) -> Result<()> {
    let (mut ready, mut bytes) = (Vec::new(), Vec::new());
    ToHost::Ready.encode(NO_COMMAND, &mut ready);
    for _ in 0..input.int_in_range(1..=16)? {
        let text = edits::noise(input)?;
        let messages = [
            ToHost::Ready,
            ToHost::Started,
            ToHost::Data(Stream::Output, text),
            ToHost::Discarded(text),
            ToHost::Notice(input.arbitrary()?, text),
            ToHost::Ended(0),
        ];
        (input.choose(&messages)?).encode(input.int_in_range(0..=2)?, &mut bytes);
    }
    if input.arbitrary()? {
        bytes = edits::binary(&bytes, input)?;
    }

    let ((mut guest, channel), (mut caller, link)) = (UnixStream::pair()?, UnixStream::pair()?);
    let hub = Hub::new(channel, <_>::default(), <_>::default(), None);
    thread::scope(|scope| {
        let distributing = scope.spawn(|| hub.distribute(|| ()));
        scope.spawn(|| hub.serve(&link, None).unwrap());
        guest.write_all(&ready).unwrap();
        // The time, and then the command's opening.
        guest.read_exact(&mut [0; 2 * HEADER + 8]).unwrap();
        guest.write_all(&bytes).unwrap();
        guest.shutdown(Shutdown::Write).unwrap();
        let outcome = distributing.join().unwrap();

        caller.shutdown(Shutdown::Write).unwrap();
        let mut inbox = Inbox::default();
        while inbox.fill(|space| caller.read(space)).unwrap() > 0 {
            while inbox.take::<ToHost>().unwrap().is_some() {}
        }
        outcome.map(drop)
    })
}
