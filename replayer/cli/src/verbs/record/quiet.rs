//! Notices a job that hangs outside its ops: no rank makes a call, uses the CPU or does I/O. And tells a job that
//! waits for work from one that hangs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use commtrace_analysis::findings::CheckOptions;
use commtrace_analysis::tails::{FIRST_TAIL, check_tails_first};
use commtrace_schemas::Trace;
use commtrace_schemas::folder::{World, worlds_of};
use commtrace_schemas::shard::Header;

use super::shards::Shards;

/// A rank whose heartbeat has stood for this long has ended. A spool's copy has one each second.
const ENDED_AFTER: Duration = Duration::from_secs(5);

/// Each shard's last heartbeat, and when that was first seen. Hosts' clocks may differ, so none is compared with another.
#[derive(Default)]
pub(super) struct Quiet(BTreeMap<PathBuf, (u64, Instant)>);

impl Quiet {
    /// `own` are this command's ranks. Those of other hosts are looked at only once one of these is quiet.
    pub fn has_lasted(&mut self, timeout: Duration, own: &[Header], shards: &Shards) -> bool {
        let is_long = |ns: Option<u64>| ns.is_some_and(|ns| Duration::from_nanos(ns) > timeout);
        let is_quiet = |header: &Header| is_long(header.status.quiet_ns());
        if !own.iter().any(|header| is_quiet(header) && header.status.gone_ns.is_none()) {
            return false;
        }
        let mut may_work = |path: PathBuf| {
            let Ok(header) = Header::read(&path) else { return true };
            let now = (header.status.heartbeat_ns, Instant::now());
            let seen = self.0.entry(path).and_modify(|it| *it = if it.0 == now.0 { *it } else { now }).or_insert(now);
            let stands = is_quiet(&header) || is_long(header.status.idle_ns());
            header.status.stopped_errno.is_some() || !(stands || seen.1.elapsed() > ENDED_AFTER)
        };
        let working = shards.of_own_worlds().into_iter().map(&mut may_work).filter(|&works| works).count();
        working == 0 && !shards.lacks_ranks()
    }
}

/// Where some ranks wait for work, the headers do not tell whether the others' standstill is a hang: they may wait for
/// the next request in a broadcast. The diagnosis does. It is made ever more seldom while the standstill lasts.
#[derive(Default)]
pub(super) struct Idlers {
    /// When the standstill was first found to be no hang, and when last.
    excused: Option<(Instant, Instant)>,
}

impl Idlers {
    pub fn explain(&mut self, timeout: Duration, shards: &Shards) -> bool {
        let paths = shards.of_own_worlds();
        if !paths.iter().any(|path| Header::read(path).is_ok_and(|header| header.status.idle_since_ns.is_some())) {
            return false;
        } else if self.excused.is_some_and(|(first, last)| last.elapsed() < last - first) {
            return true;
        }
        let only_waits = |world: World| {
            let is_stuck =
                |header: &&Header| header.status.stuck_ns().is_some_and(|ns| Duration::from_nanos(ns) > timeout);
            let stuck = Vec::from_iter(world.shards().map(|shard| &shard.header).filter(is_stuck).map(|it| it.rank));
            let options = CheckOptions { hang_timeout: Some(timeout), ..CheckOptions::default() };
            let checked = check_tails_first(&Trace::from(world), &options, FIRST_TAIL);
            let mut stuck = stuck.iter().filter_map(|rank| checked.job.ranks.get(rank.index()));
            !checked.diagnosis.has_error() && stuck.all(|history| history.idle.since_ns().is_some())
        };
        let is_excused = worlds_of(&paths).is_ok_and(|worlds| worlds.into_iter().all(only_waits));
        self.excused = is_excused.then(|| (self.excused.map_or_else(Instant::now, |(first, _)| first), Instant::now()));
        is_excused
    }
}
