//! Keeps unpacked copies of the kernels that run commands.
//!
//! A bzImage unpacks itself on every boot, which with xz takes longer than all the rest of the boot.
//! The copies are only a cache: whatever goes wrong here, the bzImage still boots.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use twox_hash::XxHash3_64;

use super::{KernelFile, cache};
use crate::base::compression::Compression;

const LARGEST_PAYLOAD: u32 = 256 << 20;
const LARGEST_VMLINUX: u64 = 1 << 30;

/// The vmlinux inside the kernel, if it is a bzImage and the user has a cache to keep that in.
pub fn cached(kernel: &KernelFile) -> Option<File> {
    cached_in(&cache::folder("unpacked-kernels")?, kernel)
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

    cache::ensure_ours(directory)?;

    // Every boot hashes these megabytes, so the hash must be fast. But it cannot be a CRC: the
    // stream holds its own, which can cancel out.
    let name = format!("{}-{:016x}", kernel.release()?, XxHash3_64::oneshot(stream));
    let path = directory.join(&name);
    if !path.metadata().is_ok_and(|copy| copy.len() == size) {
        cache::make_room(directory)?;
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
