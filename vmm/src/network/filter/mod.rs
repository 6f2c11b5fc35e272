//! Keeps the guest from the host's loopback services, which passt would connect it to.
//!
//! | The guest sends | passt would | So it passes only |
//! |---|---|---|
//! | To 127.0.0.0/8, or to 0.0.0.0, which Linux takes for loopback | Connect there | Never |
//! | To the gateway | Connect to 127.0.0.1 | As an answer through a published port, for DHCP, or for names |
//! | From an address that is not its own | Send later answers to that address | For DHCP |
//! | IPv6, with `::1` and `::ffff:127.0.0.1`; or a VLAN tag | | Never |
//!
//! passt can be told not to map the gateway, but then loses the answers on published UDP ports.

#[cfg(any(test, fuzzing))]
pub mod frames;

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use super::packet::{ARP, ICMP, Packet, SYN, TCP, UDP};
use super::{GATEWAY, GUEST, Protocol, PublishedPort};

const DNS: u16 = 53;
const DHCP: u16 = 67;
/// passt remembers for 180 seconds where a datagram came from.
const TIME_TO_ANSWER: Duration = Duration::from_secs(120);
const MOST_EXCHANGES: usize = 1 << 16;

pub struct Filter {
    ports: Vec<PublishedPort>,
    gateway_has_names: bool,
    /// When the host last sent a datagram to a published port, by the guest's port and the sender's.
    exchanges: HashMap<(u16, u16), Instant>,
    has_warned: [bool; 2],
}

enum Refusal {
    Loopback,
    Source,
    /// Not worth a warning.
    Other,
}

impl Filter {
    pub fn new(ports: &[PublishedPort], gateway_has_names: bool) -> Self {
        Self {
            ports: ports.into(),
            gateway_has_names,
            exchanges: HashMap::new(),
            has_warned: [false; 2],
        }
    }

    /// For a frame from the guest.
    pub fn admits(&mut self, frame: &[u8]) -> bool {
        let Some(packet) = Packet::in_frame(frame) else {
            return frame.get(12..14) == Some(&ARP);
        };
        let verdict = self.judge(&packet);
        let mut is_first = |kind: usize| !std::mem::replace(&mut self.has_warned[kind], true);
        match verdict {
            Ok(()) => return true,
            Err(Refusal::Loopback) if is_first(0) => log::warn!(
                "the guest tried to reach the host's loopback through {}, and such frames are \
                 dropped; have the service listen on another of the host's addresses",
                packet.destination
            ),
            Err(Refusal::Source) if is_first(1) => log::warn!(
                "the guest sends from {}, and such frames are dropped; have it use DHCP, or give it \
                 {GUEST}/24 with the gateway {GATEWAY}",
                packet.source
            ),
            Err(_) => {}
        }
        false
    }

    /// For a frame on its way to the guest, which may answer it.
    pub fn note_incoming(&mut self, frame: &[u8]) {
        if let Some(packet) = Packet::in_frame(frame)
            && (packet.source, packet.protocol) == (GATEWAY, UDP)
            && let Some((sender, port)) = packet.ports()
            && self.is_published(Protocol::Udp, port)
        {
            if self.exchanges.len() >= MOST_EXCHANGES {
                self.exchanges
                    .retain(|_, last| last.elapsed() < TIME_TO_ANSWER / 8);
                if self.exchanges.len() > MOST_EXCHANGES / 2 {
                    self.exchanges.clear();
                }
            }
            self.exchanges.insert((port, sender), Instant::now());
        }
    }

    fn is_published(&self, protocol: Protocol, guest: u16) -> bool {
        self.ports
            .iter()
            .any(|it| (it.protocol, it.guest) == (protocol, guest))
    }

    fn judge(&self, packet: &Packet) -> Result<(), Refusal> {
        let ports = packet.ports();
        if matches!(packet.destination.octets(), [0 | 127, ..]) {
            return Err(Refusal::Loopback);
        }
        // passt answers these itself.
        let is_dhcp = packet.protocol == UDP && matches!(ports, Some((_, DHCP)));
        match packet.source {
            GUEST | Ipv4Addr::UNSPECIFIED if is_dhcp => return Ok(()),
            // If the host has the same address, passt would show this as coming from the gateway.
            GUEST if packet.destination == GUEST => return Err(Refusal::Other),
            GUEST if packet.destination != GATEWAY => return Ok(()),
            GUEST => {}
            Ipv4Addr::UNSPECIFIED => return Err(Refusal::Other),
            _ => return Err(Refusal::Source),
        }
        match (packet.protocol, ports.ok_or(Refusal::Other)?) {
            (ICMP, _) => Ok(()),
            (TCP | UDP, (_, DNS)) if self.gateway_has_names => Ok(()),
            (TCP, (port, _)) => match packet.syn_and_ack() {
                Some(SYN) => Err(Refusal::Loopback),
                Some(_) if self.is_published(Protocol::Tcp, port) => Ok(()),
                _ => Err(Refusal::Other),
            },
            (UDP, ports) => match self.exchanges.get(&ports) {
                Some(last) if last.elapsed() < TIME_TO_ANSWER => Ok(()),
                _ => Err(Refusal::Loopback),
            },
            _ => Err(Refusal::Other),
        }
    }
}

#[cfg(test)]
#[path = "filter_test.rs"]
mod tests;
