//! What one rank did.

use commtrace_schemas::{
    Clock, Communicator, Device, End, EventId, Frame, GraphId, Op, OpKey, PgId, Process, Rank, Stack, StackId, Stall,
    StepSource, StreamId,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{CallId, LaneId, OpId};

#[derive(Clone, Debug, Default)]
pub struct History {
    pub rank: Rank,
    pub process: Process,
    pub device: Option<Device>,
    pub stacks: FxHashMap<StackId, Stack>,
    /// Each op once, also one that a graph runs many times. A receive from any source has its `peer` filled in.
    pub ops: Vec<Op>,
    /// The receives from any source whose `peer` is a guess, because the trace does not say.
    pub guessed_sources: Vec<OpId>,
    /// In the rank's order. Each graph launch is replaced by the graph's body.
    pub calls: Vec<Call>,
    pub steps: Vec<StepMark>,
    pub step_source: StepSource,
    /// Each with the time at which it was ready.
    pub communicators: Vec<(Option<u64>, Communicator)>,
    /// Each graph launch's completion, by its number less one.
    pub graph_runs: Vec<Option<Completion>>,
    /// The streams whose priority is not 0.
    pub priorities: FxHashMap<StreamId, i32>,
    /// What the trace says of the rank's clock, each with its time.
    pub clocks: Vec<(Option<u64>, Clock)>,
    /// Where its threads were when it stalled, if it made no call afterwards.
    pub stall: Option<Stall>,
    /// A history stops at the first hole in the records, and its end is then unknown.
    pub end: End,
    pub end_ns: Option<u64>,
    /// What a reader should be told about this rank's records.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub action: Action,
    pub lane: LaneId,
    pub t_ns: Option<u64>,
    pub returned: Return,
    /// For a call in a graph, where it was captured.
    pub stack: Option<StackId>,
    pub graph_run: Option<GraphRun>,
    /// For a wait or a call about an event, what was measured on its stream.
    pub seen: Seen,
}

/// When a stream was seen at a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Seen {
    #[default]
    Never,
    Reaching(u64),
    Past(u64),
}

#[derive(Clone, Debug)]
pub enum Action {
    Issue(Issue),
    Wait(WaitCall),
    NewGroup(PgId),
    DestroyGroup(PgId),
    EventRecord {
        event: EventId,
        stream: StreamId,
    },
    StreamWait {
        event: EventId,
        stream: StreamId,
    },
    Compute {
        stream: StreamId,
        duration_ns: u64,
    },
    /// The host waits for a stream, for an event, or else for the whole device.
    HostSync {
        stream: Option<StreamId>,
        event: Option<EventId>,
    },
}

/// An op, or a batch of ops.
#[derive(Clone, Debug)]
pub struct Issue {
    pub key: OpKey,
    pub ops: SmallVec<[OpId; 4]>,
    pub stream: StreamId,
    /// Set if the trace says that it completed on the device.
    pub done: Option<Completion>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Completion {
    pub done_ns: Option<u64>,
    /// From ready to done.
    pub duration_ns: Option<u64>,
    /// From the caller's stream reaching the call to ready.
    pub queued_ns: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct WaitCall {
    pub key: Option<OpKey>,
    /// The latest [`Issue`] with that key. A wait that has none is unmatched.
    pub target: Option<CallId>,
    pub member: Option<u32>,
    pub stream: StreamId,
    pub blocks: bool,
    /// Whether the job took the op's future. Its callbacks then run after the op and before this wait.
    pub by_future: bool,
}

/// Whether the host came back from a call, and when.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Return {
    /// The trace does not say that it did. A source that has no `return` records leaves every call so.
    Open,
    Returned(Option<u64>),
    Failed(Option<u64>),
}

/// The graph launch that a call is part of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GraphRun {
    pub graph: GraphId,
    /// Among the rank's launches, from 1.
    pub number: u64,
    /// Where the graph was launched.
    pub stack: Option<StackId>,
    pub stream: StreamId,
}

