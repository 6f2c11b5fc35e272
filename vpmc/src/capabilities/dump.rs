//! CPUID dumps, in the three forms that people have:
//!
//! ```text
//!    0x00000007 0x01: eax=0x00400810 ebx=0x00000000 ecx=0x00000000 edx=0x00000000   cpuid -r
//! CPUID 00000007: 00400810-00000000-00000000-00000000 [SL 01]                       AIDA64
//! basic_cpuid[7]=00000001 239ca7eb 98c027ac fc1cc410                                libcpuid
//! ```
//!
//! Headers vary with the tool's version, so they are skipped, and leaf 0 marks the start of a CPU.

use super::cpuid::{Cpuid, CpuidError, EXTENDED, MOST_CPUS, XSAVE_STATE};

const SHORTEST_RECORD: usize = "ext_cpuid[0".len();

/// A line that names a leaf.
struct Record<'a> {
    leaf: u32,
    subleaf: Option<u32>,
    registers: Vec<&'a str>,
}

impl Cpuid {
    /// Reads every logical CPU in a dump from `cpuid -r`, AIDA64 or libcpuid.
    #[doc(hidden)]
    pub fn parse_dump(text: &str) -> Result<Vec<Self>, CpuidError> {
        let mut cpus: Vec<Self> = Vec::new();
        let lines = text
            .lines()
            .flat_map(|line| line.trim_end_matches('\r').split('\r'));
        for (line, number) in lines
            .zip(1..)
            .filter(|(line, _)| line.len() >= SHORTEST_RECORD)
        {
            let line = line.to_ascii_lowercase();
            let Some(record) = record(&line) else {
                continue;
            };
            let registers = registers(&record.registers).ok_or(CpuidError::DamagedLine(number))?;
            if cpus.is_empty() || record.leaf == 0 && record.subleaf.unwrap_or(0) == 0 {
                if cpus.len() == MOST_CPUS {
                    return Err(CpuidError::TooManyCpus);
                }
                cpus.push(Self {
                    number: cpus.len(),
                    ..Self::default()
                });
            }
            if let Some(cpu) = cpus.last_mut() {
                let subleaf = record
                    .subleaf
                    .unwrap_or_else(|| cpu.next_subleaf(record.leaf, registers));
                cpu.leaves.insert((record.leaf, subleaf), registers);
            }
        }
        let last_leaf = |cpu: &Self| cpu.leaves.keys().next_back().map(|(leaf, _)| *leaf);
        match cpus.as_slice() {
            [] => Err(CpuidError::NoLeaves),
            [.., whole, last] if last_leaf(last) < last_leaf(whole) => {
                Err(CpuidError::CutShort(last.number))
            }
            _ => Ok(cpus),
        }
    }

    /// Older versions of AIDA64 repeat a leaf without numbering its subleaves.
    fn next_subleaf(&self, leaf: u32, registers: [u32; 4]) -> u32 {
        // They also skip subleaf 1 of the XSAVE leaf. Subleaf 2 is known by AVX's size and offset.
        if leaf == XSAVE_STATE && matches!(registers, [0x100, 0x240, ..]) {
            return 2;
        }
        let last = self.leaves.range((leaf, 0)..=(leaf, u32::MAX)).next_back();
        last.map_or(0, |((_, subleaf), _)| subleaf.saturating_add(1))
    }
}

fn record(line: &str) -> Option<Record<'_>> {
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).take(16).collect();
    let (leaf, subleaf, registers) = match words.as_slice() {
        ["basic_cpuid", index, rest @ ..] => (index.parse().ok()?, Some(0), rest),
        ["ext_cpuid", index, rest @ ..] => {
            (EXTENDED.checked_add(index.parse().ok()?)?, Some(0), rest)
        }
        ["cpuid", leaf, rest @ ..] => match rest {
            [_, _, _, _, "sl", subleaf, ..] => (register(leaf)?, Some(hex(subleaf)?), rest),
            _ => (register(leaf)?, None, rest),
        },
        [leaf, rest @ ..] if leaf.starts_with("0x") => match rest {
            ["eax", ..] => (register(leaf)?, None, rest),
            [subleaf, "eax", ..] => (register(leaf)?, Some(hex(subleaf)?), &rest[1..]),
            _ => return None,
        },
        _ => return None,
    };
    let is_value = |word: &&str| !matches!(*word, "eax" | "ebx" | "ecx" | "edx");
    Some(Record {
        leaf,
        subleaf,
        registers: registers.iter().copied().filter(is_value).collect(),
    })
}

fn registers(words: &[&str]) -> Option<[u32; 4]> {
    let [eax, ebx, ecx, edx] = words.first_chunk()?.map(register);
    Some([eax?, ebx?, ecx?, edx?])
}

/// Every tool prints all eight digits, so fewer mean that the line was cut.
fn register(word: &str) -> Option<u32> {
    hex(word).filter(|_| word.trim_start_matches("0x").len() == 8)
}

fn hex(word: &str) -> Option<u32> {
    u32::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

#[cfg(test)]
#[path = "dump_test.rs"]
mod tests;
