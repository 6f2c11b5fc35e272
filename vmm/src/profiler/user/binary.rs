//! One program or shared library, with the tables that have been read from it.

use std::cell::OnceCell;
use std::path::Path;

use super::contents::Contents;
use super::eh_frame::EhFrame;
use super::elf_file::ElfFile;
use super::functions::Functions;
use super::inlined::Inlined;
use super::names::demangled;
use super::sources::Sources;

struct Names {
    functions: Functions,
    inlined: Option<Inlined>,
}

pub struct Binary<'a> {
    pub file: ElfFile<'a>,
    pub eh_frame: Option<EhFrame>,
    /// They are slow to read, so those of the host's files wait until the sampling is over.
    names: OnceCell<Names>,
}

/// What is at an address.
pub enum Found {
    /// With the calls that are inlined there, outermost first.
    Function(String, Vec<String>),
    /// By its offset in the file: that of its function's start, if that is known.
    Nameless(u64),
}

impl<'a> Binary<'a> {
    pub fn new(file: ElfFile<'a>, path: &Path, sources: &Sources) -> Self {
        let binary = Self {
            eh_frame: EhFrame::of(&file),
            names: OnceCell::new(),
            file,
        };
        if let Contents::InGuest(..) = binary.file.contents {
            binary.names(path, sources);
        }
        binary
    }

    fn names(&self, path: &Path, sources: &Sources) -> &Names {
        self.names.get_or_init(|| {
            let is_stripped = self.file.section(".debug_info").is_none();
            let debug = is_stripped
                .then(|| sources.debug_file(&self.file, path))
                .flatten();
            let best = debug.as_ref().unwrap_or(&self.file);
            Names {
                functions: (debug.iter().chain([&self.file]).find_map(Functions::all_of))
                    .or_else(|| Functions::exported_by(&self.file))
                    .unwrap_or_default(),
                inlined: Inlined::of(best, sources.supplement(best).as_ref()),
            }
        })
    }

    pub fn look_up(&self, offset: u64, path: &Path, sources: &Sources) -> Found {
        let Some(address) = self.file.address_of(offset) else {
            return Found::Nameless(offset);
        };
        let names = self.names(path, sources);
        if let Some(name) = names.functions.name_at(address) {
            let inlined = names.inlined.iter().flat_map(|it| it.at(address));
            return Found::Function(demangled(name), inlined.map(|it| demangled(&it)).collect());
        }
        let start = (self.eh_frame.as_ref()).and_then(|it| it.function_start(address));
        Found::Nameless(offset.saturating_sub(address - start.unwrap_or(address)))
    }
}
