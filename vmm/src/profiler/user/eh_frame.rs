//! A file's `.eh_frame`, which says for each instruction where its caller's registers are.

use elf::abi::PT_GNU_EH_FRAME;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrameHdr, EhFrameOffset, EndianSlice,
    FrameDescriptionEntry, LittleEndian, Register, RegisterRule, UnwindContext, UnwindSection,
    X86_64,
};

use super::contents::Sparse;
use super::elf_file::ElfFile;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Section<'a> = gimli::EhFrame<Bytes<'a>>;

/// Looking a rule up runs all of its entry. The largest in real programs have tens of kilobytes.
const LONGEST_ENTRY: usize = 256 << 10;

/// For one instruction.
pub struct Rule {
    pub frame_address: CfaRule<usize>,
    pub registers: Vec<(Register, RegisterRule<usize>)>,
    /// The thread began in this function.
    pub is_first: bool,
    /// The caller was interrupted by a signal, and made no call.
    pub is_signal: bool,
}

enum Index {
    /// `.eh_frame_hdr`
    Header(Vec<u8>),
    /// The address and the entry of each function, in order.
    Own(Vec<(u64, EhFrameOffset)>),
}

pub struct EhFrame {
    entries: Sparse,
    bases: BaseAddresses,
    index: Index,
}

impl EhFrame {
    pub fn of(file: &ElfFile) -> Option<Self> {
        let (mut bases, mut header) = (BaseAddresses::default(), None);
        let mut start = file.section(".eh_frame").map(|it| (it.sh_addr, it.sh_size));
        if let Some(segment) = file.segment(PT_GNU_EH_FRAME) {
            bases = bases.set_eh_frame_hdr(segment.p_vaddr);
            // With holes it may lead to the wrong entry, which then does not cover the address.
            let bytes = file.read(segment.p_offset, segment.p_filesz)?.bytes;
            if let Ok(parsed) = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8) {
                start = start.or(Some((parsed.eh_frame_ptr().direct().ok()?, u64::MAX)));
                header = parsed.table().is_some().then_some(bytes);
            }
        }
        let (address, length) = start?;
        let (offset, to_segments_end) = file.offset_of(address)?;
        let mut table = Self {
            entries: file.read(offset, length.min(to_segments_end))?,
            bases: bases.set_eh_frame(address),
            index: Index::Own(Vec::new()),
        };
        table.index = header.map_or_else(|| Index::Own(table.scan()), Index::Header);
        Some(table)
    }

    /// A static program has no index.
    fn scan(&self) -> Vec<(u64, EhFrameOffset)> {
        let (section, mut all) = (self.section(), Vec::new());
        let mut entries = section.entries(&self.bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(entry) = entry
                && let Ok(entry) = entry.parse(Section::cie_from_offset)
            {
                all.push((entry.initial_address(), EhFrameOffset(entry.offset())));
            }
        }
        all.sort_unstable_by_key(|&(address, _)| address);
        all
    }

    pub fn section(&self) -> Section<'_> {
        Section::new(&self.entries.bytes, LittleEndian)
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Bytes<'_>>> {
        let offset = match &self.index {
            Index::Own(all) => all[..all.partition_point(|it| it.0 <= address)].last()?.1,
            Index::Header(bytes) => {
                let header = EhFrameHdr::new(bytes, LittleEndian)
                    .parse(&self.bases, 8)
                    .ok()?;
                let entry = header
                    .table()?
                    .lookup(address, &self.bases)
                    .ok()?
                    .direct()
                    .ok()?;
                EhFrameOffset(
                    entry
                        .checked_sub(self.bases.eh_frame.section?)?
                        .try_into()
                        .ok()?,
                )
            }
        };
        let entry = (self.section()).fde_from_offset(&self.bases, offset, Section::cie_from_offset);
        // A hole's zeros would read as instructions that do nothing.
        let is_whole = |start: usize, length: usize| {
            length <= LONGEST_ENTRY && self.entries.has(start..start + 4 + length)
        };
        entry.ok().filter(|it| {
            it.contains(address)
                && is_whole(it.offset(), it.entry_len())
                && is_whole(it.cie().offset(), it.cie().entry_len())
        })
    }

    pub fn function_start(&self, address: u64) -> Option<u64> {
        Some(self.entry(address)?.initial_address())
    }

    pub fn rule(&self, address: u64, scratch: &mut UnwindContext<usize>) -> Option<Rule> {
        let (entry, section) = (self.entry(address)?, self.section());
        let row = (entry.unwind_info_for_address(&section, &self.bases, scratch, address)).ok()?;
        Some(Rule {
            frame_address: row.cfa().clone(),
            registers: row.registers().cloned().collect(),
            is_first: row.register(X86_64::RA) == Some(RegisterRule::Undefined),
            is_signal: entry.is_signal_trampoline(),
        })
    }
}
