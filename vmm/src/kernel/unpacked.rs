//! Keeps unpacked copies of the kernels that run commands.
//!
//! A bzImage unpacks itself on every boot, which with xz takes longer than all the rest of the boot.
//! The copies are only a cache: whatever goes wrong here, the bzImage still boots.

use std::cmp::Reverse;
use std::env;
use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::KernelFile;
use crate::compression::Compression;

const KEPT_COPIES: usize = 6;
const LARGEST_PAYLOAD: u32 = 256 << 20;
const LARGEST_VMLINUX: u64 = 1 << 30;

/// The vmlinux inside the kernel, if it is a bzImage and the user has a cache to keep that in.
pub fn cached(kernel: &KernelFile) -> Option<File> {
    let variable = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?;
    cached_in(&cache.join("pmcvm/unpacked-kernels"), kernel)
        .inspect_err(|cause| log::debug!("the kernel will unpack itself: {cause:#}"))
        .ok()
}

pub(super) fn cached_in(directory: &Path, kernel: &KernelFile) -> Result<File> {
    let payload = payload(kernel)?;
    let compression = Compression::of(&payload).context("its compression is unknown")?;
    // Every format is followed by the unpacked size, which gzip counts as its own.
    let (stream, size) = payload.split_last_chunk().context("it is empty")?;
    let stream = if compression == Compression::Gzip {
        &payload
    } else {
        stream
    };
    let size = u64::from(u32::from_le_bytes(*size));
    ensure!(size <= LARGEST_VMLINUX, "it is too large");

    // Under sudo, the home directory may be another user's.
    let existing = directory.ancestors().find_map(|path| path.metadata().ok());
    let user = nix::unistd::geteuid().as_raw();
    ensure!(
        existing.is_some_and(|it| it.uid() == user),
        "the cache is another user's"
    );

    // Not a CRC: the stream holds its own, which can cancel out.
    let mut hash = DefaultHasher::new();
    hash.write(stream);
    let name = format!("{}-{:016x}", kernel.release()?, hash.finish());
    let path = directory.join(&name);
    if !path.metadata().is_ok_and(|copy| copy.len() == size) {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        make_room(directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        let mut source = compression.reader(stream)?.take(size + 1);
        let mut sink = BufWriter::with_capacity(1 << 20, &mut draft);
        ensure!(io::copy(&mut source, &mut sink)? == size, "it is damaged");
        sink.into_inner().map_err(io::IntoInnerError::into_error)?;
        draft.as_file().sync_data()?;
        draft.persist(&path)?;
    }
    Ok(File::open(path)?)
}

/// See `payload_offset` in Linux's Documentation/arch/x86/boot.rst.
fn payload(kernel: &KernelFile) -> Result<Vec<u8>> {
    ensure!(kernel.bzimage_banner().is_some(), "it is not a bzImage");
    let field = |offset| {
        let mut bytes = [0; 4];
        kernel
            .file
            .read_exact_at(&mut bytes, offset)
            .map(|()| u32::from_le_bytes(bytes))
    };
    let (setup_sectors, offset, length) = (field(0x1f1)? & 0xff, field(0x248)?, field(0x24c)?);
    ensure!(length <= LARGEST_PAYLOAD, "it is too large");
    ensure!(
        u64::from(length) <= kernel.file.metadata()?.len(),
        "it is cut short"
    );
    let mut payload = vec![0; length as usize];
    let start = u64::from(setup_sectors + 1) * 512 + u64::from(offset);
    kernel.file.read_exact_at(&mut payload, start)?;
    Ok(payload)
}

fn make_room(directory: &Path) -> io::Result<()> {
    let mut copies: Vec<_> = fs::read_dir(directory)?.flatten().collect();
    copies.sort_by_cached_key(|copy| Reverse(copy.metadata().and_then(|it| it.modified()).ok()));
    for oldest in copies.iter().skip(KEPT_COPIES - 1) {
        // Another run may have been faster.
        _ = fs::remove_file(oldest.path());
    }
    Ok(())
}
