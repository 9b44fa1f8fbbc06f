//! Finds the world that waits for a rank which has not joined it.

use std::collections::BTreeMap;
use std::path::Path;

use super::shard_paths;
use crate::shard::{Shard, seat_of};
use crate::{Rank, Run};

pub enum Awaiting {
    World(Box<Run>),
    /// Another process is that rank.
    Taken,
    Nobody,
}

/// `is_own` says whether a world can be the rank's. This opens at most one shard of each world.
pub fn awaiting(folder: &Path, rank: Rank, is_own: impl Fn(&Run) -> bool) -> Awaiting {
    let (paths, wanted, mut by_world) = (shard_paths(folder).unwrap_or_default(), rank.to_string(), BTreeMap::new());
    let own_ending = format!("-pid{}", std::process::id());
    for path in
        paths.iter().filter(|path| !path.file_stem().is_some_and(|it| it.to_string_lossy().ends_with(&own_ending)))
    {
        let Some((world, seat)) = seat_of(path) else { continue };
        let sample = by_world.entry(world).or_insert(path);
        *sample = if seat == wanted { path } else { sample };
    }
    let mut found = Awaiting::Nobody;
    for shard in by_world.into_values().filter_map(|path| Shard::open(path).ok()).filter(Shard::is_alive) {
        let Some(run) = shard.definitions(|_| {}).filter(&is_own) else { continue };
        if shard.header.rank == rank {
            return Awaiting::Taken;
        } else if shard.header.status.stuck_since_ns.is_some() {
            found = Awaiting::World(Box::new(run));
        }
    }
    found
}
