//! Reads, saves, restores and resets the registers of KVM's own PMU.

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use vpmc::registers::{intel, select};
use vpmc::{CounterMsrs, Onlooker};

use crate::error::{Context, Error, Result};
use crate::vm::one_msr;

/// All that KVM's own PMU holds for one vCPU. Any serde format can store it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct SavedKvmCounters {
    /// Each number with its value.
    msrs: Vec<(u32, u64)>,
}

pub struct Registers {
    counters: Vec<CounterMsrs>,
    global_control: Option<u32>,
    /// In the order in which they are restored. KVM works out the period of its host event from a
    /// counter's value, so every value is there before anything is switched on.
    all: Vec<u32>,
}

/// What one counter is told to do.
pub struct Control {
    pub counter: CounterMsrs,
    /// As a general counter would have it. A fixed counter's has no event.
    pub select: u64,
    pub is_globally_enabled: bool,
}

impl Registers {
    pub fn of(onlooker: &Onlooker, others: impl Iterator<Item = u32>) -> Self {
        let counters = onlooker.counters();
        let (status, global_control) = onlooker.global_msrs().map(Into::into).unzip();
        let mut all = Vec::from_iter(
            counters
                .iter()
                .map(|it| it.value)
                .chain(status)
                .chain(others),
        );
        all.extend(counters.iter().map(|it| it.control).chain(global_control));
        all.dedup();
        Self {
            counters,
            global_control,
            all,
        }
    }

    pub fn read_controls(&self, vcpu: &VcpuFd) -> Result<Vec<Control>> {
        let msrs = self
            .counters
            .iter()
            .map(|it| it.control)
            .chain(self.global_control);
        let values = read_all(vcpu, msrs)?;
        let enabled = values.get(self.counters.len()).map_or(u64::MAX, |it| it.1);
        let controls = self.counters.iter().zip(values);
        let controls = controls.map(|(&counter, (_, value))| Control {
            counter,
            select: counter
                .fixed
                .map_or(value, |number| select_for_fixed(value, number)),
            is_globally_enabled: enabled & counter.global_bit != 0,
        });
        Ok(controls.collect())
    }

    pub fn save(&self, vcpu: &VcpuFd) -> Result<SavedKvmCounters> {
        let msrs = read_all(vcpu, self.all.iter().copied())?;
        Ok(SavedKvmCounters { msrs })
    }

    pub fn restore(&self, vcpu: &VcpuFd, saved: &SavedKvmCounters) -> Result<()> {
        if !saved.msrs.iter().map(|it| &it.0).eq(&self.all) {
            return Err(Error::OtherKvmCounters);
        }
        (vcpu.set_msrs(&list(saved.msrs.iter().copied()))).context("cannot set KVM's counters")?;
        // KVM stops at a value that it refuses, and cuts others to its own width without a word.
        let kept = self.save(vcpu)?.msrs;
        match saved
            .msrs
            .iter()
            .zip(kept)
            .find(|(wanted, kept)| *wanted != kept)
        {
            Some((&(msr, value), _)) => Err(Error::KvmCounterChanged { msr, value }),
            None => Ok(()),
        }
    }

    /// KVM does this only as it creates a vCPU.
    pub fn reset(&self, vcpu: &VcpuFd) -> Result<()> {
        let general = self.counters.iter().filter(|it| it.fixed.is_none());
        let enabled: u64 = general.map(|it| it.global_bit).sum();
        for &msr in self.all.iter().rev() {
            let value = if Some(msr) == self.global_control {
                enabled
            } else {
                0
            };
            (vcpu.set_msrs(&one_msr(msr, value))).context("cannot reset KVM's counters")?;
        }
        Ok(())
    }
}

fn select_for_fixed(control: u64, number: usize) -> u64 {
    let field = control >> (number * intel::FIXED_FIELD_BITS);
    let bits = [
        (intel::FIXED_OS, select::OS),
        (intel::FIXED_USR, select::USR),
    ];
    let set = bits.into_iter().filter(|(bit, _)| field & bit != 0);
    set.fold(select::ENABLE, |all, (_, bit)| all | bit)
}

pub fn read_all(vcpu: &VcpuFd, msrs: impl Iterator<Item = u32>) -> Result<Vec<(u32, u64)>> {
    let mut list = list(msrs.map(|msr| (msr, 0)));
    let count = (vcpu.get_msrs(&mut list)).context("cannot read KVM's counters")?;
    match list.as_slice().get(count) {
        Some(missing) => Err(Error::NoKvmCounter(missing.index)),
        None => Ok(list
            .as_slice()
            .iter()
            .map(|it| (it.index, it.data))
            .collect()),
    }
}

fn list(msrs: impl Iterator<Item = (u32, u64)>) -> Msrs {
    let entries = msrs.map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    });
    Msrs::from_entries(&Vec::from_iter(entries))
        .expect("a PMU has fewer registers than a list takes")
}
