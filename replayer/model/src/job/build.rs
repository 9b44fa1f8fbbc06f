//! The ways to a job: from a trace, from its ranks' ends, and from parts of another job. And the way back.

use std::collections::BTreeMap;

use commtrace_schemas::{Entry, Group, Rank, Run, Trace};
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::reading::{Buffers, Reader};
use super::writing::Entries;
use super::{Groups, History, Job, Kept, Memberships, Shared, any_source, custom, direct_peers, endings, idle};

/// About what an op takes with its wait, their returns and its times.
const BYTES_AN_OP: u64 = 16;
/// No more than this is read for each op that is wanted, of a rank that issues few.
const MOST_BYTES_AN_OP: u64 = 4096;

/// Makes the ranks of one job. It belongs to one thread.
pub struct RankBuilder<'a> {
    shared: &'a Shared,
    buffers: Buffers,
    /// The last rank that had no record but its end.
    silent: History,
}

impl RankBuilder<'_> {
    /// A part of another job's rank.
    pub fn select(&mut self, history: &History, kept: &Kept) -> History {
        self.read(history.rank, |reader| history.write(kept, reader))
    }

    pub(super) fn read(&mut self, rank: Rank, feed: impl FnOnce(&mut Reader<'_>)) -> History {
        let mut reader = Reader::new(self.shared, rank, &mut self.buffers);
        feed(&mut reader);
        reader.finish(&mut self.silent)
    }
}

impl Job {
    /// `ranks` gives each rank's records in turn.
    pub fn new(run: Run, groups: Vec<Group>, ranks: impl Iterator<Item = Vec<Entry>>) -> Self {
        let ranks = BTreeMap::from_iter((0..).map(Rank).zip(ranks));
        let trace = Trace::from_records(Run { world_size: ranks.len() as u32, ..run.clone() }, groups, ranks);
        Self { run, ..Self::of(&trace) }
    }

    /// Each rank from its first record. If they have lost their oldest ones, they have yet to be lined up.
    pub fn of(trace: &Trace) -> Self {
        let ranks = (0..trace.run.world_size).into_par_iter().map(Rank);
        Self::build(trace.run.clone(), &trace.groups, ranks, |builder, rank| {
            builder.read(rank, |reader| trace.read_rows(rank, reader))
        })
    }

    /// Each rank from a checkpoint before its last `ops` ops, and whether the trace has more of any. They have yet to be
    /// lined up.
    pub fn of_tails(trace: &Trace, ops: u64) -> (Self, bool) {
        let has_more = std::sync::atomic::AtomicBool::new(false);
        let tail = |builder: &mut RankBuilder<'_>, rank| {
            let (mut bytes, most) = (ops.saturating_mul(BYTES_AN_OP), ops.saturating_mul(MOST_BYTES_AN_OP));
            loop {
                let mut is_tail = false;
                let history = builder.read(rank, |reader| is_tail = trace.read_last_rows(rank, bytes, reader));
                let found = history.op_count() as u64;
                if found >= ops || !is_tail || bytes >= most {
                    has_more.fetch_or(is_tail || found > ops, std::sync::atomic::Ordering::Relaxed);
                    return history;
                }
                bytes = bytes.saturating_mul((ops / found.max(1) + 1).min(8));
            }
        };
        let job =
            Self::build(trace.run.clone(), &trace.groups, (0..trace.run.world_size).into_par_iter().map(Rank), tail);
        (job, has_more.into_inner())
    }

    /// `make` gives the history of the rank that an item of `ranks` stands for.
    pub fn build<'g, T: Send>(
        run: Run,
        defined: impl IntoIterator<Item = &'g Group>,
        ranks: impl IndexedParallelIterator<Item = T>,
        make: impl Fn(&mut RankBuilder<'_>, T) -> History + Send + Sync,
    ) -> Self {
        let (world_size, mut groups, mut seen) = (ranks.len(), Groups::default(), FxHashSet::default());
        // A group that cannot be is left undefined, and its ops are then reported as skipped.
        for group in defined {
            let is_sorted = group.ranks.is_sorted_by(|a, b| a < b);
            if group
                .ranks
                .iter()
                .all(|&rank| rank.index() < world_size && (is_sorted || seen.insert((group.pg_id, rank))))
            {
                groups.entry(group.pg_id).or_insert_with(|| group.clone());
            }
        }
        groups.sort_unstable_keys();
        let shared = Shared::new(&groups);
        let builder = || RankBuilder { shared: &shared, buffers: Buffers::default(), silent: History::default() };
        let ranks = ranks.map_init(builder, make).collect();
        let on_host = groups.values().filter(|group| group.runs_on_host()).map(|group| group.pg_id).collect();
        let mut job =
            Self { run, ranks, members: Memberships::new(&groups, world_size), groups, on_host, sites: <_>::default() };
        direct_peers::resolve(&mut job);
        any_source::resolve(&mut job);
        custom::complete_receipts(&mut job);
        endings::settle(&mut job);
        idle::settle(&mut job);
        job
    }

    /// Its records are made whenever they are read.
    pub fn into_trace(self) -> Trace {
        let Self { run, groups, ranks, .. } = self;
        Trace::streamed(run, groups.into_values().collect(), move |rank, visit| {
            let history = ranks.get(rank.index()).into_iter();
            history.for_each(|it| it.write(&Kept::all(it), &mut Entries { templates: Vec::new(), visit: &mut *visit }));
        })
    }
}
