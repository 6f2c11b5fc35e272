//! Restarts a PC whose guest has pulled the reset line, by putting it back in its power-on state.
//!
//! As on a real one, memory and the clocks stay as they are.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use kvm_ioctls::{VcpuFd, VmFd};

use super::clocks::reload_tsc_offset;
use super::controllers::Controllers;
use super::registers::Registers;
use super::vcpu_threads::VcpuThreads;
use crate::base::{ExitHandle, lock};
use crate::boot::firmware::Shadow;
use crate::devices::Stateful;
use crate::devices::pc::reset::ResetLine;
use crate::hv::memory::GuestRam;

/// Between attempts to stop a vCPU that is blocked on its console, so that a pause gets its turn.
const BREATHER: Duration = Duration::from_millis(100);

pub struct PowerOnState {
    vcpus: Arc<[Registers]>,
    controllers: Controllers,
    pub shadow: Shadow,
}

impl PowerOnState {
    /// Call this before any vCPU has run or been restored.
    pub fn of(vm: &VmFd, vcpus: &[VcpuFd], shadow: Shadow) -> Result<Self> {
        Ok(Self {
            vcpus: vcpus.iter().map(Registers::read).collect::<Result<_>>()?,
            controllers: Controllers::read(vm, true)?,
            shadow,
        })
    }
}

pub struct Restarter {
    pub state: PowerOnState,
    pub line: ResetLine,
    pub vm: Arc<VmFd>,
    pub ram: GuestRam,
    pub threads: Arc<VcpuThreads>,
    pub devices: Vec<Weak<Mutex<dyn Stateful>>>,
    pub count: Restarts,
    /// Held by whoever is parking the vCPUs.
    pub turn: Mutex<()>,
}

/// How often a machine has restarted on this host.
#[derive(Clone, Default)]
pub struct Restarts(Arc<AtomicU64>);

impl Restarts {
    pub fn so_far(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

impl Restarter {
    /// Restarts the machine at each pull, on a thread that does nothing else.
    pub fn serve(&self, pulls: &mpsc::Receiver<()>, exit: &ExitHandle) -> Result<()> {
        while pulls.recv().is_ok() {
            while self.line.is_pulled() && !exit.is_over() {
                if !self.try_to_restart()? {
                    thread::sleep(BREATHER);
                }
            }
        }
        Ok(())
    }

    fn try_to_restart(&self) -> Result<bool> {
        let _turn = self.take_turn();
        // A pause may have seen to it, and the vCPUs must then stay parked.
        if !self.line.is_pulled() {
            return Ok(true);
        }
        let is_parked = self.threads.park().is_ok();
        if is_parked {
            self.restart_if_due()?;
        }
        self.threads.resume();
        Ok(is_parked)
    }

    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    /// The caller has the turn, and has parked the vCPUs. A pause calls this too, so that no saved
    /// state has a reset half done.
    pub fn restart_if_due(&self) -> Result<()> {
        if !self.line.is_pulled() {
            return Ok(());
        }
        self.count.0.fetch_add(1, SeqCst);
        // Each of these can interrupt the next, so it falls silent first.
        for device in self.devices.iter().filter_map(Weak::upgrade) {
            lock(&device).reset();
        }
        self.state.controllers.write(&self.vm)?;
        let registers = Arc::clone(&self.state.vcpus);
        (self.threads.on_each(move |vcpu| {
            vcpu.counters.reset(vcpu.fd)?;
            reload_tsc_offset(vcpu.fd)?;
            registers[vcpu.index].write(vcpu.fd)
        }))
        .context("cannot restart the guest")?;
        self.state.shadow.load(&self.ram)?;
        self.line.release();
        Ok(())
    }
}
