//! Gives a VM its network, whichever way it starts.

use anyhow::{Result, ensure};

use crate::migration::NetworkEntry;
use crate::network::{Link, Passt, PublishedPort, Resolvers};

/// What the user says of an incoming VM's network.
#[derive(Default)]
pub struct Terms {
    /// `None` leaves it to the VM.
    pub is_connected: Option<bool>,
    /// In place of those that it had.
    pub published: Vec<PublishedPort>,
}

/// Sets the ports of `entry` to those that the VM gets here. `local_sender` is the process that has
/// the VM now, if that is on this host.
pub fn incoming(
    entry: &mut Option<NetworkEntry>,
    terms: &Terms,
    local_sender: Option<u32>,
) -> Result<(Option<Passt>, Option<Link>)> {
    let Some(entry) = entry else {
        ensure!(
            terms.is_connected != Some(true),
            "the VM has no network card, and cannot get one while it runs; leave out --net and --publish"
        );
        return Ok((None, None));
    };
    let former = std::mem::replace(&mut entry.published, terms.published.clone());
    if terms.is_connected == Some(false) {
        return Ok((None, Some(Link::unplugged()?)));
    }
    if terms.published.is_empty() {
        for port in &former {
            // A snapshot is not trusted to open this host to others.
            match port.address.is_loopback() {
                true => entry.published.push(*port),
                false => log::warn!(
                    "{port} is no longer published, because it is not on loopback; name all of the \
                     VM's ports with --publish to keep it"
                ),
            }
        }
    }
    let predecessor = local_sender.map(|pid| (pid, &former[..]));
    let (passt, link) = Passt::start(&entry.published, &Resolvers::of_host(), predecessor)?;
    Ok((Some(passt), Some(link)))
}
