//! One VM: memory, vCPUs and devices, built from a [`VmSpec`] and run until something ends it.
//!
//! Other layers reach a running machine through its [`MachineHandle`], and its vCPUs through
//! [`VcpuHandles`] and [`Hooks`]. It knows none of them.

mod clocks;
mod controllers;
mod exit_triggers;
mod handle;
mod hooks;
mod processor;
mod registers;
mod restart;
mod running;
mod spec;
mod vcpu;
mod vcpu_threads;
mod wiring;

use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, anyhow, bail};
use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use nix::sys::signal::Signal;
use vpmc::{Plan, Vendor};
use vpmc_kvm::{Notice, Severity, VmCounters};

use controllers::Controllers;
use exit_triggers::ExitTriggers;
pub use handle::{MachineHandle, MachineState};
pub use hooks::{Hooks, KickHook, RunHook};
pub use processor::Processor;
use restart::PowerOnState;
pub use restart::Restarts;
pub use spec::{Devices, MEMORY_MIB, Notices, Payload, Platform, Start, VCPUS, VmSpec};
pub use vcpu_threads::{VcpuContext, VcpuHandles};
pub use wiring::MOST_VIRTIO_DEVICES;
use wiring::{Parts, Wiring};

use crate::base::logging::LASTING;
use crate::base::sandbox::Policy;
use crate::base::{ExitHandle, Pinned};
use crate::boot::acpi;
use crate::devices::console::Tail;
use crate::devices::pc::reset::ResetLine;
use crate::devices::serial::SerialPort;
use crate::hv::cpuid::Leaves;
use crate::hv::kvm;
use crate::hv::memory::{self, GuestRam, layout};

/// What firmware would have set: fast string operations (and, as at reset, no BTS or PEBS), and
/// write-back memory.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(0x1a0, 0x1801), (0x2ff, 0x806)];
const WITH_PEBS: (u32, u64) = (0x1a0, 0x801);
/// On AMD, also a time-stamp counter at the nominal rate. Older KVMs refuse this, and log that.
const AMD_FIRMWARE_MSR: (u32, u64) = (0xc001_0015, 1 << 24);

pub struct Machine {
    vm: Arc<VmFd>,
    ram: GuestRam,
    vcpus: Vec<VcpuFd>,
    host_cpus: Vec<usize>,
    cpuid: Leaves,
    counters: VmCounters,
    wiring: Wiring,
    reset: (ResetLine, mpsc::Receiver<()>),
    /// A PC's.
    power_on_state: Option<PowerOnState>,
    exit: ExitHandle,
    exit_triggers: ExitTriggers,
    events: EventManager<Box<dyn MutEventSubscriber>>,
    starts_paused: bool,
    /// The host's rate, if KVM scales it to another.
    scales_tsc_from: Option<u32>,
    policy: Option<Policy>,
    on_start: Option<Box<dyn FnOnce(MachineHandle) -> Result<()> + Send>>,
}

impl Machine {
    /// From here on the signals that end a process end the VM instead, once it runs.
    pub fn new(kvm: &Kvm, spec: VmSpec) -> Result<Self> {
        let exit = ExitHandle::new()?;
        let exit_triggers = ExitTriggers::new(spec.timeout, exit.clone())?;
        let vm = (kvm.create_vm().map(Arc::new))
            .context("KVM cannot create a VM; is another hypervisor running?")?;
        vm.set_identity_map_address(layout::KVM_PAGES.into())?;
        vm.set_tss_address(layout::KVM_PAGES as usize + 0x1000)?;
        let ram = memory::allocate(spec.memory_mib)?;
        memory::attach(&vm, &ram)?;

        // A hybrid's core types differ in their caches and counters, and both are read here.
        let pinned = Pinned::to(&spec.host_cpus)?;
        let mut cpuid = Leaves::for_guest(&Leaves::supported_by(kvm)?, &spec.plan);
        if let Start::Incoming(processor) = &spec.start {
            cpuid = processor.cpuid_if_it_fits(&cpuid)?;
        }
        let vendor = spec.plan.identity.vendor;
        let scratch_cpuid = cpuid.for_vcpu(vendor, 0, 1).to_kvm()?;
        let notify = notifier(spec.notices, exit.clone());
        let counters = VmCounters::new(kvm, &vm, &spec.plan, &scratch_cpuid, notify)?;
        drop(pinned);

        let shadow = match &spec.devices.platform {
            Platform::Pc(firmware) => Some(firmware.shadow()),
            Platform::Minimal { .. } => None,
        };
        Controllers::create(&vm, shadow.is_some())?;
        let vcpus = (0..spec.vcpus)
            .map(|index| create_vcpu(&vm, &cpuid, &spec.plan, index, spec.vcpus))
            .collect::<Result<Vec<_>>>()?;
        let power_on_state = shadow
            .map(|it| PowerOnState::of(&vm, &vcpus, it))
            .transpose()?;
        let reset = ResetLine::new();
        let parts = Parts {
            vm: &vm,
            ram: &ram,
            vcpus: spec.vcpus,
            exit: &exit,
            reset: &reset.0,
        };
        let wiring = Wiring::new(spec.devices, &parts)?;
        let starts_paused = matches!(spec.start, Start::Incoming(_));
        let scales_tsc_from = match spec.start {
            Start::Incoming(processor) => processor.set_tsc_rate(kvm, &vcpus)?,
            Start::Boot(payload) => {
                acpi::write_tables(&ram, spec.vcpus, &wiring.aml)?;
                let entry = payload.kernel.load(&ram, payload.initrd, &payload.args)?;
                entry.apply(vcpus.first().context("the VM has no vCPU")?)?;
                None
            }
            // KVM has left the first vCPU at the reset vector.
            Start::Firmware => {
                let state = power_on_state.as_ref().context("the VM has no firmware")?;
                state.shadow.load(&ram)?;
                None
            }
        };
        Ok(Self {
            vm,
            ram,
            vcpus,
            host_cpus: spec.host_cpus,
            cpuid,
            counters,
            wiring,
            reset,
            power_on_state,
            exit,
            exit_triggers,
            events: EventManager::new()?,
            starts_paused,
            scales_tsc_from,
            policy: None,
            on_start: None,
        })
    }

