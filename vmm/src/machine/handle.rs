//! Works a running machine from another thread: pause, save, restore and resume.

use std::fs::File;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, anyhow, ensure};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vpmc::SavedCounters;
use vpmc_kvm::{Patches, SavedKvmCounters, VmCounters};

use super::clocks::Clocks;
use super::controllers::Controllers;
use super::registers::Registers;
use super::restart::{Restarter, Restarts};
use super::vcpu_threads::{VcpuHandles, VcpuThreads};
use crate::base::{ExitHandle, lock};
use crate::devices::console::Remote;
use crate::devices::power::PowerButton;
use crate::devices::{DeviceState, Stateful};
use crate::hv::memory::GuestRam;

/// All that a machine holds, apart from its memory.
#[derive(Deserialize, Serialize)]
pub struct MachineState {
    clocks: Clocks,
    vcpus: Vec<VcpuState>,
    #[serde(flatten)]
    controllers: Controllers,
    devices: Vec<DeviceState>,
    /// What we changed in the guest's kernel.
    patches: Patches,
}

#[derive(Deserialize, Serialize)]
struct VcpuState {
    #[serde(flatten)]
    registers: Registers,
    counters: Option<SavedCounters>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kvm_counters: Option<SavedKvmCounters>,
}

pub struct MachineHandle {
    pub(super) vm: Arc<VmFd>,
    pub(super) ram: GuestRam,
    pub(super) exit: ExitHandle,
    pub(super) threads: Arc<VcpuThreads>,
    /// They end with the machine, whoever still has its handle.
    pub(super) devices: Vec<Weak<Mutex<dyn Stateful>>>,
    pub(super) virtio_devices: usize,
    pub(super) console: Remote,
    pub(super) power_button: Arc<Mutex<dyn PowerButton>>,
    pub(super) counters: VmCounters,
    /// A PC's.
    pub(super) restarter: Option<Arc<Restarter>>,
    /// The kernel's table of our pages, opened while a path still can be.
    pub(super) page_map: Option<File>,
    /// The time at which the guest stands, while it is paused.
    pub(super) paused_at: Option<Clocks>,
}

impl MachineHandle {
    pub fn vm(&self) -> &VmFd {
        &self.vm
    }

    pub fn ram(&self) -> &GuestRam {
        &self.ram
    }

    pub fn page_map(&self) -> Option<&File> {
        self.page_map.as_ref()
    }

    pub fn exit_handle(&self) -> &ExitHandle {
        &self.exit
    }

    pub fn vcpus(&self) -> VcpuHandles {
        VcpuHandles(Arc::clone(&self.threads))
    }

    pub fn counters(&self) -> &VmCounters {
        &self.counters
    }

    pub fn virtio_devices(&self) -> usize {
        self.virtio_devices
    }

    pub fn console(&self) -> Remote {
        self.console.clone()
    }

    pub fn press_power_button(&self) {
        lock(&self.power_button).press();
    }

    pub fn restarts(&self) -> Restarts {
        (self.restarter.as_ref()).map_or_else(Restarts::default, |it| it.count.clone())
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }

    /// Afterwards nothing writes to the guest's memory or disks. After a failure the VM runs on.
    pub fn pause(&mut self) -> Result<()> {
        if self.is_paused() {
            return Ok(());
        }
        let restarter = self.restarter.as_deref();
        let _turn = restarter.map(Restarter::take_turn);
        let clocks = (self.threads.park())
            .and_then(|()| restarter.map_or(Ok(()), Restarter::restart_if_due))
            .and_then(|()| Clocks::read(&self.threads));
        self.paused_at = Some(clocks.inspect_err(|_| self.threads.resume())?);
        self.hold_devices(true);
        Ok(())
    }

    pub fn resume(&mut self) -> Result<()> {
        if let Some(clocks) = &self.paused_at {
            (clocks.write(&self.threads)).context("cannot set the guest's clocks")?;
            self.paused_at = None;
            self.hold_devices(false);
            self.threads.resume();
        }
        Ok(())
    }

    /// Pauses the machine, and returns its state.
    pub fn save(&mut self) -> Result<MachineState> {
        self.pause()?;
        // The pause may have found a loss, which ends a strict VM and must not leave with its state.
        ensure!(!self.exit.is_over(), "the VM has ended");
        let vcpus = self.threads.on_each(|vcpu| {
            Ok(VcpuState {
                registers: Registers::read(vcpu.fd)?,
                counters: vcpu.counters.pmu().map(|pmu| pmu.save()),
                kvm_counters: vcpu.counters.save_kvm_pmu(vcpu.fd)?,
            })
        })?;
        Ok(MachineState {
            clocks: self.paused_at.clone().unwrap_or_default(),
            vcpus,
            controllers: Controllers::read(&self.vm, self.restarter.is_some())?,
            devices: (self.devices()?.iter().map(|each| lock(each).save())).collect(),
            patches: self.counters.patches(),
        })
    }

    /// Gives a machine that has never run, and has its memory, a state from outside. It stays paused.
    pub fn restore(&mut self, state: MachineState) -> Result<()> {
        let MachineState {
            clocks,
            vcpus,
            controllers,
            devices,
            patches,
        } = state;
        ensure!(
            [vcpus.len(), clocks.vcpus.len()] == [self.threads.0.len(); 2]
                && devices.len() == self.devices.len(),
            "the state does not list this VM's vCPUs and devices"
        );
        self.counters.restore_patches(patches)?;
        self.threads.on_each(move |vcpu| {
            let saved = &vcpus[vcpu.index];
            saved.registers.write(vcpu.fd)?;
            (vcpu.counters).restore_kvm_pmu(vcpu.fd, saved.kvm_counters.as_ref())?;
            match (vcpu.counters.pmu(), &saved.counters) {
                (Some(pmu), Some(saved)) => Ok(pmu.restore(saved)?),
                (None, None) => Ok(()),
                _ => Err(anyhow!("its counters do not match the plan")),
            }
        })?;
        // Each of these raises its pending interrupts again, so it follows those that take them.
        controllers.write(&self.vm)?;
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
