//! Works a running machine from another thread: pause, save, restore and resume.
//!
//! A vCPU's counters can be reached only on its own thread, so that thread does all that concerns
//! the vCPU, on orders. It looks for them only when `KVM_RUN` has been interrupted. By then KVM has
//! applied the registers that we changed and completed the instruction that exited, so no half-done
//! exit is ever saved, and the path of an ordinary exit pays nothing.

use std::fs::File;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_irqchip,
};
use kvm_ioctls::{VcpuFd, VmFd};
use nix::sys::pthread::pthread_kill;
use serde::{Deserialize, Serialize};
use vpmc::SavedCounters;

use super::clocks::Clocks;
use super::registers::{Raw, Registers};
use super::{Ending, Errands, KICK_SIGNAL};
use crate::counters::{Patches, VcpuCounters, VmCounters};
use crate::devices::{DeviceState, Stateful, lock};
use crate::memory::GuestRam;
use crate::watch::inside::Post;

const LONGEST_WAIT_FOR_A_VCPU: Duration = Duration::from_secs(10);
const IRQ_CHIPS: [u32; 3] = [
    KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE,
    KVM_IRQCHIP_IOAPIC,
];

/// A vCPU that is out of the guest. For anything but an errand, its counters are frozen.
pub struct Parked<'a> {
    pub index: usize,
    pub vm: &'a VmFd,
    pub fd: &'a VcpuFd,
    pub counters: Option<&'a mut VcpuCounters>,
    pub post: &'a mut Post,
}

pub(super) type Task = Box<dyn FnOnce(Parked) + Send>;

pub(super) enum Order {
    /// Do this, and then wait for the next order.
    Work(Task),
    /// Do this, and go on as before.
    Errand(Task),
    Resume,
}

/// The threads of a machine's vCPUs, in their order.
pub(super) struct Crew(pub Vec<(JoinHandle<()>, mpsc::Sender<Order>)>);

impl Crew {
    pub fn kick(&self) {
        for (thread, _) in &self.0 {
            let _ = pthread_kill(thread.as_pthread_t(), KICK_SIGNAL);
        }
    }

    pub fn resume(&self) {
        for (_, orders) in &self.0 {
            let _ = orders.send(Order::Resume);
        }
    }

    /// Returns once every vCPU is parked.
    fn park(&self) -> Result<()> {
        let answers = self.order(self.0.len(), |_| Ok(()));
        self.kick();
        collect(answers).map(drop)
    }

    /// Has each parked vCPU do `work`.
    pub fn on_each<T: Send + 'static>(&self, work: impl Work<T>) -> Result<Vec<T>> {
        collect(self.order(self.0.len(), work))
    }

    pub fn on_first<T: Send + 'static>(&self, work: impl Work<T>) -> Result<T> {
        (collect(self.order(1, work))?.pop()).context("the VM has no vCPU")
    }

    fn order<T: Send + 'static>(&self, vcpus: usize, work: impl Work<T>) -> Answers<T> {
        self.give(Order::Work, vcpus, work)
    }

    pub fn give<T: Send + 'static>(
        &self,
        kind: fn(Task) -> Order,
        vcpus: usize,
        work: impl Work<T>,
    ) -> Answers<T> {
        let work = Arc::new(work);
        let give = |(_, orders): &(_, mpsc::Sender<Order>)| {
            let (work, (answer, answered)) = (Arc::clone(&work), mpsc::sync_channel(1));
            let _ = orders.send(kind(Box::new(move |vcpu| _ = answer.send(work(vcpu)))));
            answered
        };
        self.0.iter().take(vcpus).map(give).collect()
    }
}

pub(super) trait Work<T>: Fn(Parked) -> Result<T> + Send + Sync + 'static {}
impl<T, F: Fn(Parked) -> Result<T> + Send + Sync + 'static> Work<T> for F {}

type Answers<T> = Vec<mpsc::Receiver<Result<T>>>;

pub(super) fn collect<T>(answers: Answers<T>) -> Result<Vec<T>> {
    let start = Instant::now();
    let wait = |(index, answer): (usize, mpsc::Receiver<Result<T>>)| match answer
        .recv_timeout(LONGEST_WAIT_FOR_A_VCPU.saturating_sub(start.elapsed()))
    {
        Ok(result) => result.with_context(|| format!("vCPU {index}")),
        Err(mpsc::RecvTimeoutError::Disconnected) => Err(anyhow!("the VM has ended")),
        Err(mpsc::RecvTimeoutError::Timeout) => Err(anyhow!(
            "vCPU {index} did not stop within {LONGEST_WAIT_FOR_A_VCPU:?}; \
                 check that something reads the VM's console"
        )),
    };
    answers.into_iter().enumerate().map(wait).collect()
}

