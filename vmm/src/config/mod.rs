//! Flags and a `.vmx` file, merged into one validated description of a VM.

mod boot;
mod devices;
mod events;
mod hazards;
pub mod key;
pub mod network;
mod sources;
mod values;
mod vmx;

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use vpmc::{Model, Settings};

pub use boot::{Boot, BootFrom};
pub use devices::{CdImage, Disk};
pub use events::is_model_specific;
pub use sources::Sources;
pub use values::{cpu_list, spell_cpu_list};

use crate::machine::{MEMORY_MIB, VCPUS};
use crate::network::PublishedPort;

const DEFAULT_MEMORY_MIB: u64 = 512;
/// The first of VMware's virtual hardware versions to have counters.
const COUNTERS_HARDWARE_VERSION: u8 = 9;

/// What the user asked for. Nothing here depends on the host, and no file is held open.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: Option<String>,
    pub memory_mib: u64,
    pub vcpus: u8,
    /// The host CPUs that vCPUs may run on, sorted. Empty means all.
    pub affinity: Vec<usize>,
    /// A path, or a bare release name such as `6.1.0-18-amd64`.
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    /// Additions to the kernel's command line.
    pub boot_args: String,
    pub boot: Boot,
    pub disks: Vec<Disk>,
    pub cd_images: Vec<CdImage>,
    /// The folders, besides its own, in which a disk may have its backing files.
    pub allowed: Vec<PathBuf>,
    /// The ports that lead to the guest. `None` when it has no network.
    pub network: Option<Vec<PublishedPort>>,
    /// `None` when counters are off.
    pub counters: Option<Settings>,
    /// The names in `vpmc.events` that are a model's own, which `counters` lacks.
    pub model_events: Vec<String>,
    pub strict: bool,
    pub baseline: Option<PathBuf>,
    /// The counter settings, also when they have no effect.
    written: Settings,
    /// Where `evcCompatibilityMode` was turned on.
    evc: Option<String>,
    hardware_version: Option<u8>,
    /// The keys that pmcvm can neither honour nor ignore, each with its remedy.
    hazards: Vec<String>,
}

impl Config {
    /// Validates the settings and logs their warnings.
    pub fn new(sources: &Sources) -> Result<Self> {
        let flag = |key| sources.get(key, values::boolean);
        let enabled = flag(key::ENABLE)?.unwrap_or(sources.file.is_none());
        let (written, model_events) = counter_settings(sources)?;
        if enabled {
            refuse_names(&written, &model_events, sources)?;
            written
                .validate()
                .map_err(|error| anyhow!("{}{error}", sources.locate(error.key())))?;
        }
        let (disks, cd_images) = devices::drives(sources)?;
        let version = |text: &str| values::number(1..=u8::MAX)(text.trim_start_matches("vmx-"));
        let config = Self {
            name: sources
                .get(key::NAME, values::text)?
                .filter(|name| !name.is_empty()),
            memory_mib: sources
                .get(key::MEMORY, values::mib(MEMORY_MIB))?
                .unwrap_or(DEFAULT_MEMORY_MIB),
            vcpus: sources.get(key::VCPUS, values::number(VCPUS))?.unwrap_or(1),
            affinity: sources.get(key::AFFINITY, cpu_list)?.unwrap_or_default(),
            kernel: kernel(sources)?,
            initrd: sources.path(key::INITRD)?,
            boot_args: sources
                .get(key::BOOT_ARGS, values::text)?
                .unwrap_or_default(),
            boot: Boot::new(sources)?,
            cd_images,
            allowed: Vec::new(),
            network: network::is_on(sources)?.then(Vec::new),
            counters: enabled.then(|| written.clone()),
            model_events,
            strict: flag(key::STRICT)?.unwrap_or(false),
            baseline: sources.path(key::BASELINE)?,
            written,
            evc: (flag(key::EVC)? == Some(true)).then(|| sources.locate(key::EVC)),
            hardware_version: sources.get(key::HARDWARE_VERSION, version)?,
            hazards: hazards::find(sources, &disks, enabled)?,
            disks,
        };
        config.warn(sources);
        Ok(config)
    }

    fn warn(&self, sources: &Sources) {
        if self.counters.is_none() {
            let place = sources.locate(key::FREEZE_MODE);
            if !place.is_empty() {
                log::warn!(
                    "{place}vpmc.freezeMode has no effect, because counters are off; \
                     set vpmc.enable = \"TRUE\""
                );
            }
        } else if let Some(version @ ..COUNTERS_HARDWARE_VERSION) = self.hardware_version {
            log::warn!(
                "{}virtualHW.version is {version}, and VMware gives a VM counters only from version \
                 {COUNTERS_HARDWARE_VERSION}; pmcvm provides them all the same",
                sources.locate(key::HARDWARE_VERSION)
            );
        }
    }

