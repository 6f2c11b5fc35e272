//! Bounded reading of the text files that users name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs::Encoding;

/// The start of a file that may be of any size, or endless.
pub struct Head {
    pub bytes: Vec<u8>,
    limit_mib: usize,
}

impl Head {
    /// Reads just enough to tell whether the file exceeds `limit_mib`.
    pub fn read(path: &Path, limit_mib: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(((limit_mib as u64) << 20) + 1)
            .read_to_end(&mut bytes)?;
        Ok(Self { bytes, limit_mib })
    }

    /// The whole file as text. A byte-order mark overrides `encoding`.
    pub fn text(&self, encoding: &'static Encoding, expected: &str) -> Result<String> {
        ensure!(
            self.bytes.len() <= self.limit_mib << 20,
            "the file is larger than {} MiB, which is too large for {expected}",
            self.limit_mib
        );
        let (text, ..) = encoding.decode(&self.bytes);
        ensure!(
            !text.trim().is_empty(),
            "the file is empty; expected {expected}"
        );
        ensure!(
            !text.contains('\0'),
            "the file is binary, or UTF-16 without a byte-order mark; expected {expected}"
        );
        Ok(text.into_owned())
    }
}
