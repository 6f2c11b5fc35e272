//! The lab's processors, for tests whose steps or expectations depend on the host.

use std::sync::LazyLock;

use crate::USE_CPU;

/// The processor of each lab session that does not name its own.
pub static LAB_CPU: LazyLock<Cpu> =
    LazyLock::new(|| Cpu::named(&std::env::var(USE_CPU).unwrap_or("zen".into())));

/// As a guest with the default settings finds it.
#[derive(Clone, Copy)]
pub struct Cpu {
    pub is_intel: bool,
    pub general: u64,
    pub fixed: u64,
    /// The host's top-down metrics.
    pub metrics: u64,
}

impl Cpu {
    /// One of the models of `tests/lab/run --cpu`.
    pub fn named(model: &str) -> Self {
        let (general, fixed, metrics) = match model {
            "zen" | "zen4" => (6, 0, 0),
            "skylake" => (4, 3, 0),
            "icelake" => (8, 4, 4),
            "sapphire-rapids" => (8, 4, 8),
            "alder-lake" | "arrow-lake" => (8, 3, 8),
            _ => panic!("the lab has no processor called {model:?}"),
        };
        Self {
            is_intel: !model.starts_with("zen"),
            general,
            fixed,
            metrics,
        }
    }

    pub fn by_vendor<T>(&self, amd: T, intel: T) -> T {
        if self.is_intel { intel } else { amd }
    }

    /// Puts this processor's numbers into a script for the bare-metal guest.
    ///
    /// - `<select N>` and `<counter N>` are the registers of a general counter. N may be `last`.
    /// - `<legacy-select 0>` and `<legacy-counter 0>` are those that an AMD guest has even with
    ///   four counters.
    /// - `<cycles>`, `<branches>` and `<branch-misses>` are the two hexadecimal digits of an event.
    pub fn fill_in(&self, script: &str) -> String {
        let mut parts = script.split('<');
        let start = parts.next().unwrap().to_owned();
        parts.fold(start, |text, part| {
            let (name, rest) = part.split_once('>').unwrap();
            text + &self.number_for(name) + rest
        })
    }

    fn number_for(&self, name: &str) -> String {
        let Some((register, number)) = name.split_once(' ') else {
            let code = match name {
                "cycles" => self.by_vendor("76", "3c"),
                "branches" => self.by_vendor("c2", "c4"),
                "branch-misses" => self.by_vendor("c3", "c5"),
                _ => panic!("there is no event <{name}>"),
            };
            return code.into();
        };
        let number = match number {
            "last" => self.general - 1,
            digits => digits.parse().unwrap(),
        };
        let msr = match register {
            "select" => self.by_vendor(0xc001_0200 + 2 * number, 0x186 + number),
            "counter" => self.by_vendor(0xc001_0201 + 2 * number, 0xc1 + number),
            "legacy-select" => self.by_vendor(0xc001_0000, 0x186) + number,
            "legacy-counter" => self.by_vendor(0xc001_0004, 0xc1) + number,
            _ => panic!("there is no register <{name}>"),
        };
        format!("{msr:#x}")
    }
}
