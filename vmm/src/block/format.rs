//! Tells an image's format.
//!
//! A guest can write anything into a raw disk, and the other formats name host files. So content
//! alone never makes an image one of those: its name, or the image above it, must say so too.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};

use super::SECTOR_SIZE;
use super::file::{length, read_part};
use super::vmdk::{Descriptor, LARGEST_DESCRIPTOR};
use crate::base::compression::Compression;

/// Formats that must be converted: a name, and a signature at an offset.
const FOREIGN: [(&str, usize, &[u8]); 5] = [
    ("a QED image", 0, b"QED\0"),
    ("an ESXi sparse VMDK", 0, b"COWD"),
    ("a VHD image", 0, b"conectix"),
    ("a VHDX image", 0, b"vhdxfile"),
    ("a VDI image", 0x40, b"\x7f\x10\xda\xbe"),
];

/// The formats other than raw.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Qcow2,
    Vmdk,
}

/// What a file holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Raw,
    Qcow2,
    Descriptor,
    /// A sparse extent, with its descriptor embedded.
    SparseVmdk,
}

impl Format {
    pub fn named_by(path: &Path) -> Option<Self> {
        let is = |format: &Self| has_extension(path, format.extension());
        let named = [Self::Qcow2, Self::Vmdk].into_iter().find(is);
        named.filter(|&format| format != Self::Vmdk || !is_named_as_flat_extent(path))
    }

    pub fn signature(self) -> &'static [u8] {
        match self {
            Self::Qcow2 => b"QFI\xfb",
            Self::Vmdk => b"KDMV",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Qcow2 => "a qcow2 image",
            Self::Vmdk => "a sparse VMDK",
        }
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Qcow2 => "qcow2",
            Self::Vmdk => "vmdk",
        }
    }

    /// What a file holds, given that another image says that it has this format.
    pub fn content(self, path: &Path, file: &File) -> Result<Content> {
        if self == Self::Qcow2 {
            return Ok(Content::Qcow2);
        }
        match identify(&path.with_extension(self.extension()), file)? {
            Content::Raw => bail!("it has no VMDK descriptor. Name the descriptor file instead."),
            content => Ok(content),
        }
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    (path.extension()).is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// VMware calls them `disk-flat.vmdk` and `disk-f001.vmdk`.
fn is_named_as_flat_extent(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let stem = stem.to_ascii_lowercase();
    stem.rsplit_once("-f").is_some_and(|(_, rest)| {
        rest == "lat" || rest.len() >= 3 && rest.bytes().all(|byte| byte.is_ascii_digit())
    })
}

pub fn identify(path: &Path, file: &File) -> Result<Content> {
    let size = length(file)?;
    let may_be_descriptor = size <= LARGEST_DESCRIPTOR;
    let telling = if may_be_descriptor { size } else { SECTOR_SIZE };
    let start = read_part(file, "header", 0, telling)?;

    for (format, content) in [
        (Format::Qcow2, Content::Qcow2),
        (Format::Vmdk, Content::SparseVmdk),
    ] {
        if start.starts_with(format.signature()) {
            return match Format::named_by(path) == Some(format) {
                true => Ok(content),
                false => Err(needs_name(path, format)),
            };
        }
    }
    for (name, offset, signature) in FOREIGN {
        if (start.get(offset..)).is_some_and(|at| at.starts_with(signature)) {
            return Err(needs_conversion(path, name));
        }
    }
    if let Some(compression) = Compression::of(&start) {
        bail!(
            "it is compressed. Unpack it with `{} -d`.",
            compression.tool()
        );
    }
    let descriptor = Descriptor::decode(&start);
    if may_be_descriptor {
        if has_extension(path, Format::Vmdk.extension()) {
            return Ok(Content::Descriptor);
        }
        ensure!(
            !descriptor.is_one(),
            "it is a VMDK descriptor. Give it a name that ends in .vmdk."
        );
    }
    ensure!(
        size.is_multiple_of(SECTOR_SIZE) || !descriptor.is_one(),
        "it is a VMDK descriptor of {size} bytes, and the limit is {LARGEST_DESCRIPTOR}. \
         Join its extents with `vmware-vdiskmanager -r OLD -t 2 NEW`."
    );
    ensure!(
        size > 0 && size.is_multiple_of(SECTOR_SIZE),
        "a raw image is one or more whole sectors of {SECTOR_SIZE} bytes, and this has {size} bytes. \
         If it is an image, round it up with `truncate --size=%{SECTOR_SIZE}`."
    );
    Ok(Content::Raw)
}

fn needs_name(path: &Path, format: Format) -> anyhow::Error {
    let mut link = path.with_extension(format.extension());
    if Format::named_by(&link) != Some(format) {
        link = path.with_extension("sparse.vmdk");
    }
    anyhow!(
        "it starts like {}, but its name does not say so, and a guest can write such a header \
         into a raw disk. If no guest has had it as a raw disk, run `ln -sr {} {link}` and give \
         {link} instead.",
        format.description(),
        quoted(path),
        link = quoted(&link),
    )
}

pub fn needs_conversion(path: &Path, what_it_is: &str) -> anyhow::Error {
    anyhow!(
        "it is {what_it_is}, which pmcvm does not read. Convert it with: qemu-img convert -O raw {} {}",
        quoted(path),
        quoted(&converted(path))
    )
}

fn converted(path: &Path) -> PathBuf {
    match path.with_extension("raw") {
        same if same == path => path.with_extension("converted.raw"),
        other => other,
    }
}

/// For a shell.
pub fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
