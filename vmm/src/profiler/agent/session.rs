//! Answers one watching command, on its connection's thread.
//!
//! It never holds the VM, so pauses, snapshots and migrations go on as if it were not there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};
use vm_memory::{GuestMemory, GuestMemoryRegion};
use vpmc::CounterPlan;
use vpmc_kvm::{AddressSpace, TopTable, VmCounters, Watch};

use super::accounting::Accounting;
use super::kvm_statistics::KvmStatistics;
use super::sampler::{Queue, Sampler};
use crate::base::json_lines::write_line;
use crate::base::{ExitHandle, lock};
use crate::hv::memory::GuestRam;
use crate::machine::{MachineHandle, Restarts, VcpuContext, VcpuHandles};
use crate::profiler::linux::orc::Tables;
use crate::profiler::protocol::{
    About, Answer, LONGEST_LINE, LONGEST_PEEK, Query, Returns, Sampling, Totals, VcpuTotals,
};

/// What all who watch a VM share.
pub struct Agent {
    pub about: About,
    vcpus: VcpuHandles,
    counters: VmCounters,
    ram: GuestRam,
    exit: ExitHandle,
    restarts: Restarts,
    is_sampled: AtomicBool,
}

impl Agent {
    pub fn new(machine: &MachineHandle, name: &str, counters: Option<&CounterPlan>) -> Self {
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
            },
            vcpus: machine.vcpus(),
            counters: machine.counters().clone(),
            exit: machine.exit_handle().clone(),
            restarts: machine.restarts(),
            ram,
            is_sampled: AtomicBool::new(false),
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
            tables: None,
            queue: Queue::default(),
            is_sampling: false,
            is_accounting: false,
        };
        let mut reader = BufReader::new(connection);
        loop {
            let (mut line, mut bytes) = (String::new(), Vec::new());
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
    kernel_space: Option<TopTable>,
    tables: Option<Tables>,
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
            }),
            Query::FindKernelSpace => {
                let ram = ram.clone();
                let tables = vcpus.on_each(move |vcpu| {
                    let space = AddressSpace::of(&ram, &vcpu.fd.get_sregs()?);
                    Ok(space.and_then(|space| space.top_table()))
                })?;
                self.kernel_space = tables.into_iter().flatten().next();
                Answer::Done
            }
            Query::Peek { address, length } => {
                if let Some(table) = self.kernel_space {
                    bytes.resize(length.min(LONGEST_PEEK), 0);
                    let mapped = table.read_some(ram, address, bytes);
                    bytes.truncate(mapped);
                }
                Answer::Bytes(bytes.len())
            }
            Query::UnwindWith(tables) => {
                self.tables = Some(tables);
                self.pass_tables_on()?;
                Answer::Done
            }
            Query::StartSampling(wanted) => self.start_sampling(wanted)?,
            Query::TakeSamples => {
                let samples = std::mem::take(&mut *lock(&self.queue));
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
                self.is_accounting = true;
                vcpus.on_each(move |vcpu| {
                    // As in the freeze modes that count the hypervisor: waiting is not work.
                    vpmc_kvm::disable_halt_polling(vcpu.vm)?;
                    vcpu.hooks.run = Some(Accounting::open(events)?);
                    Ok(())
                })?;
                Answer::Done
            }
            Query::ReadAccounts => Answer::Accounts(vcpus.on_each(|vcpu| {
                vcpu.hooks
                    .run_as::<Accounting>()
                    .context("nothing is being counted")?
                    .read()
            })?),
        })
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
        let (began, queue, tables) = (Instant::now(), Arc::clone(&self.queue), self.tables.clone());
        let sees = vcpus.on_each(move |vcpu| {
            let mut sampler =
                Sampler::start(vcpu.index.try_into()?, wanted, began, Arc::clone(&queue))?;
            if let Some(tables) = &tables {
                sampler.unwind_with(tables.clone());
            }
            let sees_hypervisor = sampler.sees_hypervisor();
            vcpu.hooks.kick = Some(Box::new(sampler));
            Ok(sees_hypervisor)
        })?;
        Ok(Answer::Sampling {
            sees_hypervisor: !sees.contains(&false),
        })
    }

    fn pass_tables_on(&self) -> Result<()> {
        if let Some(tables) = self.tables.clone().filter(|_| self.is_sampling) {
            self.agent.vcpus.on_each(move |vcpu| {
                if let Some(sampler) = vcpu.hooks.kick_as::<Sampler>() {
                    sampler.unwind_with(tables.clone());
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn leave_sampling(&mut self) {
        self.is_sampling = false;
        self.agent.is_sampled.store(false, Ordering::SeqCst);
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // A vCPU runs its requests in order, so these come before any of the next command's.
        if self.is_accounting {
            self.agent.vcpus.send(|vcpu| vcpu.hooks.run = None);
        }
        if self.is_sampling {
            self.agent.vcpus.send(|vcpu| vcpu.hooks.kick = None);
            self.leave_sampling();
        }
    }
}
