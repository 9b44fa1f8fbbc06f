//! The worlds of a folder, as they come and go.

use std::collections::BTreeSet;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::bail;
use commtrace_report::watch::{State, Status};
use commtrace_schemas::folder::{World, shard_paths, worlds_for_tails};
use commtrace_schemas::shard::{Shard, StatusView};
use commtrace_schemas::{Error, MAX_RANKS};

use super::pulse::{Pulse, STILL, is_latecomers};
use super::world::{Followed, Told};
use crate::output::{tell, warn};

const LISTING: Duration = Duration::from_millis(500);
/// So many worlds that were given up are still looked at, in case their heartbeats come back.
const MOST_LOST: usize = 8;

pub(super) struct Folder {
    path: PathBuf,
    hang_timeout: Option<Duration>,
    began: Instant,
    listed: Option<Instant>,
    /// The shards that have been opened, and of those the ones whose worlds have ended.
    seen: BTreeSet<PathBuf>,
    retired: BTreeSet<PathBuf>,
    worlds: Vec<Followed>,
    lost: Vec<Pulse>,
    /// The world that ended last, until another starts.
    last: Option<Status>,
    has_seen_life: bool,
    warning: Option<String>,
}

impl Folder {
    pub fn new(path: &Path, hang_timeout: Option<Duration>) -> anyhow::Result<Self> {
        match path.metadata() {
            Ok(found) if !found.is_dir() => {
                bail!("needed a folder of shards, and {} is a file; `commtrace check` reads those", path.display())
            }
            Err(error) if error.kind() == NotFound => {
                tell(format_args!("note: {} does not exist yet; waiting for it", path.display()));
            }
            _ if shard_paths(path)?.is_empty() => {
                tell(format_args!("note: {} has no shards yet; waiting for a job", path.display()));
            }
            _ => {}
        }
        let (listed, seen, retired, worlds, lost, last, has_seen_life, warning) = Default::default();
        let (path, began) = (path.to_owned(), Instant::now());
        Ok(Self { path, hang_timeout, began, listed, seen, retired, worlds, lost, last, has_seen_life, warning })
    }

    pub fn has_seen_life(&self) -> bool {
        self.has_seen_life
    }

    pub fn statuses(&self) -> Vec<Status> {
        self.worlds.iter().filter(|it| it.is_announced()).map(Followed::status).chain(self.last.clone()).collect()
    }

    /// The cheap part of a round. Only shards of a newer format are an error: a folder may fail for a while.
    pub fn poll(&mut self) -> anyhow::Result<()> {
        if self.listed.is_none_or(|listed| listed.elapsed() >= LISTING) {
            self.revive();
            match self.list() {
                Err(error @ Error::NewerFormat { .. }) if self.listed.is_none() => return Err(error.into()),
                Err(Error::Read { cause, .. }) if cause.kind() == NotFound => {}
                Err(error) => self.warn_once(format!("{:#}", anyhow::Error::from(error))),
                Ok(()) => {}
            }
            self.listed = Some(Instant::now());
        }
        for world in &mut self.worlds {
            if world.is_old() && !world.is_announced() { world.pulse.poll() } else { world.poll() }
        }
        Ok(())
    }

    pub fn judge(&mut self, told: &mut Vec<Told>) {
        self.has_seen_life |= self.worlds.iter().any(|world| !world.is_old());
        // A host's clock may be off, so a world is only over if its heartbeats stand. Of such, the last one is told of.
        let is_settled = self.began.elapsed() >= STILL;
        let (count, wanted) = (self.worlds.len(), self.worlds.len().checked_sub(1).filter(|_| !self.has_seen_life));
        for (index, mut world) in std::mem::take(&mut self.worlds).into_iter().enumerate() {
            if !world.is_old() || world.is_announced() || (is_settled && Some(index) == wanted) {
                self.last.take_if(|_| !world.is_announced());
                world.judge(count as u32, told);
            } else if is_settled {
                self.retired.extend(world.pulse.paths().cloned());
                continue;
            }
            let Some(ending) = world.ending() else {
                self.worlds.push(world);
                continue;
            };
            self.retired.extend(world.pulse.paths().cloned());
            self.last = Some(world.status());
            if ending == State::Lost && !world.is_replaced {
                self.lost.drain(..self.lost.len().saturating_sub(MOST_LOST - 1));
                self.lost.push(world.pulse);
            }
        }
        self.last.take_if(|last| self.worlds.iter().any(|world| world.run.world == last.world));
    }

    /// Has the shards of lost worlds that are written again be found anew.
    fn revive(&mut self) {
        for pulse in self.lost.extract_if(.., |pulse| pulse.has_woken()) {
            pulse.paths().for_each(|path| _ = (self.seen.remove(path), self.retired.remove(path)));
        }
    }

    fn list(&mut self) -> Result<(), Error> {
        let mut paths = shard_paths(&self.path)?;
        for known in [&mut self.seen, &mut self.retired].into_iter().filter(|known| known.len() > 2 * paths.len()) {
            known.retain(|path| paths.binary_search(path).is_ok());
        }
        // A shard has no header at first. Nor has a file that is none.
        let is_new = |path: &&PathBuf| !self.seen.contains(*path) && StatusView::read(path).is_some();
        let new = Vec::from_iter(paths.iter().filter(is_new).cloned());
        if new.is_empty() {
            return Ok(());
        }
        self.seen.extend(new);
        paths.retain(|path| self.seen.contains(path) && !self.retired.contains(path));
        let worlds = worlds_for_tails(&paths)?;
        let used = BTreeSet::from_iter(worlds.iter().flat_map(World::shards).map(|shard| &shard.path));
        let mut before = std::mem::take(&mut self.worlds);
        for world in &worlds {
            if world.run.world_size > MAX_RANKS {
                self.warn_once(format!("a world was left out, since it has over {MAX_RANKS} ranks: {world}"));
                continue;
            }
            let own = BTreeSet::from_iter(world.shards().map(|shard| &shard.path));
            let known = before.iter().position(|it| it.pulse.paths().any(|path| own.contains(path)));
            let mut followed = known.map(|index| before.remove(index));
            // Ranks without a store name their world after their launch, so a restart may have the same id.
            let is_ousted =
                |path: &PathBuf| !used.contains(path) && paths.binary_search(path).is_ok() && !is_latecomers(path);
            if let Some(old) = followed.take_if(|it| it.pulse.paths().any(is_ousted)) {
                own.iter()
                    .filter(|it| old.pulse.paths().all(|path| path != **it))
                    .for_each(|it| _ = self.seen.remove(*it));
                self.worlds.push(Followed::replaced(old));
                continue;
            }
            let was_over = self.listed.is_none() && !world.shards().any(Shard::is_alive);
            let mut followed = followed.unwrap_or_else(|| Followed::new(world, self.hang_timeout, was_over));
            followed.pulse.add(world);
            followed.run = world.run.clone();
            self.worlds.push(followed);
        }
        // What is left has been joined to another world, has been replaced as a whole, or has lost its files.
        let left = before.into_iter().filter(|it| it.pulse.paths().all(|path| !used.contains(path)));
        self.worlds.splice(..0, left.map(Followed::replaced));
        self.retired.extend(paths.iter().filter(|path| !used.contains(path)).cloned());
        Ok(())
    }

    fn warn_once(&mut self, warning: String) {
        if self.warning.as_ref() != Some(&warning) {
            warn(&warning);
            self.warning = Some(warning);
        }
    }
}
