//! What the init reads in `/proc`.

use core::ffi::CStr;

use crate::sys::{self, Fd};

/// It is 0 if the kernel does not have it.
pub fn memory_statistic(name: &[u8]) -> usize {
    let statistics = sys::read_file(c"/proc/vmstat").unwrap_or_default();
    let mut lines = statistics.split(|&byte| byte == b'\n');
    let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(b" "));
    value.and_then(number).unwrap_or(0)
}

pub fn for_each_child(mut visit: impl FnMut(usize)) {
    let (Ok(processes), own_id) = (Fd::open(c"/proc", sys::O_DIRECTORY), sys::own_id()) else {
        return;
    };
    processes.list(|name, _| {
        if let Some(process) = number(name.to_bytes())
            && parent_of(&processes, name) == Some(own_id)
        {
            visit(process);
        }
    });
}

fn parent_of(processes: &Fd, name: &CStr) -> Option<usize> {
    let file = (processes.open_directory(name).ok()?).open_at(c"stat", sys::O_RDONLY);
    let mut line = [0; 256];
    let length = file.ok()?.read(&mut line).ok()?;
    // The state and the parent follow the program's name, which is in brackets and may hold any.
    let fields = line[..length].rsplit(|&byte| byte == b')').next()?;
    number(fields.split(|&byte| byte == b' ').nth(2)?)
}

fn number(digits: &[u8]) -> Option<usize> {
    str::from_utf8(digits).ok()?.parse().ok()
}
