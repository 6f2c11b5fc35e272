//! What a VM did between two moments: exits, counters and paging.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use vpmc::CounterUse;

use super::guest::{self, Search};
use super::host_events::{HostCount, HostCounting, HostEvent};
use super::linux::btf::Btf;
use super::linux::vmstat::{self, GuestPaging, VmStat};
use super::process::{self, Footprint};
use super::protocol::{Answer, Query, Totals, VcpuTotals};
use super::target::Target;
use crate::base::json_lines::misunderstanding;

/// A guest may still be booting, or may never run Linux.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

/// Passes each interval's activity to `report`, with the seconds from the start to its end, until
/// that returns false or the watching is over.
pub fn at_intervals(
    vm: &Target,
    interval: Duration,
    events: &[HostEvent],
    mut report: impl FnMut(f64, Activity) -> Result<bool>,
) -> Result<()> {
    let mut inside = Inside::default();
    inside.paging(vm, totals(vm)?.reboots)?;
    let mut host = HostCounting::start(events, vm.pid)?;
    host.take();
    let (mut earlier, mut next, mut time) = (Reading::of(vm)?, Instant::now(), 0.0);
    vm.begin();
    loop {
        // After a stall there is one long interval, and no burst of short ones.
        next += interval;
        if next < Instant::now() {
            next = Instant::now() + interval;
        }
        let goes_on = vm.wait_until(Some(next))?;
        // In this order the two are closest, since a reading ends with milliseconds in `/proc`.
        let (host_events, now) = (host.take(), Reading::of(vm)?);
        let activity = Activity {
            host_events,
            guest_paging: inside.paging(vm, now.totals.reboots)?,
            ..now.since(&earlier)
        };
        (earlier, time) = (now, time + activity.seconds);
        if !(report(time, activity)? && goes_on) {
            return Ok(());
        }
    }
}

/// Follows the guest's own figures, from whichever boot it is in.
#[derive(Default)]
struct Inside {
    reboots: u64,
    search: Search,
    searched: Option<Instant>,
    /// Once its kernel has been found.
    counters: Option<Result<VmStat>>,
    last: Option<vmstat::Totals>,
}

impl Inside {
    /// Since the last call.
    fn paging(&mut self, vm: &Target, reboots: u64) -> Result<Option<GuestPaging>> {
        if reboots != self.reboots {
            *self = Self {
                reboots,
                ..Self::default()
            };
        }
        let is_due = self.counters.is_none()
            && self
                .searched
                .is_none_or(|it| it.elapsed() >= SEARCH_INTERVAL);
        self.searched = is_due.then(Instant::now).or(self.searched);
        if is_due && let Some(kernel) = self.search.kernel(vm, None)? {
            let find = |btf: &Btf| {
                VmStat::of(&kernel, btf).context("its kernel lacks CONFIG_VM_EVENT_COUNTERS")
            };
            if let Err(cause) = self.counters.insert(guest::with_btf(vm, &kernel, find)?) {
                log::warn!("the guest's own paging cannot be shown: {cause}");
            }
        }
        let now = self.counters.iter().flatten().find_map(|it| it.read(vm));
        let before = std::mem::replace(&mut self.last, now);
        Ok(now.zip(before).and_then(|(now, before)| now.since(before)))
    }
}

pub fn totals(vm: &Target) -> Result<Totals> {
    match vm.ask(&Query::Totals)? {
        Answer::Totals(totals) => Ok(totals),
        _ => Err(misunderstanding()),
    }
}

/// Everything at one moment.
pub struct Reading {
    totals: Totals,
    faults: Option<[u64; 2]>,
    footprint: Option<Footprint>,
}

impl Reading {
    pub fn of(vm: &Target) -> Result<Self> {
        Ok(Self {
            totals: totals(vm)?,
            faults: process::faults(vm.pid),
            footprint: process::footprint(vm.pid, &vm.about.memory),
        })
    }

    pub fn since(&self, earlier: &Self) -> Activity {
        let seconds = (self.totals.time.saturating_sub(earlier.totals.time))
            .as_secs_f64()
            .max(1e-9);
        let pairs = self.totals.vcpus.iter().zip(&earlier.totals.vcpus);
        let vcpus: Vec<_> = (pairs.enumerate())
            .map(|(vcpu, (now, then))| Vcpu::between(vcpu, now, then, seconds))
            .collect();
        let faults = |kind: usize| Some(self.faults?[kind].saturating_sub(earlier.faults?[kind]));
        let growth = || {
            self.footprint?
                .resident
                .cast_signed()
                .checked_sub_unsigned(earlier.footprint?.resident)
        };
        Activity {
            seconds,
            state: self.totals.state.clone(),
            paging: Paging {
                second_level_faults: vcpus.iter().map(|it| it.exits.second_level_faults).sum(),
                minor_faults: faults(0),
                major_faults: faults(1),
                resident_bytes: self.footprint.map(|it| it.resident),
                resident_change_bytes: growth(),
                swapped_bytes: self.footprint.map(|it| it.swapped),
            },
            vcpus,
            guest_paging: None,
            host_events: Vec::new(),
        }
    }
}

#[derive(Serialize)]
pub struct Activity {
    pub seconds: f64,
    pub state: String,
    pub vcpus: Vec<Vcpu>,
    pub paging: Paging,
    pub guest_paging: Option<GuestPaging>,
    pub host_events: Vec<HostCount>,
}

