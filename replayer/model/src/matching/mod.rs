//! Matches ops across ranks. Keys play no part here: collectives meet by their place in their group's order, and
//! messages by their place among those from one rank to another.

mod connected;
mod earlier;
mod judge;
mod matched_ops;
mod routes;
mod splits;

use std::collections::BTreeMap;

use commtrace_schemas::{Group, PgId, Rank};
use earlier::Earlier;
pub use matched_ops::{MatchedOp, MatchedOps, Participant, Sequence};
use matched_ops::{MatchedOpRow, Member, Verdict};
use rayon::prelude::*;
pub(crate) use routes::role;
use routes::{CommKey, RouteTable, Routed, Router};
use rustc_hash::{FxHashMap, FxHashSet};
pub use splits::Split;
use splits::Splits;

use crate::custom::is_custom;
use crate::{
    Comm, CommId, CommKind, History, Job, MatchedOpId, Options, Selection, Skip, StepRange, distinct_creations,
};

#[derive(Default)]
pub(crate) struct Matching {
    pub comms: Vec<Comm>,
    pub splits: Splits,
    pub matched_ops: MatchedOps,
    pub skips: Vec<Skip>,
    /// By rank.
    pub routes: Vec<RankRoutes>,
    /// The groups whose creation lies within the trace: some rank has the call, and none uses the group without it.
    pub created: FxHashSet<PgId>,
    /// By rank, the communicators in use that it had before its records begin, in an order that all ranks share.
    pub older: Vec<Vec<CommId>>,
    /// Whether a backend is to run the ops. It runs a custom op on a communicator, which the job did not.
    pub is_for_backend: bool,
    /// Those of pairs and channels.
    by_key: BTreeMap<CommKey, CommId>,
}

/// Where a rank's ops go.
#[derive(Clone, Debug, Default)]
pub(crate) struct RankRoutes {
    pub table: RouteTable,
    /// For each route, its place in [`MatchedOps::sequences`] and the rank's position there.
    pub places: Vec<(u32, u32)>,
}

impl Matching {
    /// Finds the matched ops, and which of them are first or chosen.
    pub fn new(job: &Job, options: &Options, selection: &Selection) -> Self {
        let mut matching = Self::default();
        let own = |group: &Group| Comm { pg_id: group.pg_id, kind: CommKind::Group, ranks: group.ranks.clone() };
        matching.comms.extend(job.groups.values().map(own));
        let router = Router::new(job, options, selection);
        let routed: Vec<_> = job.ranks.par_iter().map(|history| router.route(history)).collect();
        let mut sequences = FxHashMap::default();
        job.ranks
            .iter()
            .zip(routed)
            .for_each(|(history, routed)| matching.add(job, history, selection, routed, &mut sequences));
        for sequence in &mut matching.matched_ops.sequences {
            sequence.members.sort_unstable_by_key(|member| member.position);
            let least = sequence.members.iter().map(|member| member.ops.len()).min();
            sequence.full = least.filter(|_| sequence.members.len() == sequence.size).unwrap_or(0);
        }
        matching.older = Earlier::of(job).settle(job, &matching.comms, &mut matching.matched_ops);
        if options.steps != StepRange::default() {
            matching.choose(job, options.steps);
        }
        matching
    }

    /// Adds what it takes to run the ops: who agrees, who connects, and which communicators are created where.
    pub fn judged(mut self, job: &Job, options: &Options, selection: &Selection) -> Self {
        self.created.extend(distinct_creations(&job.ranks).flatten());
        for history in &job.ranks {
            let used = history.ops.shapes().map(|op| op.key.pg_id);
            used.filter(|&pg_id| history.calls.creations.groups.place(pg_id).is_none())
                .for_each(|pg_id| _ = self.created.remove(&pg_id));
        }
        connected::mark_connecting(job, options, &self.comms, &mut self.matched_ops);
        self.splits = Splits::find(job, options, selection, &mut self.comms);
        let children: FxHashSet<_> = self.splits.by_id.values().flat_map(|split| &split.children).collect();
        self.older.iter_mut().for_each(|comms| comms.retain(|comm| !children.contains(comm)));
        self.skips.extend(judge::judge(job, options, &mut self.matched_ops));
        self
    }

    /// Adds to the older communicators those on which a custom op is the first to be replayed. The job had no need of
    /// them there, so that creating them there would stop hosts that did not stop.
    pub fn prepare_for_custom_ops(&mut self, job: &Job, options: &Options) {
        self.is_for_backend = true;
        for matched in self.matched_ops.sequences.iter().filter_map(|it| self.matched_ops.of(it).find(|it| !it.skipped))
        {
            let comm = &self.comms[matched.comm.index()];
            let is_custom = |participant: Participant| is_custom(job.rank(participant.rank).shape(participant.op));
            if matched.participants().any(is_custom) && !options.is_eager(&job.groups[&comm.pg_id]) {
                comm.ranks.iter().for_each(|rank| self.older[rank.index()].push(matched.comm));
            }
        }
        for comms in &mut self.older {
            comms.sort_unstable();
            comms.dedup();
        }
    }

