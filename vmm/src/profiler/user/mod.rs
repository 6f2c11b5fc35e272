//! The stacks of a guest's programs, unwound in the watching process from what a sample has copied.
//!
//! Nothing here guesses. Where a table or a page is missing, the stack is marked as cut short.

mod binary;
pub mod contents;
mod eh_frame;
mod elf_file;
#[cfg(any(test, fuzzing))]
pub mod example;
mod functions;
mod inlined;
mod names;
pub mod perf_map;
pub mod sources;
mod step;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use ahash::AHashMap;
use gimli::UnwindContext;
use indexmap::IndexMap;

use super::linux::symbols::plain;
use super::recording::{Frame, INLINED, Kind, Layer};
use super::sample::{Backing, GuestFile, IP, Inode, Mapping, Program, Registers};
use binary::{Binary, Found};
use contents::{Contents, PageCache};
use eh_frame::Rule;
use elf_file::ElfFile;
use sources::{Build, Sources};
use step::Step;

pub const DEEPEST_STACK: usize = 512;
const MOST_FILES: usize = 8192;
const MOST_RULES: usize = 1 << 15;
const VDSO: &str = "vdso";

/// Where a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    InFile {
        file: u32,
        offset: u64,
    },
    /// In code that is from no ELF file, such as a JIT compiler's.
    Anonymous {
        pid: u32,
        address: u64,
    },
}

/// Why a stack does not reach its thread's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    /// In this file, if it is in one.
    NoRule(Option<u32>),
    /// The stack goes on beyond its copy, or a register was not saved yet.
    NoData,
}

type FileKey = (PathBuf, Build, Option<Inode>);
/// With its file, and its offset in that.
type Mapped = (Mapping, Option<(u32, u64)>);

#[derive(Default)]
struct Known<'a> {
    /// That of its latest mapping. The vDSO has none.
    inode: Option<Inode>,
    /// It is read when a frame first falls in it.
    binary: OnceCell<Option<Binary<'a>>>,
}

pub struct Programs<'a> {
    sources: &'a Sources,
    cache: &'a dyn PageCache,
    files: IndexMap<FileKey, Known<'a>>,
    vdso: Option<u32>,
    /// By a vCPU and its number for the file.
    numbers: AHashMap<(u8, u16), Option<u32>>,
    /// By a vCPU and its slot.
    mappings: AHashMap<(u8, u8), Vec<Mapped>>,
    rules: AHashMap<(u32, u64), Option<Rule>>,
    scratch: Box<UnwindContext<usize>>,
}

impl<'a> Programs<'a> {
    pub fn new(sources: &'a Sources, cache: &'a dyn PageCache) -> Self {
        Self {
            sources,
            cache,
            files: IndexMap::new(),
            vdso: None,
            numbers: AHashMap::new(),
            mappings: AHashMap::new(),
            rules: AHashMap::new(),
            scratch: Box::default(),
        }
    }

    pub fn add_vdso(&mut self, image: Vec<u8>) {
        let file = ElfFile::parse(Contents::Bytes(image), &self.sources.allowance);
        let binary = file.map(|it| Binary::new(it, VDSO.as_ref(), self.sources));
        let known = Known {
            inode: None,
            binary: binary.into(),
        };
        let (number, _) = self
            .files
            .insert_full((VDSO.into(), Build::Unknown, None), known);
        self.vdso = number.try_into().ok();
    }

    /// Call this for every sample, even one that is not kept.
    pub fn note_changes(&mut self, vcpu: u8, program: &mut Program) {
        for (number, file) in program.files.drain(..) {
            let ours = self.add_file(file);
            self.numbers.insert((vcpu, number), ours);
        }
        if let Some(mappings) = program.mappings.take() {
            let with_file = mappings.into_iter().map(|mapping| {
                let file = match mapping.backing {
                    Backing::Anonymous => None,
                    Backing::Vdso => self.vdso.zip(Some(0)),
                    Backing::File { number, offset } => {
                        (self.numbers.get(&(vcpu, number)).copied().flatten()).zip(Some(offset))
                    }
                };
                (mapping, file)
            });
            (self.mappings).insert((vcpu, program.slot), with_file.collect());
        }
    }

