//! A profile for the Firefox Profiler. Each of the guest's threads has a track, and so does each vCPU
//! for the samples that have no thread.

use std::collections::HashMap;

use fxprof_processed_profile::{
    self as firefox, CategoryColor, CpuDelta, FrameFlags, FrameInfo, SamplingInterval, Timestamp,
};

use super::Caption;
use crate::profiler::record::Profile;
use crate::profiler::recording::Taken;
use crate::profiler::sample::CpuMode;

/// In the order of `Layer`.
const CATEGORIES: [(&str, CategoryColor); 5] = [
    ("Guest user", CategoryColor::Green),
    ("Guest kernel", CategoryColor::Orange),
    ("Hypervisor", CategoryColor::Blue),
    ("Idle", CategoryColor::Transparent),
    ("Lost", CategoryColor::Purple),
];

pub fn convert(profile: &Profile, caption: &Caption) -> firefox::Profile {
    let interval = SamplingInterval::from_nanos(1_000_000_000 / u64::from(caption.hertz));
    let mut file = firefox::Profile::new(&caption.title, profile.began.into(), interval);
    file.set_symbolicated(true);
    let categories = CATEGORIES.map(|(name, colour)| file.add_category(name, colour));

    let recording = &profile.recording;
    let (mut processes, mut threads, mut stacks) = (HashMap::new(), HashMap::new(), HashMap::new());
    // The format's weights have 31 bits.
    let heaviest = recording.samples().iter().map(|it| it.sample.weight).max();
    let scale = 1 + (heaviest.unwrap_or(0) >> 31);
    for &Taken {
        sample,
        stack,
        thread,
    } in recording.samples()
    {
        let (task, time) = (
            recording.task(thread),
            Timestamp::from_nanos_since_reference(sample.nanoseconds),
        );
        let track = (thread, task.is_none().then_some(sample.vcpu));
        let handle = *threads.entry(track).or_insert_with(|| {
            let (pid, process, tid, thread) = match task {
                Some(it) => (it.pid, it.process_name(), it.tid, it.thread_name()),
                None => (
                    caption.pid,
                    caption.title.clone(),
                    sample.vcpu.into(),
                    format!("vCPU {}", sample.vcpu),
                ),
            };
            let process = *(processes.entry((pid, process)))
                .or_insert_with_key(|(pid, name)| file.add_process(name, *pid, time));
            let handle = file.add_thread(process, tid, time, task.is_some() && tid == pid);
            file.set_thread_name(handle, &thread);
            handle
        });
        let stack = *stacks.entry((track, stack)).or_insert_with(|| {
            let frames = recording.stack(stack).iter().map(|&it| recording.frame(it));
            let frames = Vec::from_iter(frames.map(|frame| FrameInfo {
                frame: firefox::Frame::Label(file.intern_string(&frame.name)),
                category_pair: categories[frame.layer as usize].into(),
                flags: FrameFlags::empty(),
            }));
            file.intern_stack_frames(handle, frames.into_iter())
        });
        let weight = (sample.weight / scale).try_into().unwrap_or(i32::MAX);
        // A sample stands for one interval on a CPU. The viewer scales its graph by this.
        let on_cpu = match sample.mode {
            CpuMode::Idle => 0,
            _ => interval.nanos().saturating_mul(sample.count.into()),
        };
        file.add_sample(handle, time, stack, CpuDelta::from_nanos(on_cpu), weight);
    }
    file
}
