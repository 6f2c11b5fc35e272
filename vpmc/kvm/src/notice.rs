//! Tells the VMM, once for the whole VM, of whatever makes a count less than right.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Mutex;

use vpmc::Incident;

use crate::{PredictorFlush, Traffic, Unpatchable, lock};

/// Something that the user must be told. Its text says what happened and what helps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// From the emulator, or from the test of the host.
    Incident(Incident),
    /// The RDPMC trap cannot be put in this guest.
    RdpmcWillFault(Unpatchable),
    /// A counter of KVM's own PMU does not move.
    KvmCounterStalled,
    /// The host's [`PredictorFlush`]es are a real part of what the guest counts.
    PredictorFlushes,
    /// The counters were a real part of a vCPU's work. It comes as the last vCPU's are dropped.
    CounterTraffic(Traffic),
    /// The guest has turned PEBS on for a counter that KVM's own PMU can leave stuck.
    KvmLosesPreciseSamples,
}

/// What a [`Notice`] means for the guest's counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// A count is lost, refused or approximated. A strict VMM stops the guest.
    Loss,
    /// The counts are true, but may mislead.
    Caveat,
    /// An earlier loss is over.
    Recovery,
}

impl Notice {
    /// What it means for the guest's counts.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Incident(incident) if !incident.affects_results() => Severity::Recovery,
            Self::PredictorFlushes | Self::CounterTraffic(_) => Severity::Caveat,
            _ => Severity::Loss,
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Incident(incident) => incident.fmt(f),
            Self::RdpmcWillFault(cause) => write!(
                f,
                "RDPMC will fault in this guest, because {cause}. \
                 Use a 64-bit Linux kernel, or set vpmc.backend=kvm"
            ),
            Self::KvmCounterStalled => f.write_str(
                "a counter of KVM's own PMU stands still while the guest runs, so the guest's \
                 counts are too low. The host has probably taken its hardware counter: stop the \
                 host's profiler or NMI watchdog, or leave it room with vpmc.numGenCtrs",
            ),
            Self::KvmLosesPreciseSamples => f.write_str(
                "the guest takes precise samples on counter 0, which KVM on Sapphire Rapids can \
                 stop for good, so a recording may lack most of its samples or all. Leave out :p, \
                 or give counter 0 to the same event without it, as in \
                 -e '{cpu/r83d0,period=1000000000/,r83d0:pp}'",
            ),
            Self::PredictorFlushes => write!(
                f,
                "the host flushes its branch predictors at each of the guest's counter accesses \
                 (against VMSCAPE), and those are so frequent that its branch misses and cycles \
                 are probably over 1% higher for it. {}",
                PredictorFlush::REMEDY
            ),
            Self::CounterTraffic(traffic) => traffic.fmt(f),
        }
    }
}

pub(crate) struct Notifier {
    callback: Box<dyn Fn(Notice) + Send + Sync>,
    /// By their text, which two incidents may share.
    told: Mutex<HashSet<String>>,
    /// The vCPUs that lack a hardware counter, each with the incident that said so.
    shortages: Mutex<HashMap<u8, Incident>>,
    /// How many vCPUs have yet to end, and the most traffic of those that have.
    traffic: Mutex<(usize, Option<Traffic>)>,
}

impl Notifier {
    pub fn new(callback: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        Self {
            callback: Box::new(callback),
            told: Mutex::default(),
            shortages: Mutex::default(),
            traffic: Mutex::default(),
        }
    }

    pub fn vcpu_begins(&self) {
        lock(&self.traffic).0 += 1;
    }

    pub fn vcpu_ends(&self, traffic: Option<Traffic>) {
        let (running, most) = &mut *lock(&self.traffic);
        (*running, *most) = (*running - 1, traffic.max(*most));
        if let Some(traffic) = most.take_if(|_| *running == 0) {
            (self.callback)(Notice::CounterTraffic(traffic));
        }
    }

    /// Good news waits for the last vCPU that was short of a counter, and makes the next loss news.
    #[cold]
    pub fn pass_on(&self, vcpu: u8, incident: Incident) {
        let mut shortages = lock(&self.shortages);
        if incident.is_shortage() {
            shortages.insert(vcpu, incident);
        }
        if incident.affects_results() {
            self.tell_once(Notice::Incident(incident));
        } else if let Some(loss) = shortages.remove(&vcpu).filter(|_| shortages.is_empty()) {
            lock(&self.told).remove(&loss.to_string());
            (self.callback)(Notice::Incident(incident));
        }
    }

    /// A second vCPU with the same news waits here until the VMM has acted on it.
    #[cold]
    pub fn tell_once(&self, notice: Notice) {
        let mut told = lock(&self.told);
        if told.insert(notice.to_string()) {
            (self.callback)(notice);
        }
    }
}
