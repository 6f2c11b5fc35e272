//! `pmcvm restore` and `pmcvm receive`

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::launch;
use crate::block::Allowed;
use crate::launch::{Admission, Options, Source};

/// Run a VM from a snapshot
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmcvm restore db.snap --allow /srv/disks
  pmcvm restore test.snap --name second --detach --log second.log

The exit status is as for `pmcvm run`.")]
pub struct Restore {
    /// The folder that `pmcvm snapshot` made
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Accept disks whose timestamps have changed since the snapshot
    #[arg(long)]
    trust_disks: bool,
    #[command(flatten)]
    common: Common,
}

/// Take in a VM from `pmcvm migrate`, and run it
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmcvm receive unix:/tmp/migrate.sock --allow /srv/disks
  pmcvm migrate db 'exec:ssh new-host pmcvm receive - --log db.log'

The exit status is as for `pmcvm run`.")]
pub struct Receive {
    /// unix:PATH to listen there, or - for standard input and output, which implies --detach
    #[arg(value_parser = super::values::address(address))]
    address: Source,
    /// Accept disks that show neither the sender's lock nor its timestamps
    #[arg(long)]
    trust_disks: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// The VM's name here [default: the one that it had]
    #[arg(long)]
    name: Option<String>,
    /// A folder in which the VM's disks may lie; may be repeated
    #[arg(long = "allow", value_name = "DIR")]
    allowed: Vec<PathBuf>,
    #[command(flatten)]
    network: super::network::Args,
    #[command(flatten)]
    launch: launch::Args,
}

fn address(kind: &[u8], rest: &OsStr) -> Result<Source> {
    match kind {
        b"unix" if !rest.is_empty() => Ok(Source::Unix(rest.into())),
        b"-" if rest.is_empty() => Ok(Source::Streams),
        _ => bail!("expected unix:PATH, or - behind `pmcvm migrate NAME 'exec:ssh …'`"),
    }
}

pub fn restore(args: &Restore) -> Result<ExitCode> {
    let (options, admission) = args.common.parts(args.trust_disks)?;
    crate::launch::restore(&options, &admission, &args.folder).and_then(launch::conclude)
}

pub fn receive(args: &Receive) -> Result<ExitCode> {
    let (options, admission) = args.common.parts(args.trust_disks)?;
    crate::launch::receive(&options, &admission, &args.address).and_then(launch::conclude)
}

impl Common {
    fn parts(&self, trust_disks: bool) -> Result<(Options, Admission)> {
        let admission = Admission {
            name: self.name.clone(),
            allowed: Allowed::new(&self.allowed)?,
            trust_disks,
            network: self.network.terms()?,
        };
        Ok((self.launch.options(), admission))
    }
}
