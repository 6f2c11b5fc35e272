//! Starts a VM that has run elsewhere, from a snapshot or a live migration.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use vpmc::{Backing, Plan};

use super::console::connect_standard_input;
use super::process::{Launched, Options, Process};
use super::{firmware, logout, network, virtio};
use crate::base::sandbox::{self, Policy};
use crate::base::{ExitReason, Incompatible, signals};
use crate::block::{Allowed, Disk};
use crate::devices::console;
use crate::host;
use crate::hv::kvm;
use crate::machine::{Devices, Machine, Notices, Platform, Start, VmSpec};
use crate::migration::receive::Receiver;
use crate::migration::snapshot::Snapshot;
use crate::migration::transport::Listener;
use crate::migration::{Manifest, Vm};
use crate::monitor::{Claim, Directory, Server, State};
use crate::network::Passt;

/// Among Intel's fixed counters.
const REFERENCE_CYCLES: usize = 2;

/// The terms on which this host takes a VM.
pub struct Admission {
    /// In place of the one that it had.
    pub name: Option<String>,
    pub allowed: Allowed,
    pub trust_disks: bool,
    pub network: network::Terms,
}

/// Where a migration comes from.
#[derive(Clone)]
pub enum Source {
    Unix(PathBuf),
    /// Standard input and output.
    Streams,
}

pub fn restore(options: &Options, admission: &Admission, folder: &Path) -> Result<Launched> {
    let snapshot = Snapshot::read(folder)?;
    let (folder, trust_disks) = (folder.to_owned(), admission.trust_disks);
    options.launch(false, |process| {
        let incoming = Incoming::new(snapshot.manifest.clone(), admission, &process, None)?;
        incoming.run(process.clone(), move |server, listen| {
            server.with_vm(Some(State::Incoming), |vm| {
                snapshot.restore(&folder, vm, trust_disks)?;
                listen()?;
                vm.resume()?;
                process.report_start(&vm.manifest.name);
                Ok(())
            })
        })
    })
}

pub fn receive(options: &Options, admission: &Admission, source: &Source) -> Result<Launched> {
    let Source::Unix(path) = source else {
        ensure!(
            !io::stdin().is_terminal(),
            "`receive -` reads a migration from standard input, which is a terminal; \
             start it with `pmcvm migrate NAME 'exec:ssh HOST pmcvm receive -'`"
        );
        let own = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from);
        let mut receiver = Receiver::new(own(&io::stdin())?, own(&io::stdout())?);
        return options.launch(true, |process| {
            match consider(&mut receiver, admission, source, &process)? {
                Answer::Silence => bail!("standard input ended before a migration began"),
                Answer::DryRun => Ok(ExitReason::Stopped),
                Answer::Taken(incoming) => take_in(*incoming, receiver, process),
            }
        });
    };
    options.launch(false, |process| {
        let listener = Listener::bind(path)?;
        let pid = std::process::id();
        log::info!("process {pid} waits for a VM on unix:{}", path.display());
        process.report_start("");
        loop {
            if let Some(signalled) = wait_for(&listener.socket)? {
                return Ok(signalled);
            }
            let connection = File::from(OwnedFd::from(listener.socket.accept()?.0));
            if let Some(signalled) = wait_for(&connection)? {
                return Ok(signalled);
            }
            let mut receiver = Receiver::new(connection.try_clone()?, connection);
            // Signals wait while the offer is read.
            receiver.hurry();
            if let Answer::Taken(incoming) = consider(&mut receiver, admission, source, &process)? {
                drop(listener);
                return take_in(*incoming, receiver, process);
            }
        }
    })
}

/// Gives the reason if a signal ends the wait.
fn wait_for(source: &impl AsFd) -> Result<Option<ExitReason>> {
    let signal = signals::wait_for(source, |_| false)?;
    Ok(signal.map(|it| ExitReason::Signalled(it as i32)))
}

enum Answer {
    Silence,
    DryRun,
    Taken(Box<Incoming>),
}

fn consider(
    receiver: &mut Receiver,
    admission: &Admission,
    source: &Source,
    process: &Process,
) -> Result<Answer> {
    let answer = receiver.offer().and_then(|offer| {
        let Some(offer) = offer else {
            return Ok(Answer::Silence);
        };
        let (manifest, sender) = (offer.manifest.clone(), Some(offer.sender_pid));
        let incoming = Incoming::new(manifest, admission, process, sender)?;
        // Nobody is there to read a warning, and the sender's copy is about to end.
        if matches!(source, Source::Streams) {
            logout::ensure_survival(incoming.name_comes_from)?;
        }
        receiver.compare_disks(&offer, &incoming.disks, admission.trust_disks)?;
        if offer.dry_run {
            drop(incoming);
            return receiver.accept().map(|()| Answer::DryRun);
        }
        Ok(Answer::Taken(Box::new(incoming)))
    });
    answer.inspect_err(|error| receiver.refuse(error))
}

