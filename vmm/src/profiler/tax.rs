//! Where the instructions and cycles of a command, or of a running VM, went.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::activity::{self, Exits, Paging, Reading};
use super::agent::LOST;
use super::perf::{Counter, Scope};
use super::process;
use super::protocol::{Answer, EventCode, Method, Query, Split};
use super::target::Target;
use crate::base::json_lines::misunderstanding;

#[derive(Clone, Copy, Serialize)]
pub struct Both<T> {
    pub instructions: T,
    pub cycles: T,
}

impl<T> Both<T> {
    fn from_fn(of: impl Fn(usize) -> T) -> Self {
        Self {
            instructions: of(0),
            cycles: of(1),
        }
    }
}

#[derive(Serialize)]
pub struct Tax {
    pub seconds: f64,
    /// These two are absent for an event that had only two counters.
    pub guest_user: Both<Option<u64>>,
    pub guest_kernel: Both<Option<u64>>,
    pub host_kernel: Both<u64>,
    pub vmm: Both<u64>,
    pub guest: Both<u64>,
    pub total: Both<u64>,
    /// The part of `host_kernel` and `vmm` that ran on other threads than the vCPUs'.
    pub device_threads: Both<u64>,
    /// `host_kernel` and `vmm` as a part of `total`.
    pub virtualisation_share: Both<f64>,
    pub instructions_per_cycle: Modes,
    pub exits: Exits,
    pub returns: u64,
    pub paging: Paging,
    pub method: Both<Method>,
}

#[derive(Serialize)]
pub struct Modes {
    pub guest: f64,
    pub hybrid: f64,
    pub vcpu: f64,
}

/// The most counters that a vCPU is using now.
pub fn counters_in_use(vm: &Target) -> Result<u8> {
    let vcpus = activity::totals(vm)?
        .vcpus
        .into_iter()
        .filter_map(|it| it.counters);
    let most = vcpus
        .map(|it| it.uses.iter().filter(|it| it.is_counting).count())
        .max();
    Ok(most.unwrap_or(0).try_into()?)
}

/// Counts until the watching is over, or for `duration`.
pub fn measure(
    vm: &Target,
    events: [(EventCode, Method); 2],
    duration: Option<Duration>,
) -> Result<Tax> {
    ensure!(
        vm.about.sees_processes,
        "an older pmcvm runs {}; start it again, or migrate it",
        vm.about.name
    );
    let before = Reading::of(vm)?;
    let devices = DeviceThreads::open(vm.pid, events.map(|(code, _)| code))
        .context("cannot count the VM's device threads")?;
    vm.ask(&match vm.runs_our_command() {
        true => Query::StartAccounting(events),
        false => Query::StartAccountingBeside(events),
    })?;
    vm.begin();
    vm.wait_until(duration.map(|it| Instant::now() + it))?;
    let Answer::Accounts(vcpus) = vm.ask(&Query::ReadAccounts)? else {
        return Err(misunderstanding());
    };
    let devices = devices.read().context(LOST)?;
    let activity = Reading::of(vm)?.since(&before);

    let sum = |event: usize, place: fn(&Split) -> u64| {
        vcpus.iter().map(|it| place(&it[event])).sum::<u64>()
    };
    let guest = |event| sum(event, |it| it.guest);
    let user = |event: usize| {
        vcpus
            .iter()
            .map(|it| it[event].guest_user)
            .sum::<Option<u64>>()
    };
    let on_vcpus = |event| sum(event, |it| it.guest + it.host_kernel + it.vmm);
    let on_devices = |event: usize| devices[event].host_kernel + devices[event].vmm;
    let total = |event| on_vcpus(event) + on_devices(event);
    let ratio = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let exits = Exits::of_all(&activity.vcpus);
    ensure!(
        exits.total > 0,
        "{} did not run in that time, as it is paused or idle; measure it while it works",
        vm.about.name
    );
    ensure!(
        (0..2).all(|event| guest(event) > user(event).unwrap_or(0)),
        "the host's counters saw nothing of the guest's kernel; if this host is a VM, its \
         hypervisor does not count nested guests. Use bare metal"
    );
    Ok(Tax {
        seconds: activity.seconds,
        guest_user: Both::from_fn(user),
        guest_kernel: Both::from_fn(|event| Some(guest(event) - user(event)?)),
        host_kernel: Both::from_fn(|event| {
            sum(event, |it| it.host_kernel) + devices[event].host_kernel
        }),
        vmm: Both::from_fn(|event| sum(event, |it| it.vmm) + devices[event].vmm),
        guest: Both::from_fn(guest),
        total: Both::from_fn(total),
        device_threads: Both::from_fn(on_devices),
        virtualisation_share: Both::from_fn(|event| {
            ratio(total(event) - guest(event), total(event))
        }),
        instructions_per_cycle: Modes {
            guest: ratio(guest(0), guest(1)),
            hybrid: ratio(guest(0), on_vcpus(1)),
            vcpu: ratio(on_vcpus(0), on_vcpus(1)),
        },
        exits,
        returns: activity.vcpus.iter().map(|it| it.returns.total).sum(),
        paging: activity.paging,
        method: Both::from_fn(|event| events[event].1),
    })
}

/// Each counter with its event's number, and whether it counts the kernel.
struct DeviceThreads(Vec<(usize, bool, Counter)>);

impl DeviceThreads {
    fn open(pid: u32, events: [EventCode; 2]) -> Result<Self> {
        let mut counters = Vec::new();
        for thread in process::serving_threads(pid)? {
            for (event, code) in events.into_iter().enumerate() {
                for scope in [Scope::ALL.kernel(), Scope::ALL.user()] {
                    match Counter::on_thread(thread, code, scope) {
                        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                        counter => counters.push((event, scope.kernel, counter?)),
                    }
                }
            }
        }
        Ok(Self(counters))
    }

    fn read(&self) -> Option<[Split; 2]> {
        let mut sums = [Split::default(); 2];
        for (event, in_kernel, counter) in &self.0 {
            let Split {
                host_kernel, vmm, ..
            } = &mut sums[*event];
            *(if *in_kernel { host_kernel } else { vmm }) += counter.read()?;
        }
        Some(sums)
    }
}
