//! Commands on the host's files: `run -- COMMAND`, and `exec` in a VM from `start`.
//!
//! The guest gets a channel, the host's root directory and parts of its `/run` read-only, and one more
//! share for each `--rw`. A command's messages take this way, and `guest-images/init` is its far half:
//!
//! ```text
//! Session  ←socket→  Hub  ←channel→  the init  ←pipe→  a keeper  ←streams→  the command
//! ```

mod caller;
mod conclusion;
mod directories;
mod exec;
mod hub;
mod outbox;
mod output_files;
mod run_view;
mod session;
mod storage;
mod stream_kinds;
mod streams;
mod supervisor;
mod user;

use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use pmcvm_protocol::command::StreamKind;
use pmcvm_protocol::job::{self, HostFiles, OUTPUT_TAG, ROOT_TAG, RUN_TAG};

use caller::c_string;
pub use exec::exec;
pub use hub::Hub;
use output_files::OutputFiles;
use session::Session;
use storage::Storage;
pub use supervisor::Supervisor;
use user::User;

use crate::base::rlimits;
use crate::block::Disk;
use crate::devices::virtio::{Channel, Device, FileSystem, STANDARD};
use crate::machine::MOST_VIRTIO_DEVICES;
use crate::monitor::Workspace;
use crate::network::{self, Resolvers};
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

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Running a command")]
#[group(id = "on_host_files")]
pub struct Args {
    /// Let the command's writes in this directory reach the host; may be repeated
    #[arg(long = "rw", value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub writable: Vec<PathBuf>,
    /// Who runs the command in the guest; root gains nothing on the host [default: you]
    #[arg(long, value_name = "NAME", value_hint = clap::ValueHint::Username)]
    pub user: Option<String>,
    /// The guest's root directory, such as an unpacked container image [default: /]
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub root: Option<PathBuf>,
    /// Show the guest kernel's messages on standard error
    #[arg(long)]
    pub boot_log: bool,
    /// What to run on the host's files [default: a shell, if there is nothing else to boot]
    #[arg(last = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// The VM has no command of its own, and waits for `exec`.
    #[arg(skip)]
    pub only_serves: bool,
}

impl Args {
    /// Whether the guest is to run on the host's files, even if there is something else to boot.
    pub fn demands_host_files(&self) -> bool {
        self.only_serves || !self.command.is_empty()
    }

    /// For a guest that boots its own system.
    pub fn ensure_unused(&self) -> Result<()> {
        for (flag, is_given) in [
            ("--rw", !self.writable.is_empty()),
            ("--user", self.user.is_some()),
            ("--root", self.root.is_some()),
        ] {
            ensure!(
                !is_given,
                "{flag} is for a command on the host's files, and this guest boots its own. \
                 Add `-- COMMAND`, or leave {flag} out."
            );
        }
        Ok(())
    }
}

/// What the guest has besides the host's files.
pub struct Equipment<'a> {
    pub disks: &'a [Arc<Disk>],
    /// If it has a network.
    pub resolvers: Option<&'a Resolvers>,
    /// The folder that it should have under `/lib/modules`.
    pub modules: Option<PathBuf>,
}

/// All that a machine needs to run commands.
pub struct Prepared {
    pub job: HostFiles,
    /// The init expects these before any other virtio device.
    pub devices: Vec<Box<dyn Device>>,
    pub supervisor: Supervisor,
}

pub fn prepare(args: &Args, equipment: Equipment) -> Result<Prepared> {
    let writable = directories::writable_directories(&args.writable)?;
    let root = args
        .root
        .as_deref()
        .map(directories::root_directory)
        .transpose()?
        .flatten();
    let mut workspace = Workspace {
        root: root.map(Into::into),
        writable: writable.iter().map(Into::into).collect(),
        user: args.user.clone(),
        ..Workspace::default()
    };
    let own = (!args.only_serves)
        .then(|| own_session(args, &workspace))
        .transpose()?;
    workspace.has_outputs = own
        .as_ref()
        .is_none_or(|it| it.command.output == StreamKind::File);
    let mut job = describe_guest(&workspace, &equipment)?;

    let others = equipment.disks.len() + STANDARD.len() + job.network.iter().len();
    let room = MOST_VIRTIO_DEVICES.saturating_sub(1 + usize::from(job.has_outputs) + others);
    let shares = open_shares(
        args,
        &workspace,
        equipment.modules.as_deref(),
        room,
        &mut job,
    )?;
    let (channel, host_end) = Channel::new()?;
    let mut devices: Vec<Box<dyn Device>> = vec![Box::new(channel)];
    let outputs = job.has_outputs.then(Arc::<OutputFiles>::default);
    if let Some(outputs) = outputs.clone() {
        devices.push(Box::new(FileSystem::new(OUTPUT_TAG.to_bytes(), outputs)));
    }
    for (tag, share) in &shares {
        devices.push(Box::new(FileSystem::new(tag.to_bytes(), Arc::clone(share))));
    }
    let storage = Storage {
        shares,
        disks: equipment.disks.to_vec().into(),
    };
    let supervisor = Supervisor {
        hub: Hub::new(host_end, workspace, storage, outputs).into(),
        own,
        shows_boot_log: args.boot_log,
        barrier: None,
        on_ready: Box::new(|| ()),
    };
    Ok(Prepared {
        job,
        devices,
        supervisor,
    })
}