    fn add_file(&mut self, GuestFile { inode, path, head }: GuestFile) -> Option<u32> {
        let build = match head.is_empty() {
            true => Build::Unknown,
            false => Build::of(&head, inode.size)?,
        };
        // Without an ID, only the inode tells two files of one name apart.
        let version = Some(inode).filter(|_| !matches!(build, Build::Id(_)));
        let key = (OsString::from_vec(path).into(), build, version);
        if self.files.len() >= MOST_FILES && !self.files.contains_key(&key) {
            return None;
        }
        let entry = self.files.entry(key);
        let number = entry.index().try_into().ok();
        entry.or_default().inode = Some(inode);
        number
    }

    /// Appends the frames, innermost first.
    pub fn unwind(
        &mut self,
        (vcpu, pid): (u8, u32),
        program: &Program,
        places: &mut Vec<Place>,
    ) -> Result<(), Cut> {
        let mappings = self.mappings.get(&(vcpu, program.slot));
        let mappings = mappings.map_or(&[][..], Vec::as_slice);
        let [mut registers, mut callers] = [&mut { program.registers }, &mut Registers::default()];
        let mut is_return = false;
        for depth in 0..DEEPEST_STACK {
            // A call can be a function's last instruction.
            let address = (registers[IP].ok_or(Cut::NoData)?).wrapping_sub(is_return.into());
            let next = mappings.partition_point(|(it, _)| it.addresses.end <= address);
            let found = (mappings.get(next)).filter(|(it, _)| it.addresses.contains(&address));
            let Some((mapping, Some((file, start)))) = found else {
                let is_code = found.is_some() || depth == 0;
                places.extend(is_code.then_some(Place::Anonymous { pid, address }));
                return Err(Cut::NoRule(None));
            };
            let (file, offset) = (*file, start.wrapping_add(address - mapping.addresses.start));
            places.push(Place::InFile { file, offset });

            let no_rule = Cut::NoRule(Some(file));
            let binary = load(&self.files, file, self.sources, self.cache).ok_or(no_rule)?;
            let table = binary.eh_frame.as_ref().ok_or(no_rule)?;
            if self.rules.len() >= MOST_RULES {
                self.rules.clear();
            }
            let look_up = || table.rule(binary.file.address_of(offset)?, &mut self.scratch);
            let rule = self.rules.entry((file, offset)).or_insert_with(look_up);
            let rule = rule.as_ref().ok_or(no_rule)?;
            let frame = step::Frame {
                registers,
                stack: &program.stack,
                section: table.section(),
            };
            match frame.step(rule, callers).ok_or(Cut::NoData)? {
                Step::End => return Ok(()),
                Step::Caller => {
                    (registers, callers, is_return) = (callers, registers, !rule.is_signal)
                }
            }
        }
        Err(Cut::NoData)
    }

    /// Without its folder.
    pub fn name_of(&self, file: u32) -> String {
        let path = self.files.get_index(file as usize).map(|(key, _)| &key.0);
        plain(
            path.and_then(|it| it.file_name())
                .unwrap_or_default()
                .as_bytes(),
        )
    }

    /// Outermost first.
    pub fn frames_at(&self, file: u32, offset: u64) -> Vec<Frame> {
        let name = self.name_of(file);
        let found = self.files.get_index(file as usize).and_then(|(key, _)| {
            let binary = load(&self.files, file, self.sources, self.cache)?;
            Some(binary.look_up(offset, &key.0, self.sources))
        });
        let frame = |kind, text| Frame {
            file: Some(name.clone()),
            ..Frame::new(Layer::GuestUser, kind, text)
        };
        match found.unwrap_or(Found::Nameless(offset)) {
            Found::Nameless(offset) => vec![frame(Kind::Function, format!("{name}+{offset:#x}"))],
            Found::Function(function, inlined) => {
                let inlined =
                    (inlined.iter()).map(|it| frame(Kind::Inlined, format!("{it}{INLINED}")));
                [frame(Kind::Function, function)]
                    .into_iter()
                    .chain(inlined)
                    .collect()
            }
        }
    }
}

fn load<'f, 'a>(
    files: &'f IndexMap<FileKey, Known<'a>>,
    number: u32,
    sources: &'a Sources,
    cache: &'a dyn PageCache,
) -> Option<&'f Binary<'a>> {
    let ((path, build, _), known) = files.get_index(number as usize)?;
    let in_guest = || ElfFile::parse(Contents::InGuest(cache, known.inode?), &sources.allowance);
    let read = || {
        Some(Binary::new(
            sources.find(path, build).or_else(in_guest)?,
            path,
            sources,
        ))
    };
    known.binary.get_or_init(read).as_ref()
}

#[cfg(test)]
#[path = "user_test.rs"]
mod tests;
