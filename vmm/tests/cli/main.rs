//! The commands that need no KVM, run as a user runs them.

mod bad_inputs;
mod baseline;
mod check;
mod config;
mod dumps;
mod events;
mod hazards;
mod limits;
mod messages;
mod migration;
mod profiler;
mod run;
mod workspace;

use std::fs;
use std::process::Command;

use system_tests::Output;
use tempfile::TempDir;

/// A working directory in which to write files and run `pmcvm`.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// The arguments are split at spaces. Runs of spaces in the report, which align it, become one.
    fn run(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pmcvm"));
        let output = command
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .env("XDG_RUNTIME_DIR", self.0.path())
            .env("PATH", self.0.path().join("bin"))
            .output()
            .unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        Output {
            name: arguments.to_owned(),
            status: output.status.code().expect("pmcvm died of a signal"),
            stdout: report
                .split(' ')
                .filter(|word| !word.is_empty())
                .collect::<Vec<_>>()
                .join(" "),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

/// The same text as Windows, PowerShell and old Macs save it.
fn resaved(text: &str) -> [Vec<u8>; 5] {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.replace('\n', "\r\n").into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into_bytes(),
    ]
}
