//! Which shards are this command's, and which its job's, in a folder that may hold those of other runs too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use commtrace_schemas::folder::{World, shard_paths, worlds_of};
use commtrace_schemas::shard::{Header, owner_of, seat_of};

use super::meeting::Meeting;
use crate::output::{tell, warn};

pub(super) struct Shards {
    /// Where this command's ranks write.
    pub folder: PathBuf,
    pub meeting: Arc<Meeting>,
    /// Whether the user named the folder, and so wants the shards kept.
    pub is_named: bool,
    older: BTreeSet<PathBuf>,
    /// The folder as it was at the start. While it is open, no other gets its inode's number.
    original: File,
    has_vanished: AtomicBool,
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Shards {
    pub fn new(meeting: Arc<Meeting>, named: Option<&Path>) -> anyhow::Result<Self> {
        let folder = std::path::absolute(named.unwrap_or(&meeting.folder))?;
        let original = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let original = original.with_context(|| format!("cannot create {}", folder.display()))?;
        let older = shard_paths(&folder)?.into_iter().collect();
        Ok(Self { folder, meeting, is_named: named.is_some(), older, original, has_vanished: false.into() })
    }

    /// One without an owner counts, since a launcher may pass only the folder on to its ranks.
    pub fn is_own(&self, path: &Path) -> bool {
        owner_of(path)
            .map_or_else(|| path.starts_with(&self.folder) && !self.older.contains(path), |it| it == self.id())
    }

    pub fn id(&self) -> &str {
        &self.meeting.id
    }

    pub fn own(&self) -> impl Iterator<Item = PathBuf> {
        shard_paths(&self.folder).into_iter().flatten().filter(|path| self.is_own(path))
    }

    pub fn headers(&self) -> impl Iterator<Item = Header> {
        self.own().filter_map(|path| Header::read(&path).ok())
    }

    /// Those in the folder, and those that [`Self::hand_over`] has put beside the trace.
    fn all(&self) -> Vec<PathBuf> {
        let folders = BTreeSet::from([&self.meeting.folder, &self.folder]);
        let mut by_name = BTreeMap::new();
        for path in folders.into_iter().flat_map(|folder| shard_paths(folder).into_iter().flatten()) {
            if path.starts_with(&self.folder) || !by_name.contains_key(&name_of(&path)) {
                by_name.insert(name_of(&path), path);
            }
        }
        by_name.into_values().collect()
    }

    /// The commands that have a rank in one of this one's worlds, as far as the shards' names show.
    pub fn partners(&self) -> BTreeSet<String> {
        self.of_own_worlds().iter().filter_map(|path| owner_of(path)).map(str::to_owned).collect()
    }

    /// The shards of this command's worlds, whichever command's they are.
    pub fn of_own_worlds(&self) -> Vec<PathBuf> {
        let (mut all, world) = (self.all(), |path: &PathBuf| Some(seat_of(path)?.0.to_owned()));
        let own = BTreeSet::from_iter(all.iter().filter(|path| self.is_own(path)).filter_map(world));
        all.retain(|path| world(path).is_some_and(|world| own.contains(&world)));
        all
    }

    /// Whether one of this command's worlds has ranks whose shards are not in its folder.
    pub fn lacks_ranks(&self) -> bool {
        let all = shard_paths(&self.folder).unwrap_or_default();
        let seats = BTreeSet::from_iter(all.iter().filter_map(|path| seat_of(path)));
        worlds_of(&Vec::from_iter(self.own())).unwrap_or_default().iter().any(|world| {
            let named = BTreeSet::from_iter(world.shards().filter_map(|shard| Some(seat_of(&shard.path)?.0)));
            seats.iter().filter(|(world, _)| named.contains(world)).count() < world.run.world_size as usize
        })
    }

    /// Copies this command's shards to the folder beside the trace, for when the others cannot see its own.
    pub fn hand_over(&self) -> io::Result<()> {
        self.own().try_for_each(|path| {
            let copy = self.meeting.folder.join(name_of(&path));
            let draft = copy.with_extension("part");
            if copy.exists() {
                return Ok(());
            }
            let copied = fs::copy(&path, &draft).and_then(|_| fs::rename(&draft, &copy));
            copied.inspect_err(|_| drop(fs::remove_file(&draft)))
        })
    }

    /// The job's worlds as they stand now: this command's, those of the commands that share one with it, and so on.
    /// `present` are the other commands that live. Worlds whose names are in `settled` are left out.
    pub fn worlds(&self, present: &BTreeSet<String>, settled: &BTreeSet<String>) -> anyhow::Result<Vec<World>> {
        let mut paths = self.all();
        paths.retain(|path| seat_of(path).is_none_or(|(world, _)| !settled.contains(world)));
        self.leave_out_earlier_runs(&mut paths, present);
        // Another run's shard that cannot be read must not cost this run its trace.
        paths.retain(|path| self.is_own(path) || Header::read(path).is_ok() || self.may_be_partners(path, present));
        let mut others = worlds_of(&paths)?;
        let (mut worlds, mut members) = (Vec::new(), BTreeSet::new());
        let is_members = |path: &Path, members: &BTreeSet<String>| {
            self.is_own(path) || owner_of(path).is_some_and(|owner| members.contains(owner))
        };
        while let Some(found) = others.iter().position(|it| it.shards().any(|it| is_members(&it.path, &members))) {
            let world = others.remove(found);
            members.extend(world.shards().filter_map(|shard| owner_of(&shard.path)).map(str::to_owned));
            worlds.push(world);
        }
        let stored = BTreeSet::from_iter(worlds.iter().flat_map(World::shards).map(|shard| shard.path.clone()));
        let named = BTreeSet::from_iter(stored.iter().filter_map(|path| Some(seat_of(path)?.0)));
        let count = paths.len();
        paths.retain(|path| is_members(path, &members) || seat_of(path).is_some_and(|(it, _)| named.contains(it)));
        if paths.len() < count {
            // Again, so that the trace has no warnings about the shards of other runs.
            return Ok(worlds_of(&paths)?);
        }
        worlds.sort_by_key(|world| world.run.started_ns);
        Ok(worlds)
    }

    fn may_be_partners(&self, path: &Path, present: &BTreeSet<String>) -> bool {
        !self.older.contains(path) || owner_of(path).is_some_and(|owner| present.contains(owner))
    }

    /// Ranks without a store name their world after their launch, so an earlier run may have had the same. Its command
    /// has gone, and has ranks that a living one has too.
    fn leave_out_earlier_runs(&self, paths: &mut Vec<PathBuf>, present: &BTreeSet<String>) {
        let lives = |path: &Path| self.is_own(path) || owner_of(path).is_some_and(|owner| present.contains(owner));
        let taken = BTreeSet::from_iter(paths.iter().filter(|path| lives(path)).filter_map(|path| seat_of(path)));
        let rivals = paths.iter().filter(|path| !lives(path) && seat_of(path).is_some_and(|it| taken.contains(&it)));
        let earlier = BTreeSet::from_iter(rivals.filter_map(|path| owner_of(path)).map(str::to_owned));
        paths.retain(|path| owner_of(path).is_none_or(|owner| !earlier.contains(owner)));
    }

    /// Leaves the meeting, which may remove the folder.
    pub fn leave(&self) {
        // What goes from now on is meant to.
        self.has_vanished.store(true, Relaxed);
        let was_last = self.meeting.leave();
        let left = shard_paths(&self.meeting.folder).unwrap_or_default();
        if was_last && !self.is_named && !left.is_empty() && !left.iter().any(|path| self.is_own(path)) {
            let folder = self.folder.display();
            tell(format_args!("note: {folder} is kept for other runs' shards; `commtrace merge` makes traces of them"));
        }
    }

    /// Warns, once, if the folder has been removed or moved. Returns whether it has.
    pub fn notice_vanishing(&self) -> bool {
        let is_gone = match (self.folder.metadata(), self.original.metadata()) {
            (Ok(now), Ok(original)) => now.ino() != original.ino(),
            (Err(error), _) | (_, Err(error)) => {
                matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
            }
        };
        if is_gone && !self.has_vanished.swap(true, Relaxed) {
            warn(format_args!(
                "{} was removed while the job ran. Ranks that were still recording write their shards again; the \
                 others' records are lost",
                self.folder.display()
            ));
        }
        self.has_vanished.load(Relaxed)
    }
}
