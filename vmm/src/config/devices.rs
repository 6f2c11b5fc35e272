//! The devices that a `.vmx` file describes: hard disks, CD images, and the rest, which we do not provide.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{Sources, values};
use crate::block;

/// Disk buses, in the order in which their disks reach the guest.
const BUSES: [&str; 4] = ["scsi", "sata", "nvme", "ide"];
/// Features that have a switch and no device.
const SWITCHES: [(&str, &str); 3] = [
    ("uefi.secureBoot.enabled", "Secure Boot"),
    ("vhv.enable", "nested virtualisation"),
    ("vvtd.enable", "IOMMU"),
];

/// A hard disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Where VMware would attach it, such as `scsi0:0`.
    pub slot: String,
    pub path: PathBuf,
    /// Whether the guest's writes are thrown away.
    pub ephemeral: bool,
    pub write_through: bool,
    /// The slot under which the file has settings for this image, if it has any.
    pub(super) described_as: Option<String>,
}

impl Disk {
    /// Its keys, without those that have their default.
    pub(super) fn effective(&self) -> impl Iterator<Item = (String, Value)> {
        let values = [
            ("fileName", Some(json!(self.path.to_string_lossy()))),
            (
                "mode",
                self.ephemeral.then(|| json!("independent-nonpersistent")),
            ),
            ("writeThrough", self.write_through.then_some(json!(true))),
        ];
        (values.into_iter())
            .filter_map(|(key, value)| Some((format!("{}.{key}", self.slot), value?)))
    }
}

/// The image in a connected CD drive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CdImage {
    pub slot: String,
    pub path: PathBuf,
}

impl CdImage {
    pub(super) fn effective(&self) -> [(String, Value); 2] {
        [
            ("deviceType", json!("cdrom-image")),
            ("fileName", json!(self.path.to_string_lossy())),
        ]
        .map(|(key, value)| (format!("{}.{key}", self.slot), value))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Persistent,
    Nonpersistent,
    /// VMware asks at the end whether to keep the writes.
    Undoable,
}

fn mode(text: &str) -> Result<Mode, &'static str> {
    let text = text.to_ascii_lowercase();
    match text
        .trim_start_matches("independent")
        .trim_start_matches(['-', '_'])
    {
        "" | "persistent" => Ok(Mode::Persistent),
        "nonpersistent" => Ok(Mode::Nonpersistent),
        "undoable" => Ok(Mode::Undoable),
        _ => Err(
            "expected persistent or nonpersistent, either after independent-, or undoable; \
                  or leave every disk unchanged with --ephemeral",
        ),
    }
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
                || position(device).is_some()
                    && matches!(
                        property,
                        "filename" | "devicetype" | "mode" | "writethrough" | "startconnected"
                    )
        })
}

