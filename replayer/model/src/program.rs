//! A plan: the communicators, the ranks' matched ops on them, and each rank's program.

use std::collections::BTreeMap;

use commtrace_schemas::{GraphId, Group, Init, PgId, Rank, StreamId};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::matching::{Matching, RankRoutes};
use crate::sim::Move;
use crate::{
    Call, CallId, CommId, History, Job, LaneId, LaunchId, MarkId, MatchedOp, MatchedOpId, MatchedOps, OpId, Pace,
    Participant, QueueId, Segment, Selection, Sequence, Split, StepRange, Transfer, lower, time,
};

/// How a job is to be run, where that differs from how it ran.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Runs every group, a gloo one too, as an NCCL group that is created in this way.
    pub init: Option<Init>,
    /// Makes the host wait for one group's ops before it starts another group's.
    pub serialize_groups: bool,
    /// Says why the backend cannot run an op, if it cannot.
    pub refuses: Option<fn(&Transfer) -> Option<String>>,
    /// Without one, each call follows the last at once.
    pub pace: Option<Pace>,
    /// An op is left out unless it lies in these steps on all its ranks.
    pub steps: StepRange,
    /// Whether each graph launch is kept together, as a [`Instr::Graph`].
    pub graphs: bool,
}

impl Options {
    pub fn runs_on_host(&self, group: &Group) -> bool {
        self.init.is_none() && group.runs_on_host()
    }

    pub fn is_eager(&self, group: &Group) -> bool {
        self.runs_on_host(group) || self.init.unwrap_or(group.init) == Init::Eager
    }

    pub fn has_pairs(&self, group: &Group) -> bool {
        self.init.map_or_else(|| group.has_pairs(), |init| init != Init::Eager)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub comms: Vec<Comm>,
    /// For each of those that is a [`CommKind::Split`].
    pub splits: BTreeMap<CommId, Split>,
    pub matched_ops: MatchedOps,
    /// By rank.
    pub programs: Vec<Program>,
    /// The ops that are in no program.
    pub skips: Vec<Skip>,
    /// The calls that it is made of.
    pub selection: Selection,
    pub steps: StepRange,
    /// By rank.
    pub(crate) routes: Vec<RankRoutes>,
    /// By rank and lane.
    pub(crate) moves: Vec<Vec<Vec<Move>>>,
}

/// A communicator. On each rank, its launches run one after another in the order in which they were made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comm {
    pub pg_id: PgId,
    pub kind: CommKind,
    pub ranks: Vec<Rank>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CommKind {
    /// The group's own.
    Group,
    /// The one that two ranks use for sends and receives outside batches, if their group has such pairs.
    Pair,
    /// Carries gloo messages from the first of its ranks to the last, so that they hold up nothing else.
    Channel,
    /// No communicator, but a [`Split`] of one. It has the parent's ranks, and the id of the group that is asked for.
    Split,
}

#[derive(Clone, Debug)]
pub struct Skip {
    pub participant: Participant,
    pub reason: String,
    /// How many ops it stands for.
    pub repeats: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub rank: Rank,
    /// Each lane's instructions. When all lanes have run out, the rank waits for its queues to empty.
    pub lanes: Vec<Vec<Line>>,
    pub launches: Vec<Launch>,
    pub queues: usize,
    /// The queues that are streams of the job, and not a communicator's.
    pub job_streams: Vec<QueueId>,
    /// By queue. Lower is more urgent.
    pub priorities: Vec<i32>,
    pub marks: usize,
}

/// An instruction, and the call that it comes from. The lines of one call stand together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Line {
    pub call: Option<CallId>,
    pub instr: Instr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Instr {
    /// Creates a communicator, or joins a split. The host stops until all its ranks have come.
    Connect(CommId),
    /// Puts an op or a batch in its queue. If it is a first use, the host stops until its partners have come.
    Launch(LaunchId),
    /// Sets a mark to the point that a queue has been filled to.
    Mark(MarkId, QueueId),
    /// Makes a queue wait until the point that a mark now holds has been passed.
    Await(MarkId, QueueId),
    /// Stops the host until that point has been passed.
    Block(MarkId),
    /// Stops the host until another lane has run this many of its lines.
    After(LaneId, u32),
    /// Keeps the host busy for this many ns.
    Pause(u64),
    /// Keeps the queue of one of the job's streams busy for this many ns, once it has come this far.
    Compute(QueueId, StreamId, u64),
    /// Says that this many of the next lines are a launch of a graph on a queue. They start from that queue and end in
    /// it, and share no mark with other lines. A backend may run them one by one all the same.
    Graph(GraphId, QueueId, u32),
    /// Ends a step, on a stream.
    Step(StreamId),
    /// Begins the first step. In later rounds, the last step's end does that.
    FirstStep(StreamId),
    /// Stands for a call that needs nothing done.
    Pass,
}

/// Ops that start together, and that leave their queue when the last of them is complete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub call: CallId,
    pub comm: CommId,
    pub queue: QueueId,
    /// This rank's launch before it on the same communicator.
    pub previous: Option<LaunchId>,
    pub parts: SmallVec<[Part; 1]>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Part {
    pub op: OpId,
    pub matched: MatchedOpId,
    /// Its position in the matched op.
    pub position: u32,
    /// Whether its matched op [connects](MatchedOp::connects).
    pub first_use: bool,
}

impl Plan {
    /// The plan that a backend runs.
    pub fn new(job: &Job, options: &Options) -> Self {
        let is_chosen =
            |history: &History, segment: Segment<'_>| history.window(options.steps).0.contains(&segment.range().start);
        let selection = match options.steps == StepRange::default() {
            true => Selection::default(),
            false => Selection::without_repeats(job, options.steps, is_chosen),
        };
        let mut matching = Matching::new(job, options, &selection).judged(job, options, &selection);
        matching.prepare_for_custom_ops(job, options);
        Self::lowered(job, matching, options, selection)
    }

