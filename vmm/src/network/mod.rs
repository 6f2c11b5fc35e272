//! The guest's network, which needs no privilege: passt turns its frames into the host's sockets.
//!
//! Every guest has the same addresses, so it keeps them when it migrates. There is no IPv6.

mod arp;
mod filter;
mod handshake;
mod link;
mod packet;
mod passt;
mod ports;
mod resolvers;

use std::net::Ipv4Addr;

pub use filter::Filter;
#[cfg(any(test, fuzzing))]
pub use filter::frames;
pub use link::Link;
pub use passt::Passt;
pub use ports::{Protocol, PublishedPort};
pub use resolvers::Resolvers;

pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// It also stands for the host's loopback, as the source of what comes in through a published port.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
/// Both are locally administered.
pub const GUEST_MAC: [u8; 6] = [0x02, b'p', b'm', b'c', 0x02, 0x0f];
const GATEWAY_MAC: &str = "02:70:6d:63:02:02";
/// The most that passt takes. It reassembles no fragments, and its cost is mostly for each frame.
pub const MTU: u16 = 65_520;
