//! An IPv4 packet in an Ethernet frame.

use std::net::Ipv4Addr;

pub const ARP: [u8; 2] = [0x08, 0x06];
pub const IPV4: [u8; 2] = [0x08, 0x00];
pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

/// Read as passt reads it, which is whatever the version, the length or the fragment's offset say.
pub struct Packet<'a> {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    pub protocol: u8,
    is_fragment: bool,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn in_frame(frame: &'a [u8]) -> Option<Self> {
        let packet = frame.get(12..)?.strip_prefix(&IPV4)?;
        let header: &[u8; 20] = packet.first_chunk()?;
        let words = header.as_chunks::<4>().0;
        let length = usize::from(header[0] & 0xf) * 4;
        Some(Self {
            source: words[3].into(),
            destination: words[4].into(),
            protocol: header[9],
            is_fragment: u32::from_be_bytes(words[1]) & 0x3fff != 0,
            payload: packet.get(length..).filter(|_| length >= header.len())?,
        })
    }

    /// The source's and the destination's.
    pub fn ports(&self) -> Option<(u16, u16)> {
        let &[a, b, c, d] = self.payload.first_chunk().filter(|_| !self.is_fragment)?;
        Some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
    }

    /// Of TCP's flags, only those two.
    pub fn syn_and_ack(&self) -> Option<u8> {
        self.payload.get(13).map(|flags| flags & (SYN | ACK))
    }
}
