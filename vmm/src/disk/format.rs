//! Tells an image's format from its content.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::{Part, SECTOR_SIZE, length, vmdk};

/// No descriptor is larger, and no useful disk is as small.
const LARGEST_DESCRIPTOR: u64 = 256 * 1024;

/// Formats that must be converted: a name, and a signature at an offset.
const FOREIGN: [(&str, usize, &[u8]); 7] = [
    ("a qcow2 image", 0, b"QFI\xfb"),
    ("a QED image", 0, b"QED\0"),
    ("a sparse VMDK", 0, b"KDMV"),
    ("a sparse VMDK", 0, b"COWD"),
    ("a VHD image", 0, b"conectix"),
    ("a VHDX image", 0, b"vhdxfile"),
    ("a VDI image", 0x40, b"\x7f\x10\xda\xbe"),
];

/// The stretches of files that make up the disk, in order.
pub fn parts(path: &Path, file: &File) -> Result<Vec<Part>> {
    let size = length(file)?;
    let may_be_descriptor = size <= LARGEST_DESCRIPTOR;
    let mut start = vec![
        0;
        if may_be_descriptor {
            size.try_into()?
        } else {
            512
        }
    ];
    file.read_exact_at(&mut start, 0)?;

    for (name, offset, signature) in FOREIGN {
        if start
            .get(offset..)
            .is_some_and(|at| at.starts_with(signature))
        {
            return Err(needs_conversion(path, name));
        }
    }
    if let Some(compression) = crate::compression::Compression::of(&start) {
        bail!(
            "it is compressed. Unpack it with `{} -d`.",
            compression.tool()
        );
    }
    // A guest can write anything into a raw disk, and a descriptor names host files. So content alone
    // never makes one: it must also be small and called .vmdk.
    let named_vmdk = (path.extension()).is_some_and(|name| name.eq_ignore_ascii_case("vmdk"));
    if may_be_descriptor {
        let text = vmdk::decode(&start);
        if named_vmdk {
            return vmdk::parts(path, &text);
        }
        ensure!(
            !vmdk::is_descriptor(&text),
            "it is a VMDK descriptor. Give it a name that ends in .vmdk."
        );
    }
    ensure!(
        size > 0 && size.is_multiple_of(SECTOR_SIZE),
        "a raw image is one or more whole sectors of {SECTOR_SIZE} bytes, and this has {size} bytes. \
         If it is an image, round it up with `truncate --size=%{SECTOR_SIZE}`."
    );
    Ok(vec![Part {
        path: path.to_owned(),
        offset: 0,
        size,
        read_only: false,
    }])
}

pub fn needs_conversion(path: &Path, what_it_is: &str) -> anyhow::Error {
    let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    let mut converted = path.with_extension("raw");
    if converted == path {
        converted.set_extension("converted.raw");
    }
    anyhow!(
        "it is {what_it_is}, and only raw images and flat VMDKs are served. \
         Convert it with: qemu-img convert -O raw {} {}",
        quoted(path),
        quoted(&converted)
    )
}
