//! UEFI's variables: the file in which they persist, and the boot options that they start with.
//!
//! An installer tells firmware of its boot loader in a variable, which stays behind in the other
//! hypervisor. So a new store is given that variable again.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Variables;

/// GUIDs, as they lie in memory: of a volume that holds variables, of a store whose variables have
/// the long header, and of the variables that UEFI itself defines.
const VARIABLE_VOLUME: u128 = 0x8d2b_f1ff_9676_8b4c_a985_2747_075b_4f50;
const AUTHENTICATED_STORE: u128 = 0x782c_f3aa_7b94_9a43_a180_2e14_4ec3_7792;
const GLOBAL: u128 = 0x61df_e48b_ca93_d211_aa0d_00e0_9803_2b8c;
const STORE_HEADER_SIZE: usize = 28;

/// Whether an image starts with a firmware volume.
pub fn is_uefi(image: &[u8]) -> bool {
    image.get(0x28..0x2c) == Some(b"_FVH")
}

/// The size of the store with which an image starts, if it starts with one.
pub fn store_size(image: &[u8]) -> Option<usize> {
    let size = usize::from_le_bytes(*image.get(0x20..)?.first_chunk()?);
    (image[0x10..0x20] == VARIABLE_VOLUME.to_be_bytes() && super::Firmware::is_possible_size(size))
        .then_some(size)
}

/// They go with the first disk, so that whoever shares or copies its folder has them too.
pub fn path_for(disk: &Path) -> Option<PathBuf> {
    let mut path = disk
        .canonicalize()
        .ok()
        .filter(|it| it.is_file())?
        .into_os_string();
    path.push(".efivars");
    Some(path.into())
}

impl Variables {
    /// Takes the contents of the file, and returns false if there is none.
    pub fn load(&mut self, path: &Path) -> Result<bool> {
        let (name, size, mut stored) = (path.display(), self.contents.len(), Vec::new());
        let file = match open(path, File::options().read(true)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            opened => opened,
        };
        (file.and_then(|file| file.take(size as u64 + 1).read_to_end(&mut stored))).with_context(
            || {
                format!(
                    "cannot read the UEFI variables in {name}, which must be a file and no link"
                )
            },
        )?;
        ensure!(
            stored.len() == size && store_size(&stored) == store_size(&self.contents),
            "{name} does not hold UEFI variables for this firmware, which keeps {size} bytes of them. \
             Name the firmware that wrote it with --firmware FILE, or remove it to start afresh."
        );
        self.contents = stored;
        Ok(true)
    }

    /// From now on they are stored in this file, which is made if it is missing.
    pub fn keep_in(&mut self, path: &Path) -> Result<()> {
        if fs::symlink_metadata(path).is_err() {
            // A file that is cut short would be refused at the next start.
            let mut draft = (tempfile::Builder::new().permissions(Permissions::from_mode(0o666)))
                .tempfile_in(path.parent().unwrap_or(path))?;
            draft.write_all(&self.contents)?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(path)?;
        }
        self.reopen(path)
    }

    /// As [`Self::keep_in`], for a file that must exist.
    pub fn reopen(&mut self, path: &Path) -> Result<()> {
        let (file, size) = (
            open(path, File::options().write(true))?,
            self.contents.len(),
        );
        let found = file.metadata()?;
        ensure!(
            found.is_file() && found.len() == size as u64,
            "it is not a file of {size} bytes"
        );
        self.file = Some(file);
        Ok(())
    }

    /// Has firmware try these files of a system partition, in this order and before all else. It does
    /// nothing to a store that has variables already.
    pub fn add_boot_options(&mut self, loaders: &[String]) -> Option<()> {
        let (mut records, mut order) = (Vec::new(), Vec::new());
        for (number, loader) in (0u16..).zip(loaders) {
            records.extend(record(&format!("Boot{number:04X}"), &load_option(loader)?)?);
            order.extend(number.to_le_bytes());
        }
        records.extend(record("BootOrder", &order)?);

        let volume_header = u16::from_le_bytes(*self.contents.get(0x30..)?.first_chunk()?);
        let store = self.contents.get_mut(volume_header.into()..)?;
        let (header, rest) = store.split_at_mut_checked(STORE_HEADER_SIZE)?;
        let room = rest.get_mut(..records.len())?;
        let is_empty = room.iter().all(|&byte| byte == 0xff);
        (header.starts_with(&AUTHENTICATED_STORE.to_be_bytes()) && is_empty)
            .then(|| room.copy_from_slice(&records))
    }
}

/// Through a link, a VM from someone else could have its guest reach another file of the host.
fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    (options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)).open(path)
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16()
        .chain([0])
        .flat_map(u16::to_le_bytes)
        .collect()
}

/// With a bare file name for its path, firmware looks on every disk (UEFI 2.10, section 3.1.2).
fn load_option(loader: &str) -> Option<Vec<u8>> {
    const ACTIVE: u32 = 1;
    const FILE_NODE: [u8; 2] = [4, 4];
    const END_NODE: [u8; 4] = [0x7f, 0xff, 4, 0];
    let name = utf16(loader);
    let length = |extra: usize| u16::try_from(name.len() + extra).ok().map(u16::to_le_bytes);
    let path = [&FILE_NODE[..], &length(4)?, &name, &END_NODE].concat();
    Some([&ACTIVE.to_le_bytes()[..], &length(8)?, &name, &path].concat())
}

/// One variable, as EDK II stores it.
fn record(name: &str, data: &[u8]) -> Option<Vec<u8>> {
    const START_AND_STATE_ADDED: [u8; 4] = [0xaa, 0x55, 0x3f, 0];
    const NON_VOLATILE_AND_ALWAYS_VISIBLE: u32 = 7;
    let (name, no_authentication) = (utf16(name), [0; 28]);
    let size = |bytes: &[u8]| u32::try_from(bytes.len()).ok().map(u32::to_le_bytes);
    let mut record = [
        &START_AND_STATE_ADDED[..],
        &NON_VOLATILE_AND_ALWAYS_VISIBLE.to_le_bytes(),
        &no_authentication,
        &size(&name)?,
        &size(data)?,
        &GLOBAL.to_be_bytes(),
        &name,
        data,
    ]
    .concat();
    record.resize(record.len().next_multiple_of(4), 0xff);
    Some(record)
}
