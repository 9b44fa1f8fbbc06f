//! One thing that a rank's host did. A large job has tens of millions, so each byte of a [`Call`] counts.

use commtrace_schemas::{EventId, GraphId, OpKey, PgId, StackId, StreamId};

use super::{Members, Row, Time};
use crate::{CallId, LaneId};

#[derive(Clone, Debug)]
pub struct Call {
    pub action: Action,
    pub lane: LaneId,
    pub(super) made: Time,
    pub returned: Return,
    /// For a call in a graph, where it was captured.
    pub stack: Option<StackId>,
    /// In [`super::History::graph_runs`].
    pub graph_run: Option<Row>,
    /// For a wait or a call about an event, what was measured on its stream.
    pub seen: Seen,
}

/// When a stream was seen at a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Seen {
    #[default]
    Never,
    Reaching(Time),
    Past(Time),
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
    pub ops: Members,
    pub stream: StreamId,
    /// Set if the trace says that it completed on the device. [`super::History::done`] says when.
    pub done: Option<Row>,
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
    Returned(Time),
    Failed(Time),
}

/// A launch of a graph.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GraphRun {
    pub graph: GraphId,
    /// Where the graph was launched.
    pub stack: Option<StackId>,
    pub stream: StreamId,
    /// How the whole launch completed, if the trace says that it did.
    pub done: Option<Row>,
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
            Self::Returned(time) | Self::Failed(time) => time.get(),
        }
    }
}

impl Call {
    pub fn t_ns(&self) -> Option<u64> {
        self.made.get()
    }

    pub fn issue(&self) -> Option<&Issue> {
        if let Action::Issue(issue) = &self.action { Some(issue) } else { None }
    }

    pub fn wait(&self) -> Option<&WaitCall> {
        if let Action::Wait(wait) = &self.action { Some(wait) } else { None }
    }
}
