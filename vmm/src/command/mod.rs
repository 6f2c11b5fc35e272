//! `pmcvm run -- COMMAND`: a guest that runs one command on the host's files.
//!
//! The guest gets a channel for the command's streams, the host's root directory and parts of its
//! `/run` read-only, and one more share for each `--rw`. `guest-images/init` is the other half.

mod conclusion;
mod job;
mod output_file;
mod run_view;
mod session;
mod stream_kinds;
mod streams;

use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use pmcvm_protocol::job::{self as wire, OUTPUT_TAG, ROOT_TAG, RUN_TAG, StreamKind};

use conclusion::Storage;
use output_file::OutputFile;
pub use session::Session;

use crate::base::rlimits;
use crate::block::Disk;
use crate::devices::console::Tail;
use crate::devices::virtio::{Channel, Device, FileSystem, STANDARD};
use crate::machine::MOST_VIRTIO_DEVICES;
use crate::share::{Access, RUN, Share};

/// These come before the user's own, which win. Mitigations and all else that shapes a measurement
/// stay as the distribution has them.
pub const KERNEL_ARGS: [&str; 3] = [
    // The watchdog would hold a counter.
    "nmi_watchdog=0",
    // The self-tests of the kernel's ciphers, and of an entropy source that only FIPS mode uses.
    "cryptomgr.notests",
    "initcall_blacklist=jent_mod_init",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Running a command")]
#[group(id = "on_host_files")]
pub struct Args {
    /// Let the command's writes in this directory reach the host; may be repeated
    #[arg(long = "rw", value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub writable: Vec<PathBuf>,
    /// Show the guest kernel's messages on standard error
    #[arg(long)]
    pub boot_log: bool,
    /// What to run on the host's files [default: a shell, if there is nothing else to boot]
    #[arg(last = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

/// All that a machine needs to run the command.
pub struct Prepared {
    pub job: wire::Command,
    /// The init expects these before any other virtio device.
    pub devices: Vec<Box<dyn Device>>,
    pub session: Session,
}

/// `modules` is the folder that the guest should have under `/lib/modules`.
pub fn prepare(args: &Args, disks: &[Arc<Disk>], modules: Option<PathBuf>) -> Result<Prepared> {
    let writable = job::writable_directories(&args.writable)?;
    let working_directory = job::working_directory(&writable)?;
    job::warn_of_shared_memory(&args.command, &writable);
    // Half of the descriptors are left for open files and the rest of the VMM.
    let most_files = rlimits::allow_most_open_files()?;
    let descriptors = usize::try_from(most_files.min(1 << 18))? / 2 / (2 + writable.len());
    let root = Share::new(Path::new("/"), Access::ReadOnly, descriptors)?;
    let mut job = job::describe(&args.command, &working_directory, root.umask())?;
    job.modules = modules.as_ref().map(job::c_string).transpose()?;

    let (channel, host_end) = Channel::new()?;
    let mut devices: Vec<Box<dyn Device>> = vec![Box::new(channel)];
    let streams = stream_kinds::inherit(&mut job)?;
    if job.output == StreamKind::File {
        let file = OutputFile(streams.output.try_clone()?);
        devices.push(Box::new(FileSystem::new(
            OUTPUT_TAG.to_bytes(),
            file.into(),
        )));
    }
    let mut shares = vec![(ROOT_TAG.to_owned(), Arc::new(root))];
    for (number, path) in writable.iter().enumerate() {
        let tag = CString::new(format!("rw{number}"))?;
        shares.push((
            tag.clone(),
            Share::new(path, Access::ReadWrite, descriptors)?.into(),
        ));
        let path = job::c_string(path)?;
        job.writable.push(wire::Share { tag, path });
    }
    let others = devices.len() + shares.len() + disks.len() + STANDARD.len();
    job.has_run = others < MOST_VIRTIO_DEVICES && Path::new(RUN).is_dir();
    if job.has_run {
        let needed = Vec::from_iter([&*working_directory].into_iter().chain(modules.as_deref()));
        let view = run_view::choose(&args.command, &needed, &writable);
        shares.push((RUN_TAG.into(), Share::of_run(view, descriptors)?.into()));
    } else if Path::new(RUN).is_dir() {
        log::warn!("the VM has no device to spare for the host's /run; give fewer --rw or disks");
    }
    for (tag, share) in &shares {
        devices.push(Box::new(FileSystem::new(tag.to_bytes(), Arc::clone(share))));
    }
    for letter in ('a'..='z').take(disks.len()) {
        job.disks.push(CString::new(format!("/dev/vd{letter}"))?);
    }
    let session = Session {
        channel: host_end,
        streams,
        takes_keyboard: job
            .terminal
            .as_ref()
            .is_some_and(|terminal| terminal.interactive),
        shows_boot_log: args.boot_log,
        storage: Arc::new(Storage {
            command_line: args.command.join(" ".as_ref()).to_string_lossy().into(),
            working_directory,
            shares: shares.into_iter().map(|(_, share)| share).collect(),
            disks: disks.to_vec(),
        }),
        boot_log: Tail::default(),
        barrier: None,
    };
    Ok(Prepared {
        job,
        devices,
        session,
    })
}
