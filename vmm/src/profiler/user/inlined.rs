//! The calls that the compiler has inlined, from a file's DWARF.

use std::rc::Rc;

use gimli::{Dwarf, EndianRcSlice, LittleEndian, SectionId};

use super::elf_file::ElfFile;

type Reader = EndianRcSlice<LittleEndian>;

/// addr2line makes a call for each level, and has no bound of its own.
const DEEPEST_NESTING: isize = 512;
const MOST_FRAMES: usize = 64;

pub struct Inlined(addr2line::Context<Reader>);

impl Inlined {
    pub fn of(file: &ElfFile, supplement: Option<&ElfFile>) -> Option<Self> {
        file.section(SectionId::DebugInfo.name())?;
        let mut dwarf = sections(file)?;
        if let Some(supplement) = supplement.and_then(sections) {
            dwarf.set_sup(supplement);
        }
        is_shallow(&dwarf).ok().filter(|&it| it)?;
        addr2line::Context::from_dwarf(dwarf).ok().map(Self)
    }

    /// Outermost first, without the function that holds them all.
    pub fn at(&self, address: u64) -> Vec<Vec<u8>> {
        let Ok(mut frames) = self.0.find_frames(address).skip_all_loads() else {
            return Vec::new();
        };
        let names = std::iter::from_fn(|| frames.next().ok()?);
        let names = Vec::from_iter(names.map(|frame| Some(frame.function?.name)));
        let inner = names.into_iter().rev().skip(1).flatten();
        inner
            .take(MOST_FRAMES)
            .map(|it| it.bytes().into())
            .collect()
    }
}

fn sections(file: &ElfFile) -> Option<Dwarf<Reader>> {
    use SectionId::*;
    let load = |id: SectionId| {
        // The places of variables are a large part, and of no use here.
        let is_needed = !matches!(id, DebugLoc | DebugLocLists | DebugMacro | DebugNames);
        let bytes = match file.section(id.name()).filter(|_| is_needed) {
            Some(section) => file.unpacked(section).ok_or(())?,
            None => Vec::new(),
        };
        Ok::<_, ()>(Reader::new(Rc::from(bytes), LittleEndian))
    };
    Dwarf::load(load).ok()
}

fn is_shallow(dwarf: &Dwarf<Reader>) -> gimli::Result<bool> {
    let mut units = dwarf.units();
    while let Some(unit) = units.next()? {
        let abbreviations = dwarf.abbreviations(&unit)?;
        let mut entries = unit.entries_raw(&abbreviations, None)?;
        while !entries.is_empty() {
            if entries.next_depth().abs() > DEEPEST_NESTING {
                return Ok(false);
            }
            if let Some(entry) = entries.read_abbreviation()? {
                entries.skip_attributes(entry.attributes())?;
            }
        }
    }
    Ok(true)
}
