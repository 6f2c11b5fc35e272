//! A vCPU's thread: run the guest, handle its exit, and run it again.

use std::sync::{Arc, Once, mpsc};

use anyhow::{Result, bail};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use nix::sys::signal::{Signal, raise};
use vpmc_kvm::{Exit, KICK_SIGNAL, VcpuCounters, VmCounters};

use super::Hooks;
use super::vcpu_threads::{VcpuContext, VcpuRequest};
use crate::base::{ExitHandle, Pinned};
use crate::devices::pc::reset::ResetLine;
use crate::devices::{Bus, power};
use crate::hv::memory::GuestRam;
use crate::hv::rom::Rom;

/// What the vCPUs of one VM share.
pub struct Board {
    pub vm: Arc<VmFd>,
    pub ram: GuestRam,
    pub ports: Bus,
    pub mmio: Bus,
    /// A PC's.
    pub _firmware: Option<Rom>,
    pub reset: Option<ResetLine>,
    pub counters: VmCounters,
    pub host_cpus: Vec<usize>,
    pub exit: ExitHandle,
}

impl Board {
    fn awaits_restart(&self) -> bool {
        self.reset.as_ref().is_some_and(ResetLine::is_pulled) && !self.exit.is_over()
    }
}

struct Vcpu<'a> {
    index: u8,
    fd: VcpuFd,
    counters: VcpuCounters<GuestRam>,
    hooks: Hooks,
    board: &'a Board,
}

/// Runs until the VM is over, on a thread that does nothing else.
pub fn run(
    index: u8,
    fd: VcpuFd,
    board: &Board,
    requests: &mpsc::Receiver<VcpuRequest>,
) -> Result<()> {
    let _pinned = Pinned::to(&board.host_cpus)?;
    let mut vcpu = Vcpu {
        counters: VcpuCounters::new(&board.counters, &fd, index, board.ram.clone())?,
        hooks: Hooks::default(),
        index,
        fd,
        board,
    };
    while !board.exit.is_over() {
        let hook = &mut vcpu.hooks.run;
        let exit = vcpu.counters.run_with(
            &mut vcpu.fd,
            |fd| match hook {
                None => fd.run(),
                Some(hook) => hook.run(fd),
            },
            |exit| handle(exit, board),
        )?;
        match exit {
            Exit::Counters => {}
            Exit::Vmm(handled) => {
                handled?;
                if board.awaits_restart() {
                    // KVM then completes this exit, and runs no further instruction.
                    raise(Signal::try_from(KICK_SIGNAL)?)?;
                }
            }
            Exit::Kicked => {
                if let Some(hook) = &mut vcpu.hooks.kick {
                    hook.after_kick(&vcpu.fd, &board.ram);
                }
                vcpu.serve(requests);
            }
        }
    }
    Ok(())
}

impl Vcpu<'_> {
    /// From the first request that parks it until the one to resume, nothing is counted.
    fn serve(&mut self, requests: &mpsc::Receiver<VcpuRequest>) {
        let mut is_parked = false;
        loop {
            let request = match is_parked || self.board.awaits_restart() {
                true => Some(requests.recv().unwrap_or(VcpuRequest::Resume)),
                false => requests.try_recv().ok(),
            };
            match request {
                None => return,
                Some(VcpuRequest::Call(task)) => task(self.context()),
                Some(VcpuRequest::ParkAndCall(task)) => {
                    if !std::mem::replace(&mut is_parked, true) {
                        self.counters.pause();
                        if let Err(error) = self.counters.collect_overflows(&self.fd) {
                            self.board.exit.finish(Err(error.into()));
                        }
                    }
                    task(self.context());
                }
                Some(VcpuRequest::Resume) if std::mem::take(&mut is_parked) => {
                    if let Some(hook) = &mut self.hooks.kick {
                        hook.after_pause();
                    }
                    self.counters.resume();
                }
                Some(VcpuRequest::Resume) => {}
            }
        }
    }

    fn context(&mut self) -> VcpuContext<'_> {
        VcpuContext {
            index: self.index.into(),
            vm: &self.board.vm,
            fd: &self.fd,
            counters: &mut self.counters,
            hooks: &mut self.hooks,
        }
    }
}

fn handle(exit: VcpuExit, board: &Board) -> Result<()> {
    match exit {
        VcpuExit::IoIn(port, data) => board.ports.read(port.into(), data),
        VcpuExit::IoOut(port, data) => board.ports.write(port.into(), data),
        VcpuExit::MmioRead(address, data) => board.mmio.read(address, data),
        VcpuExit::MmioWrite(address, data) => board.mmio.write(address, data),
        VcpuExit::Shutdown => match &board.reset {
            Some(line) => {
                static REPORT: Once = Once::new();
                REPORT.call_once(|| log::warn!("the guest had a triple fault, so it restarts"));
                line.pull();
            }
            None => board.exit.finish(Ok(power::after_triple_fault(&board.ram))),
        },
        VcpuExit::InternalError => bail!(
            "the guest did something that KVM cannot emulate, such as running outside its memory; \
             check that the kernel is meant for an x86-64 PC"
        ),
        VcpuExit::FailEntry(reason, _) => {
            bail!("the processor refused to enter the guest, with reason {reason:#x}")
        }
        other => bail!("KVM stopped the guest unexpectedly: {other:?}"),
    }
    Ok(())
}
