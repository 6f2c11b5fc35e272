//! Runs one scenario's VM, and plays the host's part.
#![allow(unsafe_code, reason = "std cannot poll a pipe")]

use std::fs;
use std::io::{PipeReader, PipeWriter, Read, pipe};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use pmcvm_scenario::{Action, CUE, MARK, Scenario, Script};

use crate::{host, meter, models};

pub const GUEST: &str = "./scenario-guest";
const NAME: &str = "scenario";
const SNAPSHOT: &str = "scenario-snapshot";
/// The guest writes these as it starts, before it prints its answers, and as it halts.
const STARTED: u8 = 3;
const PRINTING: u8 = 4;
const FINISHED: u8 = 5;
/// Of the host's time. The guest is never silent for a tenth of the latter.
const LONGEST_START: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_millis(50);
/// The most that waking this program costs the host beyond what the program can see, in cycles.
const WAKEUP_CYCLES: u64 = 100_000;

/// In the order in which this program saw or did them.
#[derive(Debug, PartialEq)]
pub enum Entry {
    Mark,
    Message(String),
    Acted(Action),
}

/// Work of other threads than the vCPU's, which the meter sees and the guest's counters do not.
pub struct Disturbance {
    /// It began after the first number of marks, and was over before one more than the second.
    pub marks: RangeInclusive<usize>,
    pub cycles: u64,
    /// Each of these runs a scratch guest, to check the host.
    pub restores: u64,
}

#[derive(Default)]
pub struct Transcript {
    pub entries: Vec<Entry>,
    /// The guest's own lines.
    pub output: String,
    /// Why the guest did not finish.
    pub trouble: Option<String>,
    pub disturbances: Vec<Disturbance>,
    pub host_throttled: bool,
}

struct Run {
    /// Standard output and standard error share it, so they keep their order.
    console: (PipeReader, PipeWriter),
    vm: Option<Child>,
    profiler: Option<Child>,
    held: Vec<OwnedFd>,
    transcript: Transcript,
}

pub fn run(scenario: &Scenario, script: &Script) -> Transcript {
    let text = format!(
        "put {STARTED}\n{}put {PRINTING}; print; put {FINISHED}; halt",
        script.text
    );
    fs::write("scenario-script", text).unwrap();
    host::set_skid(scenario.skid);
    let mut run = Run {
        console: pipe().unwrap(),
        vm: None,
        profiler: None,
        held: Vec::new(),
        transcript: Transcript::default(),
    };
    run.start(&format!(
        "run --kernel {GUEST} --initrd scenario-script --memory 16 --name {NAME} --freeze-mode {} --set {}",
        scenario.mode,
        models::plan(scenario.model).0
    ));
    run.transcript.trouble = run.follow(script).err();
    let mut children = Vec::from_iter([run.vm, run.profiler].into_iter().flatten());
    children.iter_mut().for_each(|child| _ = child.kill());
    children.iter_mut().for_each(host::reap);
    run.transcript.host_throttled |= host::stop_throttling();
    run.transcript
}

impl Run {
    fn start(&mut self, arguments: &str) {
        let console = || self.console.1.try_clone().unwrap();
        let mut command = pmcvm(arguments);
        command.stdin(Stdio::null());
        self.vm = Some(spawn(command.stdout(console()).stderr(console())));
    }

    fn follow(&mut self, script: &Script) -> Result<(), String> {
        let (mut actions, mut line, mut limit) = (script.actions.iter(), Vec::new(), LONGEST_START);
        let (mut marks, mut is_printing) = (0, false);
        let mut bytes = vec![0; 1 << 16];
        loop {
            // Waking for each byte would be most of a scenario's cost.
            if is_printing {
                std::thread::sleep(Duration::from_millis(1));
            }
            let length = self.read(&mut bytes, limit)?;
            let (woke, first_mark) = (meter::host_cycles(), marks);
            let (mut may_interrupt_work, mut was_profiled) = (false, self.profiler.is_some());
            let mut restores = 0;
            // The guest has gone on meanwhile, as far as the marks that have just come.
            let earlier = self.transcript.disturbances.last_mut();
            if let Some(it) = earlier.filter(|it| *it.marks.end() == usize::MAX) {
                it.marks = *it.marks.start()
                    ..=marks + bytes[..length].iter().filter(|&&it| it == MARK).count();
            }
            for &byte in &bytes[..length] {
                match byte {
                    STARTED => {
                        self.demote_vcpu();
                        limit = LONGEST_SILENCE;
                    }
                    PRINTING => is_printing = true,
                    FINISHED => return Ok(()),
                    MARK => {
                        self.transcript.entries.push(Entry::Mark);
                        marks += 1;
                    }
                    CUE => {
                        let &(action, delay) = actions.next().ok_or("a cue too many")?;
                        std::thread::sleep(Duration::from_micros(delay));
                        self.transcript.entries.push(Entry::Acted(action));
                        self.act(action)?;
                        may_interrupt_work = true;
                        restores += u64::from(action == Action::Snapshot);
                        was_profiled |= self.profiler.is_some();
                    }
                    b'\n' => may_interrupt_work |= self.take_line(std::mem::take(&mut line)),
                    _ => line.push(byte),
                }
            }
            if may_interrupt_work || was_profiled {
                self.transcript.disturbances.push(Disturbance {
                    marks: first_mark..=usize::MAX,
                    restores,
                    cycles: match was_profiled {
                        true => u64::MAX,
                        false => meter::host_cycles() - woke + WAKEUP_CYCLES,
                    },
                });
            }
        }
    }

