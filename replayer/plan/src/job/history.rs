//! What one rank did.

use commtrace_schemas::{
    Communicator, Device, End, EventId, Frame, GraphId, Op, OpKey, PgId, Process, Rank, Stack, StackId, Stall,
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
}

/// The end of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepMark {
    /// How many calls come before it.
    pub calls: usize,
    pub lane: LaneId,
    pub t_ns: Option<u64>,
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
