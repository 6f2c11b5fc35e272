//! `--net` and `--publish`, for every verb that starts a VM.

use anyhow::{Result, anyhow, ensure};

use crate::config;
use crate::launch::Terms;
use crate::network::PublishedPort;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The guest's network: user, which needs passt and no privilege, or none
    #[arg(long, value_name = "KIND")]
    net: Option<String>,
    /// Pass a port of the host, by default on 127.0.0.1, to the guest; implies --net user; may be repeated
    #[arg(long = "publish", value_name = "[ADDRESS:]HOST:GUEST[/udp]")]
    published: Vec<PublishedPort>,
}

impl Args {
    pub fn terms(&self) -> Result<Terms> {
        let backend = |text: &str| {
            config::network::backend(text).map_err(|why| anyhow!("--net {text}: {why}"))
        };
        let is_connected = self.net.as_deref().map(backend).transpose()?;
        ensure!(
            self.published.is_empty() || is_connected != Some(false),
            "--publish needs a network, and --net is none; leave one of them out"
        );
        PublishedPort::check_all(&self.published)?;
        Ok(Terms {
            is_connected: is_connected.or((!self.published.is_empty()).then_some(true)),
            published: self.published.clone(),
        })
    }
}
