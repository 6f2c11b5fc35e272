//! An ELF file that is read a table at a time, and may have holes.

use std::io::Read;

use elf::abi::{
    EI_NIDENT, ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD, PT_LOAD, PT_NOTE, SHF_COMPRESSED, SHT_NOBITS,
};
use elf::compression::CompressionHeader;
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::note::{Note, NoteIterator};
use elf::parse::{ParseAt, ParsingIterator};
use elf::section::SectionHeader;
use elf::segment::ProgramHeader;

use super::contents::{Allowance, Contents, Sparse};
use crate::base::compression::Compression;

const LONGEST_HEADER: u64 = 64;
const LONGEST_NOTES: u64 = 4096;
const BUILD_ID_SECTION: &str = ".note.gnu.build-id";

pub struct ElfFile<'a> {
    pub contents: Contents<'a>,
    pub allowance: &'a Allowance,
    pub class: Class,
    pub segments: Vec<ProgramHeader>,
    /// They lie at the file's end, which a running program does not need in memory.
    pub sections: Vec<SectionHeader>,
    section_names: Vec<u8>,
}

impl<'a> ElfFile<'a> {
    pub fn parse(contents: Contents<'a>, allowance: &'a Allowance) -> Option<Self> {
        let start = contents.read(0, LONGEST_HEADER, allowance)?.whole()?;
        let (ident, tail) = start.split_at(EI_NIDENT);
        let header = FileHeader::<LittleEndian>::parse_tail(parse_ident(ident).ok()?, tail).ok()?;
        let mut file = Self {
            contents,
            allowance,
            class: header.class,
            segments: Vec::new(),
            sections: Vec::new(),
            section_names: Vec::new(),
        };
        file.segments = file.table(header.e_phoff, header.e_phnum)?;
        file.sections = (file.table(header.e_shoff, header.e_shnum)).unwrap_or_default();
        let names = file.sections.get(usize::from(header.e_shstrndx));
        file.section_names = (names.and_then(|it| file.unpacked(it))).unwrap_or_default();
        Some(file)
    }

    pub fn read(&self, offset: u64, length: u64) -> Option<Sparse> {
        self.contents.read(offset, length, self.allowance)
    }

    fn table<T: ParseAt>(&self, offset: u64, count: u16) -> Option<Vec<T>> {
        let length = T::size_for(self.class) as u64 * u64::from(count);
        let bytes = self.read(offset, length)?.whole()?;
        Some(ParsingIterator::new(LittleEndian, self.class, &bytes).collect())
    }

    pub fn segment(&self, kind: u32) -> Option<&ProgramHeader> {
        self.segments.iter().find(|it| it.p_type == kind)
    }

    fn loaded(&self) -> impl Iterator<Item = &ProgramHeader> {
        self.segments.iter().filter(|it| it.p_type == PT_LOAD)
    }

    /// The address at which the file's own tables have this offset.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.loaded().find_map(|it| {
            let within = offset.checked_sub(it.p_offset)?;
            (within < it.p_filesz).then(|| it.p_vaddr.wrapping_add(within))
        })
    }

    /// With the number of bytes from there to its segment's end.
    pub fn offset_of(&self, address: u64) -> Option<(u64, u64)> {
        self.loaded().find_map(|it| {
            let within = address.checked_sub(it.p_vaddr)?;
            (within < it.p_filesz).then(|| (it.p_offset.wrapping_add(within), it.p_filesz - within))
        })
    }

    pub fn section(&self, name: &str) -> Option<&SectionHeader> {
        let is_it = |section: &&SectionHeader| {
            let rest = self.section_names.get(section.sh_name as usize..);
            let rest = rest.and_then(|it| it.strip_prefix(name.as_bytes()));
            section.sh_type != SHT_NOBITS && rest.is_some_and(|it| it.starts_with(&[0]))
        };
        self.sections.iter().find(is_it)
    }

    /// All of a section, or nothing.
    pub fn unpacked(&self, section: &SectionHeader) -> Option<Vec<u8>> {
        let bytes = self.read(section.sh_offset, section.sh_size)?.whole()?;
        if section.sh_flags & u64::from(SHF_COMPRESSED) == 0 {
            return Some(bytes);
        }
        let mut start = 0;
        let header =
            CompressionHeader::parse_at(LittleEndian, self.class, &mut start, &bytes).ok()?;
        let mut reader: Box<dyn Read> = match header.ch_type {
            ELFCOMPRESS_ZLIB => Box::new(flate2::bufread::ZlibDecoder::new(&bytes[start..])),
            ELFCOMPRESS_ZSTD => Compression::Zstd.reader(&bytes[start..]).ok()?,
            _ => return None,
        };
        let mut unpacked = vec![0; self.allowance.take(header.ch_size)?];
        reader.read_exact(&mut unpacked).ok().map(|()| unpacked)
    }

    pub fn build_id(&self) -> Option<Vec<u8>> {
        // A debug file's segments describe the program, and not itself.
        let section = (self.section(BUILD_ID_SECTION)).map(|it| (it.sh_offset, it.sh_size, 4));
        let segments = (self.segments.iter().filter(|it| it.p_type == PT_NOTE)).map(|it| {
            (
                it.p_offset,
                it.p_filesz,
                if it.p_align == 8 { 8 } else { 4 },
            )
        });
        let in_notes = |(offset, length, alignment): (u64, u64, usize)| {
            let notes = self.read(offset, length.min(LONGEST_NOTES))?.whole()?;
            NoteIterator::new(LittleEndian, self.class, alignment, &notes).find_map(|it| match it {
                Note::GnuBuildId(id) if !id.0.is_empty() => Some(id.0.to_vec()),
                _ => None,
            })
        };
        section.into_iter().chain(segments).find_map(in_notes)
    }
}