    /// A plan that only [`crate::simulate`] can run: its lanes have no lines, which are most of a plan's size.
    /// Its custom ops need no communicator to be created, as in the job.
    pub fn for_simulation(job: &Job, options: &Options) -> Self {
        Self::for_simulation_of(job, options, Selection::distinct(job, options.steps))
    }

    /// The same for any selection. By default, one leaves out what only repeats what came before.
    pub fn for_simulation_of(job: &Job, options: &Options, selection: Selection) -> Self {
        Self::lowered(job, Matching::new(job, options, &selection).judged(job, options, &selection), options, selection)
    }

    /// A plan without programs, whose matched ops are not judged. It has all ops that can have times of their own.
    pub fn of_matched_ops(job: &Job, options: &Options) -> Self {
        let selection = match job.ranks.iter().any(|history| history.calls.has_launches()) {
            true => Selection::without_repeats(job, options.steps, |_, segment| {
                segment.has_issues() && !segment.is_opaque()
            }),
            false => Selection::default(),
        };
        Self::of_matched_ops_in(job, options, selection)
    }

    pub fn of_matched_ops_in(job: &Job, options: &Options, selection: Selection) -> Self {
        Self::from_parts(Matching::new(job, options, &selection), selection, options.steps, Default::default())
    }

    fn lowered(job: &Job, matching: Matching, options: &Options, selection: Selection) -> Self {
        let arrivals = options.pace.as_ref().map(|_| time::last_arrivals(job, &matching.matched_ops));
        let lower = |history: &History| {
            let arrivals = arrivals.as_ref().map(|by_rank| &by_rank[history.rank.index()]);
            let mut program = lower::lower(job, history, &matching, &selection, arrivals, options);
            if !matching.is_for_backend && program.lanes.iter().all(Vec::is_empty) {
                program.lanes = Vec::new();
            }
            let moves = Move::of(&program.lanes);
            if !matching.is_for_backend {
                program.lanes.fill_with(Vec::new);
            }
            (program, moves)
        };
        let programs = job.ranks.par_iter().map(lower).unzip();
        Self::from_parts(matching, selection, options.steps, programs)
    }

