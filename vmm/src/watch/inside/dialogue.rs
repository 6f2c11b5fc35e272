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
use kvm_bindings::KVM_CAP_HALT_POLL;
use vm_memory::{GuestMemory, GuestMemoryRegion};

use super::ledger::Ledger;
use super::sampler::{Queue, Sampler};
use crate::control::{State, write_line};
use crate::devices::lock;
use crate::kvm;
use crate::machine::{Ending, Errands};
use crate::memory::GuestRam;
use crate::moves::Vm;
use crate::paging::{AddressSpace, TopTable};
use crate::watch::linux::orc::Tables;
use crate::watch::protocol::{About, Answer, LONGEST_LINE, LONGEST_PEEK, Query, Sampling, Totals};

/// What all who watch a VM share.
pub struct Lookout {
    pub about: About,
    errands: Errands,
    ram: GuestRam,
    ending: Ending,
    is_sampled: AtomicBool,
}

impl Lookout {
    pub fn new(vm: &Vm) -> Self {
        let ram = vm.remote.ram().clone();
        let memory = ram.iter().map(|region| {
            let start = region.as_ptr().addr() as u64;
            start..start + region.len()
        });
        Self {
            about: About {
                name: vm.manifest.name.clone(),
                counters: vm.manifest.plan.counters.clone(),
                memory: memory.collect(),
            },
            errands: vm.remote.errands(),
            ending: vm.remote.ending().clone(),
            ram,
            is_sampled: AtomicBool::new(false),
        }
    }

    /// Returns when the command has gone, or the VM is over.
    pub fn serve(&self, mut connection: &UnixStream, state: &dyn Fn() -> State) {
        let mut dialogue = Dialogue {
            lookout: self,
            state,
            began: Instant::now(),
            kernel_space: None,
            tables: None,
            queue: Queue::default(),
            is_sampling: false,
            has_ledger: false,
        };
        let mut reader = BufReader::new(connection);
        loop {
            let (mut line, mut bytes) = (String::new(), Vec::new());
            let Ok(1..) = (&mut reader).take(LONGEST_LINE).read_line(&mut line) else {
                break;
            };
            let query = serde_json::from_str(&line)
                .context("the VM cannot read the query; use the release of pmcvm that started it");
            let answer = match query.and_then(|query| dialogue.answer(query, &mut bytes)) {
                Ok(answer) => answer,
                Err(_) if self.ending.is_over() => break,
                Err(error) => Answer::Failed(format!("{error:#}")),
            };
            if write_line(connection, &answer).is_err() || connection.write_all(&bytes).is_err() {
                break;
            }
        }
        drop(dialogue);
        let _ = connection.shutdown(Shutdown::Both);
    }
}

struct Dialogue<'a> {
    lookout: &'a Lookout,
    state: &'a dyn Fn() -> State,
    began: Instant,
    kernel_space: Option<TopTable>,
    tables: Option<Tables>,
    queue: Queue,
    is_sampling: bool,
    has_ledger: bool,
}

impl Dialogue<'_> {
    fn answer(&mut self, query: Query, bytes: &mut Vec<u8>) -> Result<Answer> {
        let Lookout { errands, ram, .. } = self.lookout;
        Ok(match query {
            Query::Totals => Answer::Totals(Totals {
                vcpus: errands.on_each(|vcpu| vcpu.post.totals(vcpu.fd, vcpu.counters))?,
                time: self.began.elapsed(),
                state: (self.state)(),
            }),
            Query::FindKernelSpace => {
                let ram = ram.clone();
                let tables = errands.on_each(move |vcpu| {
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
                *bytes = std::mem::take(&mut lock(&self.queue));
                Answer::Bytes(bytes.len())
            }
            Query::StopSampling => {
                ensure!(self.is_sampling, "nothing is being sampled");
                let times =
                    errands.on_each(|vcpu| Ok(vcpu.post.sampler.take().map(|it| it.stop())))?;
                self.leave_sampling();
                let sum = |which: usize| times.iter().flatten().map(|it| it[which]).sum::<u64>();
                Answer::Sampled {
                    share_missed: sum(1) as f64 / sum(0).max(1) as f64,
                }
            }
            Query::OpenLedger(events) => {
                ensure!(
                    self.lookout.about.counters.is_none(),
                    "the guest has counters"
                );
                self.has_ledger = true;
                errands.on_each(move |vcpu| {
                    // As in the freeze modes that count the hypervisor: waiting is not work.
                    kvm::enable(vcpu.vm, KVM_CAP_HALT_POLL, 0)?;
                    vcpu.post.ledger = Some(Ledger::open(events)?);
                    Ok(())
                })?;
                Answer::Done
            }
            Query::ReadLedger => Answer::Ledger(errands.on_each(|vcpu| {
                vcpu.post
                    .ledger
                    .as_ref()
                    .context("nothing is being counted")?
                    .read()
            })?),
        })
    }

    fn start_sampling(&mut self, wanted: Sampling) -> Result<Answer> {
        let Lookout {
            errands,
            is_sampled,
            about,
            ..
        } = self.lookout;
        ensure!(wanted.hertz > 0, "the rate is zero");
        ensure!(
            !is_sampled.swap(true, Ordering::SeqCst),
            "{} is being profiled already; try again when that is over",
            about.name
        );
        self.is_sampling = true;
        let (began, queue, tables) = (Instant::now(), Arc::clone(&self.queue), self.tables.clone());
        let sees = errands.on_each(move |vcpu| {
            let sampler =
                Sampler::start(vcpu.index.try_into()?, wanted, began, Arc::clone(&queue))?;
            let sampler = vcpu.post.sampler.insert(Box::new(sampler));
            if let Some(tables) = &tables {
                sampler.unwind_with(tables.clone());
            }
            Ok(sampler.sees_hypervisor())
        })?;
        Ok(Answer::Sampling {
            sees_hypervisor: !sees.contains(&false),
        })
    }

    fn pass_tables_on(&self) -> Result<()> {
        if let Some(tables) = self.tables.clone().filter(|_| self.is_sampling) {
            self.lookout.errands.on_each(move |vcpu| {
                if let Some(sampler) = &mut vcpu.post.sampler {
                    sampler.unwind_with(tables.clone());
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn leave_sampling(&mut self) {
        self.is_sampling = false;
        self.lookout.is_sampled.store(false, Ordering::SeqCst);
    }
}

impl Drop for Dialogue<'_> {
    fn drop(&mut self) {
        // A vCPU runs its errands in order, so these come before any of the next command's.
        if self.has_ledger {
            self.lookout.errands.send(|vcpu| vcpu.post.ledger = None);
        }
        if self.is_sampling {
            self.lookout.errands.send(|vcpu| vcpu.post.sampler = None);
            self.leave_sampling();
        }
    }
}