/// A figure is absent if the VM's process is hidden from ours.
#[derive(Clone, Copy, Serialize)]
pub struct Paging {
    pub second_level_faults: u64,
    pub minor_faults: Option<u64>,
    pub major_faults: Option<u64>,
    pub resident_bytes: Option<u64>,
    pub resident_change_bytes: Option<i64>,
    pub swapped_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct Vcpu {
    pub vcpu: usize,
    /// The part of the time for which its thread ran.
    pub busy: f64,
    pub exits: Exits,
    pub returns: Returns,
    pub overflow_interrupts: u64,
    pub lost_counts: u64,
    pub counters: Vec<Counter>,
    /// If not zero, `counters` may lack events, or have too few of them.
    pub forgotten_settings: u64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Exits {
    pub total: u64,
    pub second_level_faults: u64,
    pub port_io: u64,
    pub mmio: u64,
    pub halts: u64,
    pub host_interrupts: u64,
    pub counter_registers: u64,
    /// KVM keeps no count of CPUID, of other MSRs, or of the MMIO that it handles itself.
    pub other: u64,
}

impl Exits {
    pub fn of_all(vcpus: &[Vcpu]) -> Self {
        let sum = |kind: fn(&Self) -> u64| vcpus.iter().map(|vcpu| kind(&vcpu.exits)).sum();
        Self {
            total: sum(|it| it.total),
            second_level_faults: sum(|it| it.second_level_faults),
            port_io: sum(|it| it.port_io),
            mmio: sum(|it| it.mmio),
            halts: sum(|it| it.halts),
            host_interrupts: sum(|it| it.host_interrupts),
            counter_registers: sum(|it| it.counter_registers),
            other: sum(|it| it.other),
        }
    }
}

#[derive(Serialize)]
pub struct Returns {
    pub total: u64,
    #[serde(flatten)]
    pub by_cause: super::protocol::Returns,
}

/// One setting of one virtual counter.
#[derive(Serialize)]
pub struct Counter {
    pub counter: String,
    pub event: String,
    pub state: &'static str,
    pub count: u64,
    pub per_second: f64,
}

impl Vcpu {
    fn between(vcpu: usize, now: &VcpuTotals, then: &VcpuTotals, seconds: f64) -> Self {
        let rise = |of: &dyn Fn(&VcpuTotals) -> u64| of(now).saturating_sub(of(then));
        let kvm = |name: &str| rise(&|it| it.kvm.get(name).copied().unwrap_or(0));
        let by_cause = super::protocol::Returns {
            counter_registers: rise(&|it| it.returns.counter_registers),
            rdpmc_traps: rise(&|it| it.returns.rdpmc_traps),
            devices: rise(&|it| it.returns.devices),
            signals: rise(&|it| it.returns.signals),
        };
        // Before Linux 5.19, KVM counts only the faults that it has resolved.
        let faults = match now.kvm.contains_key("pf_taken") {
            true => kvm("pf_taken"),
            false => kvm("pf_fixed"),
        };
        let [mmio, halts, host_interrupts] = ["mmio_exits", "halt_exits", "irq_exits"].map(kvm);
        // The trap that catches RDPMC writes to a port.
        let port_io = kvm("io_exits").saturating_sub(by_cause.rdpmc_traps);
        let counter_registers = by_cause.counter_registers + by_cause.rdpmc_traps;
        let named = faults + port_io + mmio + halts + host_interrupts + counter_registers;
        let settings = |it: &'_ VcpuTotals| it.counters.clone().map_or(Vec::new(), |it| it.uses);
        let earlier = settings(then);
        Self {
            vcpu,
            busy: (now.cpu_time.saturating_sub(then.cpu_time).as_secs_f64() / seconds).min(1.0),
            exits: Exits {
                total: kvm("exits"),
                second_level_faults: faults,
                port_io,
                mmio,
                halts,
                host_interrupts,
                counter_registers,
                other: kvm("exits").saturating_sub(named),
            },
            returns: Returns {
                total: by_cause.counter_registers
                    + by_cause.rdpmc_traps
                    + by_cause.devices
                    + by_cause.signals,
                by_cause,
            },
            overflow_interrupts: rise(&|it| it.overflow_interrupts),
            lost_counts: rise(&|it| it.counters.as_ref().map_or(0, |it| it.losses)),
            forgotten_settings: rise(&|it| it.counters.as_ref().map_or(0, |it| it.forgotten)),
            counters: (settings(now).into_iter())
                .filter_map(|setting| Counter::since(setting, &earlier, seconds))
                .collect(),
        }
    }
}

impl Counter {
    /// Gives `None` for a setting that is a thing of the past.
    fn since(now: CounterUse, earlier: &[CounterUse], seconds: f64) -> Option<Self> {
        let then =
            (earlier.iter()).find(|it| (&it.counter, &it.event) == (&now.counter, &now.event));
        // One that was forgotten meanwhile has started again from zero.
        let count = then
            .and_then(|then| now.total.checked_sub(then.total))
            .unwrap_or(now.total);
        let state = match (now.is_on, now.is_counting) {
            (true, true) => "on",
            (true, false) => "refused",
            (false, _) if count > 0 => "off",
            (false, _) => return None,
        };
        Some(Self {
            counter: now.counter,
            event: now.event,
            state,
            count,
            per_second: count as f64 / seconds,
        })
    }
}
