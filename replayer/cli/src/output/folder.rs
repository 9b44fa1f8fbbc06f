//! A folder of files that are yet to be written. None appears before all are whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use commtrace_engine::Scratch;

use super::buffered;
use super::draft::{HIDDEN, copy_permissions};

pub struct Folder {
    path: PathBuf,
    draft: Scratch,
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
        if let Some(folder) = stale.iter().filter(|it| it.is_dir()).min() {
            bail!("{} is a folder with the name of a rank's file; move it, or pass another -o", folder.display());
        }
        if let Some(file) = stale.iter().min().filter(|_| !force) {
            bail!("{} exists; pass --force to replace it and the other ranks' files", file.display());
        }
        let beside = if path.is_dir() { path.to_owned() } else { path.with_file_name(".") };
        let draft = Scratch::new(&beside, HIDDEN).map_err(unnamed);
        let draft = draft.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), draft, stale })
    }

    pub fn write(&self, name: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
        // A rank that the earlier export lacked is as private as the others.
        let earlier = Some(self.path.join(name)).filter(|path| path.exists());
        let model = earlier.or_else(|| self.stale.first().cloned()).unwrap_or_default();
        let written = File::create_new(self.draft.path().join(name)).and_then(|file| {
            buffered(&mut &file, write)?;
            copy_permissions(&model, &file)?;
            file.sync_all()
        });
        written.with_context(|| format!("cannot write {}", self.path.join(name).display()))
    }

    /// If it fails, the earlier export is as it was.
    pub fn finish(self) -> anyhow::Result<()> {
        self.replace().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn replace(&self) -> anyhow::Result<()> {
        fs::create_dir_all(&self.path)?;
        // No scratch folder, since for a moment it holds the only whole export.
        let aside = tempfile::Builder::new().prefix(HIDDEN).tempdir_in(&self.path).map_err(unnamed)?;
        let drafts = self.draft.path().read_dir()?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
        let into = |folder: &Path, file: &PathBuf| (file.clone(), folder.join(file.file_name().unwrap_or_default()));
        let leaving = self.stale.iter().map(|file| into(aside.path(), file));
        let moves = Vec::from_iter(leaving.chain(drafts.iter().map(|file| into(&self.path, file))));
        for (done, (from, to)) in moves.iter().enumerate() {
            let Err(error) = fs::rename(from, to) else { continue };
            if moves[..done].iter().rev().try_for_each(|(from, to)| fs::rename(to, from)).is_err() {
                bail!("{error}; files of the earlier export are in {}", aside.keep().display());
            }
            return Err(error.into());
        }
        Ok(())
    }
}

/// The error without the name of a folder that the user never chose.
fn unnamed(error: io::Error) -> io::Error {
    error.kind().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_export_that_fails_at_its_end_leaves_the_earlier_one() {
        let place = tempfile::tempdir().unwrap();
        for name in ["0", "2"] {
            fs::write(place.path().join(name), "earlier").unwrap();
        }
        let folder = Folder::new(place.path(), true, |_| true).unwrap();
        for name in ["0", "1", "3"] {
            folder.write(name, |out| out.write_all(b"new")).unwrap();
        }
        // No file can be renamed onto a folder.
        fs::create_dir(place.path().join("1")).unwrap();
        assert!(folder.finish().is_err());

        let mut left = Vec::from_iter(place.path().read_dir().unwrap().flatten().map(|it| it.file_name()));
        left.sort();
        assert_eq!(left, ["0", "1", "2"]);
        assert_eq!(["0", "2"].map(|name| fs::read_to_string(place.path().join(name)).unwrap()), ["earlier"; 2]);
    }
}
