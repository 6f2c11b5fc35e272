//! Tells the user, once for the whole VM, of whatever makes a count less than right.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Mutex;

use anyhow::anyhow;

use crate::devices::lock;
use crate::machine::Ending;

pub struct Reporter {
    strict: bool,
    ending: Ending,
    told: Mutex<HashSet<String>>,
}

impl Reporter {
    pub fn new(strict: bool, ending: Ending) -> Self {
        Self {
            strict,
            ending,
            told: Mutex::default(),
        }
    }

    #[cold]
    pub fn report(&self, what: impl Display, affects_results: bool) {
        let text = what.to_string();
        if !lock(&self.told).insert(text.clone()) {
            return;
        }
        match (affects_results, self.strict) {
            (false, _) => log::info!("{text}"),
            (true, false) => log::warn!("{text}"),
            (true, true) => {
                (self.ending).finish(Err(anyhow!("vpmc.strict stopped the VM: {text}")))
            }
        }
    }
}
