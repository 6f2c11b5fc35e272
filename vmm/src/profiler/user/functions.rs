//! A file's functions, from its symbol table.

use elf::abi::{
    DT_STRSZ, DT_STRTAB, DT_SYMTAB, PT_DYNAMIC, SHT_SYMTAB, STB_GLOBAL, STT_FUNC, STT_GNU_IFUNC,
};
use elf::dynamic::DynamicTable;
use elf::endian::LittleEndian;
use elf::parse::ParseAt;
use elf::symbol::{Symbol, SymbolTable};

use super::contents::Sparse;
use super::elf_file::ElfFile;

const LONGEST_NAME: usize = 4096;

struct Function {
    start: u64,
    size: u32,
    name: u32,
}

#[derive(Default)]
pub struct Functions {
    /// In order. Of several names for one function, only the best.
    all: Vec<Function>,
    names: Sparse,
}

impl Functions {
    /// From `.symtab`, which `strip` removes.
    pub fn all_of(file: &ElfFile) -> Option<Self> {
        let table = file.sections.iter().find(|it| it.sh_type == SHT_SYMTAB)?;
        let names = file.sections.get(table.sh_link as usize)?;
        let [table, names] = [table, names].map(|it| file.read(it.sh_offset, it.sh_size));
        Self::from_table(file, &table?, names?)
    }

    /// From `.dynsym`, found as the loader finds it.
    pub fn exported_by(file: &ElfFile) -> Option<Self> {
        let segment = file.segment(PT_DYNAMIC)?;
        let entries = file.read(segment.p_offset, segment.p_filesz)?.whole()?;
        let entries = DynamicTable::new(LittleEndian, file.class, &entries);
        let value = |tag| Some(entries.iter().find(|it| it.d_tag == tag)?.d_val());
        // Nothing gives its length, but linkers put one of these next: the strings, a hash table or
        // the versions.
        let start = value(DT_SYMTAB)?;
        let neighbours = [DT_STRTAB, 4, 0x6fff_fef5, 0x6fff_fff0]
            .into_iter()
            .filter_map(value);
        let end = neighbours.filter(|&it| it > start).min()?;
        let read = |address, length| file.read(file.offset_of(address)?.0, length);
        let names = read(value(DT_STRTAB)?, value(DT_STRSZ)?)?;
        Self::from_table(file, &read(start, end - start)?, names)
    }

    fn from_table(file: &ElfFile, table: &Sparse, names: Sparse) -> Option<Self> {
        let width = Symbol::size_for(file.class);
        let symbols = SymbolTable::new(LittleEndian, file.class, &table.bytes);
        let is_function = |(number, it): &(usize, Symbol)| {
            [STT_FUNC, STT_GNU_IFUNC].contains(&it.st_symtype())
                && !it.is_undefined()
                && it.st_size > 0
                && table.has(number * width..(number + 1) * width)
        };
        let mut found = Vec::from_iter(symbols.iter().enumerate().filter(is_function));
        // `read` is better than `__read`, and both than `__GI___libc_read`.
        found.sort_by_cached_key(|(_, it)| {
            let name = names.bytes.get(it.st_name as usize..).unwrap_or_default();
            let underscores = name
                .iter()
                .take(4)
                .take_while(|&&byte| byte == b'_')
                .count();
            (it.st_value, underscores, it.st_bind() != STB_GLOBAL)
        });
        found.dedup_by_key(|(_, it)| it.st_value);
        let function = |(_, it): (_, Symbol)| Function {
            start: it.st_value,
            size: it.st_size.try_into().unwrap_or(u32::MAX),
            name: it.st_name,
        };
        (!found.is_empty()).then(|| Self {
            all: found.into_iter().map(function).collect(),
            names,
        })
    }

    /// Only a function's own bytes get its name, since a neighbour may have lost its symbol.
    pub fn name_at(&self, address: u64) -> Option<&[u8]> {
        let function = self.all[..self.all.partition_point(|it| it.start <= address)].last()?;
        let start = function.name as usize;
        let rest = self.names.bytes.get(start..)?;
        let length = memchr::memchr(0, &rest[..rest.len().min(LONGEST_NAME)])?;
        let is_it = address - function.start < function.size.into() && length > 0;
        (is_it && self.names.has(start..start + length + 1)).then(|| &rest[..length])
    }
}
