//! A job as bars on tracks, with all ranks on one clock. The dashboard draws it, and Perfetto's file holds it.

mod bars;

use commtrace_model::{Action, Call, CallId, History, LaneId, MatchedOpId};
use commtrace_schemas::{OpKey, PgId, Rank, StreamId};

use super::{Split, Times};
use crate::findings::wait_graph::unfinished;
use crate::{count, fold_ranks};

pub struct Timeline<'a> {
    times: &'a Times<'a>,

    /// By rank, the calls that it never got through.
    unfinished: Vec<Vec<CallId>>,
    /// What is time 0, on rank 0's clock. A trace without times has none.
    origin_ns: Option<i128>,
}

/// One rank's arrival at one op.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub call: CallId,
    pub matched: MatchedOpId,
    /// If it is known when each rank was ready.
    pub timing: Option<Timing>,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub last_rank: Rank,
    pub waiting_ns: u64,
    pub transfer_ns: Option<u64>,
    /// How long after the matched op's median rank this one was ready, or of two ranks after the first.
    pub lag_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Track {
    Steps,
    Host(LaneId),
    Stream(StreamId),
    /// A communicator's own stream, or gloo's threads for a group.
    Group(PgId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum What {
    Step(usize),
    StartUp(PgId),
    /// An op, or a batch.
    Op(CallId),
    /// A graph's launch, by its first call.
    Graph(CallId),
    /// A stream or the host stands still in a wait, a sync or a group's creation.
    Held(CallId),
    /// The rank stands still outside any call.
    Stall,
    /// The rank waits for work.
    Idle,
    /// Where a rank that did not finish ends.
    End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bar {
    pub what: What,
    pub track: Track,
    /// Bars of one track that overlap have different rows.
    pub row: u32,
    pub start_ns: u64,
    /// It is `start_ns` where only the time of the call is known.
    pub end_ns: u64,
    /// Whether it never ended. It then lasts as long as its rank, unless it was queued behind another such.
    pub is_open: bool,
    /// For an op, the first wait for it, and how long that held the rank up.
    pub wait: Option<(CallId, Option<u64>)>,
}

/// Equal for the bars of one rank that have the same name, group, size, stack and peers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Look {
    /// A call's template, and whether the call is selected.
    Call(usize, bool),
    /// A launch's block.
    Graph(usize),
    Other(What),
}

impl What {
    pub fn call(self) -> Option<CallId> {
        match self {
            Self::Op(call) | Self::Graph(call) | Self::Held(call) => Some(call),
            _ => None,
        }
    }

    /// The key of the op that it is, or waits for.
    pub fn key(self, history: &History) -> Option<OpKey> {
        match self {
            Self::Op(call) | Self::Held(call) => history.call(call).key(),
            _ => None,
        }
    }

    pub fn name(self, history: &History) -> String {
        match self {
            Self::Step(number) => match history.step_work(number) {
                work if work.kind == <_>::default() => format!("step {number}"),
                work => format!("step {number}: {}", work.kind),
            },
            Self::Idle => "waits for work".to_owned(),
            Self::StartUp(pg_id) => format!("start-up of group {pg_id}"),
            Self::Graph(_) => "graph launch".to_owned(),
            Self::Stall => "stands still".to_owned(),
            Self::End => history.end.state.to_string(),
            Self::Op(call) | Self::Held(call) => match history.call(call).action() {
                Action::Issue(issue) if issue.ops.len() > 1 => format!("batch of {}", count(issue.ops.len(), "op")),
                Action::Issue(issue) => {
                    let op = history.shape(issue.ops[0]);
                    op.name.clone().unwrap_or_else(|| op.kind.to_string())
                }
                Action::NewGroup => "new_group".to_owned(),
                Action::DestroyGroup => "destroy_process_group".to_owned(),
                Action::HostSync { .. } => "sync".to_owned(),
                _ => "wait".to_owned(),
            },
        }
    }

    /// What an op moves: for each member, the larger of its input and its output.
    pub fn bytes(self, history: &History) -> Option<u64> {
        let Self::Op(call) = self else { return None };
        let ops = history.call(call).issue()?.ops.iter();
        ops.map(|&id| history.ops.size(id)).reduce(u64::saturating_add)
    }

    /// Where it was called from.
    pub fn stack(self, history: &History) -> Option<commtrace_schemas::StackId> {
        let call = history.call(self.call()?);
        if matches!(self, Self::Graph(_)) { call.graph_run()?.stack } else { call.stack() }
    }
}

impl Arrival {
    /// That of the member of a batch which waited longest.
    pub fn longest(members: &[Self]) -> Option<Timing> {
        members.iter().filter_map(|it| it.timing).max_by_key(|timing| timing.waiting_ns)
    }
}

impl Track {
    pub fn name(self) -> String {
        match self {
            Self::Steps => "steps".to_owned(),
            Self::Host(LaneId(0)) => "host".to_owned(),
            Self::Host(LaneId(lane)) => format!("thread {lane}"),
            Self::Stream(stream) => format!("stream {stream}"),
            Self::Group(pg_id) => format!("group {pg_id}"),
        }
    }
}

impl<'a> Timeline<'a> {
    pub fn new(times: &'a Times<'a>) -> Self {
        let first_ns = |history: &History| {
            let made = history.communicators.iter().filter_map(|(end, it)| (*end)?.checked_sub(it.duration_ns?));
            let marks = history.steps.first().and_then(|step| step.t_ns);
            let first = history.calls.iter().find_map(|call| call.t_ns()).into_iter().chain(marks).chain(made).min()?;
            Some(times.matched.clocks.aligned(history.rank, first).into())
        };
        let origin_ns = times.job.ranks.iter().filter_map(first_ns).min();
        Self { times, unfinished: unfinished(times.job), origin_ns }
    }

    /// Whether it has times. If not, each op takes a microsecond, in its rank's order.
    pub fn is_timed(&self) -> bool {
        self.origin_ns.is_some()
    }

    /// In the order of its calls.
    pub fn arrivals(&self, rank: Rank) -> impl Iterator<Item = Arrival> {
        let issues = self.times.plan.selection.issues(self.times.job.rank(rank));
        issues.flat_map(move |(call, _)| self.arrivals_of(rank, call))
    }

    pub fn look(&self, history: &History, what: What) -> Look {
        match what {
            What::Op(id) | What::Held(id) => {
                Look::Call(history.call(id).template_id(), self.times.plan.selection.contains(history, id))
            }
            What::Graph(id) => Look::Graph(history.call(id).segment.block_id()),
            other => Look::Other(other),
        }
    }

    /// One for each member of an op's batch.
    pub fn arrivals_at(&self, rank: Rank, what: What) -> impl Iterator<Item = Arrival> {
        let call = if let What::Op(call) = what { Some(self.times.job.rank(rank).call(call)) } else { None };
        call.into_iter().flat_map(move |call| self.arrivals_of(rank, call))
    }

    fn arrivals_of(&self, rank: Rank, call: Call<'a>) -> impl Iterator<Item = Arrival> {
        self.times.plan.matched_ops_of(rank, call).map(move |(matched, _)| {
            let timing = self.times.of(matched).and_then(|time| {
                let Split { ready_ns, waiting_ns, transfer_ns } =
                    self.times.split(self.times.job.rank(rank), call, &time)?;
                let lag_ns = time.median_lag_ns.saturating_sub(time.last_ready_ns.abs_diff(ready_ns));
                Some(Timing { last_rank: time.last_rank, waiting_ns, transfer_ns, lag_ns })
            });
            Arrival { call: call.id, matched: matched.id, timing }
        })
    }

    /// The peers of an op's messages, as text. The partners of a collective are its group.
    pub fn peers(&self, rank: Rank, what: What) -> Option<String> {
        let pairs = self.arrivals_at(rank, what).filter_map(|it| self.times.plan.matched(it.matched).message);
        let peers = Vec::from_iter(pairs.map(|[from, to]| if from == rank { to } else { from }));
        (!peers.is_empty()).then(|| fold_ranks(&peers))
    }
}
