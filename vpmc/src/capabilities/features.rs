//! Sets of CPU features.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::{array, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::cpuid::{EAX, EBX, ECX, EDX, Reader, XSAVE_STATE};
use super::feature_table::{REPEATED_BY_AMD, STATE_COMPONENTS, WORDS};

/// Every feature as its name, its word and its bit in that word.
fn table() -> impl Iterator<Item = (&'static str, (usize, u32))> {
    let words = WORDS.iter().enumerate();
    words.flat_map(|(index, word)| {
        word.bits
            .iter()
            .map(move |&(bit, name)| (name, (index, 1 << bit)))
    })
}

static BY_NAME: LazyLock<HashMap<&str, (usize, u32)>> = LazyLock::new(|| table().collect());

/// A set of the CPU features that guests can be given. It is stored as a list of Linux's names.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Features([u32; WORDS.len()]);

impl Features {
    /// The features that a function of leaf and subleaf reports.
    pub fn from_cpuid(mut cpuid: impl FnMut(u32, u32) -> [u32; 4]) -> Self {
        Self(WORDS.each_ref().map(|word| {
            let allowed = word.bits.iter().fold(0, |mask, (bit, _)| mask | 1 << bit);
            cpuid(word.leaf, word.subleaf)[word.register] & allowed
        }))
    }

    pub(super) fn read(reader: &mut Reader, xsave_extensions: Option<u32>) -> Self {
        let mut features = Self::from_cpuid(|leaf, subleaf| match xsave_extensions {
            // Many tools skip this subleaf, and a known model settles what is in it.
            Some(known) if leaf == XSAVE_STATE && reader.lacks(leaf, subleaf) => [known, 0, 0, 0],
            _ => reader.leaf(leaf, subleaf),
        });
        // Intel processors show SYSCALL only to 64-bit code, which many dump tools are not.
        if features.contains("lm") {
            features.insert("syscall");
        }
        features
    }

    /// What to AND with a leaf's EAX, EBX, ECX and EDX so that it shows no other feature.
    ///
    /// In the leaves that hold features, registers that hold numbers are let through whole.
    /// Leaf 0xD, subleaf 0, keeps the state components that these features need.
    pub fn mask(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut mask = [0; 4];
        for (word, bits) in WORDS.iter().zip(self.0) {
            if (word.leaf, word.subleaf) == (leaf, subleaf) {
                mask[word.register] = bits;
            }
        }
        let numbers: &[usize] = match (leaf, subleaf) {
            (1, 0) => &[EAX, EBX],
            (7, 0) => &[EAX],
            (XSAVE_STATE, 0) => {
                let needed = STATE_COMPONENTS
                    .iter()
                    .filter(|(name, _)| self.contains(name));
                mask[EAX] = needed.fold(0, |all, (_, components)| all | components);
                &[EBX, ECX]
            }
            (XSAVE_STATE, 1) => &[EBX],
            (0x8000_0001, 0) => {
                mask[EDX] |= self.mask(1, 0)[EDX] & REPEATED_BY_AMD;
                &[EAX]
            }
            (0x8000_0008, 0) => &[EAX, ECX],
            _ => &[],
        };
        for &register in numbers {
            mask[register] = u32::MAX;
        }
        mask
    }

    /// Whether the feature of this name is in the set.
    pub fn contains(&self, name: &str) -> bool {
        BY_NAME
            .get(name)
            .is_some_and(|&(word, bit)| self.0[word] & bit != 0)
    }

    /// The names in the set, in a fixed order.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        let words = self.0;
        table()
            .filter(move |&(_, (word, bit))| words[word] & bit != 0)
            .map(|(name, _)| name)
    }

    /// The features in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        Self(array::from_fn(|word| self.0[word] & other.0[word]))
    }

    /// The features in either set.
    #[must_use]
    #[doc(hidden)]
    pub fn union(&self, other: &Self) -> Self {
        Self(array::from_fn(|word| self.0[word] | other.0[word]))
    }

    /// The features that `other` lacks.
    #[must_use]
    #[doc(hidden)]
    pub fn difference(&self, other: &Self) -> Self {
        Self(array::from_fn(|word| self.0[word] & !other.0[word]))
    }

    /// Returns false if no feature has this name.
    fn insert(&mut self, name: &str) -> bool {
        BY_NAME
            .get(name)
            .map(|&(word, bit)| self.0[word] |= bit)
            .is_some()
    }
}

impl fmt::Debug for Features {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

impl Serialize for Features {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.names().collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Features {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut features = Self::default();
        match Vec::<String>::deserialize(deserializer)?
            .iter()
            .find(|name| !features.insert(name))
        {
            Some(name) => Err(de::Error::custom(format!("unknown CPU feature {name:?}"))),
            None => Ok(features),
        }
    }
}

#[cfg(test)]
#[path = "features_test.rs"]
mod tests;
