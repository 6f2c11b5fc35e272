//! A sample as it crosses the socket: in binary, as there are thousands a second.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Where a sample found a vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuMode {
    GuestKernel,
    GuestUser,
    HypervisorForKernel,
    HypervisorForUser,
    Idle,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub vcpu: u8,
    pub mode: CpuMode,
    /// How many samples this stands for.
    pub count: u32,
    /// Since sampling began.
    pub nanoseconds: u64,
    /// The events that it stands for. By the clock, this is `count`.
    pub weight: u64,
}

/// What lies below and above the guest kernel's stack. A command gets it only if it has asked.
#[derive(Default, Deserialize, Serialize)]
pub struct Context {
    pub task: Option<Task>,
    pub program: Option<Program>,
    pub host: Option<HostWork>,
}

/// A thread of the guest. The names are padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
    #[serde(with = "serde_bytes")]
    pub process: [u8; 16],
    #[serde(with = "serde_bytes")]
    pub thread: [u8; 16],
}

/// By DWARF's numbers.
pub type Registers = [Option<u64>; 17];
pub const SP: usize = 7;
pub const IP: usize = 16;

/// A thread's state in user space.
#[derive(Default, Deserialize, Serialize)]
pub struct Program {
    #[serde(with = "packed")]
    pub registers: Registers,
    pub stack: Vec<Stretch>,
    /// Its executable mappings are the last that this vCPU has sent for this slot.
    pub slot: u8,
    pub mappings: Option<Vec<Mapping>>,
    /// Each takes the place of any earlier file with that number from this vCPU.
    pub files: Vec<(u16, GuestFile)>,
}

#[derive(Deserialize, Serialize)]
pub struct Stretch {
    pub address: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Mapping {
    pub addresses: Range<u64>,
    pub backing: Backing,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Backing {
    Anonymous,
    Vdso,
    File { number: u16, offset: u64 },
}

#[derive(Deserialize, Serialize)]
pub struct GuestFile {
    pub inode: Inode,
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    /// Its first page, which has its build ID. Empty if the guest does not have that in memory.
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
}

/// One version of a file. Its address alone may come to mean another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Inode {
    pub address: u64,
    pub number: u64,
    pub size: u64,
    pub modified: (u64, u32),
}

/// What the hypervisor was doing.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct HostWork {
    pub exit: Option<Exit>,
    pub is_in_vmm: bool,
    /// In the host's kernel, innermost first.
    pub stack: Vec<u64>,
}

/// A VM exit's reason, by the processor's own number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Exit {
    Vmx(u16),
    Svm(u32),
}

impl Sample {
    /// `stack` is the guest kernel's, innermost first, and has at most 255 addresses.
    pub fn encode(&self, stack: &[u64], context: Option<&Context>, bytes: &mut Vec<u8>) {
        let (start, depth) = (bytes.len(), stack.len().to_le_bytes()[0]);
        bytes.extend([self.vcpu, self.mode as u8, depth, 0]);
        bytes.extend(self.count.to_le_bytes());
        for word in [self.nanoseconds, self.weight].iter().chain(stack) {
            bytes.extend(word.to_le_bytes());
        }
        let has_context = context.is_some_and(|it| postcard::to_io(it, &mut *bytes).is_ok());
        bytes[start + 3] = has_context.into();
    }

    /// Takes the first from `bytes`.
    pub fn decode(bytes: &mut &[u8]) -> Option<(Self, Vec<u64>, Context)> {
        use CpuMode::*;
        const ALL: [CpuMode; 6] = [
            GuestKernel,
            GuestUser,
            HypervisorForKernel,
            HypervisorForUser,
            Idle,
            Lost,
        ];
        let (&[vcpu, mode, depth, has_context, count @ ..], rest) =
            bytes.split_first_chunk::<8>()?;
        let (words, rest) = rest.split_at_checked(8 * (2 + usize::from(depth)))?;
        let context;
        (context, *bytes) = match has_context {
            0 => (Context::default(), rest),
            _ => postcard::take_from_bytes(rest).ok()?,
        };
        let mut words = (words.as_chunks().0.iter()).map(|&word| u64::from_le_bytes(word));
        let sample = Self {
            vcpu,
            mode: *ALL.get(usize::from(mode))?,
            count: u32::from_le_bytes(count),
            nanoseconds: words.next()?,
            weight: words.next()?,
        };
        Some((sample, words.collect(), context))
    }
}

/// Registers as one block, which is several times faster than a number at a time. Each has a byte that
/// says whether it is known, and then its value.
mod packed {
    use serde::{Deserializer, Serializer};

    use super::Registers;

    pub fn serialize<S: Serializer>(registers: &Registers, out: S) -> Result<S::Ok, S::Error> {
        let mut bytes = [[0; 9]; 17];
        for ([is_known, value @ ..], register) in bytes.iter_mut().zip(registers) {
            (*is_known, *value) = (
                register.is_some().into(),
                register.unwrap_or(0).to_le_bytes(),
            );
        }
        out.serialize_bytes(bytes.as_flattened())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Registers, D::Error> {
        let bytes: [u8; 9 * 17] = serde_bytes::deserialize(input)?;
        Ok(std::array::from_fn(|number| {
            let [is_known, value @ ..] = bytes.as_chunks::<9>().0[number];
            (is_known != 0).then(|| u64::from_le_bytes(value))
        }))
    }
}
