//! Decides what a VM boots, and opens all of it before the VM exists.
//!
//! | Given | The guest runs |
//! |---|---|
//! | A command, or nothing else to boot | The command or a shell, on the host's files |
//! | An initrd or a Multiboot kernel | That, with the serial console on our streams |
//! | Only disks | The system on them, started by our init, with the same console |

use std::fs::File;
use std::sync::Arc;

use anyhow::{Result, ensure};
use pmcvm_protocol::job::Task;

use super::virtio;
use crate::base::ExitReason;
use crate::base::input::in_memory;
use crate::base::sandbox::Policy;
use crate::block::{Access, Allowed, Disk};
use crate::boot::kernel::initramfs::{self, Drivers};
use crate::boot::kernel::{KernelFile, unpacked};
use crate::boot::{Image, Kernel};
use crate::command::{self, Session};
use crate::config::Config;
use crate::devices::console::{self, Tail};
use crate::machine::{Devices, Machine, Payload};

pub struct Guest {
    pub payload: Payload,
    pub kernel_file: KernelFile,
    pub devices: Devices,
    pub disks: Vec<Arc<Disk>>,
    /// What its devices need of the host's files once it runs.
    pub policy: Policy,
    pub frontend: Frontend,
}

/// What stands between the guest and our standard streams.
pub enum Frontend {
    Command(Session),
    Console(Console),
}

/// The serial console, and what is needed to tell a failed boot from its last words.
pub struct Console {
    tail: Tail,
    /// `None` for a guest that is not Linux.
    linux_args: Option<String>,
    disks: Vec<Arc<Disk>>,
}

impl Guest {
    pub fn prepare(config: &Config, request: &command::Args) -> Result<Self> {
        let file = KernelFile::find(config.kernel.as_deref())?;
        let kernel = kernel_in(file.file.try_clone()?, &file)?;
        let mut disks = Vec::new();
        for disk in &config.disks {
            let access = match disk.ephemeral {
                true => Access::Ephemeral,
                false => Access::Write,
            };
            let mut opened = Disk::open(&disk.path, access, &Allowed::default())?;
            opened.write_through = disk.write_through;
            disks.push(Arc::new(opened));
        }
        let boots_its_own = !disks.is_empty() || kernel.is_multiboot() || config.initrd.is_some();
        match boots_its_own && request.command.is_empty() {
            true => Self::with_console(config, request, kernel, file, disks),
            false => Self::with_command(config, request, kernel, file, disks),
        }
    }

    fn with_console(
        config: &Config,
        request: &command::Args,
        kernel: Kernel,
        kernel_file: KernelFile,
        disks: Vec<Arc<Disk>>,
    ) -> Result<Self> {
        ensure!(
            request.writable.is_empty(),
            "--rw is for a command on the host's files, and this guest boots its own. \
             Add `-- COMMAND`, or leave --rw out."
        );
        let (is_linux, mut args) = (!kernel.is_multiboot(), config.boot_args.clone());
        let mut initrd = None;
        if let Some(path) = &config.initrd {
            initrd = Some(Image::open("initrd", path)?);
            if is_linux && !disks.is_empty() {
                args.insert_str(0, "root=/dev/vda ");
            }
        } else if is_linux {
            let root = initramfs::root_disk(&args)?;
            initrd = Some(our_initramfs(
                Drivers::find(&kernel_file)?,
                Task::Boot(root),
            )?);
        }
        let tail = Tail::default();
        Ok(Self {
            devices: Devices {
                console: Box::new(tail.behind(console::Output::new()?)),
                virtio: virtio::devices(Vec::new(), &disks, &virtio::standard())?,
                test_bench: !is_linux,
            },
            frontend: Frontend::Console(Console {
                tail,
                linux_args: is_linux.then(|| args.clone()),
                disks: disks.clone(),
            }),
            payload: Payload {
                kernel,
                initrd,
                args,
            },
            kernel_file,
            disks,
            policy: Policy::NoFiles,
        })
    }

    fn with_command(
        config: &Config,
        request: &command::Args,
        kernel: Kernel,
        file: KernelFile,
        disks: Vec<Arc<Disk>>,
    ) -> Result<Self> {
        if config.initrd.is_some() {
            log::warn!("the initrd is not used, because the command runs on the host's files");
        }
        let drivers = Drivers::find(&file)?;
        let prepared = command::prepare(request, &disks, drivers.folder(&file))?;
        let quiet = if request.boot_log { "" } else { "quiet " };
        let payload = Payload {
            initrd: Some(our_initramfs(drivers, Task::Run(prepared.job))?),
            kernel: unpacked::cached(&file).map_or(Ok(kernel), |copy| kernel_in(copy, &file))?,
            args: format!(
                "{quiet}{} {}",
                command::KERNEL_ARGS.join(" "),
                config.boot_args
            ),
        };
        Ok(Self {
            devices: Devices {
                console: prepared.session.console(),
                virtio: virtio::devices(prepared.devices, &disks, &virtio::standard())?,
                test_bench: payload.kernel.is_multiboot(),
            },
            frontend: Frontend::Command(prepared.session),
            payload,
            kernel_file: file,
            disks,
            policy: match request.writable.is_empty() {
                true => Policy::ReadFiles,
                false => Policy::WriteFiles,
            },
        })
    }
}

impl Frontend {
    pub fn run(self, mut machine: Machine) -> Result<ExitReason> {
        let Console {
            tail,
            linux_args,
            disks,
        } = match self {
            Self::Command(session) => return session.run(machine),
            Self::Console(console) => console,
        };
        connect_standard_input(&mut machine)?;
        let reason = machine.run()?;
        if let (Some(args), ExitReason::Rebooted | ExitReason::PoweredOff) = (linux_args, reason) {
            ensure_root_was_found(&tail.text(), &args, &disks)?;
        }
        Ok(reason)
    }
}

pub fn connect_standard_input(machine: &mut Machine) -> Result<()> {
    let input = console::Input::new(machine.serial_port(), machine.exit_handle().clone())?;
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
         needs the modules virtio_mmio and virtio_blk, and a root= that names a disk such as /dev/vda1"
    );
    Ok(())
}

fn kernel_in(image: File, origin: &KernelFile) -> Result<Kernel> {
    Kernel::new(Image::new(
        image,
        format!("the kernel {}", origin.path.display()),
    )?)
}

fn our_initramfs(drivers: Drivers, task: Task) -> Result<Image> {
    let file = in_memory(&initramfs::build(drivers, task)?)?;
    Image::new(file, "its modules".into())
}