    pub fn exit_handle(&self) -> &ExitHandle {
        &self.exit
    }

    pub fn serial_port(&self) -> Arc<Mutex<SerialPort>> {
        Arc::clone(&self.wiring.serial)
    }

    pub fn console_tail(&self) -> Tail {
        self.wiring.console_tail.clone()
    }

    pub fn has_firmware(&self) -> bool {
        self.power_on_state.is_some()
    }

    pub fn processor(&self) -> Result<Processor> {
        Ok(Processor {
            tsc_khz: (self.vcpus.first().context("the VM has no vCPU")?).get_tsc_khz()?,
            cpuid: self.cpuid.clone(),
        })
    }

    pub fn scales_tsc_from(&self) -> Option<u32> {
        self.scales_tsc_from
    }

    /// Has `work` done on a thread of its own once the vCPUs have theirs. Its failure ends the VM.
    pub fn on_start(&mut self, work: impl FnOnce(MachineHandle) -> Result<()> + Send + 'static) {
        self.on_start = Some(Box::new(work));
    }

    /// Has the whole process put under a seccomp filter before the guest's first instruction.
    pub fn confine_to(&mut self, policy: Policy) {
        self.policy = Some(policy);
    }

    /// Has `subscriber` served on the main thread while the VM runs, and dropped when it ends.
    pub fn subscribe(&mut self, subscriber: impl MutEventSubscriber + 'static) {
        self.events.add_subscriber(Box::new(subscriber));
    }

    /// Offers `take` each signal first. One that it declines has its usual effect.
    pub fn intercept_signals(&mut self, take: impl FnMut(Signal) -> bool + 'static) {
        self.exit_triggers.interceptor = Box::new(take);
    }
}

fn notifier(notices: Notices, exit: ExitHandle) -> impl Fn(Notice) + Send + Sync {
    move |notice| match (&notices, notice.severity()) {
        (Notices::Send(sender), _) => _ = sender.send(notice),
        (Notices::Strict, Severity::Loss) => {
            exit.finish(Err(anyhow!("vpmc.strict stopped the VM: {notice}")));
        }
        (_, Severity::Loss | Severity::Caveat) => log::warn!(target: LASTING, "{notice}"),
        (_, Severity::Recovery) => log::info!("{notice}"),
    }
}

fn create_vcpu(vm: &VmFd, cpuid: &Leaves, plan: &Plan, index: u8, count: u8) -> Result<VcpuFd> {
    let vendor = plan.identity.vendor;
    let vcpu = match vm.create_vcpu(index.into()) {
        Err(error) if error.errno() == libc::EBUSY => bail!(
            "KVM's mediated PMU cannot be used while any perf event on the host counts guests. Stop \
             the NMI watchdog (`sudo sysctl kernel.nmi_watchdog=0`), the host's profilers and every VM \
             with vpmc.backend=perf, or give this VM that backend"
        ),
        vcpu => vcpu.with_context(|| {
            format!("KVM cannot create {count} vCPUs; lower --cpus or numvcpus")
        })?,
    };
    vcpu.set_cpuid2(&cpuid.for_vcpu(vendor, index, count).to_kvm()?)
        .context("KVM refuses the guest's CPUID")?;
    let on_amd = (vendor == Vendor::Amd).then_some(AMD_FIRMWARE_MSR);
    let has_pebs = (plan.counters.as_ref()).is_some_and(|it| it.registers.pebs() != 0);
    for (msr, value) in FIRMWARE_MSRS
        .into_iter()
        .chain(on_amd)
        .chain(has_pebs.then_some(WITH_PEBS))
    {
        kvm::set_msr(&vcpu, msr, value)?;
    }
    Ok(vcpu)
}