    /// Fails if running the VM would damage its data or change its counts, or VMware would not run it.
    pub fn ensure_runnable(&self) -> Result<()> {
        self.refuse_evc()?;
        ensure!(self.hazards.is_empty(), self.hazards.join("\n"));
        Ok(())
    }

    /// Fails if the VM asks for both counters and Enhanced vMotion Compatibility.
    pub fn refuse_evc(&self) -> Result<()> {
        if let (Some(place), Some(_)) = (&self.evc, &self.counters) {
            bail!(
                "{place}evcCompatibilityMode = \"TRUE\" cannot be combined with counters; set it to \
                 FALSE, and give vpmc.baseline a file from `pmcvm baseline` to move among unlike hosts"
            );
        }
        Ok(())
    }

    /// Every key with the value in effect.
    pub fn effective(&self) -> Vec<(String, Value)> {
        let path = |path: &Option<PathBuf>| json!(path.as_ref().map(|path| path.to_string_lossy()));
        let settings = [
            (key::NAME, json!(self.name)),
            (key::MEMORY, json!(self.memory_mib)),
            (key::VCPUS, json!(self.vcpus)),
            (key::AFFINITY, json!(spell_cpu_list(&self.affinity))),
            (key::HARDWARE_VERSION, json!(self.hardware_version)),
            (key::EVC, json!(self.evc.is_some())),
            (key::ENABLE, json!(self.counters.is_some())),
            (key::FREEZE_MODE, json!(self.written.freeze_mode)),
            (key::MODEL, json!(self.written.model)),
            (key::BACKEND, json!(self.written.backend)),
            (key::GENERAL_COUNTERS, json!(self.written.general_counters)),
            (
                key::EVENTS,
                json!(events::spell(&self.written.events, &self.model_events)),
            ),
            (key::UNAVAILABLE, json!(self.written.unavailable)),
            (key::STRICT, json!(self.strict)),
            (key::BASELINE, path(&self.baseline)),
            (key::KERNEL, path(&self.kernel)),
            (key::INITRD, path(&self.initrd)),
            (key::BOOT_ARGS, json!(self.boot_args)),
            (
                key::NETWORK,
                json!(self.network.as_ref().map_or("none", |_| "user")),
            ),
        ];
        settings
            .into_iter()
            .chain(self.boot.effective())
            .map(|(key, value)| (key.to_owned(), value))
            .chain(self.disks.iter().flat_map(Disk::effective))
            .chain(self.cd_images.iter().flat_map(CdImage::effective))
            .collect()
    }
}

fn counter_settings(sources: &Sources) -> Result<(Settings, Vec<String>)> {
    let mut settings = Settings::default();
    settings.freeze_mode = sources
        .get(key::FREEZE_MODE, str::parse)?
        .unwrap_or_default();
    settings.model = sources.get(key::MODEL, str::parse)?.unwrap_or_default();
    settings.backend = sources.get(key::BACKEND, str::parse)?.unwrap_or_default();
    settings.general_counters = sources.get(key::GENERAL_COUNTERS, values::number(1..=32))?;
    let (selection, names) = sources.get(key::EVENTS, events::parse)?.unwrap_or_default();
    settings.events = selection;
    settings.unavailable = sources
        .get(key::UNAVAILABLE, str::parse)?
        .unwrap_or_default();
    Ok((settings, names))
}

fn refuse_names(settings: &Settings, names: &[String], sources: &Sources) -> Result<()> {
    let (Some(name), place) = (names.first(), sources.locate(key::EVENTS)) else {
        return Ok(());
    };
    ensure!(
        !matches!(settings.model, Model::Intel | Model::Amd),
        "{place}vpmc.events names {name}, and vpmc.model={} has only the portable events; \
         set vpmc.model=auto",
        settings.model
    );
    Ok(())
}

/// A release name stays bare, unless a file of that name lies beside the `.vmx` file.
fn kernel(sources: &Sources) -> Result<Option<PathBuf>> {
    let path = sources.path(key::KERNEL)?;
    let release = sources
        .get(key::KERNEL, values::text)?
        .filter(|name| name.starts_with(|c: char| c.is_ascii_digit()) && !name.contains('/'));
    Ok(match (path, release) {
        (Some(path), Some(release)) if !path.exists() => Some(release.into()),
        (path, _) => path,
    })
}
