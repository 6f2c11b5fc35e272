//! BTF, in which a kernel describes its own structures and constants.
//!
//! The format is in the kernel's `Documentation/bpf/btf.rst`. Of its hundred thousand types we need
//! a dozen, so nothing is decoded until it is asked for.

use std::collections::HashMap;

use super::{string_at, u32_at};

const MAGIC_AND_VERSION: [u8; 3] = [0x9f, 0xeb, 1];
const TYPE_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;
const ENUMERATOR_BYTES: usize = 8;
/// For one search. Anonymous members may nest, and a hostile one may contain itself.
const MOST_MEMBERS: usize = 4096;
const MOST_ALIASES: usize = 16;

pub const STRUCT: u32 = 4;
pub const UNION: u32 = 5;
pub const ENUM: u32 = 6;
pub const TYPEDEF: u32 = 8;
/// With `volatile`, `const`, `restrict` and type tags.
const ALIASES: [u32; 5] = [TYPEDEF, 9, 10, 11, 18];

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    /// If so, a member's offset shares its word with a width.
    has_bit_fields: bool,
    size_or_alias: u32,
    members: &'a [u8],
}

pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Of each type, from number 1 on.
    starts: Vec<usize>,
    /// Structures and enumerations.
    named: HashMap<&'a [u8], Type<'a>>,
}

impl<'a> Btf<'a> {
    /// Reads as far as the types are of known kinds.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let word = |number: usize| Some(u32_at(bytes, 4 * number)? as usize);
        let body = bytes.get(word(1)?..);
        let body = body.filter(|_| bytes.starts_with(&MAGIC_AND_VERSION))?;
        let section = |number| body.get(word(number)?..)?.get(..word(number + 1)?);
        let mut btf = Self {
            types: section(2)?,
            strings: section(4)?,
            starts: Vec::new(),
            named: HashMap::new(),
        };
        let mut start = 0;
        while let Some(found) = btf.type_at(start) {
            if matches!(found.kind, STRUCT | ENUM) && !found.members.is_empty() {
                let name = btf.name_of(&btf.types[start..])?;
                btf.named.entry(name).or_insert(found);
            }
            btf.starts.push(start);
            start += TYPE_BYTES + found.members.len();
        }
        Some(btf)
    }

    /// In bytes, for a path such as `mm_struct.context.vdso`.
    pub fn offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.');
        let start = (0, Some(*self.named.get(names.next()?.as_bytes())?));
        let found = names.try_fold(start, |(bits, within), name| {
            let (further, number) = self.member(within?, name.as_bytes())?;
            Some((bits + further, self.resolve(number)))
        });
        Some(found?.0 / 8)
    }

    pub fn size(&self, structure: &str) -> Option<u64> {
        Some(self.named.get(structure.as_bytes())?.size_or_alias.into())
    }

    pub fn constant(&self, enumeration: &str, name: &str) -> Option<u64> {
        let found = (self.named.get(enumeration.as_bytes())).filter(|it| it.kind == ENUM)?;
        let mut all = found.members.chunks_exact(ENUMERATOR_BYTES);
        let wanted = all.find(|it| self.name_of(it) == Some(name.as_bytes()))?;
        u32_at(wanted, 4).map(u64::from)
    }

    /// Its offset in bits, and its type.
    fn member(&self, within: Type<'a>, name: &[u8]) -> Option<(u64, u32)> {
        let (mut pending, mut budget) = (vec![(0, within)], 0..MOST_MEMBERS);
        while let Some((start, within)) = pending.pop() {
            if !matches!(within.kind, STRUCT | UNION) {
                continue;
            }
            let mask = if within.has_bit_fields { 0xff_ffff } else { !0 };
            for member in within.members.chunks_exact(MEMBER_BYTES) {
                budget.next()?;
                let number = u32_at(member, 4)?;
                let bits = start + u64::from(u32_at(member, 8)? & mask);
                match self.name_of(member)? {
                    b"" => pending.extend(self.resolve(number).map(|it| (bits, it))),
                    found if found == name => return Some((bits, number)),
                    _ => {}
                }
            }
        }
        None
    }

    fn resolve(&self, mut number: u32) -> Option<Type<'a>> {
        for _ in 0..MOST_ALIASES {
            let found = self.type_at(*self.starts.get(number.checked_sub(1)? as usize)?)?;
            if !ALIASES.contains(&found.kind) {
                return Some(found);
            }
            number = found.size_or_alias;
        }
        None
    }

    fn type_at(&self, start: usize) -> Option<Type<'a>> {
        let info = u32_at(self.types, start + 4)?;
        let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
        let length = match kind {
            2 | 7..=12 | 16 | 18 => 0,
            1 | 14 | 17 => 4,
            3 => 12,
            ENUM | 13 => ENUMERATOR_BYTES * count,
            STRUCT | UNION | 15 | 19 => MEMBER_BYTES * count,
            _ => return None,
        };
        Some(Type {
            kind,
            has_bit_fields: info >> 31 != 0,
            size_or_alias: u32_at(self.types, start + 8)?,
            members: self.types.get(start + TYPE_BYTES..)?.get(..length)?,
        })
    }

    /// A type, a member and an enumerator all start with their name.
    fn name_of(&self, entry: &[u8]) -> Option<&'a [u8]> {
        string_at(self.strings, u32_at(entry, 0)? as usize)
    }
}
