//! What the host lets us learn of the hypervisor's work: why the guest exited, and where its kernel is.

pub mod exits;

use std::fs::{self, File};
use std::io::Read;

use super::linux::symbol_file::SymbolFile;
use super::protocol::Tracepoint;

const KALLSYMS: &str = "/proc/kallsyms";
const TRACEFS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

pub fn exit_tracepoint() -> Option<Tracepoint> {
    let read = |top| fs::read_to_string(format!("{top}/events/kvm/kvm_exit/format")).ok();
    tracepoint_in(&TRACEFS.into_iter().find_map(read)?)
}

fn tracepoint_in(format: &str) -> Option<Tracepoint> {
    let after = |start: &str, end| Some(format.split_once(start)?.1.split(end).next()?.trim());
    let offset = |field| after(&format!(" {field};\toffset:"), ';')?.parse().ok();
    Some(Tracepoint {
        id: after("\nID:", '\n')?.parse().ok()?,
        reason: offset("exit_reason")?,
        isa: offset("isa")?,
    })
}

/// The kernel shows every address as zero to those who may not know them.
pub fn shows_symbols() -> bool {
    let mut start = [0; 1024];
    let read = File::open(KALLSYMS).and_then(|mut file| file.read_exact(&mut start));
    let is_shown = |line: &[u8]| line.iter().take(16).any(|&digit| digit != b'0');
    read.is_ok() && start.split(|&byte| byte == b'\n').any(is_shown)
}

pub fn symbols() -> Option<SymbolFile> {
    SymbolFile::read(KALLSYMS.as_ref()).ok()
}

#[test]
fn a_tracepoints_fields_are_found_by_name() {
    let format = "name: kvm_exit\nID: 1234\nformat:\n\
                  \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n\
                  \tfield:unsigned int exit_reason;\toffset:8;\tsize:4;\tsigned:0;\n\
                  \tfield:u32 isa;\toffset:24;\tsize:4;\tsigned:0;\n";
    let found = tracepoint_in(format).unwrap();
    assert_eq!((found.id, found.reason, found.isa), (1234, 8, 24));
    assert_eq!(tracepoint_in(&format.replace("isa", "other")), None);
}