/// The end of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepMark {
    /// How many calls come before it.
    pub calls: usize,
    pub lane: LaneId,
    pub t_ns: Option<u64>,
    pub stream: StreamId,
    pub seen: Seen,
}

/// A call, or the step mark with this index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Call(CallId),
    Step(usize),
}

impl Completion {
    pub fn ready_ns(self) -> Option<u64> {
        Some(self.done_ns?.saturating_sub(self.duration_ns?))
    }
}

impl Action {
    /// Whether it never blocks, and so has no `return` record.
    pub fn is_instant(&self) -> bool {
        matches!(self, Self::EventRecord { .. } | Self::StreamWait { .. } | Self::Compute { .. })
    }

    /// The stream that it is given to, or waits for.
    pub fn stream(&self) -> Option<StreamId> {
        match *self {
            Self::Issue(Issue { stream, .. })
            | Self::Wait(WaitCall { stream, .. })
            | Self::EventRecord { stream, .. }
            | Self::StreamWait { stream, .. }
            | Self::Compute { stream, .. } => Some(stream),
            Self::HostSync { stream, .. } => stream,
            Self::NewGroup(_) | Self::DestroyGroup(_) => None,
        }
    }
}

impl Return {
    pub fn t_ns(self) -> Option<u64> {
        match self {
            Self::Open => None,
            Self::Returned(t_ns) | Self::Failed(t_ns) => t_ns,
        }
    }
}

impl Call {
    pub fn issue(&self) -> Option<&Issue> {
        if let Action::Issue(issue) = &self.action { Some(issue) } else { None }
    }

    pub fn wait(&self) -> Option<&WaitCall> {
        if let Action::Wait(wait) = &self.action { Some(wait) } else { None }
    }
}

impl History {
    pub fn op(&self, id: OpId) -> &Op {
        &self.ops[id.index()]
    }

    pub fn call(&self, id: CallId) -> &Call {
        &self.calls[id.index()]
    }

    pub fn issues(&self) -> impl Iterator<Item = (CallId, &Issue)> {
        self.calls.iter().enumerate().filter_map(|(index, call)| Some((CallId::new(index), call.issue()?)))
    }

    /// The calls and step marks, in the rank's order.
    pub fn moments(&self) -> impl Iterator<Item = Moment> {
        let (mut calls, mut steps) = (0, 0);
        std::iter::from_fn(move || {
            if self.steps.get(steps).is_some_and(|step| step.calls <= calls) {
                steps += 1;
                return Some(Moment::Step(steps - 1));
            }
            calls += 1;
            (calls <= self.calls.len()).then(|| Moment::Call(CallId::new(calls - 1)))
        })
    }

    /// The lane and the time of a call or a step mark.
    pub fn place_of(&self, moment: Moment) -> (LaneId, Option<u64>) {
        match moment {
            Moment::Call(id) => (self.call(id).lane, self.call(id).t_ns),
            Moment::Step(index) => (self.steps[index].lane, self.steps[index].t_ns),
        }
    }

    /// Whether a call belongs to the same graph launch as the one before it.
    pub fn continues_graph(&self, id: CallId) -> bool {
        let run = self.call(id).graph_run;
        run.is_some() && id.index().checked_sub(1).is_some_and(|before| self.calls[before].graph_run == run)
    }

    /// Every op that ran, in order: one in a graph as often as the graph was launched.
    pub fn issued_ops(&self) -> impl Iterator<Item = &Op> {
        self.issues().flat_map(|(_, issue)| &issue.ops).map(|&id| self.op(id))
    }

    pub fn waits(&self) -> impl Iterator<Item = &WaitCall> {
        self.calls.iter().filter_map(Call::wait)
    }

    /// The innermost frame of the job's own code in a stack.
    pub fn site(&self, stack: Option<StackId>) -> Option<&Frame> {
        self.stacks.get(&stack?)?.site()
    }
}
