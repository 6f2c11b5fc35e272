//! The first process of a guest that has no initrd of its own. It loads the kernel's virtio modules,
//! then runs commands on the host's files or starts the system on a disk.
//!
//! It uses no C library: a static one may not be installed, and would be unpacked on every boot.

#![no_std]
#![no_main]

extern crate alloc;

mod channel;
mod child;
mod discarded;
mod disk;
mod dispatcher;
mod failure;
#[path = "../../freestanding.rs"]
mod freestanding;
mod host_files;
mod keeper;
mod network;
mod procfs;
mod refresh;
mod relay;
mod runtime;
mod sys;
mod writes;

use pmcvm_protocol::job::{JOB_PATH, Job, Task};

use failure::{Context, Result};
use sys::{Errno, Fd};

fn main(start: runtime::StartUp) -> ! {
    let job = sys::read_file(JOB_PATH).ok();
    let job = job.as_deref().and_then(Job::decode).expect("a job");
    let Err(failure) = prepare(&job).and_then(|()| match &job.task {
        Task::Serve(files) => {
            let files = host_files::enter(files, &job.release)?;
            dispatcher::serve(channel::Channel::open()?, files)
        }
        Task::Boot(root) => disk::boot(&job, root, start),
    });
    failure.print();
    if matches!(job.task, Task::Serve(_)) {
        // The host knows that this is no proper end, so spare the user a kernel panic's trace.
        sys::restart();
    }
    sys::exit(1)
}

fn prepare(job: &Job) -> Result {
    sys::mount(c"dev", c"/dev", c"devtmpfs", sys::MS_NOSUID, c"").context("mount", c"/dev")?;
    for path in &job.modules {
        let module = Fd::open(path, sys::O_RDONLY).context("open", path)?;
        match module.load_module() {
            Ok(()) | Err(Errno::EXISTS) => {}
            error => error.context("load the module", path)?,
        }
        sys::unlink(path).context("remove", path)?;
    }
    Ok(())
}