fn own_session(args: &Args, workspace: &Workspace) -> Result<Session> {
    let (kinds, streams) = stream_kinds::inherit()?;
    let mut command = caller::describe(&args.command, None, workspace, kinds)?;
    command.is_last = true;
    Ok(Session { command, streams })
}

fn describe_guest(workspace: &Workspace, equipment: &Equipment) -> Result<HostFiles> {
    let user = User::find(workspace.user.as_deref(), workspace.root.as_deref())?;
    let disks = ('a'..='z').take(equipment.disks.len());
    let modules = equipment
        .modules
        .as_ref()
        .filter(|_| workspace.root.is_none());
    Ok(HostFiles {
        user: user.id,
        group: user.group,
        host_name: c_string(nix::unistd::gethostname()?)?,
        has_outputs: workspace.has_outputs,
        modules: modules.map(c_string).transpose()?,
        disks: (disks.map(|letter| c_string(format!("/dev/vd{letter}")))).collect::<Result<_>>()?,
        network: equipment.resolvers.map(|resolvers| job::Network {
            address: network::GUEST.into(),
            netmask: network::NETMASK.into(),
            gateway: network::GATEWAY.into(),
            resolvers: resolvers.for_guest.clone().into(),
        }),
        ..HostFiles::default()
    })
}

/// Adds them to `job` too. `/run` is left out if the VM has no `room` for its device.
fn open_shares(
    args: &Args,
    workspace: &Workspace,
    modules: Option<&Path>,
    room: usize,
    job: &mut HostFiles,
) -> Result<Vec<(CString, Arc<Share>)>> {
    let writable = Vec::from_iter(workspace.writable.iter().map(PathBuf::from));
    // Half of the descriptors are left for open files and the rest of the VMM.
    let most_files = rlimits::allow_most_open_files()?;
    let descriptors = usize::try_from(most_files.min(1 << 18))? / 2 / (2 + writable.len());
    let root = Path::new(workspace.root.as_deref().unwrap_or("/".as_ref()));
    let mut shares = vec![(
        ROOT_TAG.to_owned(),
        Share::new(root, Access::ReadOnly, descriptors)?.into(),
    )];
    for (number, path) in writable.iter().enumerate() {
        let tag = CString::new(format!("rw{number}"))?;
        shares.push((
            tag.clone(),
            Share::new(path, Access::ReadWrite, descriptors)?.into(),
        ));
        let place = directories::in_guest(workspace, path).filter(|it| it.parent().is_some());
        let place = place.with_context(|| {
            format!(
                "--rw {}: the root cannot be made writable. Name the directories in it that the \
                 command writes to.",
                path.display()
            )
        })?;
        job.writable.push(job::Share {
            tag,
            path: c_string(place)?,
        });
    }
    if workspace.root.is_some() || !Path::new(RUN).is_dir() {
        return Ok(shares);
    }
    job.has_run = shares.len() < room;
    if job.has_run {
        let here = std::env::current_dir()
            .ok()
            .filter(|it| it != Path::new(RUN));
        let needed = Vec::from_iter(here.as_deref().into_iter().chain(modules));
        let view = run_view::choose(&args.command, &needed, &writable);
        shares.push((RUN_TAG.into(), Share::of_run(view, descriptors)?.into()));
    } else {
        log::warn!("the VM has no device to spare for the host's /run; give fewer --rw or disks");
    }
    Ok(shares)
}
