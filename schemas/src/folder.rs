//! A folder of shards: sorting them into worlds, and giving each world's groups one numbering.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use crate::shard::{EXTENSION, Shard};
use crate::{End, Entry, Error, Group, PgId, Rank, Record, Result, Run};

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

pub(crate) fn worlds_of(paths: &[PathBuf]) -> Result<Vec<World>> {
    let (mut by_id, mut warnings) = (BTreeMap::<_, World>::new(), Vec::new());
    for path in paths {
        let shard = match Shard::open(path) {
            Ok(shard) => shard,
            Err(error @ Error::NewerFormat { .. }) => return Err(error),
            Err(Error::Read { cause, .. }) => {
                warnings.push(format!("{} was left out: {cause}", path.display()));
                continue;
            }
            Err(_) => {
                warnings.push(format!("{} was left out: it has no shard's header", path.display()));
                continue;
            }
        };
        let mut lasting = shard.read_lasting().into_iter().map(|entry| entry.record);
        let Some(Record::Run(run)) = lasting.next() else {
            warnings.push(format!("{} was left out: its first segment is damaged", path.display()));
            continue;
        };
        let groups = lasting.filter_map(|record| if let Record::Group(group) = record { Some(group) } else { None });
        let world = by_id.entry((run.world.clone(), run.world_size)).or_insert_with(|| World::new(run.clone()));
        world.add(shard, &run, groups);
    }
    let mut worlds: Vec<_> = by_id.into_values().collect();
    worlds.sort_by_key(|world| world.run.started_ns);
    for world in &mut worlds {
        world.number_groups();
        world.warnings.extend(warnings.iter().cloned());
    }
    Ok(worlds)
}

/// The shards of one rendezvous and attempt.
pub struct World {
    pub run: Run,
    pub(crate) groups: Vec<Group>,
    pub(crate) warnings: Vec<String>,
    /// Each rank's shard, and the place in `groups` of each group id that it uses.
    shards: BTreeMap<Rank, (Shard, HashMap<PgId, usize>)>,
    places: HashMap<Identity, usize>,
    /// For each group, the earliest place at which any rank created it.
    first_seen: Vec<usize>,
}

/// What makes two ranks' groups the same one: ranks that differ in any of this never meet in the job either.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Identity {
    ranks: Vec<Rank>,
    name: Option<String>,
    backend: Option<String>,
    /// How many groups the rank had made before that are alike in the rest.
    occurrence: u32,
}

impl World {
    fn new(run: Run) -> Self {
        let (groups, warnings, shards, places, first_seen) = Default::default();
        Self { run, groups, warnings, shards, places, first_seen }
    }

    /// The shards that were found, by rank.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.values().map(|(shard, _)| shard)
    }

    fn add(&mut self, shard: Shard, run: &Run, groups: impl Iterator<Item = Group>) {
        let rank = shard.header.rank;
        let taken = self.shards.get(&rank).map(|(other, _)| other);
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
        let (mut local, mut seen) = (HashMap::new(), HashMap::<Identity, u32>::new());
        for (position, mut group) in groups.enumerate() {
            let (ranks, name, backend) = (group.ranks.clone(), group.name.clone(), group.backend.clone());
            let mut identity = Identity { ranks, name, backend, occurrence: 0 };
            identity.occurrence = *seen.entry(identity.clone()).and_modify(|count| *count += 1).or_default();
            group.parent = group.parent.and_then(|parent| Some(PgId(*local.get(&parent)? as u32)));
            let place = *self.places.entry(identity).or_insert(self.groups.len());
            local.insert(group.pg_id, place);
            if place == self.groups.len() {
                self.groups.push(group);
                self.first_seen.push(position);
            } else if group.ranks.contains(&rank) {
                self.groups[place] = group; // a member knows more of it than a bystander does
            }
            self.first_seen[place] = self.first_seen[place].min(position);
        }
        self.shards.insert(rank, (shard, local));
    }

    /// Numbers the groups in the order of their creation, whatever the order in which the shards were read.
    fn number_groups(&mut self) {
        let mut order: Vec<_> = (0..self.groups.len()).collect();
        order.sort_by_key(|&place| (self.first_seen[place], &self.groups[place].ranks, &self.groups[place].name));
        let mut ids = vec![PgId(0); order.len()];
        for (id, &place) in order.iter().enumerate() {
            ids[place] = PgId(id as u32);
        }
        for (group, &id) in self.groups.iter_mut().zip(&ids) {
            group.pg_id = id;
            group.parent = group.parent.map(|parent| ids[parent.index()]);
        }
        self.places = HashMap::new();
    }

    pub(crate) fn read(&self, rank: Rank) -> Vec<Entry> {
        let Some((shard, places)) = self.shards.get(&rank) else {
            return vec![Entry::untimed(End::unknown("its shard is missing"))];
        };
        let mut entries = shard.read();
        entries.retain(|entry| !entry.record.is_of_world());
        for entry in &mut entries {
            // A group whose definition was lost must not pass for another one.
            entry.record.for_each_pg_id(|id| *id = places.get(id).map_or(PgId(u32::MAX), |&at| self.groups[at].pg_id));
        }
        entries
    }
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Run { world, world_size, attempt, .. } = &self.run;
        write!(f, "id {}, {} of {world_size} ranks, attempt {attempt}", world.escape_debug(), self.shards.len())
    }
}

/// The world that `wanted` names by its number from 1 or by the start of its id, or else the only one.
pub(crate) fn choose(path: &Path, mut worlds: Vec<World>, wanted: Option<&str>) -> Result<World> {
    let list = || {
        let lines: Vec<_> = (1..).zip(&worlds).map(|(number, world)| format!("  {number}: {world}")).collect();
        lines.join("\n")
    };
    let index = match (wanted, worlds.len()) {
        (_, 0) => return Err(Error::not_a_trace(path, format!("no readable *.{EXTENSION} file"))),
        (None, 1) => 0,
        (None, count) => return Err(Error::SeveralWorlds { path: path.to_owned(), count, list: list() }),
        (Some(wanted), count) => {
            let by_number = wanted.parse().ok().filter(|number| (1..=count).contains(number)).map(|n: usize| n - 1);
            let by_id = || worlds.iter().position(|world| wanted.len() >= 4 && world.run.world.starts_with(wanted));
            let missing = || Error::NoSuchWorld { path: path.to_owned(), wanted: wanted.to_owned(), list: list() };
            by_number.or_else(by_id).ok_or_else(missing)?
        }
    };
    Ok(worlds.swap_remove(index))
}
