//! Completes the handshake of a connection that comes in through a published port.
//!
//! Debian 12's passt acknowledges the guest's SYN-ACK only with the client's first data. So a server
//! that speaks first, as MySQL does, would wait for ever. With a later passt, the guest just gets two.
//!
//! That passt also loops for ever if it finds a SYN-ACK and later segments in one read. So an ARP
//! request follows the SYN-ACK, and the guest gets our ACK in place of the reply.

use std::collections::HashMap;

use super::arp;
use super::packet::{ACK, IPV4, Packet, SYN, TCP};

/// Small whatever its scale, because passt's own segments can then only widen it.
const WINDOW: u8 = 64;

/// Beyond this many at once, the guest has to repeat some of its SYN-ACKs.
const MOST_WAITING: u16 = 4096;

#[derive(Default)]
pub struct Handshakes {
    /// The ACKs, by their requests' tags.
    waiting: HashMap<[u8; 6], Vec<u8>>,
    last: u16,
}

impl Handshakes {
    /// For a frame from the guest. Returns the request that should follow it.
    pub fn begin(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        let answer = acknowledgement(frame)?;
        self.last = (self.last + 1) % MOST_WAITING;
        let [high, low] = self.last.to_be_bytes();
        let tag = [0x06, b'a', b'c', b'k', high, low];
        self.waiting.insert(tag, answer);
        Some(arp::request(&frame[6..12], tag))
    }

    /// What the guest should get for this frame from passt.
    pub fn finish<'a>(&'a self, frame: &'a [u8]) -> &'a [u8] {
        let answer = arp::tag_in_reply(frame).and_then(|tag| self.waiting.get(&tag));
        answer.map_or(frame, |it| it)
    }
}

/// The frame that answers this one, if it is a SYN-ACK.
fn acknowledgement(frame: &[u8]) -> Option<Vec<u8>> {
    let packet = Packet::in_frame(frame)?;
    let is_syn_ack = packet.protocol == TCP && packet.syn_and_ack() == Some(SYN | ACK);
    let (server, client) = packet.ports().filter(|_| is_syn_ack)?;
    let words = packet.payload.as_chunks::<4>().0;
    let next = u32::from_be_bytes(words[1]).wrapping_add(1).to_be_bytes();
    let addresses = [packet.destination, packet.source].map(|it| it.octets());
    let addresses = addresses.as_flattened();

    let mut header = [&[0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, TCP, 0, 0], addresses].concat();
    let sum = checksum(&header);
    header[10..12].copy_from_slice(&sum);
    let ports = [client, server].map(u16::to_be_bytes);
    let rest = [0x50, ACK, 0, WINDOW, 0, 0, 0, 0];
    let mut segment = [ports.as_flattened(), &words[2], &next, &rest].concat();
    let sum = checksum(&[addresses, &[0, TCP, 0, 20], &segment].concat());
    segment[16..18].copy_from_slice(&sum);
    Some([&frame[6..12], &frame[..6], &IPV4, &header, &segment].concat())
}

/// RFC 1071.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.as_chunks().0.iter().map(|it| u16::from_be_bytes(*it));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    (!sum).to_be_bytes()
}

#[test]
fn only_a_syn_ack_is_answered_and_the_answer_fits_it() {
    use super::frames::{GATEWAY, GUEST, tcp};
    let mut handshakes = Handshakes::default();
    let mut begin = |flags| handshakes.begin(&tcp((GUEST, 80), (GATEWAY, 40_000), flags));
    assert_eq!([begin(SYN), begin(ACK)], [None, None]);
    let mut reply = begin(SYN | ACK).unwrap();
    assert_eq!(handshakes.finish(&reply), reply);
    reply[21] = 2;
    reply[22..].rotate_left(10);
    let expected =
        "4500002800004000400622c00a0002020a00020f9c400050000000000000000250100040faf10000";
    assert_eq!(hex::encode(&handshakes.finish(&reply)[14..]), expected);
}
