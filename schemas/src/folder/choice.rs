//! Which of a folder's worlds a command takes.

use std::path::Path;

use super::World;
use crate::shard::{EXTENSION, Shard};
use crate::{Error, Result, Trace};

/// A wait of this length was no ordinary op when its world was ended.
const STUCK_NS: u64 = 3_000_000_000;

/// The one that `wanted` names by its number from 1 or by the start of its id. Without that it is the latest that is stuck,
/// or else the last of restarts. Among worlds that run side by side and are not stuck, nothing decides.
pub(crate) fn choose(path: &Path, mut worlds: Vec<World>, wanted: Option<&str>) -> Result<Trace> {
    let (count, lines) = (worlds.len(), (1..).zip(&worlds).map(|(number, world)| format!("  {number}: {world}")));
    let list = Vec::from_iter(lines).join("\n");
    match (wanted, count) {
        (_, 0) => Err(Error::not_a_trace(path, format!("no readable *.{EXTENSION} file"))),
        (None, 1) => Ok(worlds.swap_remove(0).into()),
        (None, _) => guess(worlds).ok_or_else(|| Error::SeveralWorlds { path: path.to_owned(), count, list }),
        (Some(wanted), _) => {
            let by_number = wanted.parse().ok().filter(|number| (1..=count).contains(number)).map(|n: usize| n - 1);
            let by_id = || worlds.iter().position(|world| wanted.len() >= 4 && world.run.world.starts_with(wanted));
            let missing = || Error::NoSuchWorld { path: path.to_owned(), wanted: wanted.to_owned(), list };
            let index = by_number.or_else(by_id).ok_or_else(missing)?;
            Ok(worlds.swap_remove(index).into())
        }
    }
}

fn guess(worlds: Vec<World>) -> Option<Trace> {
    let is_restart = |pair: &[World]| {
        let ended_ns = pair[0].shards().map(|shard| shard.header.status.heartbeat_ns).max();
        pair[0].run.attempt < pair[1].run.attempt
            || (ended_ns <= pair[1].run.started_ns && !pair[0].shards().any(Shard::is_alive))
    };
    let (count, are_restarts, mut last) = (worlds.len(), worlds.windows(2).all(is_restart), None);
    for (index, world) in worlds.into_iter().enumerate().rev() {
        let (name, waits) = (world.to_string(), world.shards().any(has_waited));
        let mut trace = Trace::from(world);
        let is_stuck = waits || trace.ranks().any(|rank| trace.end_of(rank).has_timed_out());
        let why = if is_stuck { "the last that was stuck" } else { "the last" };
        trace.warnings.push(format!(
            "the folder holds {count} worlds, and this is number {}, {why} ({name}); --world takes another",
            index + 1
        ));
        if is_stuck {
            return Some(trace);
        }
        last.get_or_insert(trace);
    }
    last.filter(|_| are_restarts)
}

fn has_waited(shard: &Shard) -> bool {
    let status = &shard.header.status;
    status.stuck_since_ns.is_some_and(|since| status.heartbeat_ns.saturating_sub(since) >= STUCK_NS)
}
