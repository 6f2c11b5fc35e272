//! The files that a profile is written to. Names are plain text already, and the libraries escape
//! them for XML and JSON.

mod firefox;
mod flame_graph;
mod pprof;

use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use super::record::Profile;
use super::recording::Grouping;

/// What was sampled.
pub struct Caption {
    pub title: String,
    /// What the weights count, unless that is samples.
    pub event: Option<String>,
    pub grouping: Grouping,
    pub hertz: u32,
    pub pid: u32,
}

#[derive(Clone, Copy)]
enum Format {
    Folded,
    FlameGraph,
    Firefox,
    Pprof,
}

#[derive(Clone)]
pub struct Output {
    path: PathBuf,
    format: Format,
}

impl Output {
    /// Makes sure now that the file can be written later.
    pub fn new(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy().to_ascii_lowercase();
        let format = match () {
            () if name.ends_with(".folded") => Format::Folded,
            () if name.ends_with(".svg") => Format::FlameGraph,
            () if name.ends_with(".json.gz") => Format::Firefox,
            () if name.ends_with(".pb.gz") => Format::Pprof,
            () => bail!(
                "-o {} has no known extension; use .folded for folded stacks, .svg for a flame \
                 graph, .json.gz for the Firefox Profiler, or .pb.gz for pprof",
                path.display()
            ),
        };
        let output = Self {
            path: path.into(),
            format,
        };
        output.draft().with_context(|| output.failure())?;
        Ok(output)
    }

    /// An older file is replaced only by a whole new one.
    pub fn write(&self, profile: &Profile, caption: &Caption) -> Result<()> {
        let write = || {
            let mut draft = self.draft()?;
            let mut file = BufWriter::new(draft.as_file_mut());
            match self.format {
                Format::Folded => {
                    let names =
                        Vec::from_iter(profile.recording.frames().map(|it| it.name.clone()));
                    (profile.recording.folded(caption.grouping, &names))
                        .try_for_each(|line| writeln!(file, "{line}"))?;
                }
                Format::FlameGraph => flame_graph::write(&profile.recording, caption, &mut file)?,
                Format::Firefox => gzipped(&mut file, |out| {
                    Ok(serde_json::to_writer(
                        out,
                        &firefox::convert(profile, caption),
                    )?)
                })?,
                Format::Pprof => gzipped(&mut file, |out| {
                    Ok(out.write_all(&pprof::encode(profile, caption))?)
                })?,
            }
            file.flush()?;
            drop(file);
            draft.persist(&self.path)?;
            anyhow::Ok(())
        };
        write().with_context(|| self.failure())
    }

    fn draft(&self) -> Result<NamedTempFile> {
        ensure!(!self.path.is_dir(), "it is a folder");
        let path = std::path::absolute(&self.path)?;
        let folder = path.parent().context("it has no folder")?;
        ensure!(folder.is_dir(), "its folder does not exist");
        let usual = std::fs::Permissions::from_mode(0o666);
        Ok(tempfile::Builder::new()
            .permissions(usual)
            .tempfile_in(folder)?)
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

fn gzipped<W: Write>(
    file: W,
    write: impl FnOnce(&mut BufWriter<GzEncoder<W>>) -> Result<()>,
) -> Result<()> {
    let mut packed = BufWriter::new(GzEncoder::new(file, flate2::Compression::fast()));
    write(&mut packed)?;
    packed
        .into_inner()
        .map_err(|error| error.into_error())?
        .finish()?;
    Ok(())
}

#[cfg(test)]
#[path = "formats_test.rs"]
mod tests;
