//! What a step or a check printed, and ways to read it.

use std::fmt;

pub struct Output {
    pub name: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} ended with {}:\n{}{}",
            self.name, self.status, self.stdout, self.stderr
        )
    }
}

impl Output {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert!(
            self.status == status,
            "expected status {status}, but {self}"
        );
        self
    }

    /// Asserts that standard error holds each of `phrases`.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(
                self.stderr.contains(phrase),
                "expected {phrase:?} on stderr, but {self}"
            );
        }
        self
    }

    /// Asserts that standard output holds each of `phrases`.
    #[track_caller]
    pub fn prints(self, phrases: &[&str]) -> Self {
        for phrase in phrases {
            assert!(
                self.stdout.contains(phrase),
                "expected {phrase:?} on stdout, but {self}"
            );
        }
        self
    }

    /// One of a [`Guest`](crate::Guest)'s checks, which must have succeeded.
    #[track_caller]
    pub fn check(&self, name: &str) -> Self {
        let console = self.stdout.replace('\r', "");
        let found = (console.split_once(&format!("<<< {name}\n")))
            .and_then(|(_, rest)| rest.split_once(">>> "));
        let Some((stdout, rest)) = found else {
            panic!("the guest never finished {name}. {self}");
        };
        let check = Self {
            name: format!("{}/{name}", self.name),
            status: rest.lines().next().unwrap().parse().unwrap(),
            stdout: stdout.into(),
            stderr: self.stderr.clone(),
        };
        check.exits(0)
    }

    /// The number in a `name=number` pair.
    #[track_caller]
    pub fn value(&self, name: &str) -> u64 {
        let mut words = self.stdout.split_whitespace();
        let found = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
        found.unwrap_or_else(|| panic!("no {name}= where {self}"))
    }

    /// An event's count in the output of `perf stat -x,`.
    #[track_caller]
    pub fn perf_count(&self, event: &str) -> u64 {
        let found = self.stdout.lines().find_map(|line| {
            let fields: Vec<_> = line.split(',').collect();
            (fields.get(2) == Some(&event)).then(|| fields[0].parse().ok())?
        });
        found.unwrap_or_else(|| panic!("no count of {event} where {self}"))
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} where {self}"))
    }
}

/// Asserts that `actual` is within `percent` of `expected`.
#[track_caller]
pub fn assert_near(actual: u64, expected: u64, percent: f64, what: impl fmt::Display) {
    assert!(
        actual.abs_diff(expected) as f64 <= expected as f64 * percent / 100.0,
        "{actual} is not within {percent}% of {expected}: {what}"
    );
}
