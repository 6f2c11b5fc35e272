//! What a Linux guest's memory says about its kernel and its processes.
//!
//! The guest controls every byte, so each loop and size is bounded, and what does not fit is absent.

mod areas;
pub mod btf;
pub mod capture;
pub mod files;
pub mod kallsyms;
pub mod layout;
pub mod modules;
pub mod orc;
pub mod symbol_file;
pub mod symbols;
mod task;
pub mod vmstat;

#[cfg(any(test, fuzzing))]
pub mod example;
#[cfg(any(test, fuzzing))]
pub mod example_process;

use std::ops::Range;

use modules::Module;
use symbol_file::SymbolFile;
use symbols::Symbols;

/// Where x86-64 Linux puts its image, wherever KASLR moves it. Modules follow.
pub const IMAGE_AREA: Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000;
/// The image starts at a multiple of this, and so does its read-only data if a gap precedes that.
const BLOCK: usize = 2 << 20;
const LARGEST_IMAGE: usize = 256 << 20;
const LARGEST_BTF: u64 = 64 << 20;
const LARGEST_VDSO: u64 = 1 << 20;
pub const PAGE: u64 = 4096;

/// Guest memory by virtual address.
pub trait Memory {
    /// Fills as much of `bytes` as is mapped, and returns how much that was.
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize;

    fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read_some(address, &mut bytes) == N).then_some(bytes)
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    fn field(&self, structure: u64, offset: u64) -> Option<u64> {
        self.word(structure.wrapping_add(offset))
    }

    fn half_field(&self, structure: u64, offset: u64) -> Option<u32> {
        (self.array(structure.wrapping_add(offset))).map(u32::from_le_bytes)
    }

    /// As many of `count` as are mapped.
    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        let bytes = self.up_to(address, 8 * count);
        Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)))
    }

    fn up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let mapped = self.read_some(address, &mut bytes);
        bytes.truncate(mapped);
        bytes
    }
}

/// A running kernel.
pub struct Kernel {
    symbols: Symbols,
    /// Its own symbols, if a file's have replaced them.
    replaced: Option<Symbols>,
    /// The head of its list of modules.
    module_list: Option<u64>,
    modules: Vec<Module>,
    orc: Option<(orc::Format, orc::Table)>,
    /// Whether the user's file describes some other kernel than the one in memory.
    pub differs_from_file: bool,
}

/// Why there is no [`Kernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// Nothing is mapped where Linux would be. It may not have started yet.
    Image,
    Symbols,
}

impl Kernel {
    /// Names come from `file` if there is one, which is moved to where the kernel is.
    pub fn find(memory: &impl Memory, file: Option<&SymbolFile>) -> Result<Self, Missing> {
        let blocks = IMAGE_AREA.step_by(BLOCK);
        let mut blocks = blocks.skip_while(|&block| memory.word(block).is_none());
        let start = blocks.next().ok_or(Missing::Image)?;
        let own = search_image(memory, start);
        let text = (own.as_ref()).and_then(|own| own.address_of("_text"));
        let given = file.map(|file| file.with_text_at(text.unwrap_or(start)));

        let landmark = |name| (own.iter().chain(&given)).find_map(|all| all.address_of(name));
        let orc = || {
            let addresses = landmark("__start_orc_unwind_ip")?;
            let bytes = landmark("__stop_orc_unwind_ip")?.checked_sub(addresses)?;
            let table = orc::Table {
                code: start..IMAGE_AREA.end,
                addresses,
                entries: landmark("__start_orc_unwind")?,
                count: (bytes / 4).try_into().ok()?,
            };
            Some((orc::Format::of(memory, &table)?, table))
        };
        let differs = |(own, given): (&Symbols, &Symbols)| {
            let ends = [own, given].map(|all| all.address_of("_etext"));
            matches!(ends, [Some(own), Some(given)] if own != given) || !given.lines_up_with(own)
        };
        let (orc, module_list) = (orc(), landmark("modules"));
        let differs_from_file = own.as_ref().zip(given.as_ref()).is_some_and(differs);
        let mut both = given.into_iter().chain(own);
        Ok(Self {
            symbols: both.next().ok_or(Missing::Symbols)?,
            replaced: both.next(),
            module_list,
            modules: Vec::new(),
            orc,
            differs_from_file,
        })
    }

    pub fn address_of(&self, name: &str) -> Option<u64> {
        (self.replaced.iter().chain([&self.symbols])).find_map(|all| all.address_of(name))
    }

