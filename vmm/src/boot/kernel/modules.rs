//! Finds a kernel's modules and the order to load them in.
//!
//! `modules.dep` exists only once a package is installed. So this reads what the kernel's build itself
//! writes: `modules.builtin`, `modules.order`, and the `depends=` in each module.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use elf::ElfBytes;
use elf::endian::LittleEndian;

use crate::base::compression::Compression;
use crate::base::input::Head;

const LARGEST_LIST_MIB: usize = 8;
const LARGEST_MODULE_MIB: usize = 256;

/// A module to ask for, and the kernel option that provides it.
#[derive(Clone, Copy)]
pub struct Need<'a> {
    pub module: &'a str,
    /// With none, the guest may well do without the module.
    pub option: Option<&'a str>,
}

pub struct Module {
    pub name: String,
    /// Unpacked, since not every kernel that ships compressed modules can unpack them.
    pub image: Vec<u8>,
}

/// The modules of one kernel.
pub struct Tree {
    pub directory: PathBuf,
    built_in: String,
    loadable: String,
}

impl Tree {
    /// Looks beside the kernel, as in an unpacked package or a build tree, and then on this host.
    pub fn find(kernel: &Path, release: &str) -> Result<Option<Self>> {
        let kernel = kernel.canonicalize()?;
        let installed = |root: &Path| {
            ["lib", "usr/lib"].map(|lib| root.join(lib).join("modules").join(release))
        };
        let is_own_directory = |directory: &&Path| {
            let built = Head::read(&directory.join("include/config/kernel.release"), 1);
            directory.ends_with(release)
                || built.is_ok_and(|built| built.bytes.trim_ascii() == release.as_bytes())
        };
        // Far enough to get from arch/x86/boot/bzImage to the top of its tree.
        let near = || kernel.ancestors().skip(1).take(4);
        let nixos = Path::new("/").join(super::NIXOS_MODULES);
        let directory = (near().filter(is_own_directory).map(Path::to_owned))
            .chain(near().chain([Path::new("/"), &nixos]).flat_map(installed))
            .find(|directory| directory.join("modules.builtin").exists());
        let Some(directory) = directory else {
            return Ok(None);
        };
        let list = |name| -> Result<String> {
            let path = directory.join(name);
            if !path.exists() {
                return Ok(String::new());
            }
            let head = Head::read(&path, LARGEST_LIST_MIB);
            let head = head.with_context(|| format!("cannot read {}", path.display()))?;
            Ok(String::from_utf8_lossy(&head.bytes).into_owned())
        };
        Ok(Some(Self {
            built_in: list("modules.builtin")?,
            loadable: list("modules.order")?,
            directory,
        }))
    }

    /// The modules to load for these needs, each after those that it depends on.
    pub fn resolve(&self, needs: &[Need]) -> Result<Vec<Module>> {
        let (mut modules, mut visited) = (Vec::new(), Vec::new());
        for need in needs {
            if !self.add(need.module, &mut modules, &mut visited)?
                && let Some(option) = need.option
            {
                bail!(
                    "the kernel needs the module {}, which is neither built in nor in {}. Install \
                     the rest of its modules, or name a kernel that has {option} with --kernel.",
                    need.module,
                    self.directory.display()
                );
            }
        }
        Ok(modules)
    }

    /// Whether the kernel has this module, in either form.
    pub fn has(&self, name: &str) -> bool {
        listed(&self.built_in, name).is_some() || self.loadable_file(name).is_some()
    }

    fn loadable_file(&self, name: &str) -> Option<PathBuf> {
        self.file(listed(&self.loadable, name)?)
    }

    /// Returns false if the kernel lacks this module.
    fn add(
        &self,
        name: &str,
        modules: &mut Vec<Module>,
        visited: &mut Vec<PathBuf>,
    ) -> Result<bool> {
        if listed(&self.built_in, name).is_some() {
            return Ok(true);
        }
        let Some(path) = self.loadable_file(name) else {
            return Ok(false);
        };
        if visited.contains(&path) {
            return Ok(true);
        }
        let context = || format!("cannot read the module {}", path.display());
        let image = read(&path).with_context(context)?;
        let dependencies = dependencies(&image).with_context(context)?;
        visited.push(path);
        for dependency in dependencies {
            ensure!(
                self.add(&dependency, modules, visited)?,
                "the module {name} needs {dependency}, which is not in {}. Reinstall the kernel's package.",
                self.directory.display()
            );
        }
        let name = name.to_owned();
        modules.push(Module { name, image });
        Ok(true)
    }

    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        stems(&self.loadable).filter_map(|stem| self.file(stem))
    }

    fn file(&self, stem: &str) -> Option<PathBuf> {
        let paths = ["", ".xz", ".zst", ".gz"].map(|suffix| format!("{stem}.ko{suffix}"));
        paths
            .into_iter()
            .map(|path| self.directory.join(path))
            .find(|path| path.exists())
    }
}

/// The paths in a list, without their `.ko` or `.o`.
fn stems(list: &str) -> impl Iterator<Item = &str> {
    list.lines()
        .filter_map(|line| Some(line.rsplit_once('.')?.0))
}

/// A module's stem. Hyphens and underscores in names are alike.
fn listed<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    let plain = |byte| if byte == b'-' { b'_' } else { byte };
    stems(list).find(|stem| {
        let file_name = stem.rsplit('/').next().unwrap_or_default();
        file_name.len() == name.len() && file_name.bytes().map(plain).eq(name.bytes().map(plain))
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let limit = LARGEST_MODULE_MIB << 20;
    let mut image = Head::read(path, LARGEST_MODULE_MIB)?.bytes;
    if let Some(compression) = Compression::of(&image) {
        let packed = std::mem::take(&mut image);
        compression
            .reader(&packed)?
            .take(limit as u64)
            .read_to_end(&mut image)?;
    }
    ensure!(
        image.len() < limit,
        "it is larger than {LARGEST_MODULE_MIB} MiB"
    );
    Ok(image)
}

fn dependencies(image: &[u8]) -> Result<Vec<String>> {
    let file = ElfBytes::<LittleEndian>::minimal_parse(image)?;
    let section = file.section_header_by_name(".modinfo")?;
    let (facts, _) = file.section_data(&section.context("it is not a kernel module")?)?;
    let mut facts = facts.split(|&byte| byte == 0);
    let list = facts.find_map(|fact| fact.strip_prefix(b"depends="));
    let list = String::from_utf8_lossy(list.unwrap_or_default());
    Ok(list.split_terminator(',').map(str::to_owned).collect())
}
