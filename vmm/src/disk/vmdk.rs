//! VMDK descriptors: text that lists a disk's extents, one a line.
//!
//! ```text
//! createType="monolithicFlat"
//! RW 2097152 FLAT "debian-flat.vmdk" 0
//! ```

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};

use super::format::needs_conversion;
use super::{Part, SECTOR_SIZE};

const NO_PARENT: &str = "ffffffff";

/// The descriptor's text, in the encoding that it names.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let rough = String::from_utf8_lossy(bytes);
    let named = value(&rough, "encoding").and_then(|name| Encoding::for_label(name.as_bytes()));
    named.unwrap_or(UTF_8).decode(bytes).0
}

pub fn is_descriptor(text: &str) -> bool {
    value(text, "createType").is_some()
}

pub fn parts(path: &Path, text: &str) -> Result<Vec<Part>> {
    if value(text, "parentCID").is_some_and(|id| !id.eq_ignore_ascii_case(NO_PARENT)) {
        return Err(needs_conversion(path, "a snapshot of another VMDK"));
    }
    let mut parts = Vec::new();
    for (number, line) in (1..).zip(lines(text)) {
        let (access, rest) = first_word(line);
        let read_only = match access.to_ascii_uppercase().as_str() {
            "RW" => false,
            "RDONLY" => true,
            // Skipping a line that was meant as an extent would shift the rest of the disk.
            _ if line.is_empty() || line.starts_with('#') || line.contains('=') => continue,
            _ => bail!("line {number} is neither a setting nor a readable extent of a VMDK"),
        };
        let (sectors, rest) = first_word(rest);
        let (kind, rest) = first_word(rest);
        match kind.to_ascii_uppercase().as_str() {
            "FLAT" | "VMFS" => {}
            other if other.starts_with(|first: char| first.is_ascii_alphabetic()) => {
                return Err(needs_conversion(
                    path,
                    &format!("a VMDK with {other} extents"),
                ));
            }
            _ => return Err(malformed(number, line)),
        }
        let part = flat_extent(path, sectors, rest, read_only);
        parts.push(part.with_context(|| malformed(number, line))?);
    }
    ensure!(
        !parts.is_empty(),
        "it lists no extent, such as: RW 2048 FLAT \"disk-flat.vmdk\" 0"
    );
    Ok(parts)
}

fn malformed(number: usize, line: &str) -> anyhow::Error {
    anyhow::anyhow!("line {number} is `{line}`, but an extent is: RW SECTORS FLAT \"FILE\" OFFSET")
}

fn flat_extent(descriptor: &Path, sectors: &str, rest: &str, read_only: bool) -> Option<Part> {
    let bytes = |sectors: &str| sectors.parse::<u64>().ok()?.checked_mul(SECTOR_SIZE);
    let (name, rest) = rest.strip_prefix('"')?.split_once('"')?;
    let offset = rest.split('#').next()?.trim();
    Some(Part {
        path: descriptor.parent()?.join(name),
        offset: if offset.is_empty() { 0 } else { bytes(offset)? },
        size: bytes(sectors).filter(|&size| size > 0)?,
        read_only,
    })
}

/// VMware pads a descriptor with zeros.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    let text = text.split('\0').next().unwrap_or_default();
    text.lines().map(str::trim)
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut settings = lines(text).filter_map(|line| line.split_once('='));
    let (_, value) = settings.find(|(name, _)| name.trim().eq_ignore_ascii_case(key))?;
    Some(value.split('#').next()?.trim().trim_matches('"'))
}
