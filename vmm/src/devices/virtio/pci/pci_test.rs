//! The numbers are restated from the specifications.

use super::*;
use crate::devices::chipset::FakeChipset;
use crate::devices::virtio::Channel;
use crate::devices::virtio::worker::Interrupts;

const MESSAGE: (u64, u32) = (0xfee0_1000, 0x41);

struct Bench(Pci, Arc<FakeChipset>);

impl Bench {
    fn new() -> Self {
        let (chipset, device) = (Arc::new(FakeChipset::default()), Channel::new().unwrap().0);
        let (memory, pin) = (GuestRam::new(), IrqPin::new(chipset.clone(), 16));
        Self(
            Pci::new(Box::new(device), memory, 0xd000_0000, chipset.clone(), pin).unwrap(),
            chipset,
        )
    }

    fn config(&mut self, offset: usize) -> u32 {
        let mut value = [0; 4];
        self.0.read_config(offset, &mut value);
        u32::from_le_bytes(value)
    }

    fn get(&mut self, offset: u64, size: usize) -> u64 {
        let mut value = [0; 8];
        self.0.read(offset, &mut value[..size]);
        u64::from_le_bytes(value)
    }

    fn set(&mut self, offset: u64, size: usize, value: u64) {
        self.0.write(offset, &value.to_le_bytes()[..size]);
    }

    /// Gives queue 1 the masked vector 2.
    fn use_msix(&mut self) {
        self.0.write_config(0x42, &0x8000u16.to_le_bytes());
        self.set(0x4020, 8, MESSAGE.0);
        self.set(0x4028, 4, MESSAGE.1.into());
        self.set(0x16, 2, 1);
        self.set(0x1a, 2, 2);
    }

    fn messages(&self) -> Vec<(u64, u32)> {
        std::mem::take(&mut lock(&self.1.messages))
    }

    fn is_on_pin(&self) -> bool {
        !lock(&self.1.high_lines).is_empty()
    }
}

#[test]
fn it_identifies_itself_and_lists_its_capabilities() {
    let mut bench = Bench::new();
    assert_eq!(
        [0, 8].map(|at| bench.config(at)),
        [0x1043_1af4, 0xff00_0001]
    );
    let (mut next, mut found) = (bench.config(0x34), Vec::new());
    while next != 0 {
        let [id, link, _, kind] = bench.config(next as usize).to_le_bytes();
        next = link.into();
        found.push((id, kind));
    }
    assert_eq!(found, [(0x11, 0), (9, 1), (9, 2), (9, 3), (9, 4), (9, 5)]);
    assert_eq!(
        [bench.get(0x12, 2), bench.config(0x40).into()],
        [4, 0x0004_4c11]
    );
}

#[test]
fn the_window_and_its_doorbell_go_where_the_guest_puts_them() {
    let mut bench = Bench::new();
    bench.0.write_config(0x10, &[0xff; 4]);
    assert_eq!((bench.config(0x10), bench.0.window()), (0xffff_8000, None));
    bench.0.write_config(4, &[2, 0]);
    for (offset, size, value) in [(8, 4, 1), (0x0c, 4, 1), (0x14, 1, 15)] {
        bench.set(offset, size, value);
    }
    bench.0.write_config(0x10, &0x8000_0000u32.to_le_bytes());
    assert_eq!(bench.0.window(), Some(0x8000_0000..0x8000_8000));
    assert_eq!(*lock(&bench.1.doorbells), [0x8000_3000]);
    bench.0.reset();
    assert!(bench.0.window().is_none() && lock(&bench.1.doorbells).is_empty());
}

#[test]
fn a_masked_vector_waits_also_through_a_migration() {
    let mut source = Bench::new();
    source.use_msix();
    source.0.worker.interrupts().queue_used(1);
    assert_eq!((source.get(0x5000, 8), source.messages()), (0b100, vec![]));

    let mut bench = Bench::new();
    let state = serde_json::to_string(&source.0.save()).unwrap();
    bench
        .0
        .restore(serde_json::from_str(&state).unwrap())
        .unwrap();
    bench.set(0x402c, 4, 0);
    assert_eq!((bench.get(0x5000, 8), bench.messages()), (0, vec![MESSAGE]));
    // No other source has a vector.
    bench.0.worker.interrupts().queue_used(0);
    bench.0.worker.interrupts().config_changed();
    assert!(bench.messages().is_empty() && !bench.is_on_pin());
    assert_eq!(bench.get(0x1000, 1), 2);
    bench.set(0x1a, 2, 5);
    assert_eq!(bench.get(0x1a, 2), 0xffff);
}

#[test]
fn without_msix_the_pin_is_high_until_the_status_is_read() {
    let mut bench = Bench::new();
    bench.0.worker.interrupts().queue_used(1);
    assert!(bench.is_on_pin());
    bench.0.write_config(5, &[4]);
    assert!(!bench.is_on_pin() && bench.config(4) >> 16 == 0x18);
    bench.0.write_config(5, &[0]);
    assert!(bench.is_on_pin() && bench.get(0x1000, 1) == 1);
    assert!(!bench.is_on_pin() && bench.get(0x1000, 1) == 0);
}

#[test]
fn the_window_can_be_reached_through_the_configuration_space() {
    let mut bench = Bench::new();
    let [offset, length, data] = bench.0.layout.peephole;
    for (field, value) in [(offset, 0x20), (length, 4), (data, 0x1230u32)] {
        bench.0.write_config(field, &value.to_le_bytes());
    }
    assert_eq!(bench.get(0x20, 8), 0x1230);
    bench.set(0x20, 8, 0x4560);
    assert_eq!(bench.config(data), 0x4560);
}
