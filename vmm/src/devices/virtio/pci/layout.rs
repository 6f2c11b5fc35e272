//! Where a virtio device's registers lie in its window, and the capabilities that say so.

use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET};

use crate::devices::pci::{ConfigSpace, msix};
use crate::devices::virtio::Description;
use crate::devices::virtio::registers::{Register, Ring};

pub const WINDOW_SIZE: u32 = 0x8000;
/// Each part of the window has a page.
pub const PART_SIZE: u32 = 0x1000;
pub const COMMON: u32 = 0;
pub const INTERRUPT_STATUS: u32 = 0x1000;
pub const DEVICE_CONFIG: u32 = 0x2000;
/// All queues share it.
pub const DOORBELL: u32 = 0x3000;
pub const MSIX_TABLE: u32 = 0x4000;
pub const MSIX_PENDING: u32 = 0x5000;

const VENDOR: u16 = 0x1af4;
const FIRST_DEVICE_ID: u16 = 0x1040;
const VENDOR_CAPABILITY: u8 = 0x09;

/// A field of the common configuration.
#[derive(Clone, Copy)]
pub enum Field {
    Shared(Register),
    ConfigVector,
    QueueVector,
    QueueCount,
}

/// The field at this offset, if it has this many bytes. The fields that are left out are zero.
pub fn common_field(offset: u32, size: usize) -> Option<Field> {
    let address = |ring| Register::QueueAddress(ring, offset & 4 != 0);
    Some(Field::Shared(match (offset, size) {
        (0x00, 4) => Register::DeviceFeaturesPage,
        (0x04, 4) => Register::DeviceFeatures,
        (0x08, 4) => Register::DriverFeaturesPage,
        (0x0c, 4) => Register::DriverFeatures,
        (0x10, 2) => return Some(Field::ConfigVector),
        (0x12, 2) => return Some(Field::QueueCount),
        (0x14, 1) => Register::Status,
        (0x16, 2) => Register::SelectedQueue,
        (0x18, 2) => Register::QueueSize,
        (0x1a, 2) => return Some(Field::QueueVector),
        (0x1c, 2) => Register::QueueReady,
        (0x20 | 0x24, 4) => address(Ring::Descriptors),
        (0x28 | 0x2c, 4) => address(Ring::Available),
        (0x30 | 0x34, 4) => address(Ring::Used),
        _ => return None,
    }))
}

/// A configuration space at power-on, and the places in it that have an effect.
pub struct Layout {
    pub space: ConfigSpace,
    pub msix_control: usize,
    /// A driver that cannot map the window reaches it through these: an offset, a length and data.
    pub peephole: [usize; 3],
}

impl Layout {
    pub fn new(device: &Description, address: u32) -> Self {
        let class = match device.kind {
            VIRTIO_ID_NET => 0x02_00_00,
            VIRTIO_ID_BLOCK => 0x01_80_00,
            _ => 0xff_00_00,
        };
        let id = FIRST_DEVICE_ID + u16::from(device.kind.to_le_bytes()[0]);
        let space = ConfigSpace::new(VENDOR, id, class, 1);
        let mut space = space.with_bar(address, WINDOW_SIZE).with_interrupt_pin();

        // The table's size less one, and then two offsets in the first window.
        let control = [device.queue_count.to_le_bytes()[0], 0];
        let body = [
            &control[..],
            &MSIX_TABLE.to_le_bytes(),
            &MSIX_PENDING.to_le_bytes(),
        ];
        let msix_control = space.add_capability(msix::CAPABILITY, &body.concat()) + 2;
        space.let_guest_write(
            msix_control,
            &(msix::ENABLED | msix::ALL_MASKED).to_le_bytes(),
        );

        // The third field is the doorbells' spacing, or the peephole's data.
        let mut add = |kind, offset: u32, length: u32| {
            let fields = [offset, length, 0].map(u32::to_le_bytes);
            let body = [&[20, kind, 0, 0, 0, 0], fields.as_flattened()].concat();
            space.add_capability(VENDOR_CAPABILITY, &body)
        };
        for (kind, offset) in [
            (1, COMMON),
            (2, DOORBELL),
            (3, INTERRUPT_STATUS),
            (4, DEVICE_CONFIG),
        ] {
            add(kind, offset, PART_SIZE);
        }
        let start = add(5, 0, 0);
        let peephole = [8, 12, 16].map(|field| start + field);
        space.let_guest_write(peephole[0], &[0xff; 12]);
        Self {
            space,
            msix_control,
            peephole,
        }
    }
}
