//! The rule: each count matches the meter, or a message about it came first; no message is a false
//! alarm; and the guest finishes.

use std::collections::HashMap;
use std::fmt;

use pmcvm_scenario::{Action, Reading, Rings, Scenario, Script};
use vpmc::HostCheck;

use crate::vm::{Entry, Transcript};
use crate::{meter, models};

/// The host stops its counters for a moment whenever one of them is changed or has overflowed.
const HOST_TOLERANCE_PERCENT: u64 = 10;
/// An interrupt is never this many instructions late, skid and all.
const LATEST_INTERRUPT: u64 = 10_000;
/// A loop of two instructions, which the lab gives five cycles, and a little more.
const SCRATCH_GUEST_CYCLES: u64 = 5 * HostCheck::GUEST_INSTRUCTIONS + 100;

pub struct Verdict {
    pub fault: Option<Fault>,
    /// What was put to the test, so that a run can show that it was.
    pub facts: Vec<&'static str>,
}

pub struct Fault {
    pub kind: &'static str,
    details: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.details)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum News {
    Taken,
    GivenBack,
    ShareMissing,
    Throttled,
    TooFast,
    Costly,
}

const PHRASES: [(&str, News, &str); 6] = [
    ("counter traffic took", News::Costly, "told.costly"),
    ("has taken a hardware counter", News::Taken, "told.taken"),
    (
        "has its hardware counters back",
        News::GivenBack,
        "told.given_back",
    ),
    (
        "lacks the VMM's own part",
        News::ShareMissing,
        "told.share_missing",
    ),
    ("throttled", News::Throttled, "told.throttled"),
    ("samples faster", News::TooFast, "told.too_fast"),
];

struct Judge<'a> {
    scenario: &'a Scenario,
    script: &'a Script,
    transcript: &'a Transcript,
    /// Each message, after the number of marks that came before it.
    news: Vec<(usize, News)>,
    facts: Vec<&'static str>,
}

pub fn judge(scenario: &Scenario, script: &Script, transcript: &Transcript) -> Verdict {
    let mut judge = Judge {
        scenario,
        script,
        transcript,
        news: Vec::new(),
        facts: Vec::new(),
    };
    let fault = judge.all().err().map(|(kind, details)| Fault {
        kind,
        details: format!("{details}\n  {}", summary(transcript)),
    });
    Verdict {
        fault,
        facts: judge.facts,
    }
}

fn summary(transcript: &Transcript) -> String {
    let words = transcript.entries.iter().map(|entry| match entry {
        Entry::Mark => "read".to_owned(),
        Entry::Message(text) => format!("{:?}", text.split(',').next().unwrap_or(text)),
        Entry::Acted(action) => format!("{action:?}"),
    });
    Vec::from_iter(words).join(", ")
}

