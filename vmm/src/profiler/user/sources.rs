//! Where the watcher looks for a guest's programs and their debug files.
//!
//! A guest chooses every path here. So each is opened by a [`Reader`], and a file counts only if it
//! is the very build that the guest runs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::contents::{Allowance, Contents};
use super::elf_file::ElfFile;
use crate::profiler::protocol::Shares;
use crate::share::Reader;

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";

/// What tells one build of a file from another.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Build {
    Id(Vec<u8>),
    /// For a file without an ID: its size, and its first page's checksum.
    Likeness(u64, u32),
    Unknown,
}

impl Build {
    /// From a file's first page, if that is of an ELF file.
    pub fn of(head: &[u8], size: u64) -> Option<Self> {
        let head = &head[..head.len().min(size.try_into().ok()?)];
        let allowance = Allowance::default();
        let id = ElfFile::parse(Contents::Bytes(head.into()), &allowance)?.build_id();
        Some(id.map_or_else(|| Self::Likeness(size, crc32fast::hash(head)), Self::Id))
    }

    fn is(&self, file: &ElfFile) -> bool {
        match self {
            Self::Id(id) => file.build_id().as_ref() == Some(id),
            Self::Likeness(size, checksum) => {
                let head = file.read(0, 4096.min(*size));
                file.contents.size() == *size
                    && head.is_some_and(|it| crc32fast::hash(&it.bytes) == *checksum)
            }
            Self::Unknown => false,
        }
    }
}

#[derive(Default)]
pub struct Sources {
    symfs: Option<Reader>,
    /// Each with its place in the guest.
    writable: Vec<(PathBuf, Reader)>,
    root: Option<Reader>,
    pub allowance: Allowance,
}

impl Sources {
    pub fn new(symfs: Option<Reader>) -> Self {
        Self {
            symfs,
            ..Self::default()
        }
    }

    /// Adds the directories of the VM in process `pid`, unless we might read more in them than it.
    pub fn add_shares(&mut self, shares: &Shares, pid: u32) {
        let process = PathBuf::from(format!("/proc/{pid}"));
        if fs::metadata(&process).map_or(true, |it| it.uid() != nix::unistd::geteuid().as_raw()) {
            return;
        }
        let open = |directory| Reader::new(&process.join("root"), Path::new(directory)).ok();
        self.root = open(&shares.root);
        self.writable
            .extend(shares.writable.iter().filter_map(|it| {
                let place = Path::new(it)
                    .strip_prefix(&shares.root)
                    .unwrap_or(it.as_ref());
                Some((Path::new("/").join(place), open(it)?))
            }));
    }

    /// Only from places that the guest's own writes can have reached. Elsewhere, a file of that name
    /// would be the host's own.
    pub fn written_by_guest(&self, path: &Path) -> impl Iterator<Item = File> {
        let shared = (self.writable.iter())
            .filter_map(move |(place, it)| it.open(path.strip_prefix(place).ok()?).ok());
        let copied = self.symfs.iter().flat_map(move |symfs| {
            let names = [Some(path), path.file_name().map(Path::new)];
            (names.into_iter().flatten()).filter_map(|name| symfs.open(name).ok())
        });
        copied.chain(shared)
    }

    pub fn find(&self, path: &Path, build: &Build) -> Option<ElfFile<'_>> {
        let in_root = self.root.iter().filter_map(|it| it.open(path).ok());
        (self.written_by_guest(path).chain(in_root))
            .filter_map(|file| ElfFile::parse(Contents::on_host(file)?, &self.allowance))
            .find(|file| build.is(file))
    }

    /// Looks where gdb does.
    pub fn debug_file(&self, file: &ElfFile, path: &Path) -> Option<ElfFile<'_>> {
        let id = file.build_id()?;
        let link = file
            .section(".gnu_debuglink")
            .and_then(|it| file.unpacked(it));
        let mut places = vec![by_id(&id)];
        if let Some(((name, _), folder)) = link.as_deref().and_then(linked).zip(path.parent()) {
            let mirror = Path::new(DEBUG_DIRECTORY).join(folder.strip_prefix("/").ok()?);
            places.extend([folder.into(), folder.join(".debug"), mirror].map(|it| it.join(name)));
        }
        let build = Build::Id(id);
        places.iter().find_map(|place| self.find(place, &build))
    }

    /// The file into which `dwz` has moved what several debug files have in common.
    pub fn supplement(&self, file: &ElfFile) -> Option<ElfFile<'_>> {
        let link = file.unpacked(file.section(".gnu_debugaltlink")?)?;
        let (path, id) = linked(&link)?;
        // A relative path starts from the debug file, and ends in this folder.
        let shared = Path::new(DEBUG_DIRECTORY)
            .join(".dwz")
            .join(path.file_name()?);
        let build = Build::Id(id.into());
        (self.find(path, &build))
            .or_else(|| self.find(&shared, &build))
            .or_else(|| self.find(&by_id(id), &build))
    }
}

fn by_id(id: &[u8]) -> PathBuf {
    let (folder, name) = id.split_at(id.len().min(1));
    let (folder, name) = (hex::encode(folder), hex::encode(name));
    format!("{DEBUG_DIRECTORY}/.build-id/{folder}/{name}.debug").into()
}

/// A link's path, and what follows it.
fn linked(section: &[u8]) -> Option<(&Path, &[u8])> {
    let end = memchr::memchr(0, section)?;
    Some((
        OsStr::from_bytes(&section[..end]).as_ref(),
        &section[end + 1..],
    ))
}