fn take_in(incoming: Incoming, mut receiver: Receiver, process: Process) -> Result<ExitReason> {
    let inherits_name = incoming.name_comes_from.is_some();
    incoming.run(process.clone(), move |server, listen| {
        server.with_vm(Some(State::Incoming), |vm| {
            let listening = if inherits_name { Ok(()) } else { listen() };
            (listening.and_then(|()| receiver.take_in(vm)))
                .inspect_err(|error| receiver.refuse(error))?;
            if inherits_name && let Err(error) = listen() {
                log::warn!("the VM runs, but commands cannot reach it: {error:#}");
            }
            receiver.confirm();
            process.report_start("");
            Ok(())
        })
    })
}

/// An empty machine for a VM that this host can run.
struct Incoming {
    machine: Machine,
    manifest: Manifest,
    disks: Vec<Arc<Disk>>,
    passt: Option<Passt>,
    claim: Claim,
    /// In a migration within one host, the sender has the name until the VM is ours.
    name_comes_from: Option<u32>,
}

impl Incoming {
    fn new(
        mut manifest: Manifest,
        admission: &Admission,
        process: &Process,
        sender: Option<u32>,
    ) -> Result<Self> {
        let directory = Directory::open()?;
        let local_sender = directory.check_free(&manifest.name, sender).ok().flatten();
        manifest.name = admission.name.clone().unwrap_or(manifest.name);
        let kvm = kvm::open()?;
        let host_cpus;
        (manifest.plan, host_cpus) = host::adopt(&manifest.plan)?;
        let disks = (manifest.disks.iter()).map(|entry| entry.open(&admission.allowed));
        // A host that cannot run the VM at all says that first, so this failure waits.
        let disks = disks.collect::<Result<Vec<_>>>();
        let opened = disks.as_deref().unwrap_or_default();
        // So does a name that is taken, which would explain a port that is.
        let name_comes_from = directory
            .sweep()
            .and_then(|()| directory.check_free(&manifest.name, sender));
        let network = network::incoming(&mut manifest.network, &admission.network, local_sender);
        let (passt, link) = match network {
            Ok(network) => network,
            Err(error) => return Err(name_comes_from.err().unwrap_or(error)),
        };
        let spec = VmSpec {
            memory_mib: manifest.memory_mib,
            vcpus: manifest.vcpus,
            host_cpus,
            plan: manifest.plan.clone(),
            notices: Notices::strict_if(manifest.strict),
            timeout: process.timeout,
            devices: Devices {
                console: Box::new(console::Output::new()?),
                virtio: virtio::devices(Vec::new(), opened, &manifest.devices, link)?,
                platform: match &manifest.firmware {
                    Some(entry) => Platform::Pc(firmware::incoming(entry, opened)),
                    None => Platform::Minimal {
                        transport: manifest.transport,
                        test_bench: manifest.test_bench,
                    },
                },
            },
            start: Start::Incoming(manifest.processor.clone()),
        };
        let machine = Machine::new(&kvm, spec)?;
        if let Some(host_khz) = machine.scales_tsc_from() {
            mind_reference_cycles(&manifest, host_khz)?;
        }
        let disks = disks?;

        let name = manifest.name.clone();
        Ok(Self {
            name_comes_from: name_comes_from?,
            passt,
            claim: Claim { directory, name },
            machine,
            manifest,
            disks,
        })
    }

    /// `fill` gives the VM its memory and state, on a thread of its own so that signals still work.
    /// It is also given a function that opens the monitor's socket, after which no path can be used.
    fn run(
        self,
        process: Process,
        fill: impl FnOnce(&Server, &dyn Fn() -> Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<ExitReason> {
        let mut machine = self.machine;
        connect_standard_input(&mut machine)?;
        let (directory, name) = (self.claim.directory.clone(), self.claim.name.clone());
        if process.confined {
            machine.confine_to(Policy::Sockets);
        }
        let disks = self.disks.clone();
        machine.on_start(move |handle| {
            let vm = Vm::new(handle, self.manifest, disks, false);
            let server = Server::new(vm, process.log.clone(), None);
            fill(&server, &|| {
                let listener = directory.claim(&name, self.name_comes_from);
                if listener.is_ok() {
                    process.record_name(&name);
                }
                if process.confined {
                    sandbox::confine(Policy::NoFiles)?;
                }
                server.listen(listener?)
            })
        });
        let result = machine.run();
        self.disks.iter().for_each(|disk| disk.write_back());
        drop(self.passt);
        result
    }
}

/// KVM can scale the time-stamp counter, but not the hardware that counts reference cycles.
fn mind_reference_cycles(manifest: &Manifest, host_khz: u32) -> Result<()> {
    let Plan { counters, .. } = &manifest.plan;
    let fixed = counters.as_ref().map_or(&[][..], |plan| &plan.fixed);
    if fixed.get(REFERENCE_CYCLES) == Some(&Backing::Hardware) {
        let text = format!(
            "reference cycles count at {host_khz} kHz on this host, and the guest takes them for \
             {} kHz; use hosts with one nominal frequency",
            manifest.processor.tsc_khz
        );
        if manifest.strict {
            return Err(Incompatible(format!("vpmc.strict: {text}")).into());
        }
        log::warn!("{text}");
    }
    Ok(())
}
