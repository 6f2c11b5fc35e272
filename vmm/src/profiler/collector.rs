//! Joins the layers of each sample into one stack: program, guest kernel and hypervisor.

use std::collections::HashMap;

use super::linux::{IMAGE_AREA, Kernel};
use super::recording::UNKNOWN;
use super::sample::{Context, CpuMode, Sample, Task};
use super::trace::{Place, Trace};
use super::user::{self, Cut, Programs};

/// Every program has a few such samples, from its loader.
const NOTABLE_SHARE_CUT: f64 = 0.1;

/// A sample must match each list that is not empty.
#[derive(Default)]
pub struct Filter {
    pub pids: Vec<u32>,
    pub names: Vec<String>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.pids.is_empty() && self.names.is_empty()
    }

    fn admits(&self, task: &Task) -> bool {
        let is_called = |name: &String| {
            // Linux keeps only the start of a name.
            let mut padded = [0; 16];
            (padded[..15].iter_mut().zip(name.bytes())).for_each(|(to, from)| *to = from);
            [task.process, task.thread].contains(&padded)
                || [task.process_name(), task.thread_name()].contains(name)
        };
        (self.pids.is_empty() || self.pids.contains(&task.pid))
            && (self.names.is_empty() || self.names.iter().any(is_called))
    }
}

pub struct Collector<'a> {
    pub programs: Programs<'a>,
    pub trace: Trace,
    filter: &'a Filter,
    user_stacks: u64,
    cuts: HashMap<Cut, u64>,
    /// Kept for their room.
    buffers: (Vec<Place>, Vec<user::Place>),
}

impl<'a> Collector<'a> {
    pub fn new(programs: Programs<'a>, filter: &'a Filter) -> Self {
        Self {
            programs,
            trace: Trace::default(),
            filter,
            user_stacks: 0,
            cuts: HashMap::new(),
            buffers: Default::default(),
        }
    }

    /// `in_kernel` is innermost first.
    pub fn add(
        &mut self,
        sample: Sample,
        in_kernel: &[u64],
        context: Context,
        kernel: Option<&Kernel>,
    ) {
        use CpuMode::*;
        let Context {
            task,
            mut program,
            host,
        } = context;
        program
            .iter_mut()
            .for_each(|it| self.programs.note_changes(sample.vcpu, it));
        // A lost sample may have been one that is wanted.
        if !(self.filter.is_empty()
            || sample.mode == Lost
            || task.is_some_and(|it| self.filter.admits(&it)))
        {
            return;
        }
        let (stack, in_program) = &mut self.buffers;
        stack.clear();
        if program.is_some() || matches!(sample.mode, GuestUser | HypervisorForUser) {
            stack.push(Place::GuestUser);
        }
        if let Some((task, program)) = task.zip(program.as_ref()) {
            self.user_stacks += 1;
            if let Err(cut) = self
                .programs
                .unwind((sample.vcpu, task.pid), program, in_program)
            {
                *self.cuts.entry(cut).or_default() += 1;
                stack.push(Place::CutShort);
            }
            stack.extend(in_program.drain(..).rev().map(Place::User));
        }
        let in_kernel = kernel.map_or(in_kernel, |it| it.without_false_caller(in_kernel));
        stack.extend(in_kernel.iter().rev().map(|&address| match kernel {
            Some(kernel) if address >= IMAGE_AREA.end => {
                (self.trace).module_function(kernel.name_at(address).unwrap_or(UNKNOWN.into()))
            }
            _ => Place::Kernel(address),
        }));
        match sample.mode {
            GuestKernel | GuestUser => {}
            Idle => stack.push(Place::Idle),
            Lost => stack.push(Place::Lost),
            HypervisorForKernel | HypervisorForUser => {
                let host = host.unwrap_or_default();
                stack.push(Place::Hypervisor);
                stack.extend(host.exit.map(Place::Exit));
                stack.extend(host.is_in_vmm.then_some(Place::Vmm));
                stack.extend(host.stack.into_iter().rev().map(Place::Host));
            }
        }
        self.trace.add(sample, task, stack);
    }

    /// A warning, if many stacks were cut short.
    pub fn of_cuts(&self) -> Option<String> {
        let share = self.cuts.values().sum::<u64>() as f64 / self.user_stacks.max(1) as f64;
        let cause = match self.cuts.iter().max_by_key(|(_, count)| **count)?.0 {
            Cut::NoData => "where the copy of the stack ends; raise --stack-size".into(),
            Cut::NoRule(None) => "in code that is from no file, and so has no unwind table".into(),
            Cut::NoRule(Some(file)) => format!(
                "in {}, for want of its .eh_frame. If it has one, give a copy of the guest's files with --symfs",
                self.programs.name_of(*file)
            ),
        };
        (share >= NOTABLE_SHARE_CUT).then(|| {
            format!(
                "{:.0}% of the programs' stacks are cut short, mostly {cause}",
                100.0 * share
            )
        })
    }
}
