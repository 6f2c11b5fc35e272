//! A finished profile: samples, their threads, their stacks, and the names of their frames.

use std::collections::BTreeMap;

use ahash::RandomState;
use indexmap::IndexSet;
use serde::Serialize;

use super::linux::symbols::plain;
use super::sample::{CpuMode, Sample, Task};

pub const GUEST_USER: &str = "[guest user]";
pub const CUT_SHORT: &str = "[stack cut short]";
pub const INLINED: &str = " [inlined]";
pub const ANONYMOUS: &str = "[anonymous code]";
pub const HYPERVISOR: &str = "[hypervisor]";
pub const VMM: &str = "[pmcvm]";
pub const IDLE: &str = "[idle]";
pub const LOST: &str = "[lost]";
pub const UNKNOWN: &str = "[unknown]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    GuestUser,
    GuestKernel,
    Hypervisor,
    Idle,
    Lost,
}

impl From<CpuMode> for Layer {
    fn from(mode: CpuMode) -> Self {
        match mode {
            CpuMode::GuestUser => Self::GuestUser,
            CpuMode::GuestKernel => Self::GuestKernel,
            CpuMode::HypervisorForKernel | CpuMode::HypervisorForUser => Self::Hypervisor,
            CpuMode::Idle => Self::Idle,
            CpuMode::Lost => Self::Lost,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Function,
    /// Its samples are those of the function that it is in.
    Inlined,
    /// One of ours, in brackets.
    Mark,
}

/// Its texts are safe for any output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: String,
    pub layer: Layer,
    pub kind: Kind,
    /// A program's or a library's.
    pub file: Option<String>,
}

impl Frame {
    pub fn new(layer: Layer, kind: Kind, name: String) -> Self {
        Self {
            name,
            layer,
            kind,
            file: None,
        }
    }

    pub fn for_exit(reason: &str) -> Self {
        Self::new(Layer::Hypervisor, Kind::Mark, format!("[exit: {reason}]"))
    }
}

#[derive(Clone, Copy)]
pub struct Taken {
    pub sample: Sample,
    pub stack: u32,
    pub thread: u32,
}

impl Taken {
    pub const NO_THREAD: u32 = u32::MAX;
}

/// What a table has a row for, and a flame graph a tower.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Grouping {
    Function,
    Process,
    Thread,
}

impl Task {
    pub fn process_name(&self) -> String {
        name_in(&self.process)
    }

    pub fn thread_name(&self) -> String {
        name_in(&self.thread)
    }

    /// The frame at the bottom of its stacks, as stackcollapse-perf spells it.
    fn root(&self, grouping: Grouping) -> String {
        match grouping {
            Grouping::Function => self.process_name(),
            Grouping::Process => format!("{}-{}", self.process_name(), self.pid),
            Grouping::Thread => format!("{}-{}/{}", self.thread_name(), self.pid, self.tid),
        }
    }
}

fn name_in(padded: &[u8]) -> String {
    plain(padded.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// A place in one of a profile's tables, which would not fit in memory if it took more bits.
pub fn small(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// The samples with one stack in one thread.
pub struct Sum<'a> {
    pub task: Option<&'a Task>,
    /// The numbers of its frames, outermost first.
    pub stack: &'a [u32],
    pub layer: Layer,
    pub count: u64,
    pub weight: u64,
}

#[derive(Default)]
pub struct Recording {
    frames: IndexSet<Frame, RandomState>,
    stacks: IndexSet<Vec<u32>, RandomState>,
    threads: Vec<Task>,
    samples: Vec<Taken>,
    text_bytes: usize,
}

impl Recording {
    pub fn add_frame(&mut self, frame: Frame) -> u32 {
        small(self.frames.insert_full(frame).0)
    }

    pub fn add_stack(&mut self, frames: Vec<u32>) -> u32 {
        let text: usize = frames.iter().map(|&it| self.frame(it).name.len() + 1).sum();
        let (number, is_new) = self.stacks.insert_full(frames);
        self.text_bytes += if is_new { text } else { 0 };
        small(number)
    }

    pub fn with(self, samples: Vec<Taken>, threads: Vec<Task>) -> Self {
        Self {
            samples,
            threads,
            ..self
        }
    }

    /// What the stacks take when they are spelled out. The guest chooses how long a name is.
    pub fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    /// In the order in which they were taken.
    pub fn samples(&self) -> &[Taken] {
        &self.samples
    }

    pub fn count(&self, is_wanted: impl Fn(Layer) -> bool) -> u64 {
        let samples = self.samples.iter().map(|it| it.sample);
        let wanted = samples.filter(|it| is_wanted(it.mode.into()));
        wanted.map(|it| u64::from(it.count)).sum()
    }

    pub fn frames(&self) -> impl ExactSizeIterator<Item = &Frame> {
        self.frames.iter()
    }

    pub fn frame(&self, number: u32) -> &Frame {
        &self.frames[number as usize]
    }

    pub fn stack(&self, number: u32) -> &[u32] {
        &self.stacks[number as usize]
    }

    pub fn task(&self, thread: u32) -> Option<&Task> {
        self.threads.get(thread as usize)
    }

    pub fn sums(&self) -> impl Iterator<Item = Sum<'_>> {
        let mut sums = BTreeMap::new();
        for &Taken {
            sample,
            stack,
            thread,
        } in &self.samples
        {
            let sum = sums.entry((thread, stack)).or_insert_with(|| Sum {
                task: self.task(thread),
                stack: self.stack(stack),
                layer: sample.mode.into(),
                count: 0,
                weight: 0,
            });
            sum.count += u64::from(sample.count);
            sum.weight = sum.weight.saturating_add(sample.weight);
        }
        sums.into_values()
    }

    /// A line for each stack, as flame-graph tools read them. `names` has one for each frame.
    pub fn folded(&self, grouping: Grouping, names: &[String]) -> impl Iterator<Item = String> {
        let mut weights = BTreeMap::<_, u64>::new();
        for sum in self.sums() {
            let weight =
                (weights.entry((sum.task.map(|it| it.root(grouping)), sum.stack))).or_default();
            *weight = weight.saturating_add(sum.weight);
        }
        weights.into_iter().map(|((root, stack), weight)| {
            let frames = stack.iter().map(|&it| names[it as usize].as_str());
            let all = Vec::from_iter(root.as_deref().into_iter().chain(frames));
            format!("{} {weight}", all.join(";"))
        })
    }
}
