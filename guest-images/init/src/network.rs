//! Brings the guest's network interfaces up.

use core::ffi::CStr;

use pmcvm_protocol::job::Network;

use crate::failure::{Context, Result};
use crate::sys::{self, Fd, Request};

const CARD: &CStr = c"eth0";
const RESOLVERS: &CStr = c"/etc/resolv.conf";
/// The first of an interface's flags, and of a route's.
const UP: u8 = 1;
const THROUGH_GATEWAY: u8 = 2;

pub fn start_loopback() {
    _ = Fd::datagram_socket()
        .and_then(|it| configure(&it, Request::SetInterfaceFlags, c"lo", &[UP]));
}

/// Call this before any `--rw` directory is mounted, which might be the host's `/etc`.
pub fn start_card(network: &Network) -> Result {
    // The host would drop the frames, and the guest would solicit routers for ever.
    let ipv6 = Fd::open(c"/proc/sys/net/ipv6/conf/eth0/disable_ipv6", sys::O_WRONLY);
    _ = ipv6.and_then(|file| file.write(b"1"));

    let set_up = || {
        let socket = Fd::datagram_socket()?;
        configure(
            &socket,
            Request::SetAddress,
            CARD,
            &address(network.address),
        )?;
        configure(
            &socket,
            Request::SetNetmask,
            CARD,
            &address(network.netmask),
        )?;
        configure(&socket, Request::SetInterfaceFlags, CARD, &[UP])?;
        // A `struct rtentry`: padding, the destination, the gateway, the mask and the flags.
        let (any, gateway) = (address(0), address(network.gateway));
        let route = [&[0; 8][..], &any, &gateway, &any, &[UP | THROUGH_GATEWAY]];
        socket.control(Request::AddRoute, &route.concat())
    };
    set_up().context("set up", CARD)?;

    // It may be a link to a service's file.
    _ = sys::unlink(RESOLVERS);
    _ = sys::make_directory(c"/etc");
    let file = Fd::open(RESOLVERS, sys::O_WRONLY | sys::O_CREAT);
    (file
        .and_then(|file| file.write(&network.resolvers))
        .map(drop))
    .context("write", RESOLVERS)
}

/// Its argument is a `struct ifreq`.
fn configure(socket: &Fd, request: Request, interface: &CStr, value: &[u8]) -> sys::Result {
    let mut argument = [0; 32];
    argument[..interface.count_bytes()].copy_from_slice(interface.to_bytes());
    argument[16..][..value.len()].copy_from_slice(value);
    socket.control(request, &argument)
}

/// A `struct sockaddr_in`.
fn address(bits: u32) -> [u8; 16] {
    let inet = 2;
    (inet | u128::from(bits.swap_bytes()) << 32).to_le_bytes()
}
