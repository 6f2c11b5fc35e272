//! Starts a machine's threads, and serves its events until something ends it.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use event_manager::SubscriberOps;

use super::restart::Restarter;
use super::vcpu::{self, Board};
use super::vcpu_threads::{VcpuRequest, VcpuThreads};
use super::{Machine, MachineHandle};
use crate::base::{ExitHandle, ExitReason, sandbox};
use crate::devices::console::Remote;
use crate::devices::pc::rtc;

/// A vCPU that is blocked on a full pipe must not keep the VM from ending.
const LONGEST_WAIT_FOR_THREADS: Duration = Duration::from_millis(500);

impl Machine {
    pub fn run(mut self) -> Result<ExitReason> {
        self.events.add_subscriber(Box::new(self.exit_triggers));
        if let Some(clock) = self.wiring.clock {
            self.events
                .add_subscriber(Box::new(rtc::Ticker(clock, self.exit.clone())));
        }
        let (line, pulls) = self.reset;
        let board = Arc::new(Board {
            vm: Arc::clone(&self.vm),
            ram: self.ram,
            ports: self.wiring.ports,
            mmio: self.wiring.mmio,
            _firmware: self.wiring.firmware,
            reset: self.power_on_state.is_some().then(|| line.clone()),
            counters: self.counters,
            host_cpus: self.host_cpus,
            exit: self.exit,
        });
        let (alive, all_gone) = mpsc::channel::<()>();
        // Each vCPU sets itself up and then parks, so that the guest runs only once we are confined.
        let (setting_up, all_parked) = mpsc::channel::<()>();
        let mut threads = Vec::new();
        for (index, fd) in (0..=u8::MAX).zip(self.vcpus) {
            let (requests, mailbox) = mpsc::channel();
            let setting_up = setting_up.clone();
            let _ = requests.send(VcpuRequest::ParkAndCall(Box::new(|_| drop(setting_up))));
            let (shared, held) = (Arc::clone(&board), (mailbox, alive.clone()));
            let thread = spawn(
                format!("vcpu{index}"),
                &board.exit,
                held,
                move |(mailbox, _)| vcpu::run(index, fd, &shared, mailbox),
            );
            threads.extend(thread.map(|thread| (thread, requests)));
        }
        drop(setting_up);
        let threads = Arc::new(VcpuThreads(threads));
        let restarter = self.power_on_state.map(|state| {
            Arc::new(Restarter {
                state,
                line,
                vm: Arc::clone(&self.vm),
                ram: board.ram.clone(),
                threads: Arc::clone(&threads),
                devices: self.wiring.stateful.clone(),
                count: Default::default(),
                turn: Default::default(),
            })
        });
        if let Some(restarter) = restarter.clone() {
            let exit = board.exit.clone();
            spawn("restart".into(), &board.exit, pulls, move |pulls| {
                restarter.serve(pulls, &exit)
            });
        }
        let page_map = File::open("/proc/self/pagemap").ok();
        let _ = all_parked.recv();
        if let Some(Err(error)) = self.policy.map(sandbox::confine) {
            board.exit.finish(Err(error));
        } else if !self.starts_paused {
            threads.resume();
        }
        if let Some(work) = self.on_start.filter(|_| !board.exit.is_over()) {
            let handle = MachineHandle {
                vm: self.vm,
                ram: board.ram.clone(),
                exit: board.exit.clone(),
                threads: Arc::clone(&threads),
                devices: self.wiring.stateful,
                virtio_devices: self.wiring.virtio_devices,
                console: Remote {
                    port: Arc::downgrade(&self.wiring.serial),
                    tail: self.wiring.console_tail.clone(),
                },
                power_button: self.wiring.power_button,
                counters: board.counters.clone(),
                restarter,
                page_map,
                paused_at: self.starts_paused.then(Default::default),
            };
            // A guest that has just arrived may end at once, and its sender is still owed an answer.
            spawn("start".into(), &board.exit, alive.clone(), |_| work(handle));
        }
        drop(alive);

        let result = loop {
            if let Some(result) = board.exit.take_result() {
                break result;
            }
            if let Err(error) = self.events.run() {
                board
                    .exit
                    .finish(Err(anyhow!("cannot wait for events: {error}")));
            }
        };
        threads.resume();
        threads.kick();
        let _ = all_gone.recv_timeout(LONGEST_WAIT_FOR_THREADS);
        self.wiring.console_tail.close();
        result
    }
}

/// Starts a thread. If that or its work fails, the VM ends before `held` is dropped.
fn spawn<T: Send + 'static>(
    name: String,
    exit: &ExitHandle,
    held: T,
    work: impl FnOnce(&T) -> Result<()> + Send + 'static,
) -> Option<JoinHandle<()>> {
    let its_exit = exit.clone();
    let thread = thread::Builder::new().name(name.clone()).spawn(move || {
        let result = panic::catch_unwind(AssertUnwindSafe(|| work(&held)));
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("a bug in pmcvm stopped {name}")))
        {
            its_exit.finish(Err(error));
        }
    });
    (thread.map_err(|error| exit.finish(Err(anyhow!("cannot start a thread: {error}"))))).ok()
}
