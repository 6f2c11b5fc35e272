//! The host's own events, which `stat -e` counts beside the guest's.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::time::Instant;

use anyhow::{Result, anyhow};
use serde::Serialize;
use vpmc::perf_event::{Event, RESCHEDULING_NANOS, sys};

use super::process;

/// One event as the user named it.
pub struct HostEvent {
    pub name: String,
    /// A name can stand for several PMUs, such as a socket's memory channels.
    pub parts: Vec<Part>,
    pub scale: f64,
    pub unit: Option<String>,
}

pub struct Part {
    pub attributes: sys::perf_event_attr,
    /// The CPUs through which an uncore PMU is read. Any other PMU counts the VM's threads.
    pub cpus: Vec<usize>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct HostCount {
    pub event: String,
    /// If it is that of a whole socket, and so of all that runs there, and not the VM's alone.
    pub socket: Option<u32>,
    /// In `unit`. Absent if some part of it never had a counter.
    pub count: Option<f64>,
    pub unit: Option<String>,
    /// The part of the time for which it had one. Below 1, `count` is an estimate.
    pub counted_share: f64,
    /// The time that `count` covers. The VM reads its own figures a moment later, which a busy host
    /// can stretch, so a rate needs this and not the VM's interval.
    pub seconds: f64,
}

/// The count, the time enabled and the time on a counter.
type Reading = [u64; 3];

struct Row<'a> {
    event: &'a HostEvent,
    socket: Option<u32>,
    counters: Vec<(Event, Reading)>,
}

pub struct HostCounting<'a> {
    rows: Vec<Row<'a>>,
    taken: Instant,
}

impl<'a> HostCounting<'a> {
    /// None is pinned, so the guest's counters come first.
    pub fn start(events: &'a [HostEvent], pid: u32) -> Result<Self> {
        let mut rows = Vec::new();
        for event in events {
            let by_socket = open(event, pid).map_err(|error| explain(event, &error))?;
            rows.extend(by_socket.into_iter().map(|(socket, counters)| Row {
                event,
                socket,
                counters: counters.into_iter().map(|it| (it, [0; 3])).collect(),
            }));
        }
        let taken = Instant::now();
        Ok(Self { rows, taken })
    }

    /// The counts since the last call.
    pub fn take(&mut self) -> Vec<HostCount> {
        let before = std::mem::replace(&mut self.taken, Instant::now());
        let seconds = (self.taken - before).as_secs_f64().max(1e-9);
        let count = |Row {
                         event,
                         socket,
                         counters,
                     }: &mut Row| {
            let rises = counters.iter_mut().map(|(counter, last)| {
                let before = std::mem::replace(last, counter.read()?);
                Some([0, 1, 2].map(|it| last[it].saturating_sub(before[it])))
            });
            let (count, counted_share) = estimate(&Vec::from_iter(rises));
            HostCount {
                event: event.name.clone(),
                socket: *socket,
                count: count.map(|it| it * event.scale),
                unit: event.unit.clone(),
                counted_share,
                seconds,
            }
        };
        self.rows.iter_mut().map(count).collect()
    }
}

fn open(event: &HostEvent, pid: u32) -> io::Result<BTreeMap<Option<u32>, Vec<Event>>> {
    let mut by_socket = BTreeMap::<_, Vec<_>>::new();
    for Part { attributes, cpus } in &event.parts {
        for &cpu in cpus {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id");
            let socket = fs::read_to_string(path)?
                .trim()
                .parse()
                .map_err(io::Error::other)?;
            let counter =
                Event::open_on_cpu(*attributes, cpu.try_into().map_err(io::Error::other)?)?;
            by_socket.entry(Some(socket)).or_default().push(counter);
        }
        if cpus.is_empty() {
            let mut attributes = *attributes;
            attributes.set_inherit(1);
            for thread in process::working_threads(pid)? {
                match Event::open(attributes, thread, None) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    counter => by_socket.entry(None).or_default().push(counter?),
                }
            }
        }
    }
    Ok(by_socket)
}

fn explain(event: &HostEvent, error: &io::Error) -> anyhow::Error {
    let is_uncore = event.parts.iter().any(|it| !it.cpus.is_empty());
    let remedy = match error.kind() {
        ErrorKind::PermissionDenied if is_uncore => {
            "an event of a whole socket needs `sudo sysctl kernel.perf_event_paranoid=0`"
        }
        ErrorKind::PermissionDenied => "`pmcvm host` says what is missing",
        _ => "try the event with `perf stat` there",
    };
    anyhow!(
        "the host refuses to count {}: {error}; {remedy}",
        event.name
    )
}

/// The sum, with each part scaled up to the time that it missed, and the share of the time counted.
fn estimate(rises: &[Option<Reading>]) -> (Option<f64>, f64) {
    let (mut sum, mut all, mut missed) = (Some(0.0), 0, 0);
    for rise in rises {
        let Some([count, enabled, running]) = *rise else {
            return (None, 0.0);
        };
        all += enabled;
        let mut part = Some(count as f64);
        if enabled > running + RESCHEDULING_NANOS.min(running) {
            missed += enabled - running;
            part = (running > 0).then(|| count as f64 * enabled as f64 / running as f64);
        }
        sum = sum.zip(part).map(|(sum, part)| sum + part);
    }
    (sum, 1.0 - missed as f64 / all.max(1) as f64)
}

#[test]
fn a_count_that_missed_some_time_is_never_given_as_exact() {
    const MS: u64 = 1_000_000;
    let (whole, asleep) = (Some([10, MS, MS]), Some([0; 3]));
    assert_eq!(estimate(&[whole, asleep]), (Some(10.0), 1.0));
    assert_eq!(
        estimate(&[whole, Some([10, 3 * MS, MS])]),
        (Some(40.0), 0.5)
    );
    assert_eq!(estimate(&[whole, Some([0, MS, 0])]), (None, 0.5));
    assert_eq!(estimate(&[whole, None]), (None, 0.0));
}
