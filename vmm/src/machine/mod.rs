//! One VM: memory, vCPUs and devices, wired together and run until something ends it.

mod ending;
mod kick;
mod pinned;
mod vcpu;
mod virtio;
mod watchdog;

use std::io::Write;
use std::os::unix::thread::JoinHandleExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::{Kvm, VmFd};
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::Signal;
use vmm_sys_util::eventfd::EventFd;
use vpmc::Plan;

pub use ending::{Ending, Outcome};
pub use kick::KICK_SIGNAL;
pub use pinned::Pinned;
use vcpu::{Board, Vcpu};
use watchdog::Watchdog;

use crate::boot::{Image, Kernel, acpi};
use crate::counters::{self, Counters};
use crate::cpuid::Leaves;
use crate::devices::serial::{self, SerialPort};
use crate::devices::{Bus, power, shared, test_bench};
use crate::kvm;
use crate::memory::{self, MIB, layout};

/// What firmware would have set: fast string operations (and, as at reset, no BTS or PEBS),
/// write-back memory, and a time-stamp counter at the nominal rate. Older KVMs refuse the last.
const FIRMWARE_MSRS: [(u32, u64); 3] = [(0x1a0, 0x1801), (0x2ff, 0x806), (0xc001_0015, 1 << 24)];
/// A vCPU that is blocked on a full pipe must not keep the VM from ending.
const LONGEST_WAIT_FOR_VCPUS: Duration = Duration::from_millis(500);

/// All that must be known to make a VM, before its devices and its kernel.
pub struct Blueprint {
    pub plan: Plan,
    pub memory_mib: u64,
    pub vcpus: u8,
    /// Where the vCPUs may run. Empty means anywhere.
    pub host_cpus: Vec<usize>,
    pub strict: bool,
    pub timeout: Option<Duration>,
}

pub struct Machine {
    vm: Arc<VmFd>,
    board: Board,
    vcpus: Vec<Vcpu>,
    counters: Counters,
    events: EventManager<Box<dyn MutEventSubscriber>>,
    watchdog: Watchdog,
    /// The AML for each device so far.
    descriptions: Vec<u8>,
    memory_mib: u64,
}

impl Machine {
    /// From here on the signals that end a process end the VM instead, once it runs.
    pub fn new(kvm: &Kvm, blueprint: Blueprint) -> Result<Self> {
        let ending = Ending::new()?;
        let watchdog = Watchdog::new(blueprint.timeout, ending.clone())?;
        kick::install_handler()?;

        let vm = Arc::new(
            kvm.create_vm()
                .context("KVM cannot create a VM; is another hypervisor running?")?,
        );
        vm.set_tss_address(layout::KVM_TSS)?;
        let ram = memory::allocate(blueprint.memory_mib)?;
        memory::attach(&vm, &ram)?;

        let cpuid = Leaves::for_guest(&Leaves::supported_by(kvm)?, &blueprint.plan);
        let counters = Counters::set_up(&counters::Setup {
            kvm,
            vm: &vm,
            plan: &blueprint.plan,
            cpuid: &cpuid,
            host_cpus: &blueprint.host_cpus,
            strict: blueprint.strict,
            ending: &ending,
        })?;
        vm.create_irq_chip()?;
        let vcpus = (0..blueprint.vcpus)
            .map(|index| create_vcpu(&vm, index, &blueprint, &cpuid, &counters))
            .collect::<Result<_>>()?;

        let mut ports = Bus::default();
        power::attach(&mut ports, &ram, &ending)?;
        Ok(Self {
            vm,
            board: Board {
                ram,
                ports,
                mmio: Bus::default(),
                host_cpus: blueprint.host_cpus,
                ending,
            },
            vcpus,
            counters,
            events: EventManager::new()?,
            watchdog,
            descriptions: Vec::new(),
            memory_mib: blueprint.memory_mib,
        })
    }

    pub fn ending(&self) -> &Ending {
        &self.board.ending
    }

    pub fn tsc_khz(&self) -> Result<u32> {
        Ok(self
            .vcpus
            .first()
            .context("the VM has no vCPU")?
            .fd
            .get_tsc_khz()?)
    }

