//! The host's name servers, as the guest can reach them.

use std::net::IpAddr;
use std::path::Path;

use super::GATEWAY;
use crate::base::input::Head;

pub struct Resolvers {
    /// The contents of the guest's `/etc/resolv.conf`.
    pub for_guest: String,
    /// passt passes the gateway's port 53 to the host's first IPv4 server. If that is on loopback, the
    /// guest has no other way to it.
    pub has_gateway: bool,
}

impl Resolvers {
    pub fn of_host() -> Self {
        let settings = Head::read(Path::new("/etc/resolv.conf"), 1).map(|it| it.bytes);
        Self::new(&String::from_utf8_lossy(&settings.unwrap_or_default()))
    }

    fn new(settings: &str) -> Self {
        let (mut listed, mut others) = (Vec::new(), String::new());
        for line in settings.lines() {
            match Vec::from_iter(line.split_whitespace())[..] {
                ["nameserver", address, ..] => listed.push(address.parse::<IpAddr>().ok()),
                ["search" | "domain" | "options", ..] => others += &format!("{}\n", line.trim()),
                _ => {}
            }
        }
        let is_local = |it: &IpAddr| it.is_loopback() || it.is_unspecified();
        let mut servers = Vec::from_iter(listed.iter().flatten().copied().filter(IpAddr::is_ipv4));
        // With none listed, the C library asks 127.0.0.1.
        let has_gateway = listed.is_empty() || servers.first().is_some_and(is_local);
        servers.retain(|it| !is_local(it));
        servers.splice(..0, has_gateway.then_some(GATEWAY.into()));
        if servers.is_empty() {
            log::warn!(
                "the guest has no name service, because the host's /etc/resolv.conf has no IPv4 \
                 name server; add one"
            );
        }
        let servers = servers.iter().map(|it| format!("nameserver {it}\n"));
        Self {
            for_guest: servers.chain([others]).collect(),
            has_gateway,
        }
    }
}

#[test]
fn a_server_on_loopback_becomes_the_gateway_and_the_rest_is_kept() {
    for (hosts, guests) in [
        (
            "# systemd\r\nnameserver 127.0.0.53\r\noptions edns0\r\nsearch a.example\r\n",
            "nameserver 10.0.2.2\noptions edns0\nsearch a.example\n",
        ),
        (
            "nameserver fe80::1%eth0\nnameserver 192.0.2.1\nnameserver 127.0.0.1",
            "nameserver 192.0.2.1\n",
        ),
        (
            "nameserver ::1\n\n nameserver  127.0.0.1",
            "nameserver 10.0.2.2\n",
        ),
        ("", "nameserver 10.0.2.2\n"),
        ("nameserver ::1", ""),
    ] {
        let resolvers = Resolvers::new(hosts);
        assert_eq!(resolvers.for_guest, guests);
        assert_eq!(resolvers.has_gateway, guests.contains("10.0.2.2"));
    }
}
