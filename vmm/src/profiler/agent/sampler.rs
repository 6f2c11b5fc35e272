//! Takes one vCPU's samples, on its own thread, when a signal has brought it out of the guest.
//!
//! A perf event on the thread gives the signal, and says whether the guest or the hypervisor was
//! running. Even the clock is such an event: it stands while the thread sleeps, so a halted vCPU
//! is left alone. A plain timer serves to see idle time, and where perf is forbidden.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use kvm_bindings::{KVM_MP_STATE_RUNNABLE, kvm_regs, kvm_sregs};
use kvm_ioctls::VcpuFd;
use vpmc_kvm::{AddressSpace, KICK_SIGNAL, KickTimer};

use super::guest_view::GuestView;
use super::ticker::Ticker;
use crate::base::lock;
use crate::hv::memory::GuestRam;
use crate::machine::KickHook;
use crate::profiler::linux::capture::Capturer;
use crate::profiler::linux::layout::Layout;
use crate::profiler::linux::orc::{Tables, Unwinder};
use crate::profiler::perf::{self, ExitLog, Overflow, SamplingEvent};
use crate::profiler::protocol::{LARGEST_STACK, MOST_QUEUED_BYTES, Sampling};
use crate::profiler::sample::{Context, CpuMode, Sample};

/// What the command has found out about the guest's kernel.
#[derive(Clone, Default)]
pub struct Knowledge {
    pub tables: Option<Tables>,
    pub root: Option<u64>,
    pub layout: Option<Layout>,
}

/// Encoded samples of all vCPUs. Nobody waits for anything while holding it.
pub type Queue = Arc<Mutex<Vec<u8>>>;

pub struct Sampler {
    vcpu: u8,
    wanted: Sampling,
    event: Option<SamplingEvent>,
    _reminder: Option<KickTimer>,
    ticker: Option<Ticker>,
    exits: Option<ExitLog>,
    root: Option<u64>,
    in_long_mode: Option<kvm_sregs>,
    unwinder: Option<Unwinder>,
    capturer: Option<Capturer>,
    began: Instant,
    queue: Queue,
    /// The count and weight of samples that found the queue full.
    lost: (u32, u64),
    last_weight: u64,
    overflows: Vec<Overflow>,
    stack: Vec<u64>,
}

impl Sampler {
    pub fn start(vcpu: u8, wanted: Sampling, began: Instant, queue: Queue) -> Result<Self> {
        let event = match SamplingEvent::new(
            wanted.event.unwrap_or(perf::CLOCK),
            wanted.hertz,
            wanted.host_stacks,
            KICK_SIGNAL,
        ) {
            Ok(event) => Some(event),
            Err(_) if wanted.event.is_none() => None,
            Err(error) => {
                let remedy = match error.kind() {
                    ErrorKind::PermissionDenied => "`pmcvm host` says what is missing",
                    _ => "try the event with `perf record` there",
                };
                anyhow::bail!("the host refuses to sample this event: {error}; {remedy}");
            }
        };
        let needs_ticker = wanted.idle || event.is_none();
        let remind = KickTimer::while_running;
        Ok(Self {
            _reminder: (event
                .as_ref()
                .and_then(SamplingEvent::longest_wait)
                .map(remind))
            .transpose()?,
            ticker: needs_ticker
                .then(|| Ticker::new(wanted.hertz))
                .transpose()?,
            exits: (wanted.exits.filter(|_| event.is_some())).and_then(|it| ExitLog::new(it).ok()),
            vcpu,
            wanted,
            event,
            root: None,
            in_long_mode: None,
            unwinder: None,
            capturer: None,
            began,
            queue,
            lost: (0, 0),
            last_weight: 1,
            overflows: Vec::new(),
            stack: Vec::new(),
        })
    }

    pub fn sees_hypervisor(&self) -> bool {
        self.event.is_some()
    }

    pub fn sees_exits(&self) -> bool {
        self.exits.is_some()
    }

    pub fn learn(&mut self, known: Knowledge) {
        self.root = known.root;
        self.unwinder = known.tables.map(Unwinder::new);
        if self.capturer.is_none() {
            let stack_bytes = self.wanted.stack_bytes.min(LARGEST_STACK);
            self.capturer = (known.layout).map(|it| Capturer::new(it, self.vcpu, stack_bytes));
        }
    }

    /// Returns the thread's running time, and how much of it went unsampled for want of a counter.
    pub fn stop(&mut self) -> [u64; 2] {
        let queue = Arc::clone(&self.queue);
        self.own_up_to_losses(&mut lock(&queue));
        self.event.as_ref().map_or([0; 2], SamplingEvent::times)
    }

    /// Fills `overflows`, and returns the number of ticks.
    fn due(&mut self) -> u32 {
        self.overflows.clear();
        if let Some(event) = &mut self.event {
            event.drain(&mut self.overflows);
        }
        self.ticker.as_mut().map_or(0, Ticker::due)
    }

    /// Takes any samples that are due. The signal may have been for something else.
    fn look(&mut self, vcpu: &VcpuFd, ram: &GuestRam) {
        let ticks = self.due();
        if ticks == 0 && self.overflows.is_empty() {
            return;
        }
        let is_halted =
            || (vcpu.get_mp_state()).is_ok_and(|it| it.mp_state != KVM_MP_STATE_RUNNABLE);
        if self.ticker.is_some() && is_halted() {
            // What little the thread has done meanwhile was to be woken by the ticker.
            if self.wanted.idle && ticks > 0 {
                match self.has_room() {
                    true => self.record(CpuMode::Idle, ticks, ticks.into(), None),
                    false => self.lose(ticks, ticks.into()),
                }
            }
            return;
        }
        match &mut self.event {
            Some(event) => event.mark(),
            None => self.overflows.push(Overflow::GuestKernel { period: 1 }),
        }
        self.take_samples(vcpu, ram);
        // This work is the longer the deeper a stack is. It must not add to the next sample's weight,
        // or bring on one sample after another while the guest never runs.
        if self
            .event
            .as_mut()
            .is_none_or(SamplingEvent::leave_out_since_mark)
        {
            self.due();
        }
    }