    /// Returns whether it was a message.
    fn take_line(&mut self, line: Vec<u8>) -> bool {
        let line = String::from_utf8_lossy(&line);
        let (guests, message) = line.split_once("pmcvm: ").unwrap_or((&line, ""));
        self.transcript.output += guests;
        match message {
            "" => self.transcript.output.push('\n'),
            _ => self.transcript.entries.push(Entry::Message(message.into())),
        }
        !message.is_empty()
    }

    fn read(&mut self, bytes: &mut [u8], limit: Duration) -> Result<usize, String> {
        let mut console = libc::pollfd {
            fd: self.console.0.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let limit = limit.as_millis().try_into().unwrap();
        // SAFETY: the call is given the one live structure.
        match unsafe { libc::poll(&raw mut console, 1, limit) } {
            0 => Err(match self.vm.as_mut().unwrap().try_wait().unwrap() {
                Some(status) => format!("the VM ended with {status}"),
                None => format!("the guest is silent for {limit} ms\n{}", self.stacks()),
            }),
            _ => Ok(self.console.0.read(bytes).unwrap()),
        }
    }

    fn act(&mut self, action: Action) -> Result<(), String> {
        match action {
            Action::Hold(counters) => self.held.resize_with(counters, host::take_counter),
            Action::Throttle => host::throttle(),
            Action::Pause => {
                succeed(&format!("pause {NAME}"))?;
                succeed(&format!("resume {NAME}"))?;
            }
            Action::Snapshot => {
                let _ = fs::remove_dir_all(SNAPSHOT);
                succeed(&format!("snapshot {NAME} {SNAPSHOT} --stop"))?;
                host::reap(self.vm.as_mut().unwrap());
                // A host that holds counters refuses the VM, and rightly.
                let held = std::mem::take(&mut self.held).len();
                self.start(&format!("restore {SNAPSHOT}"));
                self.wait_until(|run| run.demote_vcpu() && is_listening())?;
                self.act(Action::Hold(held))?;
            }
            Action::Profile { .. } if self.profiler.is_some() => {}
            Action::Profile { by_clock } => {
                let event = if by_clock { "clock" } else { "cycles" };
                let mut command = pmcvm(&format!("profile {NAME} -F 20000 -e {event}"));
                self.profiler = Some(spawn(command.stdout(Stdio::null()).stderr(Stdio::null())));
            }
            Action::Reset { skid } => {
                self.held.clear();
                self.transcript.host_throttled |= host::stop_throttling();
                host::set_skid(skid);
                if let Some(mut profiler) = self.profiler.take() {
                    let _ = profiler.kill();
                    profiler.wait().unwrap();
                }
            }
        }
        Ok(())
    }

    fn wait_until(&self, holds: fn(&Self) -> bool) -> Result<(), String> {
        let start = Instant::now();
        while !holds(self) {
            if start.elapsed() > LONGEST_START {
                return Err("the VM was not restored".into());
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(())
    }

    /// Each of the VM's threads, with this file of its from `/proc`.
    fn threads(&self, file: &str) -> impl Iterator<Item = (fs::DirEntry, String)> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.vm.as_ref().unwrap().id()));
        threads.unwrap().flatten().map(move |thread| {
            let text = fs::read_to_string(thread.path().join(file)).unwrap_or_default();
            (thread, text)
        })
    }

    fn stacks(&self) -> String {
        self.threads("stack")
            .map(|(_, stack)| stack + "\n")
            .collect()
    }

    /// Returns whether there is one yet.
    fn demote_vcpu(&self) -> bool {
        let vcpu = self.threads("comm").find(|(_, name)| name == "vcpu0\n");
        let id = vcpu.map(|(thread, _)| thread.file_name().to_str().unwrap().parse().unwrap());
        id.map(|id| host::set_priority(id, host::VCPU_PRIORITY))
            .is_some()
    }
}

fn is_listening() -> bool {
    let list = spawn(pmcvm("list").stdout(Stdio::piped())).wait_with_output();
    String::from_utf8_lossy(&list.unwrap().stdout).contains("running")
}

fn pmcvm(arguments: &str) -> Command {
    let mut command = Command::new("pmcvm");
    command.args(arguments.split(' '));
    command
}

fn spawn(command: &mut Command) -> Child {
    let child = command.spawn().unwrap();
    host::set_priority(child.id().cast_signed(), host::COMMAND_PRIORITY);
    child
}

fn succeed(arguments: &str) -> Result<(), String> {
    let child = spawn(
        pmcvm(arguments)
            .stdout(Stdio::null())
            .stderr(Stdio::piped()),
    );
    let output = child.wait_with_output().unwrap();
    let error = || {
        format!(
            "`{arguments}` failed: {}",
            String::from_utf8_lossy(&output.stderr)
        )
    };
    output.status.success().then_some(()).ok_or_else(error)
}
