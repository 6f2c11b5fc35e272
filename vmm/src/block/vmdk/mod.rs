//! VMware's disks, as in its "Virtual Disk Format 5.0": a descriptor, and flat or sparse extents.

mod content_id;
mod descriptor;
mod header;
mod sparse;
mod tables;

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail, ensure};

pub use content_id::DescriptorFile;
pub use descriptor::{Descriptor, parse_id};
use header::Header;
pub use sparse::{Cache, Sparse};

use super::file::{length, read_part};
use super::layout::{Layout, Part, Source};

/// No descriptor is larger, and no useful disk is as small.
pub const LARGEST_DESCRIPTOR: u64 = 256 * 1024;
/// In a whole chain. Each is read at the start, and usually maps 32 MiB.
pub const MOST_GRAIN_TABLES: u64 = 1 << 19;

/// Of a descriptor file.
pub fn layout(path: &Path, file: &File) -> Result<Layout> {
    let text = read_part(file, "descriptor", 0, length(file)?.min(LARGEST_DESCRIPTOR))?;
    Descriptor::decode(&text).layout(path)
}

/// Of a sparse extent that holds its own descriptor.
pub fn embedded_layout(path: &Path, file: &File) -> Result<Layout> {
    let header = Header::read(file)?;
    let place = header.descriptor.clone();
    let size = (place.end - place.start).min(LARGEST_DESCRIPTOR);
    let text = read_part(file, "descriptor", place.start, size)?;
    ensure!(
        text.first().is_some_and(|&byte| byte != 0),
        "it is one extent of a split VMDK. Give the descriptor, whose name lacks the -s001."
    );
    let mut layout = Descriptor::decode(&text).layout(path)?;
    // The file may have been renamed, so the name in its descriptor counts for nothing.
    match &mut layout.parts[..] {
        [
            Part {
                source: Source::Sparse(file),
                ..
            },
        ] => path.clone_into(file),
        _ => bail!("it is damaged: its descriptor does not list one SPARSE extent. Copy it again."),
    }
    Ok(Layout {
        is_one_file: true,
        is_stream_optimized: header.is_compressed,
        embedded: Some(place.start..place.start + size),
        ..layout
    })
}
