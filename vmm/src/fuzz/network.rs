//! Frames from a guest, and bytes from passt.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use arbitrary::Unstructured;

use super::edits;
use crate::network::frames::{GATEWAY, GUEST, tcp, udp};
use crate::network::{Filter, Link};

const ADDRESSES: [[u8; 4]; 6] = [
    GUEST,
    GATEWAY,
    [0; 4],
    [127, 0, 0, 1],
    [127, 9, 9, 9],
    [192, 0, 2, 1],
];
const PORTS: [u16; 4] = [53, 67, 80, 7000];

/// With passt's end. Only TCP's port 80 is published.
pub fn link() -> Result<(Link, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    theirs.set_nonblocking(true)?;
    Ok((
        Link::new(ours, Filter::new(&["8080:80".parse()?], false))?,
        theirs,
    ))
}

pub fn frame(input: &mut Unstructured) -> Result<Vec<u8>> {
    let source = if input.ratio(3, 4)? {
        GUEST
    } else {
        *input.choose(&ADDRESSES)?
    };
    let from = (source, *input.choose(&PORTS)?);
    let to = (*input.choose(&ADDRESSES)?, *input.choose(&PORTS)?);
    let frame = match input.arbitrary()? {
        true => tcp(from, to, *input.choose(&[0x02, 0x03, 0x10, 0x12])?),
        false => udp(from, to),
    };
    Ok(if input.arbitrary()? {
        edits::binary(&frame, input)?
    } else {
        frame
    })
}

pub fn frames(input: &mut Unstructured) -> Result<()> {
    let ((mut link, mut passt), mut passed) = (link()?, Vec::new());
    for _ in 0..input.int_in_range(1..=16)? {
        let frame = frame(input)?;
        if input.ratio(1, 4)? {
            let whole = [&u32::try_from(frame.len())?.to_be_bytes(), &frame[..]].concat();
            passt.write_all(&edits::binary(&whole, input)?)?;
            link.wake();
            while link.receive(|_| anyhow::Ok(true))? {}
        } else {
            assert!(link.send(frame.len(), |room| room.copy_from_slice(&frame)));
        }
    }
    assert!(link.flush());
    _ = passt.read_to_end(&mut passed);
    let mut rest = &passed[..];
    while let Some((length, more)) = rest.split_first_chunk() {
        let frame;
        (frame, rest) = more.split_at(u32::from_be_bytes(*length) as usize);
        assert!(!reaches_loopback(frame), "{frame:?}");
    }
    ensure!(!passed.is_empty(), "nothing was passed on");
    Ok(())
}

/// Whether passt might open a connection there, or send a datagram. It answers DHCP itself.
fn reaches_loopback(frame: &[u8]) -> bool {
    match frame[12..14] {
        [8, 6] => return false,
        [8, 0] => {}
        _ => return true,
    }
    let payload = &frame[14 + 4 * usize::from(frame[14] & 15)..];
    match (&frame[30..34], frame[23]) {
        ([0 | 127, ..], _) => true,
        ([10, 0, 2, 2], 6) => payload[13] & 0x12 == 0x02,
        ([10, 0, 2, 2], 17) => payload[2..4] != [0, 67],
        _ => false,
    }
}
