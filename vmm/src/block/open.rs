//! Opens an image and the files that it names. No format opens a path by itself.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::chain::Image;
use super::extents::{Extent, Extents};
use super::file::{is_protected, length, open_image};
use super::format::Format;
use super::layout::{Backing, Layout, Source};
use super::locks;
use super::qcow2::Qcow2;
use super::vmdk::{DescriptorFile, MOST_GRAIN_TABLES, Sparse};
use crate::base::{input, rlimits, vmware};

pub const LONGEST_CHAIN: usize = 64;
/// What the longest chain of images with the usual clusters can come to.
const MOST_QCOW2_CACHE: u64 = 512 << 20;

/// Is asked about a file before it is opened, and gives the path to use. It is asked again about
/// what was opened, in case a link has taken the place of a name in between.
pub type Admit<'a> = &'a dyn Fn(&Path) -> Result<PathBuf>;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Write,
    /// For a guest that has been writing to it, and cannot be made to stop.
    WriteOn,
}

#[derive(Default)]
pub struct Opened {
    pub chain: Vec<Image>,
    /// The data files of the first image, and then those of its backing files.
    pub files: Vec<Arc<File>>,
    pub own_files: usize,
    pub read_only: bool,
    pub is_raw_or_flat: bool,
    /// A VMDK's descriptor, if a write must change its content ID.
    pub descriptor: Option<DescriptorFile>,
    grain_tables: u64,
    qcow2_cache: u64,
}

/// `given` admits the image, and the extents of a flat VMDK. `named` admits every other file.
pub fn open(path: &Path, usage: Use, given: Admit, named: Admit) -> Result<Opened> {
    // A split VMDK has a file for every 2 GiB of every snapshot.
    rlimits::allow_most_open_files()?;
    given(path)?;
    let file = open_admitted(path, false, given)?;
    let mut layout = Layout::read(path, &file)?;
    let is_raw_or_flat = layout.is_raw_or_flat();
    let for_extents = if layout.is_one_file || is_raw_or_flat {
        given
    } else {
        named
    };
    let read_only = must_only_read(path, &layout, usage, for_extents)?;
    let renews_id = layout.content_id.is_some() && !read_only && !is_protected(path);
    let mut opened = Opened {
        read_only,
        is_raw_or_flat,
        ..Opened::default()
    };
    if renews_id {
        let (file, embedded) = (open_admitted(path, true, given)?, layout.embedded.clone());
        opened.descriptor = Some(DescriptorFile { file, embedded });
    }
    opened.add(path, &layout, !read_only, for_extents)?;
    opened.own_files = opened.files.len();

    let (mut path, mut seen) = (path.to_owned(), vec![identity(&file)?]);
    while let Some(backing) = layout.backing.take() {
        ensure!(
            seen.len() < LONGEST_CHAIN,
            "its chain of backing files has more than {LONGEST_CHAIN} images. \
             Merge them with `qemu-img convert`."
        );
        path = locate(&path, &backing, named);
        layout = (opened.add_backing(&path, &backing, &mut seen, named))
            .with_context(|| format!("its backing file {}", path.display()))?;
    }
    Ok(opened)
}

fn must_only_read(path: &Path, layout: &Layout, usage: Use, admit: Admit) -> Result<bool> {
    let mut written = layout.files().map(admit).collect::<Result<Vec<_>>>()?;
    if usage == Use::Read {
        return Ok(true);
    }
    if layout.is_stream_optimized {
        log::warn!(
            "{} is a stream-optimised VMDK, so the guest gets a read-only disk; give --ephemeral, \
             or keep its writes in a copy from `qemu-img convert -O qcow2`",
            path.display()
        );
        return Ok(true);
    }
    if layout.read_only {
        return Ok(true);
    }
    written.extend((layout.content_id.is_some() && usage == Use::Write).then(|| path.to_owned()));
    if let Some(file) = written.iter().find(|file| is_protected(file)) {
        let file = file.display();
        log::warn!("you cannot write to {file}, so the guest gets a read-only disk");
        return Ok(true);
    }
    if usage == Use::Write {
        locks::refuse_vmwares(path)?;
        if let Some(cause) = &layout.unwritable {
            bail!("{cause}, or leave the disk unchanged with --ephemeral.");
        }
    }
    Ok(false)
}

