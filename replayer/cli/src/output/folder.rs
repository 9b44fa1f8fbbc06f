//! A folder of files that are yet to be written. None appears before all are whole.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use tempfile::TempDir;

use super::Destination;

pub struct Folder {
    path: PathBuf,
    draft: TempDir,
    /// The files of an earlier export. One that stayed would pass for a part of this one.
    stale: Vec<PathBuf>,
}

impl Folder {
    /// `is_ours` tells the names of the files that are written. Other files in the folder are left alone.
    pub fn new(path: &Path, force: bool, is_ours: fn(&str) -> bool) -> anyhow::Result<Self> {
        if path == Path::new("-") || (path.exists() && !path.is_dir()) {
            bail!("this format has a file for each rank, and {} is no folder; name one with -o", path.display());
        }
        let files = path.read_dir().into_iter().flatten().flatten();
        let stale = Vec::from_iter(files.filter(|it| it.file_name().to_str().is_some_and(is_ours)).map(|it| it.path()));
        if let Some(file) = stale.iter().min().filter(|_| !force) {
            bail!("{} exists; pass --force to replace it and the other ranks' files", file.display());
        }
        let beside = if path.is_dir() { path.to_owned() } else { path.with_file_name(".") };
        let draft = tempfile::Builder::new().prefix(".commtrace-").tempdir_in(beside);
        let draft = draft.map_err(|error| io::Error::from(error.kind()));
        Ok(Self {
            path: path.to_owned(),
            draft: draft.with_context(|| format!("cannot write {}", path.display()))?,
            stale,
        })
    }

    pub fn write(&self, name: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
        Destination::new(&self.draft.path().join(name), false)?.write(write)
    }

    pub fn finish(self) -> anyhow::Result<()> {
        let finish = || {
            fs::create_dir_all(&self.path)?;
            self.stale.iter().try_for_each(fs::remove_file)?;
            let drafts = self.draft.path().read_dir()?.collect::<io::Result<Vec<_>>>()?;
            drafts.iter().try_for_each(|file| fs::rename(file.path(), self.path.join(file.file_name())))
        };
        finish().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
