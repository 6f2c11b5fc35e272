//! What both transports share: a device's registers, its doorbell and its thread.
//!
//! The thread holds one lock for a whole turn of work, and no request outlives a turn. So between
//! turns, [`Registers`] and the transport's own are all the state that a disk has.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once};
use std::{panic, thread};

use anyhow::{Result, anyhow};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::registers::{Register, Registers, SavedRegisters};
use super::{Description, Device, Queues};
use crate::base::{ExitHandle, lock};
use crate::hv::memory::GuestRam;

/// Bits of a transport's interrupt status. Both transports have them in the same places.
pub const QUEUE_USED: u8 = 1;
pub const CONFIG_CHANGED: u8 = 2;

/// How a transport tells the driver. It is outside the turn's lock, so that the guest's interrupt
/// handler never waits for the host's I/O.
pub trait Interrupts: Send + Sync + 'static {
    fn queue_used(&self, queue: usize);
    fn config_changed(&self);
    /// The driver has reset the device.
    fn clear(&self);
}

pub struct Worker<I>(Arc<Shared<I>>);

struct Shared<I> {
    description: Description,
    memory: GuestRam,
    doorbell: EventFd,
    interrupts: I,
    stopping: AtomicBool,
    held: AtomicBool,
    state: Mutex<Live>,
}

struct Live {
    registers: Registers,
    device: Box<dyn Device>,
}

impl<I: Interrupts> Worker<I> {
    /// It serves nothing until [`Self::spawn`].
    pub fn new(device: Box<dyn Device>, memory: GuestRam, interrupts: I) -> io::Result<Self> {
        let description = device.describe();
        let registers = Registers::new(&description);
        Ok(Self(Arc::new(Shared {
            description,
            memory,
            doorbell: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
            interrupts,
            stopping: AtomicBool::new(false),
            held: AtomicBool::new(false),
            state: Mutex::new(Live { registers, device }),
        })))
    }

    pub fn spawn(&self, exit: ExitHandle) -> io::Result<()> {
        let wake_ups = Epoll::new()?;
        // Every write to an eventfd is an edge, so it never has to be read.
        wake_ups.ctl(
            ControlOperation::Add,
            self.doorbell().as_raw_fd(),
            edges(false),
        )?;
        let backend = (lock(&self.0.state).device.backend()).map(|it| it.as_raw_fd());
        if let Some(backend) = backend {
            wake_ups.ctl(ControlOperation::Add, backend, edges(false))?;
        }

        let shared = Arc::clone(&self.0);
        let work = move || {
            if panic::catch_unwind(panic::AssertUnwindSafe(|| shared.work(&wake_ups, backend)))
                .is_err()
            {
                exit.finish(Err(anyhow!("a bug in pmcvm stopped a virtio device")));
            }
        };
        thread::Builder::new()
            .name("virtio".into())
            .spawn(work)
            .map(drop)
    }

    #[cfg(any(test, fuzzing))]
    pub fn take_turn(&self) {
        self.0.take_turn();
    }

    pub fn description(&self) -> &Description {
        &self.0.description
    }

    pub fn interrupts(&self) -> &I {
        &self.0.interrupts
    }

    /// A write to it announces requests.
    pub fn doorbell(&self) -> &EventFd {
        &self.0.doorbell
    }

    pub fn is_live(&self) -> bool {
        lock(&self.0.state).registers.is_live()
    }

    pub fn read(&self, register: Register) -> u32 {
        (lock(&self.0.state).registers).read(&self.0.description, register)
    }

    pub fn write(&self, register: Register, value: u32) {
        let mut state = lock(&self.0.state);
        state.registers.write(&self.0.description, register, value);
        if register == Register::Status && value == 0 {
            state.device.reset();
            self.0.interrupts.clear();
        } else if register == Register::Status && state.registers.is_live() {
            // The driver may have filled its queues already.
            self.wake();
        }
    }

    pub fn hold(&self, held: bool) {
        self.0.held.store(held, SeqCst);
        if held {
            // Waits for the end of the turn.
            drop(lock(&self.0.state));
        } else {
            // A notification may have come meanwhile, or have been left behind on another host.
            self.wake();
        }
    }

    pub fn save(&self) -> SavedRegisters {
        lock(&self.0.state).registers.save()
    }

    /// Leaves the device held.
    pub fn restore(&self, saved: SavedRegisters) -> Result<()> {
        self.hold(true);
        lock(&self.0.state).registers = Registers::restore(&self.0.description, saved)?;
        Ok(())
    }
}

impl<I> Worker<I> {
    pub fn wake(&self) {
        // Fails only after 2^64 writes.
        _ = self.0.doorbell.write(1);
    }
}

impl<I> Drop for Worker<I> {
    /// Does not wait for the thread, which may hang on a host file system that no longer answers.
    fn drop(&mut self) {
        self.0.stopping.store(true, SeqCst);
        self.wake();
    }
}

fn edges(of_output_too: bool) -> EpollEvent {
    let output = if of_output_too {
        EventSet::OUT
    } else {
        EventSet::empty()
    };
    EpollEvent::new(EventSet::IN | output | EventSet::EDGE_TRIGGERED, 0)
}

impl<I: Interrupts> Shared<I> {
    fn work(&self, wake_ups: &Epoll, backend: Option<RawFd>) {
        let mut is_congested = false;
        while !self.stopping.load(SeqCst) {
            if !self.take_turn() {
                if let Some(backend) = backend
                    && is_congested != lock(&self.state).device.is_congested()
                {
                    is_congested ^= true;
                    _ = wake_ups.ctl(ControlOperation::Modify, backend, edges(is_congested));
                }
                // A signal only brings an idle turn.
                _ = wake_ups.wait(-1, &mut [EpollEvent::default(); 2]);
            }
        }
    }

    /// Returns whether work is left.
    fn take_turn(&self) -> bool {
        let Live { registers, device } = &mut *lock(&self.state);
        if !registers.is_live() || self.held.load(SeqCst) {
            return false;
        }
        let features = registers.driver_features;
        let mut queues = Queues::new(&self.memory, features, &mut registers.queues);
        let outcome = device.serve(&mut queues);
        let end = queues.end_turn();
        for queue in
            (0..self.description.queue_count).filter(|it| end.interrupts_due >> it & 1 == 1)
        {
            self.interrupts.queue_used(queue);
        }
        if let Err(cause) = outcome {
            static REPORT: Once = Once::new();
            REPORT.call_once(|| {
                log::warn!("a virtio device has stopped until its driver resets it: {cause}");
            });
            registers.demand_reset();
            self.interrupts.config_changed();
        }
        end.more_to_do
    }
}