    fn take_samples(&mut self, vcpu: &VcpuFd, ram: &GuestRam) {
        // The guest has not moved since, so one look at it serves for all.
        let (mut overflows, mut seen) = (std::mem::take(&mut self.overflows), None);
        for overflow in overflows.drain(..) {
            use CpuMode::*;
            let (period, for_kernel, for_user, host) = match overflow {
                Overflow::GuestUser { period } => (period, GuestUser, GuestUser, None),
                Overflow::GuestKernel { period } => (period, GuestKernel, GuestUser, None),
                Overflow::Host {
                    period,
                    time,
                    mut work,
                } => {
                    work.exit = self.exits.as_ref().and_then(|log| log.at(time));
                    (period, HypervisorForKernel, HypervisorForUser, Some(work))
                }
                Overflow::Lost { count } => {
                    self.lose(
                        count.try_into().unwrap_or(u32::MAX),
                        count.saturating_mul(self.last_weight),
                    );
                    continue;
                }
            };
            self.last_weight = self.wanted.event.map_or(1, |_| period);
            // This comes first, since what has been captured must be sent.
            let found = match self.has_room() {
                true => seen.get_or_insert_with(|| self.inspect(vcpu, ram)).as_mut(),
                false => None,
            };
            let Some((is_in_kernel, context)) = found else {
                self.lose(1, self.last_weight);
                continue;
            };
            context.host = host;
            let mode = if *is_in_kernel { for_kernel } else { for_user };
            self.record(mode, 1, self.last_weight, Some(context));
        }
        self.overflows = overflows;
    }

    /// Returns whether the guest is in its kernel, and if so fills `stack`.
    fn inspect(&mut self, vcpu: &VcpuFd, ram: &GuestRam) -> Option<(bool, Context)> {
        let (general, mut context) = (vcpu.get_regs().ok()?, Context::default());
        let special = self.special_registers(vcpu, &general)?;
        let is_in_kernel = special.ss.dpl == 0;
        self.stack.clear();
        self.stack.extend(is_in_kernel.then_some(general.rip));
        if let Some(space) = AddressSpace::of(ram, &special) {
            // Under page-table isolation, the vCPU's own root may map little of the kernel.
            let space = space.with_root(self.root.unwrap_or(special.cr3));
            let memory = GuestView::new(
                space,
                ram,
                self.capturer.as_ref().and_then(Capturer::direct_map),
            );
            if let Some(unwinder) = self.unwinder.as_mut().filter(|_| is_in_kernel) {
                unwinder.callers(&memory, &general, &mut self.stack);
            }
            let capture = |it: &mut Capturer| it.capture(&memory, &general, &special);
            if let Some((task, program)) = self.capturer.as_mut().and_then(capture) {
                (context.task, context.program) = (Some(task), program);
            }
        }
        Some((is_in_kernel, context))
    }

    /// Asking KVM would be a tenth of a sample's cost. In Linux, mostly just the ring has changed.
    fn special_registers(&mut self, vcpu: &VcpuFd, general: &kvm_regs) -> Option<kvm_sregs> {
        let ring = self.capturer.as_ref().and_then(|it| it.plain_ring(general));
        if let Some((mut special, ring)) = self.in_long_mode.zip(ring) {
            special.ss.dpl = ring;
            return Some(special);
        }
        let special = vcpu.get_sregs().ok()?;
        self.in_long_mode = Some(special).filter(|it| it.cs.l != 0);
        Some(special)
    }

    fn has_room(&self) -> bool {
        lock(&self.queue).len() < MOST_QUEUED_BYTES
    }

    fn record(&mut self, mode: CpuMode, count: u32, weight: u64, context: Option<&Context>) {
        let queue = Arc::clone(&self.queue);
        let mut queue = lock(&queue);
        self.own_up_to_losses(&mut queue);
        let has_stack = matches!(mode, CpuMode::GuestKernel | CpuMode::HypervisorForKernel);
        let stack = if has_stack { &self.stack[..] } else { &[] };
        // The first release's commands ask for no stack, and cannot read a context.
        let context = context.filter(|_| self.wanted.stack_bytes > 0);
        self.sample(mode, count, weight)
            .encode(stack, context, &mut queue);
    }

    fn lose(&mut self, count: u32, weight: u64) {
        self.lost = (
            self.lost.0.saturating_add(count),
            self.lost.1.saturating_add(weight),
        );
    }

    fn own_up_to_losses(&mut self, queue: &mut Vec<u8>) {
        if let (count @ 1.., weight) = std::mem::take(&mut self.lost) {
            self.sample(CpuMode::Lost, count, weight)
                .encode(&[], None, queue);
        }
    }

    fn sample(&self, mode: CpuMode, count: u32, weight: u64) -> Sample {
        Sample {
            vcpu: self.vcpu,
            mode,
            count,
            nanoseconds: self
                .began
                .elapsed()
                .as_nanos()
                .try_into()
                .unwrap_or(u64::MAX),
            weight,
        }
    }
}

impl KickHook for Sampler {
    fn after_kick(&mut self, vcpu: &VcpuFd, ram: &GuestRam) {
        self.look(vcpu, ram);
    }

    /// A pause is neither work nor idleness.
    fn after_pause(&mut self) {
        self.due();
    }
}
