//! The host's ports that lead to the guest.

use std::fmt;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::str::FromStr;

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

const MOST_PORTS: usize = 256;

/// Manifests store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PublishedPort {
    pub address: Ipv4Addr,
    pub host: u16,
    pub guest: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl FromStr for PublishedPort {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        let (ports, protocol) = match text.split_once('/') {
            None => (&*text, Protocol::Tcp),
            Some((ports, "tcp")) => (ports, Protocol::Tcp),
            Some((ports, "udp")) => (ports, Protocol::Udp),
            Some((_, other)) => bail!("expected /tcp or /udp, and not /{other}"),
        };
        let port = |text: &str| match text.parse() {
            Ok(port @ 1..) => Ok(port),
            _ => Err(anyhow!("expected a port from 1 to 65535, and not {text:?}")),
        };
        let (address, host, guest) = match Vec::from_iter(ports.rsplitn(3, ':'))[..] {
            [guest, host] | [guest, host, "localhost"] => (Ok(Ipv4Addr::LOCALHOST), host, guest),
            [guest, host, address] => (address.parse(), host, guest),
            _ => bail!("expected [ADDRESS:]HOST:GUEST[/udp], such as 8080:80"),
        };
        Ok(Self {
            address: address.map_err(|_| {
                anyhow!("the address must be one of the host's IPv4 addresses, or 0.0.0.0 for all")
            })?,
            host: port(host)?,
            guest: port(guest)?,
            protocol,
        })
    }
}

impl fmt::Display for PublishedPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let suffix = if self.protocol == Protocol::Udp {
            "/udp"
        } else {
            ""
        };
        write!(f, "{}:{}:{}{suffix}", self.address, self.host, self.guest)
    }
}

impl PublishedPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.protocol, self.host) == (other.protocol, other.host)
    }

    /// passt knows a port by its number alone, and sends a guest port's datagrams from one socket.
    pub fn check_all(ports: &[Self]) -> Result<()> {
        ensure!(
            ports.len() <= MOST_PORTS,
            "{} ports are published, and the limit is {MOST_PORTS}",
            ports.len()
        );
        for (index, port) in ports.iter().enumerate() {
            for earlier in &ports[..index] {
                ensure!(
                    !port.clashes_with(earlier),
                    "--publish {earlier} and {port} have the same host port; leave one out, or give \
                     0.0.0.0 for all addresses"
                );
                ensure!(
                    [port, earlier].map(|it| (it.protocol, it.guest))
                        != [(Protocol::Udp, port.guest); 2],
                    "--publish {earlier} and {port} lead to the same UDP port, which can have only \
                     one; leave one out"
                );
            }
        }
        Ok(())
    }

    /// passt would not say why it cannot listen, and would share a UDP port without a word.
    pub(super) fn ensure_free(&self) -> Result<()> {
        let place = (self.address, self.host);
        let bound = match self.protocol {
            Protocol::Tcp => TcpListener::bind(place).map(drop),
            Protocol::Udp => UdpSocket::bind(place).map(drop),
        };
        bound.map_err(|error| {
            let host = self.host;
            let cause = match error.kind() {
                ErrorKind::AddrInUse => format!(
                    "port {host} is in use on the host. Give --publish another, or stop what \
                     `ss -lntup sport = {host}` shows"
                ),
                ErrorKind::PermissionDenied => format!(
                    "only root may listen on port {host} of the host. Give --publish one from 1024"
                ),
                ErrorKind::AddrNotAvailable => format!(
                    "the host has no address {}. Give --publish one that `ip address` shows",
                    self.address
                ),
                _ => error.to_string(),
            };
            anyhow!("cannot publish {self}: {cause}")
        })
    }
}

#[cfg(test)]
#[path = "ports_test.rs"]
mod tests;
