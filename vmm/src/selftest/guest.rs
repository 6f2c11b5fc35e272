//! Runs one script in the built-in guest.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use kvm_ioctls::Kvm;
use pmcvm_scenario::MARK;
use vpmc::Plan;
use vpmc_kvm::Severity;

use crate::base::ExitReason;
use crate::base::input::in_memory;
use crate::boot::{Image, Kernel};
use crate::devices::virtio::Transport;
use crate::machine::{Devices, Machine, MachineHandle, Notices, Payload, Platform, Start, VmSpec};

/// The program in `guest-images/bare-metal`.
pub const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bare-metal"));

const MEMORY_MIB: u64 = 16;
const TIME_LIMIT: Duration = Duration::from_secs(120);
const PAUSES: u32 = 8;
const BETWEEN_PAUSES: Duration = Duration::from_micros(200);

/// The guest's labelled answers. `None` is a fault.
pub type Answers = HashMap<String, Option<u64>>;

#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub struct Interrupted(i32);

pub struct Setup<'a> {
    pub kvm: &'a Kvm,
    pub plan: &'a Plan,
    pub host_cpus: &'a [usize],
}

pub struct Transcript {
    pub answers: Answers,
    /// What the VM would have told its user.
    pub messages: Vec<String>,
    /// Why the guest did not come to the end of its script.
    pub trouble: Option<String>,
    pub tsc_khz: u32,
}

impl Setup<'_> {
    pub fn run(&self, script: &str, with_pauses: bool) -> Result<Transcript> {
        let (mut console, (sender, notices)) = (in_memory(b"")?, mpsc::channel());
        let payload = Payload {
            kernel: Kernel::new(Image::new(in_memory(GUEST)?, "the test guest".into())?)?,
            initrd: Some(Image::new(
                in_memory(script.as_bytes())?,
                "the test script".into(),
            )?),
            args: String::new(),
        };
        let spec = VmSpec {
            memory_mib: MEMORY_MIB,
            vcpus: 1,
            host_cpus: self.host_cpus.to_vec(),
            plan: self.plan.clone(),
            notices: Notices::Send(sender),
            timeout: Some(TIME_LIMIT),
            devices: Devices {
                console: Box::new(console.try_clone()?),
                virtio: Vec::new(),
                platform: Platform::Minimal {
                    transport: Transport::Mmio,
                    test_bench: true,
                },
            },
            start: Start::Boot(payload.into()),
        };
        let mut machine = Machine::new(self.kvm, spec)?;
        let tsc_khz = machine.processor()?.tsc_khz;
        if with_pauses {
            machine.on_start(pause_now_and_then);
        }

        let trouble = match machine.run() {
            Ok(ExitReason::Exited(0)) => None,
            Ok(ExitReason::Signalled(signal)) => bail!(Interrupted(signal)),
            Ok(reason) => Some(format!("{reason:?}")),
            Err(error) => Some(format!("{error:#}")),
        };
        let mut output = String::new();
        io::Seek::rewind(&mut console)?;
        console.read_to_string(&mut output)?;
        let lines = || {
            output
                .lines()
                .map(|line| line.trim_start_matches(char::from(MARK)))
        };
        let pairs = lines().filter_map(|line| line.split_once('='));
        Ok(Transcript {
            answers: pairs
                .map(|(label, value)| (label.into(), value.parse().ok()))
                .collect(),
            // The checks make accesses as fast as they can, so a caveat about flushes is to be
            // expected. What a flush costs is measured apart.
            messages: (notices
                .try_iter()
                .filter(|it| it.severity() == Severity::Loss))
            .map(|notice| notice.to_string())
            .collect(),
            trouble: trouble.or_else(|| lines().find(|line| !line.contains('=')).map(String::from)),
            tsc_khz,
        })
    }
}

/// A pause fails once the guest has ended, and on a host that cannot stop a guest's clock.
fn pause_now_and_then(mut machine: MachineHandle) -> Result<()> {
    for _ in 0..PAUSES {
        thread::sleep(BETWEEN_PAUSES);
        if machine.pause().is_err() {
            break;
        }
        machine.resume()?;
    }
    Ok(())
}
