//! Saves a shard whose file has been removed while the rank writes to it.
//!
//! The process still has the file, so it goes on as a spool without a name, which is copied to where the shard was.

use std::fs::File;
use std::io::ErrorKind;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::Recorder;
use crate::copier::Copier;
use crate::log::warn;

/// Whether nothing is at `path` any more. A file that cannot be looked up may still be there.
pub(crate) fn has_vanished(path: &Path) -> bool {
    path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

pub(crate) fn warn_of(path: &Path) {
    warn(&format!("{} was removed while the job ran, and is written again", path.display()));
}

/// A path to an open file, with or without a name. `owner` is `self`, or `thread-self` for a thread's own files.
pub(crate) fn by_descriptor(owner: &str, file: &File) -> PathBuf {
    format!("/proc/{owner}/fd/{}", file.as_raw_fd()).into()
}

impl Recorder {
    /// It looks at the folder without the lock, since that may take long.
    pub(crate) fn save_vanished(&self) {
        let state = self.state();
        let direct = state.log.shards().filter(|shard| shard.file.is_some() && shard.restorer.get().is_none());
        let paths = Vec::from_iter(direct.map(|shard| shard.writer.path().to_owned()));
        drop(state);
        for path in paths.into_iter().filter(|path| has_vanished(path)) {
            let state = self.state();
            let Some(shard) = state.log.shards().find(|shard| shard.writer.path() == path) else { continue };
            let Some(file) = shard.file.as_ref().filter(|_| shard.restorer.get().is_none()) else { continue };
            let restorer = file.try_clone().and_then(|file| {
                // The copier may outlive the shard, so the file stays open for good, as the status's mapping does.
                let removed = by_descriptor("self", &ManuallyDrop::new(file));
                Copier::spawn(removed, path.clone(), None, self.settings.max_bytes)
            });
            self.statuses.push(shard.writer.status().clone(), shard.restorer.get_or_init(|| restorer.ok()).clone());
            drop(state);
            warn_of(&path);
        }
    }
}
