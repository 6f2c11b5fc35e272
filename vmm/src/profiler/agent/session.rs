//! Answers one watching command, on its connection's thread.
//!
//! It never holds the VM, so pauses, snapshots and migrations go on as if it were not there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kvm_bindings::kvm_sregs;
use nix::time::{ClockId, clock_gettime};
use vm_memory::{GuestMemory, GuestMemoryRegion};
use vpmc::CounterPlan;
use vpmc_kvm::{AddressSpace, TopTable, VmCounters, Watch};

use super::accounting::Accounting;
use super::guest_view::GuestView;
use super::kvm_statistics::KvmStatistics;
use super::sampler::{Knowledge, Queue, Sampler};
use crate::base::json_lines::write_line;
use crate::base::{ExitHandle, lock};
use crate::hv::memory::GuestRam;
use crate::machine::{MachineHandle, Restarts, VcpuContext, VcpuHandles};
use crate::profiler::linux::Memory;
use crate::profiler::linux::files::Files;
use crate::profiler::protocol::{
    About, Answer, EventCode, LONGEST_LINE, LONGEST_PEEK, MOST_PAGES_AT_ONCE, Method, Query,
    Returns, Sampling, Shares, Totals, VcpuTotals,
};
use crate::profiler::sample::Inode;

/// What all who watch a VM share.
pub struct Agent {
    pub about: About,
    vcpus: VcpuHandles,
    counters: VmCounters,
    ram: GuestRam,
    exit: ExitHandle,
    restarts: Restarts,
    is_sampled: AtomicBool,
    is_taxed: AtomicBool,
}

impl Agent {
    pub fn new(
        machine: &MachineHandle,
        name: &str,
        counters: Option<&CounterPlan>,
        shares: Option<Shares>,
    ) -> Self {
        let ram = machine.ram().clone();
        let memory = ram.iter().map(|region| {
            let start = region.as_ptr().addr() as u64;
            start..start + region.len()
        });
        Self {
            about: About {
                name: name.to_owned(),
                counters: counters.cloned(),
                memory: memory.collect(),
                sees_processes: true,
                shares,
            },
            vcpus: machine.vcpus(),
            counters: machine.counters().clone(),
            exit: machine.exit_handle().clone(),
            restarts: machine.restarts(),
            ram,
            is_sampled: AtomicBool::new(false),
            is_taxed: AtomicBool::new(false),
        }
    }

    /// Returns when the command has gone, or the VM is over.
    pub fn serve(&self, mut connection: &UnixStream, state: &dyn Fn() -> String) {
        let mut session = Session {
            agent: self,
            state,
            began: Instant::now(),
            restarts: self.restarts.so_far(),
            statistics: None,
            watch: None,
            kernel_space: None,
            known: Knowledge::default(),
            queue: Queue::default(),
            is_sampling: false,
            is_accounting: false,
        };
        let (mut reader, mut bytes) = (BufReader::new(connection), Vec::new());
        loop {
            let mut line = String::new();
            bytes.clear();
            let Ok(1..) = (&mut reader).take(LONGEST_LINE).read_line(&mut line) else {
                break;
            };
            let query = serde_json::from_str(&line)
                .context("the VM cannot read the query; use the release of pmcvm that started it");
            let answer = match query.and_then(|query| session.answer(query, &mut bytes)) {
                Ok(answer) => answer,
                Err(_) if self.exit.is_over() => break,
                Err(error) => Answer::Failed(format!("{error:#}")),
            };
            if write_line(connection, &answer).is_err() || connection.write_all(&bytes).is_err() {
                break;
            }
        }
        drop(session);
        let _ = connection.shutdown(Shutdown::Both);
    }
}

struct Session<'a> {
    agent: &'a Agent,
    state: &'a dyn Fn() -> String,
    began: Instant,
    /// Those before it began.
    restarts: u64,
    /// For each vCPU.
    statistics: Option<Arc<[KvmStatistics]>>,
    watch: Option<Watch>,
    /// With the registers that it was found by.
    kernel_space: Option<(TopTable, kvm_sregs)>,
    known: Knowledge,
    queue: Queue,
    is_sampling: bool,
    is_accounting: bool,
}

