//! Gives a VMDK a new content ID, as its specification asks before the first write after an open.
//! A snapshot records its parent's ID, and so notices that the parent has changed.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, X_USER_DEFINED};

use super::LARGEST_DESCRIPTOR;
use super::descriptor::{NO_PARENT, setting};
use crate::block::file::length;

/// VMware gives this one to every new disk.
const UNWRITTEN: u32 = NO_PARENT - 1;

pub struct DescriptorFile {
    pub file: File,
    /// The descriptor's room, if the file is a sparse extent.
    pub embedded: Option<Range<u64>>,
}

impl DescriptorFile {
    /// Changes the file in place, as a confined VM can use no path. All other bytes stay.
    pub fn renew_content_id(&self) -> io::Result<()> {
        let file = &self.file;
        let whole = 0..length(file)?.min(LARGEST_DESCRIPTOR);
        let Range { start, end } = self.embedded.clone().unwrap_or(whole);
        let mut old = vec![0; (end - start).try_into().map_err(io::Error::other)?];
        file.read_exact_at(&mut old, start)?;
        let mut new = with_new_id(&old);
        if self.embedded.is_some() {
            if new.iter().skip(old.len()).any(|&byte| byte != 0) {
                return Err(io::Error::other("its descriptor has no room for a new CID"));
            }
            new.resize(old.len(), 0);
            file.write_all_at(&new, start)?;
        } else {
            // A short ID grows. Padding first means that a full disk cannot leave half a descriptor.
            file.write_all_at(&vec![0; new.len().saturating_sub(old.len())], end)?;
            file.write_all_at(&new, 0)?;
            file.set_len(new.len() as u64)?;
        }
        file.sync_data()
    }
}

fn with_new_id(old: &[u8]) -> Vec<u8> {
    let utf16 = Encoding::for_bom(old).map(|(encoding, _)| encoding);
    let utf16 = utf16.filter(|encoding| [UTF_16LE, UTF_16BE].contains(encoding));
    // That encoding carries any byte there and back.
    let (text, _) = (utf16.unwrap_or(X_USER_DEFINED)).decode_without_bom_handling(old);
    let id = format!("{:08x}", fastrand::u32(1..UNWRITTEN));
    let lines = text.split_inclusive(['\r', '\n', '\0']);
    let text: String = lines.map(|line| renewed(line, &id)).collect();
    let units = text.encode_utf16();
    match utf16 {
        Some(order) if order == UTF_16BE => units.flat_map(u16::to_be_bytes).collect(),
        Some(_) => units.flat_map(u16::to_le_bytes).collect(),
        None => X_USER_DEFINED.encode(&text).0.into_owned(),
    }
}

fn renewed(line: &str, id: &str) -> String {
    let (Some((key, old)), Some((before, after))) = (setting(line), line.split_once('=')) else {
        return line.to_owned();
    };
    // A byte-order mark may stand before the key.
    let key = key.trim_start_matches(|letter: char| !letter.is_ascii());
    let new = match key.to_ascii_lowercase().as_str() {
        "cid" => id.to_owned(),
        // VMware ends the long ID with the short one.
        "ddb.longcontentid" => format!("{:024x}{id}", fastrand::u128(..1 << 96)),
        _ => return line.to_owned(),
    };
    format!(
        "{before}={}",
        after.replacen(old.trim_end_matches('\0'), &new, 1)
    )
}
