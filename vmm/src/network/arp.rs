//! Asks passt for the gateway's address, in order to learn that it has read all that came before.

use super::packet::ARP;
use super::{GATEWAY, GUEST};

pub const REQUEST_SIZE: usize = 42;
/// For IPv4 on Ethernet. The operation follows.
const START: [u8; 7] = [0, 1, 8, 0, 6, 4, 0];

/// passt takes `source` for the guest's MAC address, and only repeats `tag` in its reply.
pub fn request(source: &[u8], tag: [u8; 6]) -> Vec<u8> {
    let (sender, target) = (GUEST.octets(), GATEWAY.octets());
    [
        &[0xff; 6],
        source,
        &ARP,
        &START,
        &[1],
        &tag,
        &sender,
        &[0; 6],
        &target,
    ]
    .concat()
}

pub fn tag_in_reply(frame: &[u8]) -> Option<[u8; 6]> {
    let message = frame.get(12..)?.strip_prefix(&ARP)?.strip_prefix(&START)?;
    message
        .strip_prefix(&[2])?
        .get(10..)?
        .first_chunk()
        .copied()
}
