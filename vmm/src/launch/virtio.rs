//! Which virtio devices a VM has, whichever way it starts.

use std::sync::Arc;

use anyhow::Result;

use crate::base::Incompatible;
use crate::block::Disk;
use crate::devices::virtio::{Block, Device, Net, STANDARD};
use crate::network::Link;

/// The names of the standard devices, which a VM that boots now gets.
pub fn standard() -> Vec<String> {
    STANDARD.iter().map(|model| model.name.into()).collect()
}

/// `of_command` are those of a command on the host's files, and are empty for any other guest.
///
/// The order is the guest's, and that of a saved state. The init expects a command's devices first.
pub fn devices(
    of_command: Vec<Box<dyn Device>>,
    disks: &[Arc<Disk>],
    standard: &[String],
    network: Option<Link>,
) -> Result<Vec<Box<dyn Device>>> {
    let mut devices = of_command;
    for (number, disk) in disks.iter().enumerate() {
        devices.push(Box::new(Block::new(Arc::clone(disk), number)));
    }
    for name in standard {
        let model = STANDARD
            .iter()
            .find(|model| model.name == name)
            .ok_or_else(|| {
                Incompatible(format!(
                    "this host cannot run the VM: its pmcvm has no device {name:?}; \
                 use the release that started the VM, or a later one"
                ))
            })?;
        devices.push((model.create)());
    }
    if let Some(link) = network {
        devices.push(Box::new(Net::new(link)));
    }
    Ok(devices)
}

#[test]
fn a_device_from_a_later_release_is_refused_by_name() {
    let error = devices(Vec::new(), &[], &["teleporter".into()], None)
        .err()
        .unwrap();
    assert!(error.is::<Incompatible>() && error.to_string().contains("\"teleporter\""));
}
