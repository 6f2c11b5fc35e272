//! Decides what a VM boots, and opens all of it before the VM exists.
//!
//! | Given | The guest runs |
//! |---|---|
//! | A command, `start`, or nothing else to boot | Commands or a shell, on the host's files |
//! | An initrd or a Multiboot kernel | That, with the serial console on our streams |
//! | Only raw or flat disks | The system on them, started by our init, with the same console |
//! | Other disks, or firmware | The disk's own boot loader, with the same console |

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use pmcvm_protocol::job::Task;

use super::console::Console;
use super::{disks, firmware, virtio};
use crate::base::ExitReason;
use crate::base::input::in_memory;
use crate::base::sandbox::Policy;
use crate::block::Disk;
use crate::boot::kernel::initramfs::{self, Drivers};
use crate::boot::kernel::{KernelFile, unpacked};
use crate::boot::{Image, Kernel};
use crate::command::{self, Equipment, Supervisor};
use crate::config::Config;
use crate::devices::console;
use crate::devices::virtio::{Device, Transport};
use crate::machine::{Devices, Machine, Payload, Platform, Start};
use crate::network::{Passt, Resolvers};

pub struct Guest {
    pub start: Start,
    /// `None` if the disk's boot loader chooses it.
    pub kernel_file: Option<KernelFile>,
    pub devices: Devices,
    pub disks: Vec<Arc<Disk>>,
    /// What its devices need of the host's files once it runs.
    pub policy: Policy,
    pub frontend: Frontend,
    pub passt: Option<Passt>,
}

/// What stands between the guest and our standard streams.
pub enum Frontend {
    Command(Supervisor),
    Console(Console),
}

/// What differs between the ways to boot.
struct Recipe {
    start: Start,
    platform: Platform,
    /// With the devices that only it has.
    command: Option<(Supervisor, Vec<Box<dyn Device>>)>,
    linux_args: Option<String>,
}

impl Guest {
    pub fn prepare(config: &Config, request: &command::Args) -> Result<Self> {
        let disks = disks::open(config)?;
        let resolvers = config.network.is_some().then(Resolvers::of_host);
        let (recipe, kernel_file) = if firmware::is_wanted(config, request, &disks) {
            let recipe = Recipe {
                start: Start::Firmware,
                platform: Platform::Pc(firmware::prepare(config, request, &disks)?),
                command: None,
                linux_args: None,
            };
            (recipe, None)
        } else {
            firmware::mention(config, request, &disks);
            let file = KernelFile::find(config.kernel.as_deref())?;
            let kernel = kernel_in(file.file.try_clone()?, &file)?;
            let boots_its_own =
                !config.disks.is_empty() || kernel.is_multiboot() || config.initrd.is_some();
            let recipe = match boots_its_own && !request.demands_host_files() {
                true => Recipe::for_kernel(config, kernel, &file)?,
                false => {
                    Recipe::for_command(config, request, kernel, &file, &disks, resolvers.as_ref())?
                }
            };
            (recipe, Some(file))
        };

        let (console, of_command, policy, frontend) = match recipe.command {
            Some((supervisor, devices)) => {
                let policy = match request.writable.is_empty() {
                    true => Policy::ReadFiles,
                    false => Policy::WriteFiles,
                };
                (
                    supervisor.console(),
                    devices,
                    policy,
                    Frontend::Command(supervisor),
                )
            }
            None => {
                request.ensure_unused()?;
                let output = Box::new(console::Output::new()?) as _;
                let console = Console {
                    linux_args: recipe.linux_args,
                    disks: disks.clone(),
                };
                (
                    output,
                    Vec::new(),
                    Policy::NoFiles,
                    Frontend::Console(console),
                )
            }
        };
        let network = config.network.as_ref().zip(resolvers);
        let network = network.map(|(ports, resolvers)| Passt::start(ports, &resolvers, None));
        let (passt, link) = network.transpose()?.unzip();
        Ok(Self {
            passt,
            start: recipe.start,
            kernel_file,
            devices: Devices {
                console,
                virtio: virtio::devices(of_command, &disks, &virtio::standard(), link)?,
                platform: recipe.platform,
            },
            disks,
            policy,
            frontend,
        })
    }
}

impl Recipe {
    fn for_kernel(config: &Config, kernel: Kernel, file: &KernelFile) -> Result<Self> {
        let (is_linux, mut args) = (!kernel.is_multiboot(), config.boot_args.clone());
        let (mut initrd, mut transport) = (None, config.boot.transport);
        if let Some(path) = &config.initrd {
            initrd = Some(Image::open("initrd", path)?);
            if is_linux && !config.disks.is_empty() {
                args.insert_str(0, "root=/dev/vda ");
                // An initrd needs no modules of ours, so a kernel that hides its own is no failure.
                transport =
                    Drivers::find(file, transport).map_or(transport, |it| Some(it.transport));
            }
        } else if is_linux {
            let root = initramfs::root_disk(&args)?;
            let drivers = Drivers::find(file, transport)?;
            transport = Some(drivers.transport);
            initrd = Some(our_initramfs(config, drivers, Task::Boot(root))?);
        }
        let linux_args = is_linux.then(|| args.clone());
        Ok(Self {
            linux_args,
            ..Self::direct(
                Payload {
                    kernel,
                    initrd,
                    args,
                },
                transport.unwrap_or_default(),
            )
        })
    }

    fn for_command(
        config: &Config,
        request: &command::Args,
        kernel: Kernel,
        file: &KernelFile,
        disks: &[Arc<Disk>],
        resolvers: Option<&Resolvers>,
    ) -> Result<Self> {
        if config.initrd.is_some() {
            log::warn!("the initrd is not used, because the command runs on the host's files");
        }
        let drivers = Drivers::find(file, config.boot.transport)?;
        let modules = drivers.folder(file);
        let prepared = command::prepare(
            request,
            Equipment {
                disks,
                resolvers,
                modules,
            },
        )?;
        let transport = drivers.transport;
        let quiet = if request.boot_log { "" } else { "quiet " };
        // It spares the kernel the search for a bus that is not there.
        let no_pci = if transport == Transport::Mmio {
            "pci=off "
        } else {
            ""
        };
        let payload = Payload {
            initrd: Some(our_initramfs(config, drivers, Task::Serve(prepared.job))?),
            kernel: unpacked::cached(file).map_or(Ok(kernel), |copy| kernel_in(copy, file))?,
            args: format!(
                "{quiet}{no_pci}{} {}",
                command::KERNEL_ARGS.join(" "),
                config.boot_args
            ),
        };
        Ok(Self {
            command: Some((prepared.supervisor, prepared.devices)),
            ..Self::direct(payload, transport)
        })
    }

    fn direct(payload: Payload, transport: Transport) -> Self {
        Self {
            platform: Platform::Minimal {
                transport,
                test_bench: payload.kernel.is_multiboot(),
            },
            start: Start::Boot(payload.into()),
            command: None,
            linux_args: None,
        }
    }
}

impl Frontend {
    pub fn run(self, machine: Machine) -> Result<ExitReason> {
        match self {
            Self::Command(supervisor) => supervisor.run(machine),
            Self::Console(console) => console.run(machine),
        }
    }
}

fn kernel_in(image: File, origin: &KernelFile) -> Result<Kernel> {
    Kernel::new(Image::new(
        image,
        format!("the kernel {}", origin.path.display()),
    )?)
}

fn our_initramfs(config: &Config, mut drivers: Drivers, task: Task) -> Result<Image> {
    drivers.has_network = config.network.is_some();
    let file = in_memory(&initramfs::build(drivers, task)?)?;
    Image::new(file, "its modules".into())
}
