//! The devices that a `.vmx` file describes: hard disks, and the rest, which we do not provide.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::{Sources, values};

/// Disk buses, in the order in which their disks reach the guest.
const BUSES: [&str; 4] = ["scsi", "sata", "nvme", "ide"];
/// Features that are switched on with `NAME.enable`.
const SWITCHES: [(&str, &str); 2] = [
    ("vhv.enable", "nested virtualisation"),
    ("vvtd.enable", "IOMMU"),
];

/// A hard disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Where VMware would attach it, such as `scsi0:0`.
    pub slot: String,
    pub path: PathBuf,
}

/// The bus and number of a disk controller such as `scsi0`.
fn controller(name: &str) -> Option<(usize, u8)> {
    let mut buses = BUSES.iter().enumerate();
    buses.find_map(|(bus, prefix)| Some((bus, name.strip_prefix(prefix)?.parse().ok()?)))
}

/// The place in the disk order of a name such as `scsi0:1`.
fn position(name: &str) -> Option<((usize, u8), u8)> {
    let (name, unit) = name.split_once(':')?;
    Some((controller(name)?, unit.parse().ok()?))
}

pub fn is_device_key(key: &str) -> bool {
    key.to_ascii_lowercase()
        .split_once('.')
        .is_some_and(|(device, property)| {
            property == "present"
                || position(device).is_some() && matches!(property, "filename" | "devicetype")
        })
}

/// Finds the hard disks, and names all other devices in one warning.
pub fn disks(sources: &Sources) -> Result<Vec<Disk>> {
    let devices: BTreeSet<_> = sources
        .keys()
        .filter_map(|key| Some(key.split_once('.')?.0))
        .collect();
    // A flaw in a key that only feeds the warning must not stop the VM.
    let is_on = |key: &str| matches!(sources.get(key, values::boolean), Ok(Some(true)));
    let mut disks = Vec::new();
    let mut missing = Vec::new();
    for device in devices {
        let present = is_on(&format!("{device}.present"));
        if position(device).is_some() && is_hard_disk(sources, device) {
            if sources.disks.is_none() {
                disks.extend(hard_disk(sources, device)?);
            }
        } else if present && is_missed(sources, device) {
            missing.push(device);
        }
    }
    missing.extend(
        SWITCHES
            .iter()
            .filter(|(key, _)| is_on(key))
            .map(|(_, name)| name),
    );
    if !missing.is_empty() {
        log::warn!(
            "the guest runs without what pmcvm does not provide: {}",
            missing.join(", ")
        );
    }
    disks.sort_by_key(|disk| position(&disk.slot));
    let from_flags = sources.disks.iter().flatten().enumerate();
    disks.extend(from_flags.map(|(unit, path)| Disk {
        slot: format!("scsi0:{unit}"),
        path: path.clone(),
    }));
    Ok(disks)
}

/// A property that only classifies a device, in lower case. Empty if it cannot be read.
fn hint(sources: &Sources, device: &str, property: &str) -> String {
    let value = sources.get(&format!("{device}.{property}"), values::text);
    value
        .ok()
        .flatten()
        .unwrap_or_default()
        .to_ascii_lowercase()
}

fn is_hard_disk(sources: &Sources, device: &str) -> bool {
    match hint(sources, device, "deviceType").as_str() {
        "" => !hint(sources, device, "fileName").ends_with(".iso"),
        kind => kind.ends_with("disk"),
    }
}

/// Whether a user would notice that this device is absent.
fn is_missed(sources: &Sources, device: &str) -> bool {
    let is_plumbing = controller(device).is_some() || device.starts_with("pcibridge");
    let is_on_usb = device.starts_with("usb") && device.contains(':');
    let is_console = device == "serial0" && hint(sources, device, "fileType").is_empty();
    !(is_plumbing || is_on_usb || is_console)
}

fn hard_disk(sources: &Sources, slot: &str) -> Result<Option<Disk>> {
    let present = |device: &str| sources.get(&format!("{device}.present"), values::boolean);
    let controller = slot
        .split_once(':')
        .map_or(slot, |(controller, _)| controller);
    if present(controller)? == Some(false) || present(slot)? == Some(false) {
        return Ok(None);
    }
    match sources.path(&format!("{slot}.fileName"))? {
        Some(path) => Ok(Some(Disk {
            slot: slot.to_owned(),
            path,
        })),
        None if present(slot)?.is_none() => Ok(None),
        None => bail!(
            "{}{slot}.present is TRUE, but {slot}.fileName names no disk; name one, or set it to FALSE",
            sources.locate(&format!("{slot}.present"))
        ),
    }
}
