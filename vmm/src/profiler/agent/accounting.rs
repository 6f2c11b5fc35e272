//! Counts instructions and cycles in the four places where a vCPU's thread runs.
//!
//! That takes eight counters, and few hosts have them. With fewer, one counter covers two places
//! that lie on either side of `KVM_RUN`, and is read around each call.

use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_EXIT_FAIL_ENTRY, KVM_EXIT_INTERNAL_ERROR, KVM_EXIT_IO, KVM_EXIT_IO_IN, KVM_EXIT_MMIO,
    KVM_EXIT_SHUTDOWN, KVM_EXIT_X86_RDMSR, KVM_EXIT_X86_WRMSR, KVMIO, kvm_run,
};
use kvm_ioctls::{MsrExitReason, ReadMsrExit, VcpuExit, VcpuFd, WriteMsrExit};
use vmm_sys_util::ioctl_io_nr;

use crate::machine::RunHook;
use crate::profiler::perf::{Counter, MappedCounter, Scope};
use crate::profiler::protocol::{EventCode, Method, Split};

ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);

pub const LOST: &str = "the host or the guest took a hardware counter back, or a vCPU moved to another type of \
                        core, so the counts are incomplete; stop whatever else uses perf, and try again";
const CALIBRATIONS: usize = 16;

pub struct Accounting {
    accounts: [Account; 2],
    runs: u64,
    start: [Split; 2],
}

/// One event.
struct Account {
    method: Method,
    /// For one place each, the guest's first.
    direct: Vec<Counter>,
    shared: Option<MappedCounter>,
    /// What `shared` has counted between the readings around `KVM_RUN`. `None` once it is lost.
    within: Option<u64>,
    /// How much of that, at each run, is the VMM's own way into the call and out of it.
    overlap: u64,
}

impl Accounting {
    /// Call this on the vCPU's thread.
    pub fn open(events: [(EventCode, Method); 2], is_pinned: bool) -> Result<Box<Self>> {
        let [first, second] = events.map(|(code, method)| Account::open(code, method, is_pinned));
        let mut accounting = Box::new(Self {
            accounts: [first?, second?],
            runs: 0,
            start: Default::default(),
        });
        // A call on no descriptor takes the same way in ring 3, and runs no guest.
        let mut overlaps = [u64::MAX; 2];
        for _ in 0..CALIBRATIONS {
            accounting.enter(-1);
            for (account, least) in accounting.accounts.iter_mut().zip(&mut overlaps) {
                *least = account.within.replace(0).context(LOST)?.min(*least);
            }
        }
        for (account, overlap) in accounting.accounts.iter_mut().zip(overlaps) {
            account.overlap = overlap;
            ensure!(
                account.direct[0].read().context(LOST)? == 0,
                "this host's counters ignore the guest-only bit, as they do inside some VMs, so \
                 they cannot tell the guest's work from the hypervisor's; use bare metal"
            );
        }
        accounting.runs = 0;
        accounting.start = accounting.read()?;
        Ok(accounting)
    }

    /// The counts since it was opened.
    pub fn read(&self) -> Result<[Split; 2]> {
        let since_start = |number: usize| {
            let (now, then) = (self.accounts[number].read(self.runs)?, self.start[number]);
            Some(Split {
                host_kernel: now.host_kernel.saturating_sub(then.host_kernel),
                vmm: now.vmm.saturating_sub(then.vmm),
                ..now
            })
        };
        Ok([since_start(0).context(LOST)?, since_start(1).context(LOST)?])
    }

    /// Never inlined, so that the calibration measures the very same instructions.
    #[inline(never)]
    #[allow(
        unsafe_code,
        reason = "the C library's wrapper takes a longer way after an error"
    )]
    fn enter(&mut self, vcpu: RawFd) -> i32 {
        let [first, second] = &mut self.accounts;
        let result: i32;
        let before = (first.glance(), second.glance());
        // SAFETY: the request takes no argument, and writes only the vCPU's run page.
        unsafe {
            std::arch::asm!(
                "syscall",
                inlateout("eax") 16 => result, // ioctl
                in("edi") vcpu, in("rsi") KVM_RUN(), in("rdx") 0_u64,
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
        }
        first.add_since(before.0);
        second.add_since(before.1);
        self.runs += 1;
        result
    }
}

impl RunHook for Accounting {
    /// As `VcpuFd::run`, which does too much after the call to lie between the readings.
    fn run<'a>(&mut self, vcpu: &'a mut VcpuFd) -> Result<VcpuExit<'a>, kvm_ioctls::Error> {
        match self.enter(vcpu.as_raw_fd()) {
            0.. => Ok(exit_in(vcpu.get_kvm_run())),
            error => Err(kvm_ioctls::Error::new(-error)),
        }
    }
}

