//! The distribution's SeaBIOS or OVMF, which boots a disk's own boot loader.

pub mod boot_loaders;
mod fat;
pub mod handover;
pub mod variables;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vm_memory::{Bytes, GuestAddress};

use crate::base::compression::deflated::MOST_BYTES;
use crate::base::input;
use crate::hv::memory::{GuestRam, PAGE_SIZE, layout};

/// As Debian and Fedora, and then Arch and openSUSE, install it.
const SEABIOS: [&str; 2] = [
    "usr/share/seabios/bios-256k.bin",
    "usr/share/qemu/bios-256k.bin",
];
/// The builds that need no system management mode, and so have no Secure Boot.
const OVMF: [&str; 5] = [
    "usr/share/OVMF/OVMF_CODE_4M.fd",
    "usr/share/edk2/ovmf/OVMF_CODE.fd",
    "usr/share/edk2/x64/OVMF_CODE.4m.fd",
    "usr/share/qemu/ovmf-x86_64-4m-code.bin",
    "usr/share/OVMF/OVMF_CODE.fd",
];
/// A BIOS runs from a copy of this much of its end, just below 1 MiB.
const SHADOW_SIZE: usize = 256 * 1024;

/// What the user asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    Bios,
    Efi,
    File(PathBuf),
}

pub struct Firmware {
    pub code: Arc<[u8]>,
    /// UEFI's flash. A BIOS has none.
    pub variables: Option<Variables>,
}

pub struct Variables {
    pub contents: Vec<u8>,
    /// Where they outlast the VM, if they do.
    pub file: Option<File>,
}

impl Firmware {
    /// Its variables are those that it is shipped with.
    pub fn find(choice: &Choice) -> Result<Self> {
        Self::find_under(Path::new("/"), choice)
    }

    fn find_under(root: &Path, choice: &Choice) -> Result<Self> {
        let installed = |places: &[&str], name, packages| {
            let found = places.iter().map(|it| root.join(it)).find(|it| it.exists());
            found.with_context(|| {
                format!(
                    "the VM boots through {name}, which is not installed. Install the package \
                     {packages}, or name its image with --firmware FILE."
                )
            })
        };
        let path = match choice {
            Choice::Bios => installed(&SEABIOS, "SeaBIOS", "seabios (seabios-bin on Fedora)")?,
            Choice::Efi => installed(&OVMF, "OVMF", "ovmf (edk2-ovmf on Fedora and Arch)")?,
            Choice::File(path) => path.clone(),
        };
        let mut code = read_image(&path)?;
        let contents = match variables::store_size(&code) {
            Some(size) if size < code.len() => Some(code.drain(..size).collect()),
            _ => template_beside(&path)
                .map(|it| read_image(&it))
                .transpose()?,
        };
        ensure!(
            variables::store_size(&code).is_none(),
            "{} holds UEFI variables and no firmware; name the file with CODE in its name",
            path.display()
        );
        ensure!(
            contents.is_some() || !variables::is_uefi(&code),
            "{} is UEFI firmware without variables. Put their template beside it, under the same \
             name with VARS in place of CODE.",
            path.display()
        );
        Ok(Self {
            code: code.into(),
            variables: contents.map(|contents| Variables {
                contents,
                file: None,
            }),
        })
    }

    pub fn is_possible_size(size: usize) -> bool {
        (1..=MOST_BYTES).contains(&size) && (size as u64).is_multiple_of(PAGE_SIZE)
    }

    /// Where the code starts. The variables end there.
    pub fn address(&self) -> u64 {
        layout::HIGH_RAM - self.code.len() as u64
    }

    /// What must be in RAM whenever the firmware starts.
    pub fn shadow(&self) -> Shadow {
        let size = if self.variables.is_some() {
            0
        } else {
            SHADOW_SIZE
        };
        Shadow(self.code[self.code.len().saturating_sub(size)..].into())
    }
}

/// A BIOS keeps its data in its own copy, and would take a used one for a wake from sleep.
pub struct Shadow(Vec<u8>);

impl Shadow {
    pub fn load(&self, ram: &GuestRam) -> Result<()> {
        let address = layout::EXTENDED_START - self.0.len() as u64;
        Ok(ram.write_slice(&self.0, GuestAddress(address))?)
    }
}

fn read_image(path: &Path) -> Result<Vec<u8>> {
    let (name, mut image) = (path.display(), Vec::new());
    (input::open_without_waiting(path))
        .and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut image))
        .with_context(|| {
            format!("cannot read the firmware {name}; give bios, efi or an image's path")
        })?;
    ensure!(
        Firmware::is_possible_size(image.len()),
        "{name} is not firmware, whose size is a multiple of 4 KiB up to {} MiB; \
         give --firmware bios, efi or the path of such an image",
        MOST_BYTES >> 20
    );
    Ok(image)
}

fn template_beside(code: &Path) -> Option<PathBuf> {
    let name = code.file_name()?.to_str()?;
    let template = code.with_file_name(name.replace("CODE", "VARS").replace("-code", "-vars"));
    (template != code && template.exists()).then_some(template)
}

#[cfg(test)]
#[path = "firmware_test.rs"]
mod tests;
