use std::cell::RefCell;
use std::collections::HashMap;

use super::*;
use crate::Host;
use crate::capabilities::fixtures::{haswell, settings, zen_2};

/// Stands for KVM's registers, where an Intel counter has two addresses.
struct Rig(Onlooker, RefCell<HashMap<u32, u64>>);

impl Rig {
    fn new(host: &Host, events: &str) -> Self {
        let settings = settings(&format!("backend=kvm freezeMode=guest events={events}"));
        let onlooker = Onlooker::new(&host.plan(Some(&settings)).unwrap());
        Self(onlooker.unwrap(), RefCell::new([(0x38f, !0)].into()))
    }

    fn write(&mut self, msr: u32, value: u64) {
        let place = if msr == 0xc1 { 0x4c1 } else { msr };
        let read = |msr| self.1.borrow().get(&msr).copied().unwrap_or(0);
        let store = |value| _ = self.1.borrow_mut().insert(place, value);
        assert!(
            self.0
                .write(msr, value, Some(read), |it| (store(it), true).1)
        );
    }

    fn count(&self, msr: u32, events: u64) {
        let mut registers = self.1.borrow_mut();
        let value = registers.entry(msr).or_default();
        *value = (*value + events) % (1 << 48);
    }

    fn uses(&mut self) -> Vec<String> {
        let read = |msr| self.1.borrow().get(&msr).copied().unwrap_or(0);
        let uses = self.0.inspect(read).uses.into_iter();
        uses.map(|it| {
            format!(
                "{} {} {} {}",
                it.counter, it.event, it.is_counting, it.total
            )
        })
        .collect()
    }
}

#[test]
fn totals_survive_reloads_wraps_and_changes_of_event() {
    let mut rig = Rig::new(&haswell(), "all");
    rig.write(0x186, 0x41_00c4);
    for _ in 0..3 {
        rig.write(0xc1, 0xffff_ff00);
        assert_eq!(rig.1.borrow()[&0x4c1], (1 << 48) - 0x100);
        rig.count(0x4c1, 1000);
    }
    rig.write(0x186, 0x42_003c);
    rig.write(0x38d, 0x3);
    rig.count(0x4c1, 7);
    rig.count(0x309, 9);
    let expected = [
        "pmc0 cycles:k true 7",
        "pmc0 branches:u false 3000",
        "fixed0 instructions true 9",
    ];
    assert_eq!(rig.uses(), expected);
    assert!(rig.0.followed_msrs(false).is_empty() && rig.0.take_incident().is_none());
}

#[test]
fn an_event_that_the_filter_stops_is_named_once() {
    let mut rig = Rig::new(&zen_2(), "cycles,r1000000d1");
    let codes = &rig.0.filter().unwrap().codes;
    assert_eq!(
        Vec::from_iter(codes.clone()),
        [0x76, 0x1_0000_00d1, 0xf_0000_00ff]
    );
    for select in [0x43_0076, 0x03_00c2, 0x43_00c0, 0x43_00c0] {
        rig.write(0xc001_0200, select);
    }
    let told = Vec::from_iter(std::iter::from_fn(|| rig.0.take_incident()));
    assert!(
        matches!(&told[..], [only] if only.to_string().contains("r00c0 stands still: vpmc.events"))
    );
    assert_eq!(rig.uses()[0], "pmc0 instructions false 0");
    assert_eq!(
        Rig::new(&haswell(), "cycles").0.filter().unwrap().fixed,
        0b110
    );
}
