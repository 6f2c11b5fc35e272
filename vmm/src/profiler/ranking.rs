//! A profile's functions, processes and threads, the heaviest first.

use std::collections::BTreeMap;

use serde::Serialize;

use super::recording::{Frame, GUEST_USER, HYPERVISOR, Kind, Layer, Recording, Sum};

#[derive(Debug, PartialEq, Serialize)]
pub struct Function<'a> {
    pub name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<&'a str>,
    #[serde(skip)]
    pub layer: Layer,
    /// Those in the function itself.
    pub samples: u64,
    /// Its own part of the whole, by weight.
    pub share: f64,
    /// The same with all that it calls.
    pub total_share: f64,
}

/// Which frames count. A sample belongs to the innermost of them.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// The guest's programs are one frame, and so is the hypervisor.
    GuestKernel,
    /// The hypervisor has a frame for each kind of exit.
    Guest,
    All,
}

impl Detail {
    fn shows(self, frame: &Frame, is_in_kernel: bool) -> bool {
        match (self, frame.layer) {
            (Self::GuestKernel, Layer::GuestUser) => frame.name == GUEST_USER && !is_in_kernel,
            (Self::GuestKernel, Layer::Hypervisor) => frame.name == HYPERVISOR,
            (Self::Guest, Layer::Hypervisor) => frame.kind == Kind::Mark,
            _ => true,
        }
    }
}

/// Parts of the whole profile, by weight.
#[derive(Default, Serialize)]
pub struct Shares {
    pub samples: u64,
    pub share: f64,
    pub guest_user: f64,
    pub guest_kernel: f64,
    pub hypervisor: f64,
}

#[derive(Serialize)]
pub struct Member {
    pub name: String,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tid: Option<u32>,
    #[serde(flatten)]
    pub shares: Shares,
}

impl Shares {
    fn add(&mut self, sum: &Sum, whole: f64) {
        let share = sum.weight as f64 / whole;
        self.samples += sum.count;
        self.share += share;
        match sum.layer {
            Layer::GuestUser => self.guest_user += share,
            Layer::GuestKernel => self.guest_kernel += share,
            Layer::Hypervisor => self.hypervisor += share,
            Layer::Idle | Layer::Lost => {}
        }
    }
}

impl Recording {
    fn whole(&self) -> f64 {
        let weights = self.samples().iter().map(|it| u128::from(it.sample.weight));
        weights.sum::<u128>().max(1) as f64
    }

    pub fn shares(&self) -> Shares {
        let (mut shares, whole) = (Shares::default(), self.whole());
        self.sums().for_each(|sum| shares.add(&sum, whole));
        shares
    }

    pub fn functions(&self, detail: Detail) -> Vec<Function<'_>> {
        // Own samples, own weight, and weight with callees.
        let mut figures = BTreeMap::<u32, [u128; 3]>::new();
        for sum in self.sums() {
            let is_in_kernel =
                (sum.stack.iter()).any(|&it| self.frame(it).layer == Layer::GuestKernel);
            let mut frames = sum.stack.to_vec();
            frames.retain(|&it| detail.shows(self.frame(it), is_in_kernel));
            if let Some(&innermost) = frames
                .iter()
                .rfind(|&&it| self.frame(it).kind != Kind::Inlined)
            {
                let [count, own, _] = figures.entry(innermost).or_default();
                *count += u128::from(sum.count);
                *own += u128::from(sum.weight);
            }
            frames.sort_unstable();
            frames.dedup();
            for frame in frames {
                figures.entry(frame).or_default()[2] += u128::from(sum.weight);
            }
        }
        let whole = self.whole();
        let mut all = Vec::from_iter(figures.into_iter().map(|(number, [samples, own, total])| {
            let frame = self.frame(number);
            Function {
                name: &frame.name,
                file: frame.file.as_deref(),
                layer: frame.layer,
                samples: samples.try_into().unwrap_or(u64::MAX),
                share: own as f64 / whole,
                total_share: total as f64 / whole,
            }
        }));
        all.sort_by(|a, b| {
            (b.share.total_cmp(&a.share))
                .then(b.total_share.total_cmp(&a.total_share))
                .then(a.name.cmp(b.name))
        });
        all
    }

    /// A process or thread that changes its name, as at `exec`, is listed once for each.
    pub fn members(&self, are_threads: bool) -> Vec<Member> {
        let (mut by_key, whole) = (BTreeMap::<_, Shares>::new(), self.whole());
        for (task, sum) in self.sums().filter_map(|sum| Some((sum.task?, sum))) {
            let key = match are_threads {
                true => (task.pid, Some(task.tid), task.thread_name()),
                false => (task.pid, None, task.process_name()),
            };
            by_key.entry(key).or_default().add(&sum, whole);
        }
        let member = |((pid, tid, name), shares)| Member {
            name,
            pid,
            tid,
            shares,
        };
        let mut all = Vec::from_iter(by_key.into_iter().map(member));
        all.sort_by(|a, b| b.shares.share.total_cmp(&a.shares.share));
        all
    }
}