/// All that a machine holds, apart from its memory.
#[derive(Deserialize, Serialize)]
pub struct MachineState {
    clocks: Clocks,
    vcpus: Vec<VcpuState>,
    interrupt_controllers: [Raw<kvm_irqchip>; 3],
    devices: Vec<DeviceState>,
    /// What we changed in the guest's kernel.
    patches: Patches,
}

#[derive(Deserialize, Serialize)]
struct VcpuState {
    #[serde(flatten)]
    registers: Registers,
    counters: Option<SavedCounters>,
}

pub struct Remote {
    pub(super) vm: Arc<VmFd>,
    pub(super) ram: GuestRam,
    pub(super) ending: Ending,
    pub(super) crew: Arc<Crew>,
    /// They end with the machine, whoever still has its remote.
    pub(super) devices: Vec<Weak<Mutex<dyn Stateful>>>,
    pub(super) counters: Option<Arc<VmCounters>>,
    /// The kernel's table of our pages, opened while a path still can be.
    pub(super) page_map: Option<File>,
    /// The time at which the guest stands, while it is paused.
    pub(super) paused_at: Option<Clocks>,
}

impl Remote {
    pub fn vm(&self) -> &VmFd {
        &self.vm
    }

    pub fn ram(&self) -> &GuestRam {
        &self.ram
    }

    pub fn page_map(&self) -> Option<&File> {
        self.page_map.as_ref()
    }

    pub fn ending(&self) -> &Ending {
        &self.ending
    }

    pub fn errands(&self) -> Errands {
        Errands(Arc::clone(&self.crew))
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }

    /// Afterwards nothing writes to the guest's memory or disks. After a failure the VM runs on.
    pub fn pause(&mut self) -> Result<()> {
        if self.is_paused() {
            return Ok(());
        }
        let clocks = self.crew.park().and_then(|()| Clocks::read(&self.crew));
        self.paused_at = Some(clocks.inspect_err(|_| self.crew.resume())?);
        self.hold_devices(true);
        Ok(())
    }

    pub fn resume(&mut self) -> Result<()> {
        if let Some(clocks) = &self.paused_at {
            (clocks.write(&self.crew)).context("cannot set the guest's clocks")?;
            self.paused_at = None;
            self.hold_devices(false);
            self.crew.resume();
        }
        Ok(())
    }

    /// Pauses the machine, and returns its state.
    pub fn save(&mut self) -> Result<MachineState> {
        self.pause()?;
        let vcpus = self.crew.on_each(|vcpu| {
            Ok(VcpuState {
                registers: Registers::read(vcpu.fd)?,
                counters: vcpu.counters.map(|counters| counters.pmu().save()),
            })
        })?;
        let mut chips = IRQ_CHIPS.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        for chip in &mut chips {
            self.vm().get_irqchip(chip)?;
        }
        Ok(MachineState {
            clocks: self.paused_at.clone().unwrap_or_default(),
            vcpus,
            interrupt_controllers: chips.map(Raw),
            devices: (self.devices()?.iter().map(|each| lock(each).save())).collect(),
            patches: (self.counters.as_ref()).map_or_else(Patches::default, |all| all.patches()),
        })
    }

    /// Gives a machine that has never run, and has its memory, a state from outside. It stays paused.
    pub fn restore(&mut self, state: MachineState) -> Result<()> {
        let MachineState {
            clocks,
            vcpus,
            interrupt_controllers,
            devices,
            patches,
        } = state;
        let chip_ids = interrupt_controllers.each_ref().map(|chip| chip.0.chip_id);
        ensure!(
            [vcpus.len(), clocks.vcpus.len()] == [self.crew.0.len(); 2]
                && devices.len() == self.devices.len()
                && chip_ids == IRQ_CHIPS,
            "the state does not list this VM's vCPUs and devices"
        );
        if let Some(counters) = &self.counters {
            counters.restore_patches(patches)?;
        }
        self.crew.on_each(move |vcpu| {
            let saved = &vcpus[vcpu.index];
            saved.registers.write(vcpu.fd)?;
            match (vcpu.counters, &saved.counters) {
                (Some(counters), Some(saved)) => Ok(counters.pmu().restore(saved)?),
                (None, None) => Ok(()),
                _ => Err(anyhow!("its counters do not match the plan")),
            }
        })?;
        // Each of these raises its pending interrupts again, so it follows those that take them.
        for Raw(chip) in &interrupt_controllers {
            (self.vm().set_irqchip(chip)).context("KVM refuses the interrupt controllers")?;
        }
        for (device, state) in self.devices()?.iter().zip(devices) {
            lock(device).restore(state)?;
        }
        self.paused_at = Some(clocks);
        Ok(())
    }

    fn devices(&self) -> Result<Vec<Arc<Mutex<dyn Stateful>>>> {
        let devices = self.devices.iter().map(Weak::upgrade);
        devices.collect::<Option<_>>().context("the VM has ended")
    }

    fn hold_devices(&self, held: bool) {
        for device in self.devices().unwrap_or_default() {
            lock(&device).hold(held);
        }
    }
}
