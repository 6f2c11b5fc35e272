//! The flags that fill a [`Config`].

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use vpmc::FreezeMode;

use crate::config::{Config, Sources, key};

/// `--set`, which every verb that reads settings takes.
#[derive(Args)]
pub struct Overrides {
    /// Set a .vmx key, whatever the file says
    #[arg(long = "set", value_name = "KEY=VALUE")]
    assignments: Vec<String>,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.assignments.is_empty()
    }

    /// The file's settings, with these on top.
    pub fn over(&self, file: Option<&PathBuf>) -> Result<Sources> {
        let mut sources =
            file.map_or_else(|| Ok(Sources::default()), |file| Sources::read(file))?;
        for assignment in &self.assignments {
            sources.assign(assignment)?;
        }
        Ok(sources)
    }
}

/// Everything on the command line that describes a VM.
#[derive(Args)]
pub struct SettingsArgs {
    /// The VM's settings; flags win over them
    #[arg(value_name = "FILE.vmx")]
    file: Option<PathBuf>,
    /// What to boot: disk (with its own boot loader), kernel, or auto [default: auto]
    #[arg(long, value_name = "FROM")]
    boot: Option<String>,
    /// Boot the disk through this firmware: bios, efi, or an image [default: bios]
    #[arg(long, value_name = "FIRMWARE")]
    firmware: Option<PathBuf>,
    /// The kernel to boot: a path, or an installed release [default: the running one]
    #[arg(long, value_name = "KERNEL", value_parser = any_path())]
    kernel: Option<PathBuf>,
    /// The initramfs to boot with
    #[arg(long, value_name = "FILE", value_parser = any_path())]
    initrd: Option<PathBuf>,
    /// A disk image, in place of the file's disks; may be repeated
    #[arg(long = "disk", value_name = "FILE")]
    disks: Vec<PathBuf>,
    /// A folder, besides its own, in which a disk may have its backing files; may be repeated
    #[arg(long = "allow", value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    allowed: Vec<PathBuf>,
    /// Leave every disk image unchanged, and throw the guest's writes away at the end
    #[arg(long)]
    ephemeral: bool,
    /// Add to the kernel's command line
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// Guest memory, in MiB or with a unit as in 4G [default: 512]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Number of vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Turn counters on, and say whether they count the hypervisor: hybrid, guest or vcpu
    #[arg(long, value_name = "MODE")]
    freeze_mode: Option<FreezeMode>,
    #[command(flatten)]
    network: super::network::Args,
    /// The VM's name
    #[arg(long)]
    pub name: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
}

/// Also an empty one, which takes back what the file says.
fn any_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

impl SettingsArgs {
    pub fn file(&self) -> Option<&PathBuf> {
        self.file.as_ref()
    }

    /// Merges the file and the flags, validates the result and logs its warnings.
    pub fn load(&self) -> Result<Config> {
        let mut sources = self.overrides.over(self.file.as_ref())?;
        sources.ephemeral = self.ephemeral;
        // A path need not be text, so these two are filled in below.
        let cleared = |path: &Option<PathBuf>| path.as_ref().map(|_| String::new());
        for (flag, key, value) in [
            ("--kernel", key::KERNEL, &cleared(&self.kernel)),
            ("--initrd", key::INITRD, &cleared(&self.initrd)),
            ("--boot", key::BOOT_FROM, &self.boot),
            ("--memory", key::MEMORY, &self.memory),
            ("--cpus", key::VCPUS, &self.cpus),
            ("--name", key::NAME, &self.name),
        ] {
            if let Some(value) = value {
                sources.set(flag, key, value);
            }
        }
        if let Some(mode) = self.freeze_mode {
            sources.set("--freeze-mode", key::FREEZE_MODE, &mode.to_string());
            sources.set("--freeze-mode", key::ENABLE, "TRUE");
        }
        if !self.disks.is_empty() {
            sources.replace_disks(&self.disks);
        }
        let network = self.network.terms()?;
        if let Some(is_connected) = network.is_connected {
            sources.set(
                "--net",
                key::NETWORK,
                if is_connected { "user" } else { "none" },
            );
        }
        let mut config = Config::new(&sources)?;
        config.network = config.network.map(|_| network.published);
        let given = |path: &Option<PathBuf>| path.clone().filter(|it| !it.as_os_str().is_empty());
        config.kernel = given(&self.kernel).or(config.kernel);
        config.initrd = given(&self.initrd).or(config.initrd);
        config.allowed.clone_from(&self.allowed);
        if let Some(firmware) = &self.firmware {
            config.boot.use_firmware(firmware);
        }
        for args in &self.append {
            config.boot_args = format!("{} {args}", config.boot_args).trim().to_owned();
        }
        Ok(config)
    }
}