/// Finds the hard disks and CD images, and names all other devices in one warning.
pub fn drives(sources: &Sources) -> Result<(Vec<Disk>, Vec<CdImage>)> {
    let devices: BTreeSet<_> = sources
        .keys()
        .filter_map(|key| Some(key.split_once('.')?.0))
        .collect();
    // A flaw in a key that only feeds the warning must not stop the VM.
    let is_on = |key: &str| matches!(sources.get(key, values::boolean), Ok(Some(true)));
    let (mut disks, mut cd_images) = (Vec::new(), Vec::new());
    let (mut replaced, mut missing) = (Vec::new(), Vec::new());
    for device in devices {
        let present = is_on(&format!("{device}.present"));
        if position(device).is_some() && is_hard_disk(sources, device) {
            if sources.disks.is_some() {
                replaced.push(device);
            } else if let Some(path) = image_in(sources, device)? {
                disks.push(describe(sources, device.into(), path, Some(device))?);
            }
        } else if let Some(path) = cd_image(sources, device) {
            let slot = device.into();
            cd_images.push(CdImage { slot, path });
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
    cd_images.sort_by_key(|image| position(&image.slot));
    for (unit, path) in sources.disks.iter().flatten().enumerate() {
        // What the file says of an image holds however that image is given.
        let names_it = |slot: &&str| {
            let named = sources.path(&format!("{slot}.fileName"));
            matches!(named, Ok(Some(named)) if block::files_of(&named).iter().any(|it| is_same_file(it, path)))
        };
        let described_as = replaced.iter().copied().find(names_it);
        disks.push(describe(
            sources,
            format!("scsi0:{unit}"),
            path.clone(),
            described_as,
        )?);
    }
    refuse_stray_overrides(sources, &disks)?;
    Ok((disks, cd_images))
}

/// A mode that reaches the wrong disk, or none, would have an image overwritten or writes thrown away.
fn refuse_stray_overrides(sources: &Sources, disks: &[Disk]) -> Result<()> {
    for key in sources.keys().filter(|key| sources.is_from_flag(key)) {
        let Some((slot, "mode" | "writethrough")) = key.split_once('.') else {
            continue;
        };
        let has_moved =
            |disk: &&Disk| disk.described_as.as_deref() == Some(slot) && disk.slot != slot;
        if let Some(disk) = disks.iter().find(has_moved) {
            bail!(
                "{}: the file has {} at {slot}, and --disk puts it at {}; give the disks in the \
                 file's order, or set that in the file",
                sources.quote(key),
                disk.path.display(),
                disk.slot
            );
        }
        if position(slot).is_some() && disks.iter().all(|disk| disk.slot != slot) {
            bail!(
                "{}: the VM has no disk at {slot}; `pmcvm config` shows where its disks are",
                sources.quote(key)
            );
        }
    }
    Ok(())
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    a == b || matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

fn describe(
    sources: &Sources,
    slot: String,
    path: PathBuf,
    described_as: Option<&str>,
) -> Result<Disk> {
    // `--set` speaks of the slots that the guest gets.
    let key = |property: &str| {
        let own = format!("{slot}.{property}");
        let in_file = || Some(format!("{}.{property}", described_as?));
        sources.is_from_flag(&own).then_some(own).or_else(in_file)
    };
    let mut ephemeral = sources.ephemeral;
    if !ephemeral && let Some(key) = key("mode") {
        let mode = sources.get(&key, mode)?.unwrap_or(Mode::Persistent);
        if mode == Mode::Undoable {
            log::warn!(
                "{}: the guest's writes to this disk are thrown away at the end; set it to \
                 persistent to keep them",
                sources.quote(&key)
            );
        }
        ephemeral = mode != Mode::Persistent;
    }
    let write_through = key("writeThrough").map(|key| sources.get(&key, values::boolean));
    Ok(Disk {
        write_through: write_through.transpose()?.flatten().unwrap_or(false),
        described_as: described_as.map(String::from),
        slot,
        path,
        ephemeral,
    })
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
        "" => {
            let name = hint(sources, device, "fileName");
            let is_hosts_drive = ["auto detect", "emptybackingstring"].contains(&name.as_str())
                || name.is_empty() && hint(sources, device, "autodetect") == "true";
            !(name.ends_with(".iso") || is_hosts_drive)
        }
        kind => kind.ends_with("disk"),
    }
}

/// A VM can do without its CD, so a flaw in these keys only leaves the drive out.
fn cd_image(sources: &Sources, slot: &str) -> Option<PathBuf> {
    position(slot)?;
    let is_image = match hint(sources, slot, "deviceType").as_str() {
        "" => hint(sources, slot, "fileName").ends_with(".iso"),
        kind => kind == "cdrom-image",
    };
    let is_connected = sources.get(&format!("{slot}.startConnected"), values::boolean);
    image_in(sources, slot)
        .ok()?
        .filter(|_| is_image && !matches!(is_connected, Ok(Some(false))))
}

/// Whether a user would notice that this device is absent, and has no other warning of it.
fn is_missed(sources: &Sources, device: &str) -> bool {
    let is_plumbing = controller(device).is_some() || device.starts_with("pcibridge");
    let is_on_usb = device.starts_with("usb") && device.contains(':');
    let is_console = device == "serial0" && hint(sources, device, "fileType").is_empty();
    !(is_plumbing || is_on_usb || is_console || device == "ethernet0")
}

fn image_in(sources: &Sources, slot: &str) -> Result<Option<PathBuf>> {
    let present = |device: &str| sources.get(&format!("{device}.present"), values::boolean);
    let controller = slot
        .split_once(':')
        .map_or(slot, |(controller, _)| controller);
    if present(controller)? == Some(false) || present(slot)? == Some(false) {
        return Ok(None);
    }
    match sources.path(&format!("{slot}.fileName"))? {
        Some(path) => Ok(Some(path)),
        None if present(slot)?.is_none() => Ok(None),
        None => bail!(
            "{}{slot}.present is TRUE, but {slot}.fileName names no disk; name one, or set it to FALSE",
            sources.locate(&format!("{slot}.present"))
        ),
    }
}