    /// Those from its memory, even where a file gives the names.
    fn own_symbols(&self) -> &Symbols {
        self.replaced.as_ref().unwrap_or(&self.symbols)
    }

    fn symbol_after(&self, address: u64) -> u64 {
        self.own_symbols().next_after(address).unwrap_or(address)
    }

    /// The physical address of the page table that maps all of the kernel, and no process.
    pub fn root(&self, memory: &impl Memory) -> Option<u64> {
        let in_image = self
            .address_of("init_top_pgt")?
            .wrapping_sub(IMAGE_AREA.start);
        Some(in_image.wrapping_add(memory.word(self.address_of("phys_base")?)?))
    }

    pub fn btf(&self, memory: &impl Memory) -> Option<Vec<u8>> {
        let start = self.address_of("__start_BTF")?;
        let length = self.address_of("__stop_BTF")?.checked_sub(start)?;
        Some(memory.up_to(start, length.min(LARGEST_BTF).try_into().ok()?))
    }

    /// The shared library that the kernel gives each 64-bit program.
    pub fn vdso(&self, memory: &impl Memory, btf: &btf::Btf) -> Option<Vec<u8>> {
        let image =
            (self.address_of("vdso_image_64")).or_else(|| self.address_of("vdso64_image"))?;
        let field = |path| memory.field(image, btf.offset(path)?);
        let length = field("vdso_image.size")?
            .min(LARGEST_VDSO)
            .try_into()
            .ok()?;
        Some(memory.up_to(field("vdso_image.data")?, length))
    }

    /// Returns whether any has been loaded or removed.
    pub fn refresh_modules(&mut self, memory: &impl Memory) -> bool {
        (self.module_list).is_some_and(|head| modules::refresh(memory, head, &mut self.modules))
    }

    pub fn has_orc(&self) -> bool {
        self.orc.is_some()
    }

    pub fn unwind_tables(&self) -> orc::Tables {
        let Some((format, image)) = self.orc.clone() else {
            return orc::Tables::default();
        };
        let modules = self.modules.iter().filter_map(|module| module.orc.clone());
        orc::Tables {
            format,
            tables: [image].into_iter().chain(modules).collect(),
        }
    }

    /// `stack` is innermost first. Where ORC is wrong, as while a task switch fills the return stack
    /// buffer, a pointer to data can pass for a caller. No table leads on from there.
    pub fn without_false_caller<'a>(&self, stack: &'a [u64]) -> &'a [u64] {
        match stack {
            [_, .., last] if IMAGE_AREA.contains(last) && self.own_symbols().is_data(*last) => {
                &stack[..stack.len() - 1]
            }
            _ => stack,
        }
    }

    /// The function at `address`, in text that is safe for any output.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let mut modules = self.modules.iter();
        match modules.find(|module| module.code.contains(&address)) {
            Some(module) => module.name_at(address),
            None => self.symbols.name_at(address),
        }
    }
}

/// Reads the image a block at a time, until it has the symbol table.
fn search_image(memory: &impl Memory, start: u64) -> Option<Symbols> {
    let (mut run, mut run_start, mut tokens) = (Vec::new(), start, None);
    let mut attempts = 0..kallsyms::MOST_ATTEMPTS;
    for block in (start..IMAGE_AREA.end)
        .step_by(BLOCK)
        .take(LARGEST_IMAGE / BLOCK)
    {
        let old = run.len();
        run.resize(old + memory.word(block).map_or(0, |_| BLOCK), 0);
        let mapped = memory.read_some(block, &mut run[old..]);
        run.truncate(old + mapped);

        let has_ended = mapped < BLOCK;
        let fresh = kallsyms::Tokens::find(&run, old);
        // The addresses may follow the tokens, so a find waits for one more block.
        let ripe = std::mem::replace(&mut tokens, fresh);
        for tokens in ripe.into_iter().chain(tokens.take_if(|_| has_ended)) {
            attempts.next()?;
            if let Some(symbols) = tokens.read_table(&run, run_start) {
                return Some(symbols);
            }
        }
        if has_ended {
            run.clear();
            run_start = block + BLOCK as u64;
        }
    }
    None
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The bytes from `offset` to the next zero, or to the end.
fn string_at(bytes: &[u8], offset: usize) -> Option<&[u8]> {
    let rest = bytes.get(offset..)?;
    rest[..rest.len().min(symbols::LONGEST_NAME)]
        .split(|&byte| byte == 0)
        .next()
}

#[cfg(test)]
#[path = "kernel_test.rs"]
mod tests;
