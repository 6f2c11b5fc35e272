//! A profile while it is being taken. Most frames are still addresses, as names are slow to find.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ahash::RandomState;
use indexmap::IndexSet;

use super::hypervisor::{self, exits};
use super::linux::symbol_file::SymbolFile;
use super::recording::{self, Frame, Kind, Layer, Recording, Taken};
use super::sample::{Exit, Sample, Task};
use super::user::sources::Sources;
use super::user::{self, perf_map};

/// What each takes in its table, three times over: as that doubles, the heap keeps the old one's room.
const NODE_BYTES: usize = 160;
const THREAD_BYTES: usize = 80;
const NO_CALLER: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    GuestUser,
    CutShort,
    User(user::Place),
    Kernel(u64),
    /// From [`Trace::module_function`].
    Module(u32),
    Hypervisor,
    Exit(Exit),
    Host(u64),
    Vmm,
    Idle,
    Lost,
}

#[derive(Default)]
pub struct Trace {
    /// A tree of calls: each node has its caller's number.
    nodes: IndexSet<(u32, Place), RandomState>,
    module_functions: IndexSet<String, RandomState>,
    name_bytes: usize,
    threads: IndexSet<Task, RandomState>,
    /// Here, a sample's stack is its innermost node.
    samples: Vec<Taken>,
    /// The last stack, with its nodes. The next mostly starts in the same way.
    last: Vec<(Place, u32)>,
}

/// Where names come from.
pub struct Namers<'a> {
    pub kernel: &'a dyn Fn(u64) -> Option<String>,
    /// For a file and an offset in it.
    pub user: &'a dyn Fn(u32, u64) -> Vec<Frame>,
    pub sources: &'a Sources,
}

impl Trace {
    /// A module may be gone by the end, so its names are taken at once.
    pub fn module_function(&mut self, name: String) -> Place {
        let length = name.len();
        let (number, is_new) = self.module_functions.insert_full(name);
        self.name_bytes += if is_new { length + NODE_BYTES } else { 0 };
        Place::Module(recording::small(number))
    }

    /// `stack` is outermost first.
    pub fn add(&mut self, sample: Sample, task: Option<Task>, stack: &[Place]) {
        let same = (self.last.iter().zip(stack))
            .take_while(|(old, new)| old.0 == **new)
            .count();
        self.last.truncate(same);
        let mut node = self.last.last().map_or(NO_CALLER, |it| it.1);
        for &place in &stack[same..] {
            node = recording::small(self.nodes.insert_full((node, place)).0);
            self.last.push((place, node));
        }
        self.samples.push(Taken {
            sample,
            stack: node,
            thread: task.map_or(Taken::NO_THREAD, |it| {
                recording::small(self.threads.insert_full(it).0)
            }),
        });
    }

    pub fn bytes(&self) -> usize {
        self.samples.len() * size_of::<Taken>()
            + self.nodes.len() * NODE_BYTES
            + self.threads.len() * THREAD_BYTES
            + self.name_bytes
    }

    /// Also returns whether samples were left out, because their stacks took over `most_text` bytes.
    pub fn named(mut self, namers: &Namers, most_text: usize) -> (Recording, bool) {
        let is_hosts = |(_, place): &(u32, Place)| matches!(place, Place::Host(_));
        let mut naming = Naming {
            host: (self.nodes.iter().any(is_hosts).then(hypervisor::symbols)).flatten(),
            compiled: self.compiled_code(namers.sources),
            module_functions: &self.module_functions,
            namers,
            recording: Recording::default(),
            frames: HashMap::default(),
        };
        let (mut stacks, mut kept) = (HashMap::<_, _, RandomState>::default(), 0);
        for taken in &mut self.samples {
            if naming.recording.text_bytes() > most_text {
                break;
            }
            let node = |number: u32| self.nodes.get_index(number as usize);
            taken.stack = *stacks.entry(taken.stack).or_insert_with(|| {
                let nodes = std::iter::successors(node(taken.stack), |it| node(it.0));
                naming.stack(Vec::from_iter(nodes.map(|it| it.1)))
            });
            kept += 1;
        }
        let is_cut = kept < self.samples.len();
        self.samples.truncate(kept);
        let threads = self.threads.into_iter().collect();
        (naming.recording.with(self.samples, threads), is_cut)
    }

