//! Runs a profile: starts the sampling, collects the samples, and says what is missing from them.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, bail};

use super::collector::{Collector, Filter};
use super::guest::{self, Search};
use super::linux::layout::Layout;
use super::linux::symbol_file::SymbolFile;
use super::linux::{IMAGE_AREA, Kernel};
use super::protocol::{Answer, MOST_QUEUED_BYTES, Query, Sampling};
use super::recording::{Layer, Recording};
use super::sample::Sample;
use super::target::{Target, unless_gone};
use super::trace::Namers;
use super::user::Programs;
use super::user::sources::Sources;
use crate::base::json_lines::misunderstanding;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// For when deep stacks or many vCPUs would fill the VM's queue.
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// While samples fall among modules, their list is read this often.
const MODULE_INTERVAL: Duration = Duration::from_millis(500);

pub struct Options {
    pub sampling: Sampling,
    pub delay: Duration,
    pub duration: Option<Duration>,
    pub most_bytes: usize,
    pub symbols: Option<SymbolFile>,
    pub sources: Sources,
    pub filter: Filter,
    pub wants_exit_reasons: bool,
}

pub struct Profile {
    pub recording: Recording,
    pub began: SystemTime,
    pub duration: Duration,
    /// What the user must know to read it.
    pub warnings: Vec<String>,
}

struct Profiler<'a> {
    vm: &'a Target,
    options: &'a Options,
    search: Search,
    kernel: Option<Kernel>,
    /// Or else why not.
    sees_processes: Result<()>,
    sees_exits: bool,
    modules_read: Instant,
    collector: Collector<'a>,
    profile: Profile,
}

/// A failure that comes after the first samples is returned beside them.
pub fn record(vm: &Target, options: &Options) -> Result<(Profile, Result<()>)> {
    let mut profiler = Profiler {
        vm,
        options,
        search: Search::default(),
        kernel: None,
        sees_processes: Err(anyhow!("found no Linux in its memory")),
        sees_exits: false,
        modules_read: Instant::now(),
        collector: Collector::new(Programs::new(&options.sources, vm), &options.filter),
        profile: Profile {
            recording: Recording::default(),
            began: SystemTime::now(),
            duration: Duration::ZERO,
            warnings: Vec::new(),
        },
    };
    let result = unless_gone(profiler.run()).map(drop);
    let profile = profiler.finish();
    match result {
        Err(error) if profile.recording.samples().is_empty() => Err(error),
        _ => Ok((profile, result)),
    }
}