    fn from_parts(
        matching: Matching,
        selection: Selection,
        steps: StepRange,
        (programs, moves): (Vec<Program>, Vec<Vec<Vec<Move>>>),
    ) -> Self {
        let Matching { comms, splits, matched_ops, skips, routes, .. } = matching;
        Self { comms, splits: splits.by_id, matched_ops, programs, skips, selection, steps, routes, moves }
    }

    #[inline]
    pub fn comm(&self, id: CommId) -> &Comm {
        &self.comms[id.index()]
    }

    #[inline]
    pub fn matched(&self, id: MatchedOpId) -> MatchedOp<'_> {
        self.matched_ops.get(id)
    }

    #[inline]
    pub fn program(&self, rank: Rank) -> &Program {
        &self.programs[rank.index()]
    }

    /// The matched ops that a call's ops are in, if it is selected, each with the rank's position there.
    pub fn matched_ops_of<'a>(&'a self, rank: Rank, call: Call<'a>) -> impl Iterator<Item = (MatchedOp<'a>, usize)> {
        let (routes, ops) = (&self.routes[rank.index()], call.issue().map_or(&[][..], |issue| &issue.ops));
        let mut earlier = FxHashMap::<usize, usize>::default();
        ops.iter().filter_map(move |&op| {
            let route = routes.table.get(op, ops.len() > 1)?;
            let (sequence, position) =
                (&self.matched_ops.sequences[routes.places[route].0 as usize], routes.places[route].1 as usize);
            let before =
                if ops.len() > 1 { *earlier.entry(route).and_modify(|count| *count += 1).or_default() } else { 0 };
            let ordinal = sequence.ops(position).partition_point(|&(other, _)| other < call.id) + before;
            (sequence.ops(position).get(ordinal)?.0 == call.id)
                .then(|| (self.matched(sequence.ids()[ordinal]), position))
        })
    }

    /// The sequences that a rank has ops in, each as its place in [`MatchedOps::sequences`], with the rank's position.
    pub fn sequences_of(&self, rank: Rank) -> impl Iterator<Item = (usize, usize)> {
        self.routes[rank.index()].places.iter().map(|&(sequence, position)| (sequence as usize, position as usize))
    }

    /// How many places a message's receiver is after its sender, around their communicator. For a collective it is 0.
    pub fn distance(&self, matched: MatchedOp<'_>) -> usize {
        let ranks = &self.comm(matched.comm).ranks;
        let position = |rank| ranks.binary_search(&rank).ok().or_else(|| ranks.iter().position(|&it| it == rank));
        let [from, to] = matched.message.map_or([0; 2], |pair| pair.map(|rank| position(rank).unwrap_or(0)));
        (to + ranks.len() - from) % ranks.len()
    }

    /// The ranks that a matched op needs, by position.
    pub fn ranks_of<'a>(&'a self, matched: MatchedOp<'a>) -> &'a [Rank] {
        self.ranks_in(matched.sequence)
    }

    /// The same for all of a sequence's.
    pub fn ranks_in<'a>(&'a self, sequence: &'a Sequence) -> &'a [Rank] {
        sequence.message.as_ref().map_or(&self.comm(sequence.comm).ranks, |pair| pair)
    }
}

impl Instr {
    /// How long it keeps the host or a stream busy, if it is a gap.
    #[inline]
    pub fn gap_ns(self) -> Option<u64> {
        if let Self::Pause(ns) | Self::Compute(_, _, ns) = self { Some(ns) } else { None }
    }
}

impl Program {
    #[inline]
    pub fn launch(&self, id: LaunchId) -> &Launch {
        &self.launches[id.index()]
    }
}
