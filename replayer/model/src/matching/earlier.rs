//! What was in use before a trace begins. A communicator that was exists already, and its first use is past.

use std::collections::BTreeSet;

use commtrace_schemas::{PgId, Rank};
use rustc_hash::FxHashSet;

use crate::{Comm, CommId, CommKind, Job, MatchedOps};

#[derive(Default)]
pub(crate) struct Earlier {
    /// Another tool's files do not show how communicators were created, so all are taken to exist.
    has_all: bool,
    /// The groups that have had collectives, and each sender and receiver between whom a group has had messages.
    sequences: FxHashSet<(PgId, Option<[Rank; 2]>)>,
    /// The ranks that have had any message on a group.
    correspondents: FxHashSet<(PgId, Rank)>,
}

impl Earlier {
    pub fn of(job: &Job) -> Self {
        let mut earlier = Self { has_all: job.run.imported_from.is_some(), ..Self::default() };
        for history in &job.ranks {
            for group in &history.before.groups {
                let (pg_id, rank) = (group.pg_id, history.rank);
                earlier.sequences.extend((group.collectives > 0).then_some((pg_id, None)));
                for channel in &group.channels {
                    let directions = [(channel.sent, [rank, channel.peer]), (channel.received, [channel.peer, rank])];
                    for (_, pair) in directions.into_iter().filter(|&(count, _)| count > 0) {
                        earlier.sequences.insert((pg_id, Some(pair)));
                        earlier.correspondents.extend(pair.map(|rank| (pg_id, rank)));
                    }
                }
            }
        }
        earlier
    }

    /// Corrects the matched ops that only seem to be first. Returns, by rank, the communicators in use that it had.
    pub fn settle(&self, job: &Job, comms: &[Comm], matched_ops: &mut MatchedOps) -> Vec<Vec<CommId>> {
        let mut in_use = BTreeSet::new();
        for row in matched_ops.rows.iter_mut().filter(|row| row.is_first) {
            let sequence = &matched_ops.sequences[row.sequence as usize];
            row.is_first =
                !self.has_all && !self.sequences.contains(&(comms[sequence.comm.index()].pg_id, sequence.message));
            in_use.insert(sequence.comm);
        }
        let mut older = vec![Vec::new(); job.ranks.len()];
        for id in in_use.into_iter().filter(|id| self.has_all || self.had(&comms[id.index()])) {
            comms[id.index()].ranks.iter().for_each(|rank| older[rank.index()].push(id));
        }
        older
    }

    fn had(&self, &Comm { pg_id, kind, ref ranks }: &Comm) -> bool {
        let had = |message| self.sequences.contains(&(pg_id, message));
        let (first, last) = (ranks[0], ranks[ranks.len() - 1]);
        match kind {
            // Counts do not say whether messages were in batches. A first batch needs every member.
            CommKind::Group => had(None) || ranks.iter().all(|&rank| self.correspondents.contains(&(pg_id, rank))),
            CommKind::Pair | CommKind::Channel => had(Some([first, last])) || had(Some([last, first])),
            CommKind::Split => false,
        }
    }
}
