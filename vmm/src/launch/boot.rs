//! Boots the VM that settings describe.

use std::os::unix::net::UnixStream;

use anyhow::Result;
use vpmc::BackendKind;
use vpmc_kvm::KVM_PMU_LIMITS;

use super::guest::{Frontend, Guest};
use super::process::{Launched, Options, Process};
use super::virtio;
use crate::base::ExitReason;
use crate::config::Config;
use crate::devices::virtio::Transport;
use crate::host::GuestKernel;
use crate::hv::kvm;
use crate::machine::{Machine, Notices, Platform, VmSpec};
use crate::migration::{DiskEntry, FirmwareEntry, Manifest, NetworkEntry, Vm};
use crate::monitor::{Claim, Directory, Server};
use crate::profiler::barrier::Barrier;
use crate::{command, host};

/// The process that profiles the command.
pub struct Watcher {
    /// As if it had connected to the monitor.
    pub link: UnixStream,
    pub barrier: Barrier,
}

/// `settings` is called in the VM's own process, so that its warnings go where the VM's do.
pub fn run(
    options: &Options,
    command: &command::Args,
    settings: impl FnOnce() -> Result<Config>,
) -> Result<Launched> {
    options.launch(false, |process| boot(&settings()?, command, process, None))
}

pub fn boot(
    config: &Config,
    command: &command::Args,
    process: Process,
    watcher: Option<Watcher>,
) -> Result<ExitReason> {
    config.ensure_runnable()?;
    let name = (config.name.clone()).unwrap_or_else(|| format!("vm{}", std::process::id()));
    let directory = Directory::open();
    if let Some((directory, name)) = directory.as_ref().ok().zip(config.name.as_ref()) {
        match directory.connect(name) {
            // This is the cause, if its ports or its disks are in use too.
            Ok(Some(_)) => _ = directory.check_free(name, None)?,
            // If this VM fails to start, `wait` must not tell of an earlier one.
            _ => process.record_name(name),
        }
    }
    let mut guest = Guest::prepare(config, command)?;
    let (mut commands, only_serves) = (None, command.only_serves);
    if let Frontend::Command(supervisor) = &mut guest.frontend {
        supervisor.barrier = watcher.as_ref().map(|it| it.barrier.clone());
        let (process, name) = (process.clone(), name.clone());
        supervisor.on_ready = Box::new(move || process.report_start(&name));
        commands = Some(supervisor.commands());
    }

    let kvm = kvm::open()?;
    let plan = host::plan_for(config, || match &guest.kernel_file {
        Some(file) => file
            .version()
            .map_or(GuestKernel::Other, GuestKernel::Linux),
        None => GuestKernel::OnItsDisk,
    })?;
    if config.strict && (plan.counters.as_ref()).is_some_and(|it| it.backend == BackendKind::Kvm) {
        log::warn!("{KVM_PMU_LIMITS}");
    }
    let (transport, test_bench, firmware) = match &guest.devices.platform {
        &Platform::Minimal {
            transport,
            test_bench,
        } => (transport, test_bench, None),
        Platform::Pc(firmware) => (Transport::Pci, false, Some(FirmwareEntry::of(firmware))),
    };
    let spec = VmSpec {
        memory_mib: config.memory_mib,
        vcpus: config.vcpus,
        host_cpus: host::cpus_for(config, &plan)?,
        plan: plan.clone(),
        notices: Notices::strict_if(config.strict),
        timeout: process.timeout,
        devices: guest.devices,
        start: guest.start,
    };
    let mut machine = Machine::new(&kvm, spec)?;
    give_back_free_memory();
    if process.confined {
        machine.confine_to(guest.policy);
    }

    let directory = directory.inspect_err(|error| {
        log::warn!("`pmcvm list` and its kin cannot reach this VM: {error:#}");
    });
    let claim = |directory: &Directory| {
        directory.sweep()?;
        directory.claim(&name, None)
    };
    let listener = directory.iter().next().map(claim).transpose()?;
    let _claim = directory.map(|directory| Claim {
        directory,
        name: name.clone(),
    });
    process.record_name(&name);
    let disks = guest.disks;
    let manifest = Manifest {
        name: name.clone(),
        memory_mib: config.memory_mib,
        vcpus: config.vcpus,
        strict: config.strict,
        test_bench,
        transport,
        firmware,
        disks: (disks.iter().map(|disk| DiskEntry::of(disk))).collect::<Result<_>>()?,
        devices: virtio::standard(),
        network: config
            .network
            .clone()
            .map(|published| NetworkEntry { published }),
        plan,
        processor: machine.processor()?,
    };
    let its_disks = disks.clone();
    machine.on_start(move |handle| {
        let vm = Vm::new(handle, manifest, its_disks, commands.is_some());
        let server = Server::new(vm, process.log.clone(), commands);
        listener.map(|it| server.listen(it)).transpose()?;
        watcher.map(|it| server.accept(it.link)).transpose()?;
        if !only_serves {
            process.report_start(&name);
        }
        Ok(())
    });
    let result = guest.frontend.run(machine);
    disks.iter().for_each(|disk| disk.write_back());
    drop(guest.passt);
    result
}

/// After it has freed a block as large as a kernel, glibc keeps megabytes of free memory for good.
#[allow(unsafe_code, reason = "std cannot trim the heap")]
fn give_back_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is not allocated.
    unsafe {
        libc::malloc_trim(0);
    }
}
