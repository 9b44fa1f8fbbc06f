//! Notices a job that hangs outside its ops: no rank makes a call, uses the CPU or does I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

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
        let is_quiet = |header: &Header| header.status.quiet_ns().is_some_and(|ns| Duration::from_nanos(ns) > timeout);
        if !own.iter().any(|header| is_quiet(header) && header.status.gone_ns.is_none()) {
            return false;
        }
        let mut may_work = |path: PathBuf| {
            let Ok(header) = Header::read(&path) else { return true };
            let now = (header.status.heartbeat_ns, Instant::now());
            let seen = self.0.entry(path).and_modify(|it| *it = if it.0 == now.0 { *it } else { now }).or_insert(now);
            header.status.stopped_errno.is_some() || !(is_quiet(&header) || seen.1.elapsed() > ENDED_AFTER)
        };
        let working = shards.of_own_worlds().into_iter().map(&mut may_work).filter(|&works| works).count();
        working == 0 && !shards.lacks_ranks()
    }
}
