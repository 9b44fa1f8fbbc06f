//! A folder of shards, sorted into worlds.

mod awaiting;
mod choice;
mod groups;
mod renumber;
mod seats;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use awaiting::{Awaiting, awaiting};
pub(crate) use choice::choose;
use groups::{Definitions, Kinds, Numbered, Numbering, Places};
use rayon::prelude::*;
use renumber::Renumbering;
pub use seats::DIRECT_WORLD;
use seats::Stray;

use crate::limits::{self, Excess};
use crate::shard::{EXTENSION, Shard};
use crate::sink::Sink;
use crate::store::Reading;
use crate::{End, Entry, Error, Group, MAX_RANKS, Rank, Result, Run};

/// How many shards a thread opens in a row. They share the decoding of their groups.
const BATCH: usize = 64;
/// The most bytes that are copied out of the rings of a running job.
const MOST_HELD: u64 = 256 << 20;

/// The shards in `folder`, in the order of their names.
pub fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for item in folder.read_dir().map_err(Error::reading(folder))? {
        paths.push(item.map_err(Error::reading(folder))?.path());
    }
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    paths.sort();
    Ok(paths)
}

/// The worlds in `folder`, oldest first, as they stand now. A file that cannot be read is a warning in each of them.
pub fn worlds(folder: &Path) -> Result<Vec<World>> {
    worlds_of(&shard_paths(folder)?)
}

/// As [`worlds`], for some of a folder's shards.
pub fn worlds_of(paths: &[PathBuf]) -> Result<Vec<World>> {
    open_all(paths, MOST_HELD)
}

/// The same for a reader of the newest records only, which the job is not about to overwrite. Nothing is copied.
pub fn worlds_for_tails(paths: &[PathBuf]) -> Result<Vec<World>> {
    open_all(paths, 0)
}

fn open_all(paths: &[PathBuf], most_held: u64) -> Result<Vec<World>> {
    let (mut by_id, mut kinds, mut warnings) = (BTreeMap::new(), Kinds::default(), Vec::new());
    let mut add = |shard: Shard, run: &Run, own: &mut dyn Iterator<Item = &(Group, u32)>| {
        let new = || (World::new(run.clone()), Numbering::default());
        let (world, numbering) = by_id.entry((run.world.clone(), run.world_size)).or_insert_with(new);
        world.add(shard, run, |rank| numbering.add(rank, own));
    };
    let (mut strays, mut too_new) = (Vec::new(), None);
    let (threads, room) = (rayon::current_num_threads(), most_held / paths.len().max(1) as u64);
    let batch = paths.len().div_ceil(threads).clamp(1, BATCH);
    for round in paths.chunks(2 * threads * batch) {
        let open_batch = |paths: &[PathBuf]| {
            let mut definitions = Definitions::default();
            (paths.iter().map(|path| open(path, room, &mut definitions)).collect::<Vec<_>>(), definitions)
        };
        for (shards, definitions) in round.par_chunks(batch).map(open_batch).collect::<Vec<_>>() {
            let definitions = definitions.sorted_into(&mut kinds);
            for opened in shards {
                match opened {
                    Opened::LeftOut(warning) => warnings.push(warning),
                    Opened::TooNew(error) => {
                        warnings.push(format!("a shard was left out, whose header is damaged unless {error}"));
                        too_new.get_or_insert(error);
                    }
                    Opened::Shard(shard, run, own) => {
                        let mut own = own.iter().map(|&index| &definitions[index as usize]);
                        if run.world.starts_with(DIRECT_WORLD) {
                            strays.push((*shard, *run, Vec::from_iter(own.cloned())));
                        } else {
                            add(*shard, &run, &mut own);
                        }
                    }
                }
            }
        }
    }
    seats::unite(&mut Vec::from_iter(strays.iter_mut().map(|(shard, run, groups)| Stray {
        run,
        rank: &mut shard.header.rank,
        groups,
    })));
    strays.into_iter().for_each(|(shard, run, groups)| add(shard, &run, &mut groups.iter()));
    if let Some(error) = too_new.filter(|_| by_id.is_empty()) {
        return Err(error);
    }
    let complete = |(mut world, numbering): (World, Numbering)| {
        let folder = paths[0].parent().filter(|_| paths.len() > 1).unwrap_or(&paths[0]);
        world.number_groups(numbering).map_err(Error::too_large(folder))?;
        world.warnings.extend(warnings.iter().cloned());
        Ok(world)
    };
    let mut worlds = by_id.into_values().map(complete).collect::<Result<Vec<_>>>()?;
    worlds.sort_by_key(|world| world.run.started_ns);
    Ok(worlds)
}

