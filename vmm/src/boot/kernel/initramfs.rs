//! The initramfs that is made at start-up: our init, its job, and the modules that the job needs.

use std::ffi::CString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use pmcvm_protocol::job::{JOB_PATH, Job, RootDisk, Task};

use super::modules::{Module, Need, Tree};
use super::{KernelFile, module_index};
use crate::devices::virtio::{self, Transport};

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

const fn need(module: &'static str, option: &'static str) -> Need<'static> {
    let option = Some(option);
    Need { module, option }
}

/// For a module that the guest may do without.
const fn wish(module: &'static str) -> Need<'static> {
    Need {
        module,
        option: None,
    }
}

const MMIO: Need = need("virtio_mmio", "CONFIG_VIRTIO_MMIO or CONFIG_VIRTIO_PCI");
const PCI: Need = need("virtio_pci", "CONFIG_VIRTIO_PCI");
const DISKS: Need = need("virtio_blk", "CONFIG_VIRTIO_BLK");
const NETWORK: Need = need("virtio_net", "CONFIG_VIRTIO_NET");
/// A disk may lack this kernel's modules, and without these it cannot hear `pmcvm shutdown`.
const POWER_BUTTON: [Need; 2] = [wish("button"), wish("evdev")];
const HOST_FILES: [Need; 3] = [
    need("virtio_console", "CONFIG_VIRTIO_CONSOLE"),
    need("virtiofs", "CONFIG_VIRTIO_FS"),
    need("overlay", "CONFIG_OVERLAY_FS"),
];
/// File systems ask for this checksum by name as they mount, so it is not among their dependencies.
const CHECKSUM: Need = wish("crc32c_generic");

/// Where a kernel's modules are, if they can be found.
pub struct Drivers {
    release: String,
    tree: Option<Tree>,
    pub transport: Transport,
    pub has_network: bool,
}

impl Drivers {
    /// Unless a transport is `wanted`, it is MMIO, or PCI for a kernel that is known to have only that.
    pub fn find(kernel: &KernelFile, wanted: Option<Transport>) -> Result<Self> {
        let release = kernel.release()?;
        let tree = Tree::find(&kernel.path, &release)?;
        let needs_pci = |tree: &Tree| !tree.has(MMIO.module) && tree.has(PCI.module);
        let transport = wanted.unwrap_or_else(|| match tree.as_ref().is_some_and(needs_pci) {
            true => Transport::Pci,
            false => Transport::Mmio,
        });
        Ok(Self {
            release,
            tree,
            transport,
            has_network: false,
        })
    }

    pub fn for_command(&self, has_disks: bool) -> Result<Vec<Module>> {
        self.read(HOST_FILES.into_iter().chain(has_disks.then_some(DISKS)))
    }

    fn for_disk(&self, root: &RootDisk) -> Result<Vec<Module>> {
        let module = match root.file_system.to_str()? {
            "ext2" | "ext3" => "ext4",
            other => other,
        };
        let option = Some("that file system");
        self.read(
            [DISKS, CHECKSUM, Need { module, option }]
                .into_iter()
                .chain(POWER_BUTTON),
        )
    }

    fn read<'a>(&self, needs: impl IntoIterator<Item = Need<'a>>) -> Result<Vec<Module>> {
        let standard = virtio::STANDARD.iter().map(|model| wish(model.driver));
        let standard = standard.chain(self.has_network.then_some(NETWORK));
        let transport = match self.transport {
            Transport::Mmio => MMIO,
            Transport::Pci => PCI,
        };
        let needs = Vec::from_iter([transport].into_iter().chain(needs).chain(standard));
        if let Some(tree) = &self.tree {
            return tree.resolve(&needs);
        }
        let release = &self.release;
        log::warn!(
            "found no modules for the kernel {release}, so it must have these built in: {}. \
             Otherwise put them in /lib/modules/{release}, or in lib/modules/{release} beside it.",
            (needs.iter().filter(|need| need.option.is_some()))
                .map(|need| need.module)
                .collect::<Vec<_>>()
                .join(", ")
        );
        Ok(Vec::new())
    }

    /// Where a guest on the host's files finds the rest of them, if not in the usual place.
    pub fn folder(&self, kernel: &KernelFile) -> Option<PathBuf> {
        module_index::folder_for(kernel, self.tree.as_ref()?, &self.release)
    }
}

pub fn build(drivers: Drivers, task: Task) -> Result<Vec<u8>> {
    let modules = match &task {
        Task::Serve(files) => drivers.for_command(!files.disks.is_empty())?,
        Task::Boot(root) => drivers.for_disk(root)?,
    };
    let mut archive = Archive::default();
    archive.add(b"init", libc::S_IFREG | 0o755, INIT);
    archive.add(b"dev", libc::S_IFDIR | 0o755, &[]);
    archive.add(b"dev/console", libc::S_IFCHR | 0o600, &[]);
    let mut job = Job {
        release: CString::new(drivers.release)?,
        modules: Vec::new(),
        task,
    };
    for module in modules {
        let path = format!("{}.ko", module.name);
        archive.add(path.as_bytes(), libc::S_IFREG | 0o600, &module.image);
        job.modules.push(CString::new(path)?);
    }
    archive.add(JOB_PATH.to_bytes(), libc::S_IFREG | 0o600, &job.encode());
    archive.add(b"TRAILER!!!", 0, &[]);
    Ok(archive.0)
}

/// The root file system that a kernel command line asks for. As in Linux, the last value wins.
pub fn root_disk(command_line: &str) -> Result<RootDisk> {
    let words = || {
        command_line
            .split_whitespace()
            .take_while(|&word| word != "--")
    };
    let value = |key| words().filter_map(|word| word.strip_prefix(key)).last();
    let device = value("root=");
    if let Some(device) = device.filter(|device| !device.starts_with("/dev/vd")) {
        bail!(
            "root={device} cannot be found without the system's own --initrd. Leave it out to have \
             the root found for you, or name a virtio disk such as /dev/vda1."
        );
    }
    Ok(RootDisk {
        device: device.map(CString::new).transpose()?,
        file_system: CString::new(value("rootfstype=").unwrap_or("ext4"))?,
        options: CString::new(value("rootflags=").unwrap_or_default())?,
        read_only: words().filter(|word| ["ro", "rw"].contains(word)).last() == Some("ro"),
        init: CString::new(value("init=").unwrap_or("/sbin/init"))?,
    })
}

/// See Linux's Documentation/driver-api/early-userspace/buffer-format.rst.
#[derive(Default)]
struct Archive(Vec<u8>);

impl Archive {
    fn add(&mut self, name: &[u8], mode: u32, content: &[u8]) {
        // The only device node is the console, and other files ignore the number.
        let (major, minor) = (5, 1);
        let (size, name_size) = (content.len(), name.len() + 1);
        let fields = [
            0,
            mode as usize,
            0,
            0,
            1,
            0,
            size,
            0,
            0,
            major,
            minor,
            name_size,
            0,
        ];
        let header = fields.map(|field| format!("{field:08x}")).concat();
        for part in [
            &[b"070701", header.as_bytes(), name, b"\0"].concat(),
            content,
        ] {
            self.0.extend_from_slice(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }
}
