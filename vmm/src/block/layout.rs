//! What an image says of itself, before any file that it names is opened.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::file::length;
use super::format::{self, Content, Format};
use super::{qcow2, vmdk};

#[derive(Default)]
pub struct Layout {
    /// In the order of the disk.
    pub parts: Vec<Part>,
    /// Whether its data is in the image's own file.
    pub is_one_file: bool,
    pub is_qcow2: bool,
    pub is_stream_optimized: bool,
    pub read_only: bool,
    /// Why pmcvm must not write to it, and how to change that.
    pub unwritable: Option<String>,
    pub backing: Option<Backing>,
    /// A VMDK's `CID`, as it is written.
    pub content_id: Option<String>,
    /// Where a sparse VMDK has its descriptor.
    pub embedded: Option<Range<u64>>,
}

pub struct Part {
    pub source: Source,
    pub size: u64,
}

/// Where a stretch of the disk has its data.
pub enum Source {
    Flat { file: PathBuf, offset: u64 },
    Sparse(PathBuf),
    Zeros,
    Forbidden,
}

/// A backing file, which VMware calls a parent.
#[derive(PartialEq)]
pub struct Backing {
    pub name: String,
    /// `None` is raw.
    pub format: Option<Format>,
    /// The `CID` that a VMDK's parent must have.
    pub content_id: Option<u32>,
}

impl Layout {
    pub fn read(path: &Path, file: &File) -> Result<Self> {
        let content = format::identify(path, file)?;
        if content == Content::Raw && Format::named_by(path) == Some(Format::Qcow2) {
            log::warn!(
                "{} has no qcow2 header, so the guest gets it as a raw disk",
                path.display()
            );
        }
        Self::of(content, path, file)
    }

    pub fn read_backing(path: &Path, file: &File, backing: &Backing) -> Result<Self> {
        let content = backing.format.map(|format| format.content(path, file));
        let layout = Self::of(content.unwrap_or(Ok(Content::Raw))?, path, file)?;
        if let Some(expected) = backing.content_id {
            let found = layout.content_id.as_deref().unwrap_or_default();
            ensure!(
                vmdk::parse_id(found) == Some(expected),
                "it has CID={found}, but its snapshot has parentCID={expected:08x}, so it has \
                 changed since the snapshot was taken, or is another disk. Put back the parent \
                 from that time."
            );
        }
        Ok(layout)
    }

    fn of(content: Content, path: &Path, file: &File) -> Result<Self> {
        match content {
            Content::Qcow2 => qcow2::layout(path, file),
            Content::Descriptor => vmdk::layout(path, file),
            Content::SparseVmdk => vmdk::embedded_layout(path, file),
            Content::Raw => {
                let (size, file) = (length(file)?, path.to_owned());
                let source = Source::Flat { file, offset: 0 };
                Ok(Self {
                    parts: vec![Part { source, size }],
                    is_one_file: true,
                    ..Self::default()
                })
            }
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.parts.iter().filter_map(|part| match &part.source {
            Source::Flat { file, .. } | Source::Sparse(file) => Some(file.as_path()),
            Source::Zeros | Source::Forbidden => None,
        })
    }

    pub fn is_raw_or_flat(&self) -> bool {
        let is_sparse = |part: &Part| matches!(part.source, Source::Sparse(_));
        self.backing.is_none() && !self.parts.iter().any(is_sparse)
    }
}
