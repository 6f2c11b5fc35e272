//! What the guest does with its counters, for the host's user to see.

use serde::{Deserialize, Serialize};

use super::VirtualPmu;
use super::counter::Program;
use crate::decode::{CounterId, Layout};
use crate::policy::Rings;
use crate::translate::Translator;

/// The settings that one counter remembers.
const MOST_REMEMBERED: usize = 32;
const FIXED_EVENTS: [&str; 4] = ["instructions", "cycles", "ref-cycles", "slots"];

/// One vCPU's counters, as [`VirtualPmu::inspect`] finds them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Each counter's present setting, and its recent ones.
    pub uses: Vec<CounterUse>,
    /// How often a count was found to have missed events, because the host took its counter away
    /// or throttled it. An [`Incident`](crate::Incident) tells only of the first time.
    pub losses: u64,
    /// How often a counter has forgotten a setting, with its total, to make room for another.
    #[serde(default)]
    pub forgotten: u64,
}

/// One setting of one counter.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct CounterUse {
    /// Such as `pmc0` or `fixed1`.
    pub counter: String,
    /// As perf spells it, such as `cycles:u` or `r01c4`.
    pub event: String,
    /// Whether the counter is switched on with this setting now.
    pub is_on: bool,
    /// False if it is off, or if the event was refused.
    pub is_counting: bool,
    /// The events counted with this setting, whatever the guest has written to the counter.
    /// A counter remembers 32 settings, and this starts again from zero for one that it forgot.
    pub total: u64,
}

/// What one counter has counted with each setting. A guest may move events among its counters at
/// every task switch.
pub(super) struct Tally {
    /// With the latest setting.
    pub events: u64,
    latest: Option<Program>,
    earlier: Vec<(Program, u64)>,
    pub forgotten: u64,
}

impl Tally {
    pub fn new() -> Self {
        Self {
            events: 0,
            latest: None,
            earlier: Vec::with_capacity(MOST_REMEMBERED),
            forgotten: 0,
        }
    }

    #[inline(never)]
    pub fn switch_to(&mut self, program: Program) {
        let Some(previous) = self.latest.replace(program).filter(|&it| it != program) else {
            return;
        };
        let banked = (previous, std::mem::take(&mut self.events));
        if let Some(entry) = self.earlier.iter_mut().find(|(it, _)| *it == program) {
            (_, self.events) = std::mem::replace(entry, banked);
            return;
        }
        if self.earlier.len() == MOST_REMEMBERED - 1 {
            self.earlier.remove(0);
            self.forgotten += 1;
        }
        self.earlier.push(banked);
    }
}

impl VirtualPmu {
    /// Describes the counters as of the last [`wake`](Self::wake) or access, and changes nothing.
    #[doc(hidden)]
    pub fn inspect(&self) -> Inspection {
        let counters = (self.counters.iter()).map(|it| (&it.tally, it.program(), it.is_counting()));
        Inspection::of(&self.layout, &self.events, counters, self.host.losses)
    }
}

impl Inspection {
    /// Each counter comes with its present program, and whether that is counting.
    pub(super) fn of<'a>(
        layout: &Layout,
        events: &Translator,
        counters: impl Iterator<Item = (&'a Tally, Option<Program>, bool)>,
        losses: u64,
    ) -> Self {
        let (mut uses, mut forgotten) = (Vec::<CounterUse>::new(), 0);
        for (id, (tally, present, is_counting)) in layout.counters().zip(counters) {
            let (first, latest) = (uses.len(), tally.latest.map(|it| (it, tally.events)));
            forgotten += tally.forgotten;
            for &(program, total) in latest.iter().chain(&tally.earlier) {
                let (counter, event) = Self::spell(layout, events, id, program);
                let is_on = present == Some(program);
                // Settings that differ only in their interrupt bit are one to the user.
                match uses[first..].iter_mut().find(|it| it.event == event) {
                    Some(same) => same.total = same.total.wrapping_add(total),
                    None => uses.push(CounterUse {
                        counter,
                        event,
                        is_on,
                        is_counting: is_on && is_counting,
                        total,
                    }),
                }
            }
        }
        Self {
            uses,
            losses,
            forgotten,
        }
    }

    /// The names of a counter and of its event.
    fn spell(
        layout: &Layout,
        events: &Translator,
        id: CounterId,
        program: Program,
    ) -> (String, String) {
        let Program {
            code,
            selector,
            rings,
            ..
        } = program;
        let (counter, event) = match (layout.fixed_number(id), events.portable(code)) {
            (Some(number), _) => (format!("fixed{number}"), FIXED_EVENTS[number].into()),
            (None, Some(event)) => (format!("pmc{}", id.0), event.to_string()),
            (None, None) if selector == 0 => (format!("pmc{}", id.0), format!("r{code:04x}")),
            (None, None) => (
                format!("pmc{}", id.0),
                format!("r{code:04x},offcore_rsp={selector:#x}"),
            ),
        };
        let filter = match rings {
            Rings::User => ":u",
            Rings::Kernel => ":k",
            Rings::Both => "",
        };
        (counter, event + filter)
    }
}

#[cfg(test)]
#[path = "inspect_test.rs"]
mod tests;