impl Account {
    fn open(code: EventCode, method: Method, is_pinned: bool) -> Result<Self> {
        let (guest, host) = (Scope::GUEST, Scope::HOST);
        let (direct, shared) = match method {
            Method::Direct => (
                vec![guest.kernel(), host.kernel(), guest.user(), host.user()],
                None,
            ),
            Method::Ring3AroundRun => {
                (vec![guest.kernel(), host.kernel()], Some(Scope::ALL.user()))
            }
            Method::HostAroundRun => (vec![guest], Some(host)),
        };
        let open = |scope| Counter::on_this_thread(code, scope, is_pinned);
        let direct: std::io::Result<_> = direct.into_iter().map(open).collect();
        let shared = shared
            .map(|scope| MappedCounter::new(open(scope)?))
            .transpose();
        let failure = "cannot open a perf event; `pmcvm host` says what is missing";
        Ok(Self {
            method,
            direct: direct.context(failure)?,
            shared: shared.context(failure)?,
            within: Some(0),
            overlap: 0,
        })
    }

    #[inline(always)]
    fn glance(&self) -> Option<u64> {
        self.shared.as_ref().map_or(Some(0), MappedCounter::mark)
    }

    #[inline(always)]
    fn add_since(&mut self, before: Option<u64>) {
        let rise = (self.shared.as_ref()).map_or(Some(0), |shared| shared.since(before?));
        self.within = (self.within.zip(rise)).map(|(sum, rise)| sum + rise);
    }

    fn read(&self, runs: u64) -> Option<Split> {
        let direct = |number: usize| self.direct[number].read();
        let (inside, outside) = match &self.shared {
            None => (direct(2)?, direct(3)?),
            Some(shared) => {
                let inside = self.within?.saturating_sub(runs * self.overlap);
                (inside, shared.counter.read()?.saturating_sub(inside))
            }
        };
        Some(match self.method {
            Method::Direct | Method::Ring3AroundRun => Split {
                guest: direct(0)? + inside,
                guest_user: Some(inside),
                host_kernel: direct(1)?,
                vmm: outside,
            },
            Method::HostAroundRun => Split {
                guest: direct(0)?,
                guest_user: None,
                host_kernel: inside,
                vmm: outside,
            },
        })
    }
}

/// The exits that pmcvm asks KVM for.
#[allow(unsafe_code, reason = "the run page is a union")]
fn exit_in(page: &mut kvm_run) -> VcpuExit<'_> {
    match page.exit_reason {
        KVM_EXIT_IO => {
            // SAFETY: the reason says which field is valid, and KVM points within the mapped pages.
            let (io, data) = unsafe {
                let io = page.__bindgen_anon_1.io;
                let start = (&raw mut *page)
                    .cast::<u8>()
                    .add((io.data_offset & 0xffff) as usize);
                let length = io.count as usize * usize::from(io.size);
                (io, std::slice::from_raw_parts_mut(start, length))
            };
            match u32::from(io.direction) {
                KVM_EXIT_IO_IN => VcpuExit::IoIn(io.port, data),
                _ => VcpuExit::IoOut(io.port, data),
            }
        }
        KVM_EXIT_MMIO => {
            // SAFETY: the reason says which field is valid.
            let mmio = unsafe { &mut page.__bindgen_anon_1.mmio };
            let data = &mut mmio.data[..(mmio.len as usize).min(8)];
            match mmio.is_write {
                0 => VcpuExit::MmioRead(mmio.phys_addr, data),
                _ => VcpuExit::MmioWrite(mmio.phys_addr, data),
            }
        }
        KVM_EXIT_X86_RDMSR | KVM_EXIT_X86_WRMSR => {
            let is_read = page.exit_reason == KVM_EXIT_X86_RDMSR;
            // SAFETY: the reason says which field is valid.
            let msr = unsafe { &mut page.__bindgen_anon_1.msr };
            let (reason, index) = (MsrExitReason::from_bits_truncate(msr.reason), msr.index);
            let (error, data) = (&mut msr.error, &mut msr.data);
            match is_read {
                true => VcpuExit::X86Rdmsr(ReadMsrExit {
                    error,
                    reason,
                    index,
                    data,
                }),
                false => VcpuExit::X86Wrmsr(WriteMsrExit {
                    error,
                    reason,
                    index,
                    data: *data,
                }),
            }
        }
        KVM_EXIT_FAIL_ENTRY => {
            // SAFETY: the reason says which field is valid.
            let failure = unsafe { page.__bindgen_anon_1.fail_entry };
            VcpuExit::FailEntry(failure.hardware_entry_failure_reason, failure.cpu)
        }
        KVM_EXIT_SHUTDOWN => VcpuExit::Shutdown,
        KVM_EXIT_INTERNAL_ERROR => VcpuExit::InternalError,
        other => VcpuExit::Unsupported(other),
    }
}