type Finding = Result<(), (&'static str, String)>;

impl Judge<'_> {
    fn all(&mut self) -> Finding {
        if let Some(trouble) = &self.transcript.trouble {
            return Err((
                "the guest does not finish",
                format!("{trouble} {}", self.transcript.output),
            ));
        }
        self.messages()?;
        let mut answers = HashMap::new();
        for line in self.transcript.output.lines() {
            let answer = (line.split_once('='))
                .and_then(|(label, value)| Some((label, value.parse().ok()?)));
            answers.extend([answer.ok_or(("the guest has a fault", line.to_owned()))?]);
        }
        for (number, reading) in self.script.readings.iter().enumerate() {
            let answer = |letter: char| answers.get(format!("{letter}{number}").as_str()).copied();
            self.reading(number, reading, answer)?;
        }
        Ok(())
    }

    fn messages(&mut self) -> Finding {
        let (mut marks, mut has_taken, mut has_rival) = (0, false, false);
        for entry in &self.transcript.entries {
            let text = match *entry {
                Entry::Message(ref text) => text,
                Entry::Mark => {
                    marks += 1;
                    continue;
                }
                Entry::Acted(action) => {
                    has_taken |= matches!(action, Action::Hold(1..));
                    has_rival |= has_taken || action == Action::Profile { by_clock: false };
                    self.facts.push(match action {
                        Action::Hold(_) => "host.holds",
                        Action::Throttle => "host.throttles",
                        Action::Pause => "host.pauses",
                        Action::Snapshot => "host.snapshots",
                        Action::Profile { .. } => "host.profiles",
                        Action::Reset { .. } => "host.resets",
                    });
                    continue;
                }
            };
            let known = PHRASES.iter().find(|(phrase, ..)| text.contains(phrase));
            let &(_, news, fact) = known.ok_or(("a false alarm", text.clone()))?;
            let times_told = |news| self.news.iter().filter(|it| it.1 == news).count();
            let mut events = self.script.readings.iter().map(|it| it.event);
            let is_true = match news {
                News::Taken => has_taken,
                // The counts that follow show whether this is true.
                News::GivenBack => times_told(news) < times_told(News::Taken),
                News::ShareMissing => {
                    let most_wanted =
                        (0..self.script.readings.len()).map(|it| self.host_counters_wanted(it));
                    events.any(|it| {
                        it.rings == Rings::Kernel && it.counts_hypervisor(self.scenario.mode)
                    }) && (has_rival || most_wanted.max() > Some(models::general_counters()))
                }
                News::Throttled => self.transcript.host_throttled,
                News::TooFast => events.any(|it| (1..100_000).contains(&it.period)),
                // It excuses no count, and `traffic.rs` of the system tests judges its figure.
                News::Costly => true,
            };
            if !is_true {
                return Err(("a false alarm", text.clone()));
            }
            self.news.push((marks, news));
            self.facts.push(fact);
        }
        Ok(())
    }

    /// By the events that are open at a reading. A kernel-only one may want two.
    fn host_counters_wanted(&self, number: usize) -> usize {
        let mut open = HashMap::new();
        for reading in self.script.readings[number..].iter().rev() {
            if reading.marks_before <= number {
                let is_split = reading.event.rings == Rings::Kernel
                    && reading.event.counts_hypervisor(self.scenario.mode);
                open.insert(reading.counter, 1 + usize::from(is_split));
            }
        }
        open.values().sum()
    }

    fn was_told(&self, news: News, number: usize) -> bool {
        self.news.iter().any(|it| it.1 == news && it.0 <= number)
    }

    /// Whether the last word on the host's counters, at some time since the event was opened and
    /// before it was read, was that one had been taken.
    fn was_short(&self, number: usize, reading: &Reading) -> bool {
        let mut is_short = false;
        for &(marks, news) in self.news.iter().filter(|it| it.0 <= number) {
            match news {
                News::Taken => is_short = true,
                News::GivenBack if marks < reading.marks_before => is_short = false,
                _ => {}
            }
        }
        is_short
    }

    fn reading(
        &mut self,
        number: usize,
        reading: &Reading,
        answer: impl Fn(char) -> Option<u64>,
    ) -> Finding {
        let (event, divisor) = (reading.event, meter::source(reading.event.kind).1);
        let count =
            answer('c').ok_or(("the guest does not finish", format!("no answer {number}")))?;
        // A handler outside the work is taken off too, so these can be below zero.
        let [guest, host, most] =
            meter::LABELS.map(|it| answer(it).filter(|&it| it < 1 << 63).unwrap_or(0));
        let is_lossy = self.was_short(number, reading)
            || event.period > 0 && self.was_told(News::Throttled, number);
        let host = match event.rings == Rings::Kernel && self.was_told(News::ShareMissing, number) {
            // The VMM's part is the smaller one.
            true => host / 2,
            false => host,
        };
        let disturbances = (self.transcript.disturbances.iter())
            .filter(|it| *it.marks.start() <= number && reading.marks_before <= *it.marks.end());
        let restores: u64 = disturbances.clone().map(|it| it.restores).sum();
        let guest =
            guest.saturating_sub(restores * u64::from(event.rings.kernel()) * SCRATCH_GUEST_CYCLES);
        let host = disturbances.fold(host - host * HOST_TOLERANCE_PERCENT / 100, |left, it| {
            left.saturating_sub(it.cycles)
        });
        // The simulated counter rounds down in each place, each time that it is started.
        let rounding = match (divisor, event.rings) {
            (1, _) => 0,
            (_, Rings::User) => 2,
            _ => 200,
        };
        let least = if is_lossy {
            0
        } else {
            ((guest + host) / divisor).saturating_sub(rounding)
        };
        let most = most / divisor + rounding;
        if !(least..=most).contains(&count) {
            let details =
                format!("reading {number} of {event} is {count}, and not {least} to {most}");
            return Err(("a wrong count", details));
        }
        self.facts.push(match (is_lossy, event.rings) {
            (true, _) => "counts.excused",
            (false, Rings::User) => "counts.exact",
            (false, _) => "counts.bounded",
        });

        // Only a user-only event is sure to have its interrupt before the next is due.
        let is_slow = event.period * divisor >= 4 * LATEST_INTERRUPT;
        if event.rings == Rings::User
            && is_slow
            && !is_lossy
            && !self.was_told(News::TooFast, number)
        {
            let (samples, due) = (
                answer('s').unwrap_or(0),
                reading.most_samples.min(count / event.period),
            );
            if !(due.saturating_sub(1)..=due).contains(&samples) {
                let details =
                    format!("reading {number} of {event} has {samples} samples, and not {due}");
                return Err(("a wrong number of samples", details));
            }
            self.facts.push("samples.checked");
        }
        Ok(())
    }
}