    /// By process and address.
    fn compiled_code(&self, sources: &Sources) -> BTreeMap<u32, HashMap<u64, String>> {
        let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
        for (_, place) in &self.nodes {
            if let Place::User(user::Place::Anonymous { pid, address }) = *place {
                wanted.entry(pid).or_default().insert(address);
            }
        }
        let read = |(pid, addresses)| (pid, perf_map::names(sources, pid, addresses));
        wanted.into_iter().map(read).collect()
    }
}

struct Naming<'a> {
    namers: &'a Namers<'a>,
    host: Option<SymbolFile>,
    compiled: BTreeMap<u32, HashMap<u64, String>>,
    module_functions: &'a IndexSet<String, RandomState>,
    recording: Recording,
    frames: HashMap<Place, Vec<u32>, RandomState>,
}

impl Naming<'_> {
    /// `places` are innermost first.
    fn stack(&mut self, places: Vec<Place>) -> u32 {
        let has_reason = places.iter().any(|it| matches!(it, Place::Exit(_)));
        let mut stack = Vec::new();
        for &place in places.iter().rev() {
            if !self.frames.contains_key(&place) {
                let frames = self.frames_at(place).into_iter();
                let numbers = frames.map(|it| self.recording.add_frame(it)).collect();
                self.frames.insert(place, numbers);
            }
            stack.extend(&self.frames[&place]);
            if place == Place::Hypervisor && !has_reason {
                let reason = places.iter().rev().find_map(|it| match *it {
                    Place::Host(address) => exits::handled_by(&self.host_function(address)?),
                    _ => None,
                });
                stack.extend(reason.map(|it| self.recording.add_frame(Frame::for_exit(it))));
            }
        }
        self.recording.add_stack(stack)
    }

    fn host_function(&self, address: u64) -> Option<String> {
        self.host.as_ref()?.as_written().name_at(address)
    }

    fn frames_at(&self, place: Place) -> Vec<Frame> {
        use Layer::*;
        use recording::{ANONYMOUS, CUT_SHORT, GUEST_USER, HYPERVISOR, IDLE, LOST, UNKNOWN, VMM};
        let mark = |layer, name: &str| Frame::new(layer, Kind::Mark, name.into());
        let function = |layer, name| Frame::new(layer, Kind::Function, name);
        vec![match place {
            Place::User(user::Place::InFile { file, offset }) => {
                return (self.namers.user)(file, offset);
            }
            Place::User(user::Place::Anonymous { pid, address }) => {
                let name = self.compiled.get(&pid).and_then(|it| it.get(&address));
                function(GuestUser, name.map_or(ANONYMOUS.into(), String::clone))
            }
            Place::Kernel(address) => function(
                GuestKernel,
                (self.namers.kernel)(address).unwrap_or(UNKNOWN.into()),
            ),
            Place::Module(number) => {
                function(GuestKernel, self.module_functions[number as usize].clone())
            }
            Place::Host(address) => {
                let name = self.host_function(address).unwrap_or(UNKNOWN.into());
                function(Hypervisor, format!("{name} [host]"))
            }
            Place::Exit(exit) => Frame::for_exit(&exit.reason()),
            Place::Vmm => function(Hypervisor, VMM.into()),
            Place::GuestUser => mark(GuestUser, GUEST_USER),
            Place::CutShort => mark(GuestUser, CUT_SHORT),
            Place::Hypervisor => mark(Hypervisor, HYPERVISOR),
            Place::Idle => mark(Idle, IDLE),
            Place::Lost => mark(Lost, LOST),
        }]
    }
}
