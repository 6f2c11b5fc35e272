//! The folders in which untrusted input may name files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// The folders of `--allow`, with all that lies below them.
#[derive(Clone, Default)]
pub struct Allowed(Vec<PathBuf>);

impl Allowed {
    pub fn new(folders: &[PathBuf]) -> Result<Self> {
        let resolve = |folder: &PathBuf| {
            (folder.canonicalize()).with_context(|| format!("--allow {}", folder.display()))
        };
        folders.iter().map(resolve).collect::<Result<_>>().map(Self)
    }

    pub(super) fn with_folder_of(&self, image: &Path) -> Self {
        let mut folders = self.0.clone();
        folders.extend(real_folder(image));
        Self(folders)
    }

    /// Where `path` really leads. The refusal does not tell whether a file elsewhere exists.
    pub fn admit(&self, path: &Path) -> Result<PathBuf> {
        let is_inside = |real: &PathBuf| self.0.iter().any(|folder| real.starts_with(folder));
        if let Some(real) = path.canonicalize().ok().filter(is_inside) {
            return Ok(real);
        }
        let name = path.display();
        if real_folder(path).is_some_and(|folder| is_inside(&folder)) {
            if let Err(cause) = path.symlink_metadata() {
                bail!("cannot find {name}: {cause}");
            }
            if let Ok(target) = path.read_link() {
                return Err(not_allowed(&path.with_file_name("").join(target)))
                    .with_context(|| format!("{name} is a link"));
            }
        }
        Err(not_allowed(path))
    }
}

fn not_allowed(path: &Path) -> anyhow::Error {
    anyhow::anyhow!(
        "{} is not a file under an --allow folder; if the VM should have it, add `--allow {}`",
        path.display(),
        path.parent().unwrap_or(path).display()
    )
}

fn real_folder(file: &Path) -> Option<PathBuf> {
    let file = std::path::absolute(file).ok()?;
    file.parent()?.canonicalize().ok()
}
