//! The values of the keys that say how a VM boots.

use serde_json::{Value, json};

use super::{Sources, key};
use crate::boot::firmware::Choice;
use crate::devices::virtio::Transport;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BootFrom {
    #[default]
    Auto,
    /// Through firmware, and the disk's own boot loader.
    Disk,
    Kernel,
}

#[derive(Clone, Debug)]
pub struct Boot {
    pub from: BootFrom,
    /// A flaw in it stops only a VM that needs firmware.
    pub firmware: Result<Choice, String>,
    /// Whether `--firmware` was given, which asks for a boot by firmware as the key does not.
    pub has_firmware_flag: bool,
    /// `None` leaves it to the kernel's drivers.
    pub transport: Option<Transport>,
}

impl Boot {
    pub(super) fn new(sources: &Sources) -> anyhow::Result<Self> {
        let firmware = sources.get(key::FIRMWARE, |text| {
            firmware(text).ok_or("expected bios or efi; name an image with --firmware FILE")
        });
        Ok(Self {
            from: sources.get(key::BOOT_FROM, boot_from)?.unwrap_or_default(),
            firmware: (firmware.map(Option::unwrap_or_default)).map_err(|it| format!("{it:#}")),
            has_firmware_flag: false,
            transport: sources.get(key::TRANSPORT, transport)?.flatten(),
        })
    }

    /// `--firmware` takes a file too.
    pub fn use_firmware(&mut self, given: &std::path::Path) {
        let named = given.to_str().and_then(firmware);
        self.firmware = Ok(named.unwrap_or_else(|| Choice::File(given.into())));
        self.has_firmware_flag = true;
    }

    pub(super) fn effective(&self) -> [(&'static str, Value); 3] {
        let from = match self.from {
            BootFrom::Auto => "auto",
            BootFrom::Disk => "disk",
            BootFrom::Kernel => "kernel",
        };
        let firmware = match &self.firmware {
            Ok(Choice::Bios) => json!("bios"),
            Ok(Choice::Efi) => json!("efi"),
            Ok(Choice::File(path)) => json!(path.to_string_lossy()),
            Err(_) => Value::Null,
        };
        [
            (key::BOOT_FROM, json!(from)),
            (key::FIRMWARE, firmware),
            (
                key::TRANSPORT,
                self.transport.map_or(json!("auto"), |it| json!(it)),
            ),
        ]
    }
}

fn boot_from(text: &str) -> Result<BootFrom, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(BootFrom::Auto),
        "disk" => Ok(BootFrom::Disk),
        "kernel" => Ok(BootFrom::Kernel),
        _ => Err("expected auto, disk or kernel"),
    }
}

fn firmware(text: &str) -> Option<Choice> {
    match text.to_ascii_lowercase().as_str() {
        "bios" | "" => Some(Choice::Bios),
        "efi" | "uefi" => Some(Choice::Efi),
        _ => None,
    }
}

fn transport(text: &str) -> Result<Option<Transport>, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(None),
        "mmio" => Ok(Some(Transport::Mmio)),
        "pci" => Ok(Some(Transport::Pci)),
        _ => Err("expected auto, mmio or pci"),
    }
}
