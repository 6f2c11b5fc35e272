//! Decides whether a VM boots through firmware, and gives that firmware its variables.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};

use crate::block::Disk;
use crate::boot::firmware::boot_loaders::BootLoaders;
use crate::boot::firmware::{Choice, Firmware, Variables, variables};
use crate::command;
use crate::config::{BootFrom, Config};
use crate::devices::virtio::Transport;
use crate::migration::FirmwareEntry;

/// With less, OVMF stops before it has a console.
const LEAST_MIB_FOR_UEFI: u64 = 64;

/// `auto` leaves to a kernel all that the first release booted that way.
pub fn is_wanted(config: &Config, request: &command::Args, disks: &[Arc<Disk>]) -> bool {
    let first_hard_disk = disks.first().filter(|_| !config.disks.is_empty());
    match config.boot.from {
        BootFrom::Disk => true,
        BootFrom::Kernel => false,
        BootFrom::Auto if request.demands_host_files() || names_a_kernel(config) => false,
        BootFrom::Auto => {
            config.boot.has_firmware_flag || first_hard_disk.is_some_and(|it| !it.is_raw_or_flat())
        }
    }
}

fn names_a_kernel(config: &Config) -> bool {
    config.kernel.is_some() || config.initrd.is_some() || !config.boot_args.is_empty()
}

/// For a VM that boots a kernel: says what the user may have meant instead.
pub fn mention(config: &Config, request: &command::Args, disks: &[Arc<Disk>]) {
    if config.boot.has_firmware_flag {
        log::warn!(
            "--firmware is not used, because a kernel is booted directly; give --boot disk and no \
             command to use it"
        );
    } else if let (Some(disk), BootFrom::Auto, false) = (
        disks.first(),
        config.boot.from,
        request.demands_host_files(),
    ) {
        let flags = match boot_loaders(disk) {
            found if found.for_efi() => "--boot disk --firmware efi",
            found if found.for_bios => "--boot disk",
            _ => return,
        };
        let name = disk.path().display();
        log::info!("{name} has a boot loader; to boot the disk's own kernel, give {flags}");
    }
}

pub fn prepare(config: &Config, request: &command::Args, disks: &[Arc<Disk>]) -> Result<Firmware> {
    ensure!(
        !request.demands_host_files(),
        "a command runs on the host's files, and boot.from = disk boots the disk's own system; \
         leave one of them out"
    );
    ensure!(
        config.boot.transport != Some(Transport::Mmio),
        "virtio.transport is mmio, and firmware finds disks only on PCI; set it to auto"
    );
    let Some(first) = disks.first() else {
        bail!("the VM is to boot through firmware, and has no disk; give one with --disk");
    };
    if names_a_kernel(config) {
        log::warn!(
            "boot.kernel, boot.initrd and boot.args are not used, because the disk's boot loader \
             chooses them; give --boot kernel to use them"
        );
    }
    let choice = config.boot.firmware.clone().map_err(|flaw| anyhow!(flaw))?;
    let mut firmware = Firmware::find(&choice)?;
    match &mut firmware.variables {
        Some(variables) => {
            ensure!(
                config.memory_mib >= LEAST_MIB_FOR_UEFI,
                "the guest has {} MiB, and UEFI needs {LEAST_MIB_FOR_UEFI}; raise --memory or memsize",
                config.memory_mib
            );
            set_up(variables, first, disks)?;
        }
        None if choice == Choice::Bios => ensure_bios_can_boot(first)?,
        None => {}
    }
    Ok(firmware)
}

/// The firmware of a VM that has run elsewhere. Its variables come with its state.
pub fn incoming(entry: &FirmwareEntry, disks: &[Arc<Disk>]) -> Firmware {
    let variables = entry.variables.as_ref().map(|stored| {
        let mut variables = Variables {
            contents: vec![0xff; stored.bytes],
            file: None,
        };
        if let Some(disk) = disks
            .first()
            .filter(|it| stored.is_kept && keeps_writes(it))
        {
            keep_beside(disk, |path| variables.reopen(path));
        }
        variables
    });
    Firmware {
        code: Arc::clone(&entry.code),
        variables,
    }
}

/// SeaBIOS would say so too, and then try again for ever.
fn ensure_bios_can_boot(first: &Disk) -> Result<()> {
    let (found, name) = (boot_loaders(first), first.path().display());
    ensure!(
        found.for_bios || !found.for_efi(),
        "{name} has a boot loader only for UEFI, and the firmware is bios; give --firmware efi"
    );
    ensure!(
        found.for_bios,
        "the first disk, {name}, has no boot loader. Put the system's disk first, or give \
         --boot kernel to start its system with the host's kernel."
    );
    Ok(())
}

fn set_up(variables: &mut Variables, first: &Disk, disks: &[Arc<Disk>]) -> Result<()> {
    let stored = variables::path_for(first.path()).map(|path| variables.load(&path));
    if stored.transpose()? != Some(true) {
        let mut found = disks.iter().map(|disk| boot_loaders(disk));
        match found.find(BootLoaders::for_efi) {
            Some(found) if found.has_efi_fallback => {}
            Some(found) => _ = variables.add_boot_options(&found.of_efi_vendors),
            None => {
                let remedy = match boot_loaders(first).for_bios {
                    true => "the first has one for a BIOS, so try --firmware bios",
                    false => "start it from the firmware's shell",
                };
                log::warn!("found no boot loader for UEFI on the disks; {remedy}");
            }
        }
    }
    if keeps_writes(first) {
        keep_beside(first, |path| variables.keep_in(path));
    }
    Ok(())
}

/// Its lock then keeps other VMs off the variables too.
fn keeps_writes(disk: &Disk) -> bool {
    !disk.is_ephemeral() && !disk.is_read_only()
}

fn keep_beside(disk: &Disk, keep: impl FnOnce(&std::path::Path) -> Result<()>) {
    let failure = match variables::path_for(disk.path()) {
        Some(path) => keep(&path)
            .err()
            .map(|error| format!("{}: {error:#}", path.display())),
        None => Some("the first disk is not a file".into()),
    };
    if let Some(failure) = failure {
        log::warn!("the guest's UEFI variables last only until the VM ends; {failure}");
    }
}

fn boot_loaders(disk: &Disk) -> BootLoaders {
    BootLoaders::on(|buffer, offset| disk.peek_at(buffer, offset))
}