impl Session<'_> {
    fn answer(&mut self, query: Query, bytes: &mut Vec<u8>) -> Result<Answer> {
        let Agent { vcpus, ram, .. } = self.agent;
        Ok(match query {
            Query::Totals => Answer::Totals(Totals {
                vcpus: self.vcpu_totals()?,
                time: self.began.elapsed(),
                state: (self.state)(),
                reboots: self.agent.restarts.so_far(),
            }),
            Query::FindKernelSpace => {
                let ram = ram.clone();
                let tables = vcpus.on_each(move |vcpu| {
                    let special = vcpu.fd.get_sregs()?;
                    let space = AddressSpace::of(&ram, &special);
                    Ok(space.and_then(|space| Some((space.top_table()?, special))))
                })?;
                self.kernel_space = tables.into_iter().flatten().next();
                self.known = Knowledge::default();
                Answer::Done
            }
            Query::Peek { address, length } => {
                bytes.resize(length.min(LONGEST_PEEK), 0);
                let mapped = match (self.whole_kernel(), self.kernel_space) {
                    (Some(memory), _) => memory.read_some(address, bytes),
                    (None, Some((table, _))) => table.read_some(ram, address, bytes),
                    (None, None) => 0,
                };
                bytes.truncate(mapped);
                Answer::Bytes(bytes.len())
            }
            Query::ReadFile {
                inode,
                first_page,
                pages,
            } => {
                let pages = pages.min(MOST_PAGES_AT_ONCE).into();
                if self
                    .read_file(inode, first_page..first_page.saturating_add(pages), bytes)
                    .is_none()
                {
                    bytes.clear();
                }
                Answer::Bytes(bytes.len())
            }
            Query::UnwindWith(tables) => self.learn(|known| known.tables = Some(tables))?,
            Query::UseRoot(root) => self.learn(|known| known.root = Some(root))?,
            Query::UseLayout(layout) => self.learn(|known| known.layout = Some(*layout))?,
            Query::StartSampling(wanted) => self.start_sampling(wanted)?,
            Query::TakeSamples => {
                let mut samples = ready_buffer(std::mem::take(bytes));
                std::mem::swap(&mut samples, &mut *lock(&self.queue));
                // They would get the names that their addresses had in the last boot's kernel.
                ensure!(
                    self.restarts == self.agent.restarts.so_far(),
                    "the guest rebooted, so the profile ends there; start another for the new boot"
                );
                *bytes = samples;
                Answer::Bytes(bytes.len())
            }
            Query::StopSampling => {
                ensure!(self.is_sampling, "nothing is being sampled");
                let times = vcpus.on_each(|vcpu| {
                    let times = vcpu.hooks.kick_as().map(Sampler::stop);
                    vcpu.hooks.kick = None;
                    Ok(times)
                })?;
                self.leave_sampling();
                let sum = |which: usize| times.iter().flatten().map(|it| it[which]).sum::<u64>();
                Answer::Sampled {
                    share_missed: sum(1) as f64 / sum(0).max(1) as f64,
                }
            }
            Query::StartAccounting(events) => {
                ensure!(
                    self.agent.about.counters.is_none(),
                    "the guest has counters"
                );
                // As in the freeze modes that count the hypervisor: waiting is not work.
                vcpus.on_each(|vcpu| Ok(vpmc_kvm::disable_halt_polling(vcpu.vm)?))?;
                self.start_accounting(events)?
            }
            Query::StartAccountingBeside(events) => self.start_accounting(events)?,
            Query::ReadAccounts => Answer::Accounts(vcpus.on_each(|vcpu| {
                vcpu.hooks
                    .run_as::<Accounting>()
                    .context("nothing is being counted")?
                    .read()
            })?),
        })
    }

    fn whole_kernel(&self) -> Option<GuestView<'_>> {
        let (ram, (_, special)) = (&self.agent.ram, self.kernel_space.as_ref()?);
        let space = AddressSpace::of(ram, special)?.with_root(self.known.root?);
        Some(GuestView::new(space, ram, None))
    }

    /// Fails if the file is gone, or has changed.
    fn read_file(&self, inode: Inode, pages: Range<u64>, bytes: &mut Vec<u8>) -> Option<()> {
        let files = Files {
            memory: &self.whole_kernel()?,
            layout: self.known.layout.as_ref()?,
        };
        for page in pages.map(|index| files.page(&inode, index)) {
            bytes.push(page.is_some().into());
            bytes.extend(page.unwrap_or_default());
        }
        (files.inode_at(inode.address)? == inode).then_some(())
    }

    fn start_accounting(&mut self, events: [(EventCode, Method); 2]) -> Result<Answer> {
        let Agent {
            vcpus,
            is_taxed,
            about,
            ..
        } = self.agent;
        ensure!(
            !is_taxed.swap(true, Ordering::SeqCst),
            "another `pmcvm tax` is measuring {}; try again when that is over",
            about.name
        );
        self.is_accounting = true;
        let is_pinned = about.counters.is_none();
        vcpus.on_each(move |vcpu| {
            vcpu.hooks.run = Some(Accounting::open(events, is_pinned)?);
            Ok(())
        })?;
        Ok(Answer::Done)
    }

    fn vcpu_totals(&mut self) -> Result<Vec<VcpuTotals>> {
        if self.watch.is_none() {
            self.watch = Some(self.agent.counters.watch()?);
        }
        let vcpus = &self.agent.vcpus;
        let statistics = Arc::clone(match &self.statistics {
            Some(open) => open,
            None => (self.statistics).insert(vcpus.on_each(|it| KvmStatistics::of(it.fd))?.into()),
        });
        vcpus.on_each(move |vcpu: VcpuContext| {
            let exits = vcpu.counters.exits();
            Ok(VcpuTotals {
                cpu_time: clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?.into(),
                kvm: statistics[vcpu.index].read()?,
                returns: Returns {
                    counter_registers: exits.counter_registers,
                    rdpmc_traps: exits.rdpmc_traps,
                    devices: exits.devices,
                    signals: exits.signals,
                },
                overflow_interrupts: vcpu.counters.overflow_interrupts(),
                counters: vcpu.counters.inspect(vcpu.fd),
            })
        })
    }

    fn start_sampling(&mut self, wanted: Sampling) -> Result<Answer> {
        let Agent {
            vcpus,
            is_sampled,
            about,
            ..
        } = self.agent;
        ensure!(wanted.hertz > 0, "the rate is zero");
        ensure!(
            !is_sampled.swap(true, Ordering::SeqCst),
            "{} is being profiled already; try again when that is over",
            about.name
        );
        self.is_sampling = true;
        *lock(&self.queue) = ready_buffer(Vec::new());
        let (began, queue, known) = (Instant::now(), Arc::clone(&self.queue), self.known.clone());
        let sees = vcpus.on_each(move |vcpu| {
            let mut sampler =
                Sampler::start(vcpu.index.try_into()?, wanted, began, Arc::clone(&queue))?;
            sampler.learn(known.clone());
            let sees = (sampler.sees_hypervisor(), sampler.sees_exits());
            vcpu.hooks.kick = Some(Box::new(sampler));
            Ok(sees)
        })?;
        Ok(Answer::Sampling {
            sees_hypervisor: sees.iter().all(|it| it.0),
            sees_exits: sees.iter().all(|it| it.1),
        })
    }

    fn learn(&mut self, change: impl FnOnce(&mut Knowledge)) -> Result<Answer> {
        change(&mut self.known);
        if self.is_sampling {
            let known = self.known.clone();
            self.agent.vcpus.on_each(move |vcpu| {
                if let Some(sampler) = vcpu.hooks.kick_as::<Sampler>() {
                    sampler.learn(known.clone());
                }
                Ok(())
            })?;
        }
        Ok(Answer::Done)
    }

    fn leave_sampling(&mut self) {
        self.is_sampling = false;
        self.agent.is_sampled.store(false, Ordering::SeqCst);
    }
}

/// An empty one whose pages are in memory, so that a vCPU need not fault them in.
fn ready_buffer(mut buffer: Vec<u8>) -> Vec<u8> {
    const USUAL_BYTES: usize = 2 << 20;
    if buffer.capacity() < USUAL_BYTES {
        buffer.resize(USUAL_BYTES, 1);
        buffer.clear();
    }
    buffer
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // A vCPU runs its requests in order, so these come before any of the next command's.
        if self.is_accounting {
            self.agent.vcpus.send(|vcpu| vcpu.hooks.run = None);
            self.agent.is_taxed.store(false, Ordering::SeqCst);
        }
        if self.is_sampling {
            self.agent.vcpus.send(|vcpu| vcpu.hooks.kick = None);
            self.leave_sampling();
        }
    }
}