impl Opened {
    fn add_backing(
        &mut self,
        path: &Path,
        backing: &Backing,
        seen: &mut Vec<(u64, u64)>,
        admit: Admit,
    ) -> Result<Layout> {
        let file = open_admitted(&admit(path)?, false, admit)?;
        ensure!(
            !seen.contains(&identity(&file)?),
            "the chain of backing files loops back to it. Correct the name with `qemu-img rebase \
             -u`, or in a VMDK's parentFileNameHint."
        );
        seen.push(identity(&file)?);
        let layout = Layout::read_backing(path, &file, backing)?;
        self.add(path, &layout, false, admit)?;
        Ok(layout)
    }

    fn add(&mut self, path: &Path, layout: &Layout, writable: bool, admit: Admit) -> Result<()> {
        // A file has one lock, however many extents it holds.
        let mut known = HashMap::<PathBuf, (Arc<File>, bool)>::new();
        let mut open = |named: &Path, is_flat: bool| -> Result<Arc<File>> {
            let (real, name) = (admit(named)?, named.display());
            if let Some((file, was_flat)) = known.get(&real) {
                ensure!(
                    is_flat && *was_flat,
                    "it lists the sparse extent {name} twice. Correct the descriptor."
                );
                return Ok(file.clone());
            }
            let file = open_admitted(&real, writable, admit);
            let file = Arc::new(file.with_context(|| format!("cannot open {name}"))?);
            known.insert(real, (file.clone(), is_flat));
            self.files.push(file.clone());
            Ok(file)
        };
        if layout.is_qcow2 {
            let image = Qcow2::open(open(path, false)?)?;
            self.qcow2_cache += image.largest_cache();
            ensure!(
                self.qcow2_cache <= MOST_QCOW2_CACHE,
                "it is too large: the tables of its chain could take more than {} MiB of memory. \
                 Merge the chain with `qemu-img convert`.",
                MOST_QCOW2_CACHE >> 20
            );
            self.chain.push(Image::Qcow2(image));
            return Ok(());
        }
        let mut extents = Extents::default();
        for part in &layout.parts {
            let extent = match &part.source {
                Source::Flat { file: path, offset } => {
                    let file = open(path, true)?;
                    let (length, needed) = (length(&file)?, offset.saturating_add(part.size));
                    ensure!(
                        length >= needed,
                        "{} has {length} bytes, but the descriptor needs {needed}. Copy it again.",
                        path.display()
                    );
                    Extent::Flat {
                        file,
                        offset: *offset,
                        named_as: Format::named_by(path)
                            .or_else(|| Format::named_by(&path.canonicalize().ok()?)),
                    }
                }
                Source::Sparse(path) => {
                    let file = open(path, false)?;
                    let room = MOST_GRAIN_TABLES - self.grain_tables;
                    let sparse = Sparse::open(file, extents.size(), part.size, room);
                    let sparse = match layout.is_one_file {
                        true => sparse?,
                        false => {
                            sparse.with_context(|| format!("its extent {}", path.display()))?
                        }
                    };
                    self.grain_tables += sparse.grain_tables();
                    Extent::Sparse(Box::new(sparse))
                }
                Source::Zeros => Extent::Zeros,
                Source::Forbidden => Extent::Forbidden,
            };
            extents.push(extent, part.size)?;
        }
        self.chain.push(Image::Extents(extents));
        Ok(())
    }
}

fn locate(child: &Path, backing: &Backing, admit: Admit) -> PathBuf {
    let folder = child.parent().unwrap_or(child);
    if backing.content_id.is_none() {
        return folder.join(&backing.name);
    }
    // VMware's hint may be a path on the host where the VM was made. The content ID tells whether
    // a file of that name beside the child is the same disk.
    let hinted = vmware::locate(folder, &backing.name);
    let beside = folder.join(backing.name.rsplit(['/', '\\']).next().unwrap_or_default());
    let is_from_windows = backing.name.contains(":\\") || backing.name.starts_with("\\\\");
    let has_moved = admit(&hinted).is_err() && (beside.exists() || is_from_windows);
    match has_moved && beside != child {
        true => beside,
        false => hinted,
    }
}

fn open_admitted(path: &Path, writable: bool, admit: Admit) -> Result<File> {
    let file = open_image(path, writable)?;
    admit(&input::path_to(&file)).context("its path changed as it was opened")?;
    Ok(file)
}

fn identity(file: &File) -> Result<(u64, u64)> {
    let metadata = file.metadata()?;
    Ok((metadata.dev(), metadata.ino()))
}