    /// Groups' own communicators come first, in the order of the groups.
    pub fn own_comm(job: &Job, pg_id: PgId) -> CommId {
        CommId::new(job.groups.get_index_of(&pg_id).expect("the group exists"))
    }

    /// A group's channels, in an order that all ranks share.
    pub fn channels_of(&self, pg_id: PgId) -> impl Iterator<Item = CommId> {
        let all = self.by_key.range((pg_id, None, None)..).take_while(move |(key, _)| key.0 == pg_id);
        all.map(|(_, &id)| id).filter(|id| self.comms[id.index()].kind == CommKind::Channel)
    }

    /// Adds a rank to its sequences, and a matched op for each op that no earlier rank has.
    fn add(&mut self, job: &Job, history: &History, selection: &Selection, routed: Routed, known: &mut SequenceIds) {
        let (mut places, mut new_ops) = (Vec::with_capacity(routed.routes.len()), Vec::new());
        for (route, ops) in routed.routes {
            let index = *known.entry((route.comm, route.role.message)).or_insert_with(|| {
                let (comm, message) = (self.comm(job, route.kind, route.comm), route.role.message);
                let size = message.map_or(self.comms[comm.index()].ranks.len(), |_| 2);
                self.matched_ops.sequences.push(Sequence {
                    comm,
                    message,
                    size,
                    members: Vec::new(),
                    full: 0,
                    ids: Vec::new(),
                });
                self.matched_ops.sequences.len() as u32 - 1
            });
            let sequence = &mut self.matched_ops.sequences[index as usize];
            // Until the ids are known, `full` is the place of the first op that is no custom one.
            for (ordinal, &(call, op)) in ops.iter().enumerate().skip(sequence.ids.len()) {
                sequence.full += usize::from(sequence.full == ordinal && is_custom(history.shape(op)));
                new_ops.push((call, op, index, ordinal as u32));
            }
            sequence.ids.resize(sequence.ids.len().max(ops.len()), MatchedOpId::default());
            sequence.members.push(Member { rank: history.rank, position: route.role.position, ops });
            places.push((index, route.role.position));
        }
        new_ops.sort_by_key(|&(call, op, ..)| (call, op));
        let mut selected = selection.of(history).peekable();
        for (call, _, sequence, ordinal) in new_ops {
            while selected.next_if(|it| it.calls.end <= call.index()).is_some() {}
            let (Sequence { ids, full, .. }, rows) =
                (&mut self.matched_ops.sequences[sequence as usize], &mut self.matched_ops.rows);
            ids[ordinal as usize] = MatchedOpId::new(rows.len());
            let (repeats, is_first) = (selected.peek().map_or(1, |it| it.repeats), *full == ordinal as usize);
            rows.push(MatchedOpRow {
                sequence,
                ordinal,
                repeats,
                is_first,
                connects: false,
                is_chosen: true,
                verdict: Verdict::Agreed,
            });
        }
        let skip = |(participant, repeats): (Participant, u32)| {
            Some(Skip { participant, reason: participant.transfer(job).err()?, repeats: repeats as usize })
        };
        self.skips.extend(routed.lost.into_iter().filter_map(skip));
        self.routes.push(RankRoutes { table: routed.table, places });
    }

    /// Leaves out the matched ops that do not lie in these steps on all their ranks.
    fn choose(&mut self, job: &Job, steps: StepRange) {
        let windows: Vec<_> = job.ranks.iter().map(|history| history.window(steps).0).collect();
        self.skips.retain(|skip| windows[skip.participant.rank.index()].contains(&skip.participant.call.index()));
        for sequence in &self.matched_ops.sequences {
            for (rank, ops) in sequence.by_rank() {
                let window = &windows[rank.index()];
                let [start, end] =
                    [window.start, window.end].map(|edge| ops.partition_point(|(call, _)| call.index() < edge));
                for id in sequence.ids[..start].iter().chain(&sequence.ids[end.max(start)..ops.len()]) {
                    let row = &mut self.matched_ops.rows[id.index()];
                    (row.is_chosen, row.verdict) = (false, Verdict::Skipped);
                }
            }
        }
    }

    fn comm(&mut self, job: &Job, kind: CommKind, key: CommKey) -> CommId {
        let (pg_id, Some(pair), _) = key else { return Self::own_comm(job, key.0) };
        *self.by_key.entry(key).or_insert_with(|| {
            let mut ranks = Vec::from(pair);
            ranks.dedup();
            self.comms.push(Comm { pg_id, kind, ranks });
            CommId::new(self.comms.len() - 1)
        })
    }
}

/// Places in [`MatchedOps::sequences`], by communicator and direction.
type SequenceIds = FxHashMap<(CommKey, Option<[Rank; 2]>), u32>;
