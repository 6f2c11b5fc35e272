//! Sets KVM's event filter, and has KVM pass us the writes that the [`Onlooker`] must see.
//!
//! Each costs a return to user space. So there are none unless `vpmc.events` is a list, somebody
//! watches the counters, or the guest uses PEBS where KVM [loses samples](precise).

use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use kvm_bindings::{KVM_PMU_EVENT_ALLOW, KVMIO, kvm_pmu_event_filter};
use kvm_ioctls::{MsrFilterRangeFlags, VmFd};
use nix::errno::Errno;
use nix::request_code_write;
use vpmc::{EventFilter, Onlooker, Plan};

use super::precise;
use crate::error::{Context, Result};
use crate::{lock, msr_filter};

pub struct Tap {
    /// Without a watcher, and with one.
    msrs: [Vec<u32>; 2],
    watchers: AtomicUsize,
    changing: Mutex<()>,
    /// Until then, the MSR filter and its exits are the VMM's own.
    has_been_used: AtomicBool,
}

impl Tap {
    pub fn new(vm: &VmFd, plan: &Plan, onlooker: &Onlooker) -> Result<Self> {
        let tap = Self {
            msrs: [false, true].map(|for_totals| {
                let mut msrs = onlooker.followed_msrs(for_totals);
                msrs.extend(precise::followed_msr(plan));
                msrs
            }),
            watchers: AtomicUsize::new(0),
            changing: Mutex::new(()),
            has_been_used: AtomicBool::new(false),
        };
        if let Some(filter) = onlooker.filter() {
            allow_only(vm, filter)?;
        }
        if !tap.msrs[0].is_empty() {
            tap.install(vm, 0)?;
        }
        Ok(tap)
    }

    /// A write can still arrive after its watcher has gone.
    pub fn passes_on(&self, msr: u32) -> bool {
        self.has_been_used.load(SeqCst) && self.msrs[1].contains(&msr)
    }

    pub fn is_watched(&self) -> bool {
        self.watchers.load(SeqCst) > 0
    }

    pub fn count_watchers(&self, vm: &VmFd, change: isize) -> Result<()> {
        let _alone = lock(&self.changing);
        self.install(vm, self.watchers.load(SeqCst).saturating_add_signed(change))
    }

    fn install(&self, vm: &VmFd, watchers: usize) -> Result<()> {
        self.has_been_used.store(true, SeqCst);
        let msrs = self.msrs[usize::from(watchers > 0)].iter().copied();
        msr_filter::pass_to_us(vm, msrs, MsrFilterRangeFlags::WRITE)?;
        self.watchers.store(watchers, SeqCst);
        Ok(())
    }
}

#[allow(unsafe_code, reason = "kvm-ioctls lacks KVM_SET_PMU_EVENT_FILTER")]
fn allow_only(vm: &VmFd, filter: &EventFilter) -> Result<()> {
    // A `kvm_pmu_event_filter`: the action and the length, the fixed counters, and padding.
    let first = u64::from(KVM_PMU_EVENT_ALLOW) | (filter.codes.len() as u64) << 32;
    let header = [first, filter.fixed.into(), 0, 0];
    let words = Vec::from_iter(header.iter().chain(&filter.codes).copied());
    let request = request_code_write!(KVMIO, 0xb2, size_of::<kvm_pmu_event_filter>());
    // SAFETY: KVM reads the header, and as many codes as that says.
    let outcome = unsafe { libc::ioctl(vm.as_raw_fd(), request, words.as_ptr()) };
    (Errno::result(outcome).map(drop)).context("cannot set KVM's event filter; set vpmc.events=all")
}
