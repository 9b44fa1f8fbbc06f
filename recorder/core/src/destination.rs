//! Decides whether shards are written in their folder or through a spool, without ever hanging on a file system.

use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use commtrace_schemas::shard::spool::{Spooling, Spools, is_local};
use commtrace_schemas::shard::{Bound, ShardWriter};
use commtrace_schemas::{Rank, Run};

use crate::Settings;
use crate::copier::Copier;
use crate::log::warn;

/// A file system that takes longer to answer is slow, whatever its kind.
const PATIENCE: Duration = Duration::from_secs(1);

/// Creates this process's shard in a world. If it is a spool, its copier has been started.
pub(crate) fn create(settings: &Settings, run: &Run, rank: Rank) -> io::Result<(ShardWriter, Option<Arc<Copier>>)> {
    let Settings { folder, spooling, max_bytes, .. } = settings;
    let name = commtrace_schemas::shard::file_name(run, rank);
    if is_written_directly(folder, spooling)? {
        return Ok((ShardWriter::create_at(folder.join(name), run, rank, Bound::of(*max_bytes))?, None));
    }
    for spools in spooling.places(folder) {
        let place = spools.clone();
        let prepared = soon(move || place.prepare()).unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        let create = |()| ShardWriter::create_at(spools.path(&name), run, rank, Spools::bound(*max_bytes));
        match prepared.and_then(create) {
            Ok(writer) => return Ok((writer, Some(Copier::start(spools, &name, *max_bytes)?))),
            Err(error) if spools.was_named => warn(&format!("cannot spool in {}: {error}", spools.home.display())),
            Err(_) => {}
        }
    }
    Err(io::Error::other("it needs a spool, and no local folder has room; set COMMTRACE_SPOOL to one, or to off"))
}

/// If so, the folder has been made.
fn is_written_directly(folder: &Path, spooling: &Spooling) -> io::Result<bool> {
    let folder = folder.to_owned();
    let make = |folder| std::fs::create_dir_all(folder).map(|()| true);
    match spooling {
        Spooling::Off => make(folder),
        Spooling::Auto => soon(move || if is_local(&folder) { make(folder) } else { Ok(false) }).unwrap_or(Ok(false)),
        Spooling::On | Spooling::In(_) => Ok(false),
    }
}

/// Runs `body` on another thread, which is left behind if it takes too long.
pub(crate) fn soon<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    let spawned = std::thread::Builder::new().spawn(move || {
        crate::signals::leave_to_other_threads();
        sender.send(body())
    });
    spawned.ok().and_then(|_| receiver.recv_timeout(PATIENCE).ok())
}
