//! VMDK descriptors: text that lists a disk's settings and its extents, one a line.
//!
//! ```text
//! CID=3f2a19c4
//! createType="monolithicFlat"
//! RW 2097152 FLAT "debian-flat.vmdk" 0
//! ```

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::UTF_8;

use crate::base::vmware;
use crate::block::SECTOR_SIZE;
use crate::block::format::{Format, needs_conversion};
use crate::block::layout::{Backing, Layout, Part, Source};

pub const NO_PARENT: u32 = u32::MAX;
/// The last two name a device, or ESXi's stand-in for one.
const FLAT_TYPES: [&str; 4] = ["FLAT", "VMFS", "VMFSRAW", "VMFSRDM"];
const ESXI_SPARSE_TYPES: [&str; 3] = ["VMFSSPARSE", "SESPARSE", "VSANSPARSE"];
/// Settings with which VMware keeps a record of every write, and what depends on that record.
const WRITE_RECORDS: [(&str, &str); 2] = [
    ("changeTrackPath", "its incremental backups"),
    ("iofilters", "its replicas and caches"),
];

pub struct Descriptor<'a>(Cow<'a, str>);

/// An extent's line, up to the point where the types differ.
struct Extent<'a> {
    access: Access,
    size: u64,
    kind: String,
    rest: &'a str,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    ReadWrite,
    ReadOnly,
    None,
}

impl<'a> Descriptor<'a> {
    /// Reads it in the encoding that it names.
    pub fn decode(bytes: &'a [u8]) -> Self {
        let rough = Self(String::from_utf8_lossy(bytes));
        let named = rough.value("encoding").and_then(vmware::encoding);
        Self(named.unwrap_or(UTF_8).decode(bytes).0)
    }

    pub fn is_one(&self) -> bool {
        self.value("createType").is_some()
    }

    pub fn layout(&self, path: &Path) -> Result<Layout> {
        self.refuse_unreadable_contents()?;
        let mut extents = Vec::new();
        // Skipping a line that was meant as an extent would shift the rest of the disk.
        for (number, line) in self.lines().filter(|(_, line)| setting(line).is_none()) {
            extents.push((number, line, Extent::parse(number, line)?));
        }
        refuse_esxis(path, extents.iter().map(|(.., extent)| extent))?;
        let backing = self.parent(extents.iter().any(|(.., it)| it.kind == "SPARSE"))?;

        let mut parts = Vec::new();
        for (number, line, extent) in extents.iter().filter(|(.., it)| it.size > 0) {
            let source = match (extent.access, extent.kind.as_str()) {
                (Access::None, _) => Source::Forbidden,
                (_, "ZERO") => Source::Zeros,
                (_, kind) => {
                    let place = name_and_offset(extent.rest);
                    let (name, offset) = place.with_context(|| malformed(*number, line))?;
                    ensure!(
                        !name.contains(char::REPLACEMENT_CHARACTER),
                        "the file name in line {number} is not valid {}; add or correct a line \
                         such as encoding=\"windows-1252\"",
                        self.value("encoding").unwrap_or("UTF-8")
                    );
                    let file = vmware::locate(path.parent().unwrap_or(path), name);
                    match (kind, offset) {
                        ("SPARSE", 0) => Source::Sparse(file),
                        ("SPARSE", _) => return Err(malformed(*number, line)),
                        _ => Source::Flat { file, offset },
                    }
                }
            };
            let size = extent.size;
            parts.push(Part { source, size });
        }
        ensure!(
            !parts.is_empty(),
            "it lists no extent, such as: RW 2048 FLAT \"disk-flat.vmdk\" 0"
        );
        let unwritable = WRITE_RECORDS.iter().find_map(|(key, users)| {
            let value = self.value(key).filter(|value| !value.is_empty())?;
            Some(format!(
                "it has {key}=\"{value}\", and {users} would miss the guest's writes. Turn that \
                 off in VMware"
            ))
        });
        Ok(Layout {
            parts,
            read_only: (extents.iter()).any(|(.., it)| it.access == Access::ReadOnly),
            content_id: self.value("CID").map(String::from),
            unwritable,
            backing,
            ..Layout::default()
        })
    }

    fn refuse_unreadable_contents(&self) -> Result<()> {
        let has_keys = ["encryptionKeys", "encryption.keySafe"].map(|key| self.value(key));
        let filters = self.value("iofilters").unwrap_or_default();
        ensure!(
            has_keys == [None; 2] && !filters.contains("crypt"),
            "it is encrypted. Remove the encryption in VMware."
        );
        if let Some(size) = self.value("logicalSectorSize") {
            ensure!(
                size.parse() == Ok(SECTOR_SIZE),
                "its logicalSectorSize is {size}, and only sectors of {SECTOR_SIZE} bytes are \
                 served. Copy its files to a disk that has those."
            );
        }
        Ok(())
    }

