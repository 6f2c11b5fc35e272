//! The flags that fill a [`Config`].

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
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
    /// The kernel to boot: a path, or an installed release [default: the running one]
    #[arg(long, value_name = "KERNEL")]
    kernel: Option<String>,
    /// The initramfs to boot with
    #[arg(long, value_name = "FILE")]
    initrd: Option<String>,
    /// A disk image, in place of the file's disks; may be repeated
    #[arg(long = "disk", value_name = "FILE")]
    disks: Vec<PathBuf>,
    /// Add to the kernel's command line
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// Guest memory in MiB [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<String>,
    /// Number of vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Turn counters on, and say whether they count the hypervisor: hybrid, guest or vcpu
    #[arg(long, value_name = "MODE")]
    freeze_mode: Option<FreezeMode>,
    /// The VM's name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
}

impl SettingsArgs {
    pub fn file(&self) -> Option<&PathBuf> {
        self.file.as_ref()
    }

    /// Merges the file and the flags, validates the result and logs its warnings.
    pub fn load(&self) -> Result<Config> {
        let mut sources = self.overrides.over(self.file.as_ref())?;
        for (flag, key, value) in [
            ("--kernel", key::KERNEL, &self.kernel),
            ("--initrd", key::INITRD, &self.initrd),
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
        let mut config = Config::new(&sources)?;
        for args in &self.append {
            config.boot_args = format!("{} {args}", config.boot_args).trim().to_owned();
        }
        Ok(config)
    }
}
