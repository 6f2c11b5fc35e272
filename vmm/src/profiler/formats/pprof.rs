//! A profile for pprof. The fields and their numbers are those of its `profile.proto`.

use std::time::UNIX_EPOCH;

use indexmap::IndexSet;
use prost::Message;

use super::Caption;
use crate::profiler::record;
use crate::profiler::recording::{INLINED, Kind};

/// Each text is its place in `strings`. The format's signed numbers are encoded as these are.
#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    pub sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    pub strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
}

#[derive(Message)]
pub struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
pub struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    pub locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    pub values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    file: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    /// Inlined calls come first.
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

pub fn encode(profile: &record::Profile, caption: &Caption) -> Vec<u8> {
    let (recording, mut strings) = (&profile.recording, IndexSet::from([String::new()]));
    let mut text = |text: &str| strings.insert_full(text.into()).0 as u64;
    let (kind, unit, scale) = match &caption.event {
        Some(event) => (event.as_str(), "count", 1),
        None => (
            "cpu",
            "nanoseconds",
            1_000_000_000 / u64::from(caption.hertz),
        ),
    };
    let nanos = |time: std::time::Duration| time.as_nanos().try_into().unwrap_or(0);
    let mut file = Profile {
        sample_types: ([("samples", "count"), (kind, unit)].into_iter())
            .map(|(kind, unit)| ValueType {
                kind: text(kind),
                unit: text(unit),
            })
            .collect(),
        // It keeps pprof from looking for binaries.
        mappings: vec![Mapping {
            id: 1,
            file: text(&caption.title),
            has_functions: true,
        }],
        time_nanos: profile.began.duration_since(UNIX_EPOCH).map_or(0, nanos),
        duration_nanos: nanos(profile.duration),
        ..Profile::default()
    };
    for (id, frame) in (1..).zip(recording.frames()) {
        file.functions.push(Function {
            id,
            name: text(frame.name.trim_end_matches(INLINED)),
            file: text(frame.file.as_deref().unwrap_or_default()),
        });
    }
    let mut locations = IndexSet::new();
    for sum in recording.sums() {
        let calls = (sum.stack).chunk_by(|_, &inner| recording.frame(inner).kind == Kind::Inlined);
        let labels = sum.task.into_iter().flat_map(|it| {
            [
                ("process", it.process_name()),
                ("thread", it.thread_name()),
                ("pid", it.pid.to_string()),
                ("tid", it.tid.to_string()),
            ]
        });
        file.samples.push(Sample {
            locations: calls
                .rev()
                .map(|it| locations.insert_full(it).0 as u64 + 1)
                .collect(),
            values: vec![sum.count, sum.weight.saturating_mul(scale)],
            labels: labels
                .map(|(key, value)| Label {
                    key: text(key),
                    text: text(&value),
                })
                .collect(),
        });
    }
    for (id, frames) in (1..).zip(locations) {
        let lines = frames.iter().rev().map(|&it| Line {
            function: u64::from(it) + 1,
        });
        file.locations.push(Location {
            id,
            mapping: 1,
            lines: lines.collect(),
        });
    }
    file.strings = strings.into_iter().collect();
    file.encode_to_vec()
}
