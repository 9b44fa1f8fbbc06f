//! What a call has in common with its repeats.

use commtrace_schemas::{GraphId, PgId, StackId, StreamId, ThreadId};
use smallvec::SmallVec;

use crate::{LaneId, OpId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Template {
    pub action: Action,
    pub thread: ThreadId,
    pub lane: LaneId,
    pub stack: Option<StackId>,
    /// How many calls earlier the op or the event is for which it waits, or 0.
    pub distance: u32,
    /// For a call in a graph, what the columns hold for any other.
    pub captured: Option<Box<Captured>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Captured {
    /// Its key's `seq`, or its event's id.
    pub number: u64,
    /// By member.
    pub addresses: SmallVec<[Addresses; 1]>,
}

/// Where an op's buffers are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Addresses {
    pub input: Option<u64>,
    /// Absent where it is the input's.
    pub output: Option<u64>,
}

/// What a call does. [`super::Call`] has the numbers that change from one such call to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Issue(Issue),
    Wait(WaitCall),
    NewGroup,
    DestroyGroup,
    EventRecord {
        stream: StreamId,
    },
    StreamWait {
        stream: StreamId,
    },
    Compute {
        stream: StreamId,
    },
    /// The host waits for an event, or else for a stream, or else for the whole device.
    HostSync {
        stream: Option<StreamId>,
        has_event: bool,
    },
}

/// An op, or a batch of ops.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Issue {
    pub pg_id: PgId,
    pub is_p2p: bool,
    /// Never empty.
    pub ops: SmallVec<[OpId; 4]>,
    pub stream: StreamId,
    /// That of its first op.
    pub is_async: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WaitCall {
    /// Absent if its source gives it no key.
    pub pg_id: Option<PgId>,
    pub is_p2p: bool,
    pub member: Option<u32>,
    pub stream: StreamId,
    pub blocks: bool,
    /// Whether the job took the op's future. Its callbacks then run after the op and before this wait.
    pub by_future: bool,
}

/// A launch of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphRun {
    pub graph: GraphId,
    /// Where the graph was launched.
    pub stack: Option<StackId>,
    pub stream: StreamId,
    pub thread: ThreadId,
    pub lane: LaneId,
}

/// What became of a call, as a set of flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct State(pub u8);

impl State {
    pub const RETURNED: u8 = 1;
    pub const FAILED: u8 = 2;
    /// A `done` record speaks of it.
    pub const DONE: u8 = 4;
    /// There is a wait for all its ops, or one for a single member.
    pub const WAITED: u8 = 8;
    pub const MEMBER_WAITED: u8 = 16;
    /// The last wait for it was by its future.
    pub const BY_FUTURE: u8 = 32;

    #[inline]
    pub fn has(self, flags: u8) -> bool {
        self.0 & flags != 0
    }

    /// Sets [`Self::RETURNED`], [`Self::FAILED`] or neither.
    #[inline]
    pub fn set_return(&mut self, flag: u8) {
        self.0 = self.0 & !(Self::RETURNED | Self::FAILED) | flag;
    }

    /// The flags that a wait gives its op.
    pub fn of_wait(wait: &WaitCall) -> u8 {
        (if wait.member.is_some() { Self::MEMBER_WAITED } else { Self::WAITED })
            | if wait.by_future { Self::BY_FUTURE } else { 0 }
    }

    /// Adds flags that came of [`Self::of_wait`], or [`Self::DONE`].
    #[inline]
    pub fn add(&mut self, flags: u8) {
        let replaced = if flags & (Self::WAITED | Self::MEMBER_WAITED) != 0 { Self::BY_FUTURE } else { 0 };
        self.0 = self.0 & !replaced | flags;
    }
}

impl Action {
    /// Whether it never blocks, and so has no `return` record.
    #[inline]
    pub fn is_instant(&self) -> bool {
        matches!(self, Self::EventRecord { .. } | Self::StreamWait { .. } | Self::Compute { .. })
    }

    /// The stream that it is given to, or waits for.
    pub fn stream(&self) -> Option<StreamId> {
        match *self {
            Self::Issue(Issue { stream, .. })
            | Self::Wait(WaitCall { stream, .. })
            | Self::EventRecord { stream }
            | Self::StreamWait { stream }
            | Self::Compute { stream } => Some(stream),
            Self::HostSync { stream, .. } => stream,
            Self::NewGroup | Self::DestroyGroup => None,
        }
    }

    /// The group of an op, or of the op that is waited for.
    #[inline]
    pub fn pg_id(&self) -> Option<PgId> {
        match self {
            Self::Issue(issue) => Some(issue.pg_id),
            Self::Wait(wait) => wait.pg_id,
            _ => None,
        }
    }
}
