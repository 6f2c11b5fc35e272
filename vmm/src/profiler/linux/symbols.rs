//! Names by address.

use super::IMAGE_AREA;

/// Linux's own limit.
pub const LONGEST_NAME: usize = 512;
const MOST_NAME_BYTES: usize = 64 << 20;
pub const MOST_SYMBOLS: usize = 2 << 20;
/// A function ends where the next symbol starts, or after this much.
const LARGEST_FUNCTION: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct Symbol {
    address: u64,
    name_start: u32,
    name_length: u16,
    is_code: bool,
}

#[derive(Clone, Default)]
pub struct Symbols {
    symbols: Vec<Symbol>,
    names: Vec<u8>,
}

impl Symbols {
    /// `kind` is the letter that `nm` gives. Gives `None` if the table is full.
    pub fn add(&mut self, address: u64, kind: u8, name: &[u8]) -> Option<()> {
        if self.symbols.len() == MOST_SYMBOLS || self.names.len() >= MOST_NAME_BYTES {
            return None;
        }
        let name = &name[..name.len().min(LONGEST_NAME)];
        self.symbols.push(Symbol {
            address,
            name_start: self.names.len().try_into().ok()?,
            name_length: name.len().try_into().ok()?,
            is_code: is_code(kind),
        });
        self.names.extend_from_slice(name);
        Some(())
    }

    /// Call this after the last [`Self::add`]. Of several names for a function, the first is used.
    pub fn sorted(mut self) -> Self {
        (self.symbols).sort_by_key(|symbol| (symbol.address, !symbol.is_code));
        self
    }

    pub fn has_code(&self) -> bool {
        self.symbols.iter().any(|symbol| symbol.is_code)
    }

    /// A copy with other addresses, and without the symbols that get none.
    pub fn moved(&self, new_address: impl Fn(u64) -> Option<u64>) -> Self {
        let mut copy = self.clone();
        copy.symbols.retain_mut(|symbol| {
            new_address(symbol.address).is_some_and(|address| {
                symbol.address = address;
                true
            })
        });
        copy.sorted()
    }

    pub fn address_of(&self, name: &str) -> Option<u64> {
        let mut all = self.symbols.iter();
        Some(all.find(|each| self.name(each) == name.as_bytes())?.address)
    }

    pub fn next_after(&self, address: u64) -> Option<u64> {
        let place = self.symbols.partition_point(|it| it.address <= address);
        Some(self.symbols.get(place)?.address)
    }

    /// Whether nearly all functions of the image start where a symbol of `other` does. A kernel's
    /// own table leaves out a few.
    pub fn lines_up_with(&self, other: &Self) -> bool {
        let in_image = |it: &&Symbol| it.is_code && IMAGE_AREA.contains(&it.address);
        let functions = self.symbols.iter().filter(in_image);
        let is_stray = |function: &&Symbol| {
            (other
                .symbols
                .binary_search_by_key(&function.address, |it| it.address))
            .is_err()
        };
        functions.clone().filter(is_stray).count() <= functions.count() / 50
    }

    /// The function at `address`, as [`plain`] text.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let symbol = self.holding(address)?;
        (symbol.is_code && address - symbol.address < LARGEST_FUNCTION)
            .then(|| plain(self.name(symbol)))
    }

    pub fn is_data(&self, address: u64) -> bool {
        self.holding(address).is_some_and(|it| !it.is_code)
    }

    /// The first of those that start last at or before `address`.
    fn holding(&self, address: u64) -> Option<&Symbol> {
        let earlier = &self.symbols[..self.symbols.partition_point(|it| it.address <= address)];
        let start = earlier.last()?.address;
        Some(&earlier[earlier.partition_point(|it| it.address < start)])
    }

    fn name(&self, symbol: &Symbol) -> &[u8] {
        &self.names[symbol.name_start as usize..][..symbol.name_length.into()]
    }
}

pub fn is_code(kind: u8) -> bool {
    matches!(kind, b't' | b'T' | b'w' | b'W')
}

/// A name that cannot steer a terminal, split a folded stack, or pass for one of our own frames.
pub fn plain(name: &[u8]) -> String {
    let tame = |&byte: &u8| match byte {
        b';' => ':',
        b'[' => '(',
        b']' => ')',
        b' ' => '_',
        _ if byte.is_ascii_graphic() => byte.into(),
        _ => '?',
    };
    match name {
        [] => "?".into(),
        _ => name.iter().map(tame).collect(),
    }
}