    /// Has `subscriber` served on the main thread while the VM runs, and dropped when it ends.
    pub fn subscribe(&mut self, subscriber: impl MutEventSubscriber + 'static) {
        self.events.add_subscriber(Box::new(subscriber));
    }

    /// Offers `take` each signal first. One that it declines has its usual effect.
    pub fn intercept_signals(&mut self, take: impl FnMut(Signal) -> bool + 'static) {
        self.watchdog.interceptor = Box::new(take);
    }

    pub fn add_serial_port(
        &mut self,
        output: impl Write + Send + 'static,
    ) -> Result<Arc<Mutex<SerialPort>>> {
        let irq = EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?;
        self.vm.register_irqfd(&irq, serial::IRQ)?;
        let port = shared(SerialPort::new(
            irq,
            Box::new(output),
            self.ending().clone(),
        )?);
        (self.board.ports).attach(serial::PORT, serial::PORT_COUNT.into(), port.clone());
        self.descriptions.extend(SerialPort::acpi_description());
        Ok(port)
    }

    /// Loads a kernel. Call it after the last device has been added.
    pub fn load(&mut self, kernel: Kernel, initrd: Option<Image>, args: &str) -> Result<()> {
        let (board, vcpus) = (&mut self.board, self.vcpus.len().try_into()?);
        if kernel.is_multiboot() {
            test_bench::attach(
                &mut board.ports,
                self.memory_mib * MIB,
                vcpus,
                &board.ending,
            );
        }
        acpi::write_tables(&board.ram, vcpus, &self.descriptions)?;
        let first = self.vcpus.first().context("the VM has no vCPU")?;
        kernel.load(&board.ram, initrd, args)?.apply(&first.fd)
    }

    pub fn run(mut self) -> Result<Outcome> {
        self.events.add_subscriber(Box::new(self.watchdog));
        let board = Arc::new(self.board);
        let (alive, all_gone) = mpsc::channel::<()>();
        let mut threads = Vec::new();
        // The first vCPU starts last, so that the guest does nothing if any thread cannot start.
        for vcpu in self.vcpus.into_iter().rev() {
            match spawn(vcpu, Arc::clone(&board), alive.clone()) {
                Ok(thread) => threads.push(thread),
                Err(error) => board.ending.finish(Err(error)),
            }
        }
        drop(alive);

        let result = loop {
            if let Some(result) = board.ending.take_result() {
                break result;
            }
            if let Err(error) = self.events.run() {
                board
                    .ending
                    .finish(Err(anyhow!("cannot wait for events: {error}")));
            }
        };
        for thread in &threads {
            let _ = pthread_kill(thread.as_pthread_t(), KICK_SIGNAL);
        }
        let _ = all_gone.recv_timeout(LONGEST_WAIT_FOR_VCPUS);
        drop(self.counters);
        result
    }
}

fn create_vcpu(
    vm: &VmFd,
    index: u8,
    blueprint: &Blueprint,
    cpuid: &Leaves,
    counters: &Counters,
) -> Result<Vcpu> {
    let fd = (vm.create_vcpu(index.into())).with_context(|| {
        format!(
            "KVM cannot create {} vCPUs; lower --cpus or numvcpus",
            blueprint.vcpus
        )
    })?;
    let leaves = cpuid.for_vcpu(blueprint.plan.identity.vendor, index, blueprint.vcpus);
    fd.set_cpuid2(&leaves.to_kvm()?)
        .context("KVM refuses the guest's CPUID")?;
    for (msr, value) in FIRMWARE_MSRS {
        kvm::set_msr(&fd, msr, value)?;
    }
    let counters = counters.prepare_vcpu(&fd)?;
    Ok(Vcpu {
        index,
        fd,
        counters,
    })
}

/// The thread holds `alive` until it is done.
fn spawn(vcpu: Vcpu, board: Arc<Board>, alive: mpsc::Sender<()>) -> Result<JoinHandle<()>> {
    let name = format!("vcpu{}", vcpu.index);
    let thread = thread::Builder::new().name(name.clone()).spawn(move || {
        let result = panic::catch_unwind(AssertUnwindSafe(|| vcpu.run(&board)));
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("a bug in pmcvm stopped {name}")))
        {
            board.ending.finish(Err(error));
        }
        drop(alive);
    });
    thread.context("cannot start a vCPU's thread")
}