impl Profiler<'_> {
    fn run(&mut self) -> Result<()> {
        let (vm, options, asked) = (self.vm, self.options, Instant::now());
        self.find_kernel()?;
        if !options.delay.is_zero() {
            let from = if vm.runs_our_command() {
                Instant::now()
            } else {
                asked
            };
            vm.begin();
            if !vm.wait_until(Some(from + options.delay))? {
                return Ok(());
            }
            self.find_kernel()?;
        }
        if let (Err(cause), false) = (&self.sees_processes, options.filter.is_empty()) {
            bail!("--pid and --comm need the guest's processes, which cannot be read: {cause}");
        }
        let Answer::Sampling {
            sees_hypervisor,
            sees_exits,
        } = vm.ask(&Query::StartSampling(options.sampling))?
        else {
            return Err(misunderstanding());
        };
        if options.delay.is_zero() {
            vm.begin();
        }
        self.sees_exits = sees_exits;
        if !sees_hypervisor {
            self.warn(
                "perf events are not allowed here, so the hypervisor's time is charged to the guest \
                 code that it worked for; `sudo sysctl kernel.perf_event_paranoid=1` gives it a frame of its own",
            );
        }

        let (began, mut interval) = (Instant::now(), POLL_INTERVAL);
        self.profile.began = SystemTime::now();
        let end = options.duration.map(|duration| began + duration);
        while !self.is_full() {
            let next = Instant::now() + interval;
            let goes_on = vm.wait_until(Some(end.map_or(next, |end| end.min(next))))?;
            self.profile.duration = began.elapsed();
            if !goes_on || end.is_some_and(|end| Instant::now() >= end) {
                break;
            }
            interval = match self.collect()? > MOST_QUEUED_BYTES / 16 {
                true => SHORT_POLL_INTERVAL,
                false => POLL_INTERVAL.min(2 * interval),
            };
        }
        if let Some(Answer::Sampled { share_missed }) = unless_gone(vm.ask(&Query::StopSampling))?
            && share_missed > 0.001
        {
            self.warn(format!(
                "for {:.1}% of the time the event had no hardware counter, and nothing was \
                 sampled; lower vpmc.numGenCtrs, or stop whatever else uses perf on the host",
                100.0 * share_missed
            ));
        }
        self.collect().map(drop)
    }

    fn is_full(&self) -> bool {
        self.collector.trace.bytes() >= self.options.most_bytes
    }

    fn find_kernel(&mut self) -> Result<()> {
        let vm = self.vm;
        if self.kernel.is_some() {
            return Ok(());
        }
        self.kernel = self.search.kernel(vm, self.options.symbols.as_ref())?;
        let Some(kernel) = &mut self.kernel else {
            return Ok(());
        };
        kernel.refresh_modules(vm);
        vm.ask(&Query::UnwindWith(kernel.unwind_tables()))?;
        let found = guest::with_btf(vm, kernel, |btf| {
            Ok((Layout::of(kernel, btf)?, kernel.vdso(vm, btf)))
        })?;
        self.sees_processes = match found {
            Ok((layout, vdso)) => {
                vdso.into_iter()
                    .for_each(|it| self.collector.programs.add_vdso(it));
                vm.ask(&Query::UseLayout(layout.into()))?;
                Ok(())
            }
            Err(cause) => Err(cause),
        };
        Ok(())
    }

    /// Returns how many bytes were waiting.
    fn collect(&mut self) -> Result<usize> {
        let bytes = self.vm.take_samples()?;
        let (mut rest, mut has_looked) = (&bytes[..], false);
        while !rest.is_empty() && !self.is_full() {
            let (sample, stack, context) =
                Sample::decode(&mut rest).ok_or_else(misunderstanding)?;
            has_looked = has_looked || self.keep_up_with(&stack)?;
            self.collector
                .add(sample, &stack, context, self.kernel.as_ref());
        }
        Ok(bytes.len())
    }

    /// Looks for the kernel or for new modules if `stack` calls for that, and returns whether it did.
    fn keep_up_with(&mut self, stack: &[u64]) -> Result<bool> {
        let Some(kernel) = &mut self.kernel else {
            let is_linuxs = stack.iter().any(|&it| it >= IMAGE_AREA.start);
            return is_linuxs
                .then(|| self.find_kernel())
                .transpose()
                .map(|it| it.is_some());
        };
        let mut in_modules = stack.iter().filter(|&&it| it >= IMAGE_AREA.end).peekable();
        let is_due = in_modules.peek().is_some()
            && (self.modules_read.elapsed() >= MODULE_INTERVAL
                || in_modules.any(|&it| kernel.name_at(it).is_none()));
        if is_due {
            self.modules_read = Instant::now();
            if kernel.refresh_modules(self.vm) {
                self.vm.ask(&Query::UnwindWith(kernel.unwind_tables()))?;
            }
        }
        Ok(is_due)
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.profile.warnings.push(text.into());
    }

    fn finish(mut self) -> Profile {
        let (options, is_full) = (self.options, self.is_full());
        let name_at = |address| match (&self.kernel, &options.symbols) {
            (Some(kernel), _) => kernel.name_at(address),
            (None, Some(file)) => file.as_written().name_at(address),
            (None, None) => Some(format!("{address:#x}")),
        };
        let trace = std::mem::take(&mut self.collector.trace);
        let namers = Namers {
            kernel: &name_at,
            user: &|file, offset| self.collector.programs.frames_at(file, offset),
            sources: &options.sources,
        };
        let is_cut;
        (self.profile.recording, is_cut) = trace.named(&namers, options.most_bytes);
        if let Some(last) = self.profile.recording.samples().last().filter(|_| is_cut) {
            self.profile.duration = Duration::from_nanos(last.sample.nanoseconds);
        }

        let warnings = [
            self.of_kernel(),
            self.collector.of_cuts(),
            self.of_hypervisor(),
        ];
        self.profile.warnings.extend(warnings.into_iter().flatten());
        if is_full || is_cut {
            self.warn(format!(
                "the profile reached --max-size after {:.1} s, and stopped; raise that, or lower -F",
                self.profile.duration.as_secs_f64()
            ));
        }
        let recording = &self.profile.recording;
        match (
            recording.count(|it| it == Layer::Lost),
            recording.count(|_| true),
        ) {
            (0, 0) if !options.filter.is_empty() => self.warn(
                "no sample matches --pid and --comm; without them, `--by process` lists what runs",
            ),
            (0, 0) => self.warn(
                "there are no samples: the guest was idle or paused, or ended before --delay. \
                 --idle shows idle time",
            ),
            (0, _) => {}
            (lost, all) => self.warn(format!(
                "at least {lost} of {all} samples were lost; lower -F"
            )),
        }
        self.profile
    }

    fn of_kernel(&self) -> Option<String> {
        let has_frames = self
            .profile
            .recording
            .frames()
            .any(|it| it.layer == Layer::GuestKernel);
        let text = match (&self.kernel, &self.options.symbols, &self.sees_processes) {
            (Some(kernel), ..) if kernel.differs_from_file => {
                "--symbols has its functions in other places than the guest's kernel, so names are \
                 likely to be wrong; leave it out, or give the file of this very build"
            }
            (Some(_), Some(file), _) if file.text().is_none() => {
                "--symbols lacks _text, so it cannot follow KASLR, and its names are wrong unless \
                 it is from this boot; give the whole file"
            }
            (Some(_), _, Err(cause)) => {
                return Some(format!("the guest's programs are all one frame: {cause}"));
            }
            (Some(kernel), ..) if !kernel.has_orc() => {
                "found no ORC tables, so stacks follow frame pointers. If they are cut short, give \
                 the kernel's System.map with --symbols, or build it with CONFIG_KALLSYMS_ALL"
            }
            (None, None, _) if has_frames => {
                "found no Linux symbol table in the guest's memory, so frames are addresses; \
                 give a System.map or the kernel's ELF file with --symbols"
            }
            _ => return None,
        };
        Some(text.into())
    }

    fn of_hypervisor(&self) -> Option<String> {
        let reasons = (self.options.wants_exit_reasons && !self.sees_exits).then_some(
            "For each exit's reason, make /sys/kernel/tracing/events/kvm/kvm_exit readable and run \
             `sudo sysctl kernel.perf_event_paranoid=-1`, or give --no-exit-reasons.",
        );
        let stacks = (!self.options.sampling.host_stacks)
            .then_some("For the host's stack, run `sudo sysctl kernel.kptr_restrict=0`.");
        let remedies = Vec::from_iter(reasons.into_iter().chain(stacks)).join(" ");
        let matters = self.vm.about.sees_processes
            && self.profile.recording.count(|it| it == Layer::Hypervisor) > 0;
        (matters && !remedies.is_empty())
            .then(|| format!("the host hides some of what [hypervisor] was doing. {remedies}"))
    }
}
