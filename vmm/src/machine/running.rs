//! Starts a machine's threads, and serves its events until something ends it.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use event_manager::SubscriberOps;

use super::remote::{Crew, Order};
use super::{Ending, Machine, Outcome, Remote};
use crate::sandbox;

/// A vCPU that is blocked on a full pipe must not keep the VM from ending.
const LONGEST_WAIT_FOR_THREADS: Duration = Duration::from_millis(500);

impl Machine {
    pub fn run(mut self) -> Result<Outcome> {
        self.events.add_subscriber(Box::new(self.watchdog));
        let board = Arc::new(self.board);
        let (alive, all_gone) = mpsc::channel::<()>();
        // Each vCPU sets itself up and then parks, so that the guest runs only once we are confined.
        let (setting_up, all_parked) = mpsc::channel::<()>();
        let counters = self.vcpus.first().and_then(|vcpu| vcpu.counters.clone());
        let mut threads = Vec::new();
        for vcpu in self.vcpus {
            let (orders, mailbox) = mpsc::channel();
            let setting_up = setting_up.clone();
            let _ = orders.send(Order::Work(Box::new(|_| drop(setting_up))));
            let (name, shared, alive) =
                (format!("vcpu{}", vcpu.index), board.clone(), alive.clone());
            let thread = spawn(name, &board.ending, move || {
                let _alive = alive;
                vcpu.run(&shared, &mailbox)
            });
            threads.extend(thread.map(|thread| (thread, orders)));
        }
        drop(setting_up);
        let crew = Arc::new(Crew(threads));
        let page_map = File::open("/proc/self/pagemap").ok();
        let _ = all_parked.recv();
        if let Some(Err(error)) = self.reach.map(sandbox::confine) {
            board.ending.finish(Err(error));
        } else if !self.starts_paused {
            crew.resume();
        }
        if let Some(work) = self.on_start.filter(|_| !board.ending.is_over()) {
            let remote = Remote {
                vm: self.vm,
                ram: board.ram.clone(),
                ending: board.ending.clone(),
                crew: Arc::clone(&crew),
                devices: self.stateful,
                counters,
                page_map,
                paused_at: self.starts_paused.then(Default::default),
            };
            // A guest that has just arrived may end at once, and its sender is still owed an answer.
            let alive = alive.clone();
            spawn("start".into(), &board.ending, move || {
                let _alive = alive;
                work(remote)
            });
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
        crew.resume();
        crew.kick();
        let _ = all_gone.recv_timeout(LONGEST_WAIT_FOR_THREADS);
        drop(self.counters);
        result
    }
}

/// Starts a thread. If that or its work fails, the VM ends.
fn spawn(
    name: String,
    ending: &Ending,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Option<JoinHandle<()>> {
    let its_ending = ending.clone();
    let thread = thread::Builder::new().name(name.clone()).spawn(move || {
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("a bug in pmcvm stopped {name}")))
        {
            its_ending.finish(Err(error));
        }
    });
    (thread.map_err(|error| ending.finish(Err(anyhow!("cannot start a thread: {error}"))))).ok()
}