enum Opened {
    /// With its groups, by their places among the definitions.
    Shard(Box<Shard>, Box<Run>, Vec<u32>),
    LeftOut(String),
    TooNew(Error),
}

fn open(path: &Path, room: u64, definitions: &mut Definitions) -> Opened {
    let left_out = |why: &dyn fmt::Display| Opened::LeftOut(format!("{} was left out: {why}", path.display()));
    let mut shard = match Shard::open(path) {
        Ok(shard) => shard,
        Err(error @ Error::NewerFormat { .. }) => return Opened::TooNew(error),
        Err(Error::Read { cause, .. }) => return left_out(&cause),
        Err(_) => return left_out(&"its header is damaged, or it is no shard"),
    };
    if shard.named_rank().is_some_and(|rank| rank != shard.header.rank) {
        return left_out(&format!("its header is damaged, and says rank {}", shard.header.rank));
    }
    shard.hold_if_turning(room);
    let mut own = Default::default();
    match shard.definitions(|group| definitions.add(group, &mut own)) {
        Some(run) => Opened::Shard(Box::new(shard), Box::new(run), own.0),
        None => left_out(&"its first segment is damaged"),
    }
}

/// The shards of one rendezvous and attempt.
pub struct World {
    pub run: Run,
    numbered: Numbered,
    pub(crate) warnings: Vec<String>,
    /// Each rank's shard, and the place in `numbered` of each group id that it uses.
    shards: BTreeMap<Rank, (Shard, Arc<Places>)>,
}

impl World {
    fn new(run: Run) -> Self {
        Self { run, numbered: Numbered::default(), warnings: Vec::new(), shards: BTreeMap::new() }
    }

    /// The shards that were found, by rank.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.values().map(|(shard, _)| shard)
    }

    /// Takes for how long heartbeats have been seen to stand. Ranks on other hosts are then judged on their own clocks,
    /// however far those are from this host's.
    pub fn set_silences(&mut self, silence_of: impl Fn(&Path) -> Option<Duration>) {
        for (shard, _) in self.shards.values_mut() {
            if let Some(silence) = silence_of(&shard.path) {
                shard.set_silence(silence);
            }
        }
    }

    pub(crate) fn shard(&self, rank: Rank) -> Option<&Shard> {
        self.shards.get(&rank).map(|(shard, _)| shard)
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = &Group> {
        self.numbered.groups.iter().flatten()
    }

    fn number_groups(&mut self, numbering: Numbering) -> std::result::Result<(), Excess> {
        let world_size = self.run.world_size.min(MAX_RANKS);
        limits::check_members(numbering.seated_sizes())?;
        let absent = Vec::from_iter((0..world_size).map(Rank).filter(|rank| !self.shards.contains_key(rank)));
        self.numbered = numbering.finish(world_size, &absent);
        let guessed = self.numbered.groups.iter().flatten().filter(|group| group.guessed && group.comm_id.is_some());
        self.warnings.extend(guessed.map(|group| {
            format!(
                "not all members of group {}, an NCCL communicator, were recorded, so it is not checked",
                group.pg_id
            )
        }));
        Ok(())
    }

    fn add(&mut self, shard: Shard, run: &Run, number_groups: impl FnOnce(Rank) -> Arc<Places>) {
        let rank = shard.header.rank;
        let taken = self.shard(rank);
        if rank.0 >= self.run.world_size {
            self.warnings.push(format!("{} was left out: its world has no rank {rank}", shard.path.display()));
            return;
        } else if let Some(other) = taken {
            let keep_other = other.header.status.heartbeat_ns >= shard.header.status.heartbeat_ns;
            let older = if keep_other { &shard.path } else { &other.path };
            self.warnings.push(format!("{} was left out: rank {rank} has a newer shard", older.display()));
            if keep_other {
                return;
            }
        }
        self.run.started_ns = self.run.started_ns.into_iter().chain(run.started_ns).min();
        self.shards.insert(rank, (shard, number_groups(rank)));
    }

    pub(crate) fn read(&self, rank: Rank, reading: Reading<'_>, sink: &mut impl Sink) {
        match self.shards.get(&rank) {
            Some((shard, places)) => shard.read(reading, &mut Renumbering { numbered: &self.numbered, places, sink }),
            None => sink.entry(Entry::untimed(End::unknown("its shard is missing"))),
        }
    }
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Run { world, world_size, attempt, .. } = &self.run;
        write!(f, "id {}, {} of {world_size} ranks, attempt {attempt}", world.escape_debug(), self.shards.len())
    }
}
