//! How `stat`, `profile` and `tax` spell their figures, and where they write them.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};

/// Aligns the first `text_columns` to the left, and the figures after them to the right.
pub fn figures(text_columns: usize, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    for (number, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if number == 0 { 0 } else { 2 }, 0));
        if number >= text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn cells<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(String::from).into()
}

pub fn or_dash<T>(value: Option<T>, spell: impl Fn(T) -> String) -> String {
    value.map_or_else(|| "-".into(), spell)
}

pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn mib_change(bytes: i64) -> String {
    format!(
        "{}{}",
        if bytes < 0 { '-' } else { '+' },
        mib(bytes.unsigned_abs())
    )
}

/// Where a report goes: standard output, or a file that keeps it apart from a command's output.
#[derive(clap::Args)]
#[group(skip)]
pub struct Destination {
    /// Write the report to this file, apart from the command's output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Destination {
    /// A file keeps what it holds until the first [`Report::write`].
    pub fn open(&self) -> Result<Report> {
        let Some(path) = &self.output else {
            let file = io::stdout().as_fd().try_clone_to_owned()?.into();
            return Ok(Report {
                file,
                is_stale: false,
            });
        };
        let file = File::options().append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Report {
            is_stale: file.metadata()?.is_file(),
            file,
        })
    }
}

pub struct Report {
    pub file: File,
    is_stale: bool,
}

impl Report {
    /// Returns false if the reader has left, like `head`, which is no failure.
    pub fn write(&mut self, text: &str) -> Result<bool> {
        if std::mem::take(&mut self.is_stale) {
            self.file.set_len(0)?;
        }
        match self.file.write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
            result => result.map(|()| true).context("cannot write the report"),
        }
    }
}