    fn parent(&self, is_sparse: bool) -> Result<Option<Backing>> {
        let name = self.value("parentFileNameHint").filter(|it| !it.is_empty());
        let written = self.value("parentCID").unwrap_or_default();
        let id = if written.is_empty() {
            Some(NO_PARENT)
        } else {
            parse_id(written)
        };
        match (name, id) {
            (None, Some(0 | NO_PARENT)) => Ok(None),
            (Some(_), Some(NO_PARENT)) if !is_sparse => Ok(None),
            (None, _) => bail!(
                "parentCID={written} would make it a snapshot of another VMDK, but it names no \
                 parent. If it has none, correct that to parentCID=ffffffff."
            ),
            (Some(name), None | Some(NO_PARENT)) => bail!(
                "it names the parent {name}, but has parentCID={written}. Correct that to the \
                 parent's CID, or remove parentFileNameHint if it has no parent."
            ),
            (Some(name), content_id) => Ok(Some(Backing {
                name: name.to_owned(),
                format: Some(Format::Vmdk),
                content_id,
            })),
        }
    }

    /// VMware pads a descriptor with zeros.
    fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        let text = self.0.split('\0').next().unwrap_or_default();
        vmware::lines(text)
    }

    /// Writers differ in which settings they put in the disk database, whose keys start with `ddb.`.
    fn value(&self, key: &str) -> Option<&str> {
        let mut settings = self.lines().filter_map(|(_, line)| setting(line));
        let (_, value) = settings.find(|(name, _)| {
            let name = name.to_ascii_lowercase();
            (name.trim_start_matches("ddb.").trim_start_matches('.')).eq_ignore_ascii_case(key)
        })?;
        Some(value)
    }
}

fn refuse_esxis<'e>(
    path: &Path,
    mut extents: impl Iterator<Item = &'e Extent<'e>> + Clone,
) -> Result<()> {
    let Some(extent) = (extents.clone()).find(|it| ESXI_SPARSE_TYPES.contains(&it.kind.as_str()))
    else {
        return Ok(());
    };
    let what_it_is = format!("a VMDK with {} extents", extent.kind);
    ensure!(
        !extents.any(|it| it.access != Access::ReadWrite || it.kind == "ZERO"),
        "it is {what_it_is}, which pmcvm does not read. Convert it with `vmware-vdiskmanager -r \
         OLD -t 2 NEW`, since qemu-img leaves out its ZERO, RDONLY and NOACCESS extents."
    );
    Err(needs_conversion(path, &what_it_is))
}

pub fn parse_id(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// The key and the value, if the line has them.
pub fn setting(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.split_once('=')?;
    // A file's name may hold a #.
    let quoted = (value.trim_start().strip_prefix('"')).and_then(|rest| rest.split_once('"'));
    let value = quoted.map_or(value.split('#').next()?.trim(), |(value, _)| value);
    let key = key.trim();
    let is_extent = key.contains(char::is_whitespace) || Access::parse(key).is_some();
    (!is_extent).then(|| (key, value.trim_matches('"')))
}

impl Access {
    fn parse(word: &str) -> Option<Self> {
        match word.to_ascii_uppercase().as_str() {
            "RW" => Some(Self::ReadWrite),
            "RDONLY" => Some(Self::ReadOnly),
            "NOACCESS" => Some(Self::None),
            _ => None,
        }
    }
}

impl<'a> Extent<'a> {
    fn parse(number: usize, line: &'a str) -> Result<Self> {
        let (access, rest) = first_word(line);
        let access = Access::parse(access).with_context(|| {
            format!(
                "line {number} is neither a setting nor an extent, which starts with RW, RDONLY \
                 or NOACCESS. Correct it, or make it a comment with #."
            )
        })?;
        let (sectors, rest) = first_word(rest);
        let (kind, rest) = first_word(rest);
        let kind = kind.to_ascii_uppercase();
        let is_known = [&FLAT_TYPES[..], &ESXI_SPARSE_TYPES, &["SPARSE", "ZERO"]].concat();
        let size = bytes(sectors).filter(|_| is_known.contains(&kind.as_str()));
        Ok(Self {
            access,
            size: size.ok_or_else(|| malformed(number, line))?,
            kind,
            rest,
        })
    }
}

fn malformed(number: usize, line: &str) -> anyhow::Error {
    anyhow!(
        "line {number} is `{line}`, but an extent is: RW SECTORS FLAT \"FILE\" OFFSET, \
         or RW SECTORS SPARSE \"FILE\""
    )
}

fn bytes(sectors: &str) -> Option<u64> {
    sectors.parse::<u64>().ok()?.checked_mul(SECTOR_SIZE)
}

/// A name may hold quotes. After the offset, a partition's extent has two words that identify it.
fn name_and_offset(text: &str) -> Option<(&str, u64)> {
    let text = text.strip_prefix('"')?;
    text.match_indices('"').find_map(|(end, _)| {
        let rest = text[end + 1..].split('#').next()?;
        let mut words = rest.split_whitespace();
        let offset = words.next().map_or(Some(0), bytes)?;
        let offset_goes_on = words.next().and_then(bytes).is_some();
        (!offset_goes_on && !rest.contains('"')).then_some((&text[..end], offset))
    })
}

fn first_word(text: &str) -> (&str, &str) {
    let end = text.find(|it: char| it.is_whitespace() || it == '"');
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_start())
}
