//! The one description of a VM, whether it boots, is restored or migrates here.

use std::io::Write;
use std::ops::RangeInclusive;
use std::sync::mpsc;
use std::time::Duration;

use vpmc::Plan;
use vpmc_kvm::Notice;

use super::Processor;
use crate::boot::firmware::Firmware;
use crate::boot::{Image, Kernel};
use crate::devices::virtio;

pub const MEMORY_MIB: RangeInclusive<u64> = 4..=16 << 20;
/// Higher APIC IDs would need interrupt remapping.
pub const VCPUS: RangeInclusive<u8> = 1..=254;

pub struct VmSpec {
    pub memory_mib: u64,
    pub vcpus: u8,
    /// Where the vCPUs may run. Empty means anywhere.
    pub host_cpus: Vec<usize>,
    pub plan: Plan,
    pub notices: Notices,
    pub timeout: Option<Duration>,
    pub devices: Devices,
    pub start: Start,
}

/// What becomes of the news that a count is less than right.
pub enum Notices {
    Log,
    /// A loss ends the VM, as `vpmc.strict` asks.
    Strict,
    Send(mpsc::Sender<Notice>),
}

pub struct Devices {
    /// Takes what the guest writes to its serial port.
    pub console: Box<dyn Write + Send>,
    /// The guest finds them in this order.
    pub virtio: Vec<Box<dyn virtio::Device>>,
    pub platform: Platform,
}

/// What a VM has besides its serial port and its virtio devices.
pub enum Platform {
    /// Only what a kernel needs that is booted directly. A reboot ends the VM.
    Minimal {
        transport: virtio::Transport,
        /// Whether it has the devices of a Multiboot guest.
        test_bench: bool,
    },
    /// A PC with virtio on PCI, whose reboot starts this firmware again.
    Pc(Firmware),
}

pub enum Start {
    /// For a minimal platform.
    Boot(Box<Payload>),
    /// For a PC.
    Firmware,
    /// The guest has run elsewhere, on this processor. The machine starts paused, and waits for
    /// [`MachineHandle::restore`](super::MachineHandle::restore).
    Incoming(Processor),
}

pub struct Payload {
    pub kernel: Kernel,
    pub initrd: Option<Image>,
    pub args: String,
}

impl Notices {
    pub fn strict_if(strict: bool) -> Self {
        if strict { Self::Strict } else { Self::Log }
    }
}
