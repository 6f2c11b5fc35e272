//! The receiving side of a live migration.

use std::fs::File;

use anyhow::{Context, Result};

use super::stream::{self, Message, Stream};
use super::{Incompatible, Manifest, Vm};

pub struct Receiver(Stream<File, File>);

pub struct Offer {
    pub manifest: Manifest,
    pub dry_run: bool,
    pub sender_pid: u32,
}

impl Receiver {
    pub fn new(input: File, output: File) -> Self {
        Self(Stream::new(input, output))
    }

    /// Gives `None` if the other side left without a word.
    pub fn offer(&mut self) -> Result<Option<Offer>> {
        let greeted = self.0.greet();
        if !self.0.expect_greeting()? {
            return Ok(None);
        }
        greeted?;
        let Message::Offer {
            manifest,
            dry_run,
            pid,
        } = self.0.receive(None)?
        else {
            return Err(stream::out_of_turn());
        };
        manifest.validate().context("the offer is malformed")?;
        Ok(Some(Offer {
            manifest: *manifest,
            dry_run,
            sender_pid: pid,
        }))
    }

    pub fn accept(&mut self) -> Result<()> {
        self.0.send(&Message::Accepted)
    }

    /// Takes in the VM, and runs it if it was running. After a failure the guest has not run.
    pub fn take_in(&mut self, vm: &mut Vm) -> Result<()> {
        self.accept()?;
        let (machine, paused) = loop {
            match self.0.receive(Some(vm.remote.ram()))? {
                Message::Sync => self.0.send(&Message::Sync)?,
                Message::State { machine, paused } => break (machine, paused),
                _ => return Err(stream::out_of_turn()),
            }
        };
        (vm.remote.restore(*machine)).context("cannot take on the VM's state")?;
        self.0.send(&Message::Ready)?;
        let Message::Go = self.0.receive(None)? else {
            return Err(stream::out_of_turn());
        };
        let started = if paused { vm.lock_disks() } else { vm.resume() };
        // The sender will want them back as soon as it hears of this.
        started.inspect_err(|_| vm.unlock_disks())
    }

    /// The VM is ours whether or not the sender hears this.
    pub fn confirm(mut self) {
        let _ = self.0.send(&Message::Arrived);
    }

    /// Tells the sender why the guest will not run here.
    pub fn refuse(&mut self, error: &anyhow::Error) {
        let _ = self.0.send(&Message::Refused {
            reason: format!("{error:#}"),
            incompatible: error.is::<Incompatible>(),
        });
    }
}
