//! A command's keeper: the process that starts it, is its parent, and reports its end.

use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use pmcvm_protocol::command::{Command, StreamKind};
use pmcvm_protocol::frame::Inbox;
use pmcvm_protocol::message::{ToGuest, ToHost};

use crate::channel::Channel;
use crate::failure::{Context, Failure, Result};
use crate::host_files::Files;
use crate::relay::Link;
use crate::sys::{self, Clock, Fd};
use crate::{child, discarded, procfs, relay, writes};

pub fn keep(number: u32, messages: Fd, channel: &mut Channel, files: &Files) -> Result {
    sys::adopt_orphans();
    let mut link = Link {
        number,
        messages,
        inbox: Inbox::default(),
        channel,
    };
    let Some(command) = receive(&mut link)? else {
        return Ok(());
    };
    let since = match command.is_last {
        true => Duration::ZERO,
        false => sys::now(Clock::OfFiles),
    };
    let earlier_kills = procfs::memory_statistic(b"oom_kill");
    let output_file = match (&files.outputs, command.output) {
        (Some(outputs), StreamKind::File) => {
            let file =
                outputs.open_at(&sys::join(&[format!("{number}").as_bytes()]), sys::O_WRONLY);
            Some(file.context("open", c"the command's output")?)
        }
        _ => None,
    };
    link.send(ToHost::Started)?;
    if !link.wait_for(|message| message == ToGuest::Go)? {
        return Ok(());
    }

    let child = child::spawn(&command, output_file)?;
    let Some(status) = relay::relay(&mut link, child, command.is_last)? else {
        kill_descendants();
        return Ok(());
    };
    match command.is_last {
        true => writes::flush_all(),
        // Linux has begun to write its mapped pages, and other commands' are best left alone.
        false => writes::wait_for_mapped_pages(),
    }
    if status != 0 && procfs::memory_statistic(b"oom_kill") > earlier_kills {
        link.send(ToHost::OutOfMemory)?;
    }
    discarded::name_some(files, &command, since, &mut |path| {
        _ = link.send(ToHost::Discarded(path));
    });
    link.send(ToHost::Ended(status))
}

/// Gives `None` if the caller leaves first.
fn receive(link: &mut Link) -> Result<Option<Command>> {
    let mut description = Vec::new();
    let is_whole = link.wait_for(|message| {
        if let ToGuest::Describe(piece) = message {
            description.extend_from_slice(piece);
        }
        message == ToGuest::Describe(&[])
    })?;
    let decode = || Command::decode(&description).ok_or(Failure("garbled command".into()));
    is_whole.then(decode).transpose()
}

/// Each generation becomes our children when the one before it has died.
fn kill_descendants() {
    loop {
        procfs::for_each_child(|child| sys::signal(child, sys::SIGKILL));
        if !sys::wait_for_a_child() {
            return;
        }
        while let Ok(Some(_)) = sys::reap() {}
    }
}
