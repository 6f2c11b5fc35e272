//! What a watching command and a VM say to each other, once the control socket has connected them.
//!
//! Each query is a line of JSON and gets one back. [`Answer::Bytes`] is followed by that many.
//! Either side may be of an older release, so queries and fields are only ever added.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vpmc::{CounterPlan, Inspection};

use super::linux::layout::Layout;
use super::linux::orc;
use super::sample::Inode;

pub const LONGEST_LINE: u64 = 4 << 20;
pub const LONGEST_PEEK: usize = 2 << 20;
pub const MOST_PAGES_AT_ONCE: u16 = 256;
pub const LARGEST_STACK: usize = 1 << 20;
/// Samples that wait for the command. Any more are lost.
pub const MOST_QUEUED_BYTES: usize = 8 << 20;

/// What never changes in a VM.
#[derive(Clone, Deserialize, Serialize)]
pub struct About {
    pub name: String,
    pub counters: Option<CounterPlan>,
    /// Where the guest's memory lies in the VM's process.
    pub memory: Vec<Range<u64>>,
    /// Whether it knows [`Query::UseRoot`] and the queries after that.
    #[serde(default)]
    pub sees_processes: bool,
    #[serde(default)]
    pub shares: Option<Shares>,
}

/// The host's directories that a guest has.
#[derive(Clone, Deserialize, Serialize)]
pub struct Shares {
    pub root: OsString,
    pub writable: Vec<OsString>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Totals,
    /// Finds the page table that maps a Linux kernel, for the peeks that follow.
    FindKernelSpace,
    Peek {
        address: u64,
        length: usize,
    },
    UnwindWith(orc::Tables),
    StartSampling(Sampling),
    TakeSamples,
    StopSampling,
    /// Starts to count instructions and cycles by place.
    #[serde(rename = "open_ledger")]
    StartAccounting([(EventCode, Method); 2]),
    #[serde(rename = "read_ledger")]
    ReadAccounts,
    /// From now on, peeks and samples read through the page table at this physical address.
    UseRoot(u64),
    UseLayout(Box<Layout>),
    /// Each page comes as a byte that says whether the guest has it in memory, and then, if so, itself.
    ReadFile {
        inode: Inode,
        first_page: u64,
        pages: u16,
    },
    /// As `StartAccounting`, for a VM that must be left as it is, and whose guest may have counters.
    StartAccountingBeside([(EventCode, Method); 2]),
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    Failed(String),
    Bytes(usize),
    Totals(Totals),
    Sampling {
        sees_hypervisor: bool,
        #[serde(default)]
        sees_exits: bool,
    },
    /// The part of the vCPUs' running time for which the sampled event had no counter.
    Sampled {
        share_missed: f64,
    },
    /// For each vCPU, its instructions and its cycles.
    #[serde(rename = "ledger")]
    Accounts(Vec<[Split; 2]>),
}

/// Counts since the VM started on this host.
#[derive(Clone, Deserialize, Serialize)]
pub struct Totals {
    /// Since the connection was made.
    pub time: Duration,
    /// As `pmcvm list` spells it.
    pub state: String,
    pub vcpus: Vec<VcpuTotals>,
    #[serde(default)]
    pub reboots: u64,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct VcpuTotals {
    pub cpu_time: Duration,
    /// By KVM's own names.
    pub kvm: BTreeMap<String, u64>,
    pub returns: Returns,
    pub overflow_interrupts: u64,
    pub counters: Option<Inspection>,
}

/// Returns from `KVM_RUN` to user space, by cause.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Returns {
    pub counter_registers: u64,
    pub rdpmc_traps: u64,
    pub devices: u64,
    pub signals: u64,
}

/// The `type` and `config` of a perf event on this host.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct EventCode {
    pub kind: u32,
    pub config: u64,
    /// `config1`, which holds an off-core response selector.
    #[serde(default)]
    pub selector: u64,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Sampling {
    /// `None` is the clock.
    pub event: Option<EventCode>,
    pub hertz: u32,
    pub idle: bool,
    /// The most to copy of a program's stack.
    #[serde(default)]
    pub stack_bytes: usize,
    #[serde(default)]
    pub host_stacks: bool,
    #[serde(default)]
    pub exits: Option<Tracepoint>,
}

/// The host's `kvm_exit`, with the offsets of two fields in its records.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Tracepoint {
    pub id: u64,
    pub reason: u16,
    pub isa: u16,
}

/// How one event is divided among the places where a vCPU's thread runs.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// Four counters, one for each place.
    Direct,
    /// Three. Ring 3 is the guest's inside `KVM_RUN`, and the VMM's outside it.
    Ring3AroundRun,
    /// Two. The host is its kernel inside `KVM_RUN`, and the VMM outside it.
    HostAroundRun,
}

/// A count, by place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Split {
    pub guest: u64,
    /// The part of `guest` in ring 3, if the method can tell.
    pub guest_user: Option<u64>,
    pub host_kernel: u64,
    pub vmm: u64,
}
