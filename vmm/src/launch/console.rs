//! Runs a guest that has its serial console on our standard streams.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::base::{ExitReason, lock};
use crate::block::Disk;
use crate::devices::console::{Input, SilenceWatch, WRAP_LINES};
use crate::machine::Machine;

/// What is needed to tell a failed boot from its last words.
pub struct Console {
    /// `None` unless we boot Linux.
    pub linux_args: Option<String>,
    pub disks: Vec<Arc<Disk>>,
}

impl Console {
    pub fn run(self, mut machine: Machine) -> Result<ExitReason> {
        connect_standard_input(&mut machine)?;
        let has_firmware = machine.has_firmware();
        if has_firmware {
            let watch = SilenceWatch::new(machine.serial_port(), machine.exit_handle().clone())?;
            machine.subscribe(watch);
        }
        let tail = machine.console_tail();
        let reason = machine.run();
        if has_firmware && io::stdout().is_terminal() {
            _ = io::stdout()
                .write_all(WRAP_LINES)
                .and_then(|()| io::stdout().flush());
        }
        let reason = reason?;
        if let (Some(args), ExitReason::Rebooted | ExitReason::PoweredOff) =
            (self.linux_args, reason)
        {
            ensure_root_was_found(&tail.text(), &args, &self.disks)?;
        }
        Ok(reason)
    }
}

pub fn connect_standard_input(machine: &mut Machine) -> Result<()> {
    if machine.has_firmware() && io::stdin().is_terminal() {
        lock(&machine.serial_port()).serve_pollers();
    }
    let input = Input::new(machine.serial_port(), machine.exit_handle().clone())?;
    machine.subscribe(input);
    Ok(())
}

/// An initramfs that gives up may reboot in good order, which would pass for success.
fn ensure_root_was_found(console: &str, args: &str, disks: &[Arc<Disk>]) -> Result<()> {
    const LAST_WORDS: [&str; 4] = [
        // initramfs-tools
        "automatically due to panic= boot argument",
        "dracut: Refusing to continue",
        "dracut Warning: Boot has failed",
        "Warning: Could not boot.",
    ];
    // We put one there ourselves, for an initramfs that may or may not want it.
    let mut roots = args
        .split_whitespace()
        .filter_map(|it| it.strip_prefix("root="));
    let names_a_disk = roots
        .nth(1)
        .is_some_and(|root| !root.contains("ram") && !root.contains("nfs"));
    let never_looked =
        names_a_disk && !disks.is_empty() && !disks.iter().any(|it| it.has_been_read());
    ensure!(
        !(never_looked || LAST_WORDS.iter().any(|words| console.contains(words))),
        "the guest's initramfs gave up before it had a root file system; its console says why. It \
         needs the module virtio_blk, a root= that names a disk such as /dev/vda1, and either \
         virtio_mmio or, with `--set virtio.transport=pci`, virtio_pci"
    );
    Ok(())
}
