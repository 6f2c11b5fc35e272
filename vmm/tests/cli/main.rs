//! The commands that need no KVM, run as a user runs them.

mod baseline;
mod check;
mod config;
mod dumps;

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A working directory in which to write files and run `pmcvm`.
struct Desk(TempDir);

#[derive(Debug)]
struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// The arguments are split at spaces.
    fn run(&self, arguments: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pmcvm"));
        let output = command
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap();
        Outcome {
            status: output.status.code().expect("pmcvm died of a signal"),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    #[track_caller]
    fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    /// Each part is on standard error.
    #[track_caller]
    fn says(self, parts: &[&str]) -> Self {
        assert!(
            parts.iter().all(|part| self.stderr.contains(part)),
            "expected {parts:?} in {self:#?}"
        );
        self
    }

    /// Each part is on standard output, where any run of spaces counts as one.
    #[track_caller]
    fn prints(self, parts: &[&str]) -> Self {
        let text = self.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            parts.iter().all(|part| text.contains(part)),
            "expected {parts:?} in {self:#?}"
        );
        self
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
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
