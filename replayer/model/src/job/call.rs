//! One thing that a rank's host did: a view of its template and its row.

use commtrace_schemas::{EventId, OpKey, PgId, StackId, StreamId, ThreadId};

use super::calls::{
    BlockEntry, CALLED, Columns, DONE, DURATION, INPUT, NUMBER, OUTPUT, QUEUED, RETURNED, SEEN, SEQ, from_relative,
};
use super::template::{State, Template};
use super::{Action, Addresses, GraphRun, Issue, Segment, WaitCall};
use crate::{CallId, LaneId};

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub id: CallId,
    pub segment: Segment<'a>,
    entry: &'a BlockEntry,
    template: &'a Template,
}

/// When a stream was seen at a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Seen {
    #[default]
    Never,
    Reaching(u64),
    Past(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Completion {
    pub done_ns: Option<u64>,
    /// From ready to done.
    pub duration_ns: Option<u64>,
    /// From the caller's stream reaching the call to ready.
    pub queued_ns: Option<u64>,
}

/// How the library ran an op.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Algorithm {
    pub name: Option<String>,
    pub protocol: Option<String>,
}

/// Whether the host came back from a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Return {
    /// The trace does not say that it did. A source that has no `return` records leaves every call so.
    Open,
    Returned,
    Failed,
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
    pub work: super::StepWork,
}

/// A call, or the step mark with this index.
#[derive(Clone, Copy)]
pub enum Moment<'a> {
    Call(Call<'a>),
    Step(usize),
}

impl Completion {
    #[inline]
    pub fn ready_ns(self) -> Option<u64> {
        Some(self.done_ns?.saturating_sub(self.duration_ns?))
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(super) fn new(segment: Segment<'a>, index: usize) -> Self {
        let entry = &segment.block.entries[index - segment.row.first_call as usize];
        Self { id: CallId(index as u32), segment, entry, template: &segment.calls.templates[entry.template as usize] }
    }

    #[inline]
    pub fn action(self) -> &'a Action {
        &self.template.action
    }

    #[inline]
    pub fn issue(self) -> Option<&'a Issue> {
        if let Action::Issue(issue) = self.action() { Some(issue) } else { None }
    }

    #[inline]
    pub fn wait(self) -> Option<&'a WaitCall> {
        if let Action::Wait(wait) = self.action() { Some(wait) } else { None }
    }

    #[inline]
    pub fn thread(self) -> ThreadId {
        self.template.thread
    }

    #[inline]
    pub fn lane(self) -> LaneId {
        self.template.lane
    }

    /// For a call in a graph, where it was captured.
    #[inline]
    pub fn stack(self) -> Option<StackId> {
        self.template.stack
    }

    /// Where the host was when it made the call. For a call in a graph, where the graph was launched.
    #[inline]
    pub fn host_stack(self) -> Option<StackId> {
        self.graph_run().map_or(self.stack(), |run| run.stack)
    }

    /// Equal for the calls of one rank that differ only in their columns and outcomes. It counts from 0.
    #[inline]
    pub fn template_id(self) -> usize {
        self.entry.template as usize
    }

    /// The graph launch that it is part of.
    #[inline]
    pub fn graph_run(self) -> Option<GraphRun> {
        self.segment.graph_run()
    }

    #[inline]
    pub fn is_in_graph(self) -> bool {
        self.segment.block.graph.is_some()
    }

    /// Whether it belongs to the same graph launch as the call before it.
    #[inline]
    pub fn continues_graph(self) -> bool {
        self.is_in_graph() && self.id.0 > self.segment.row.first_call
    }

    /// Itself, and the rest of its graph launch if [`super::History::moments`] leaves that out.
    pub fn with_hidden(self) -> impl Iterator<Item = Self> {
        self.segment.calls_in(self.id.index()..if self.segment.is_opaque() { usize::MAX } else { self.id.index() + 1 })
    }

    /// The latest issue with a wait's key, or the latest record of the event that is waited for.
    #[inline]
    pub fn target_id(self) -> Option<CallId> {
        (self.template.distance > 0).then(|| CallId(self.id.0 - self.template.distance))
    }

    #[inline(always)]
    pub fn target(self) -> Option<Self> {
        self.other(self.target_id()?)
    }

    #[inline]
    pub fn next(self) -> Option<Self> {
        self.other(CallId(self.id.0.checked_add(1)?))
    }

    #[inline]
    pub fn returned(self) -> Return {
        match self.entry.state {
            state if state.has(State::RETURNED) => Return::Returned,
            state if state.has(State::FAILED) => Return::Failed,
            _ => Return::Open,
        }
    }

    /// Whether the trace says that its ops completed on the device.
    #[inline]
    pub fn is_done(self) -> bool {
        self.entry.state.has(State::DONE)
    }

    /// Whether there is a wait for any of its ops.
    #[inline]
    pub fn is_waited_for(self) -> bool {
        self.entry.state.has(State::WAITED | State::MEMBER_WAITED)
    }

    /// Whether one wait is for all its ops.
    pub fn is_wholly_waited_for(self) -> bool {
        self.entry.state.has(State::WAITED)
    }

    /// Whether the last wait for it was by its future.
    #[inline]
    pub fn has_future(self) -> bool {
        self.entry.state.has(State::BY_FUTURE)
    }

    #[inline(always)]
    pub fn t_ns(self) -> Option<u64> {
        self.columns().calls.get(self.row(), CALLED)
    }

    #[inline]
    pub fn returned_ns(self) -> Option<u64> {
        Some(from_relative(self.columns().calls.get(self.row(), RETURNED)?, self.t_ns()))
    }

    /// The key of an op, or of the op that is waited for.
    pub fn key(self) -> Option<OpKey> {
        let (seq, is_p2p) = match self.action() {
            Action::Issue(issue) => {
                (self.captured_number().or_else(|| self.columns().issues.get(self.issue_row(), SEQ)), issue.is_p2p)
            }
            Action::Wait(wait) => (self.target().map_or_else(|| self.number(), |it| Some(it.key()?.seq)), wait.is_p2p),
            _ => return None,
        };
        Some(OpKey { seq: seq?, is_p2p, pg_id: self.action().pg_id()? })
    }

    /// The group that it creates or destroys.
    pub fn group(self) -> Option<PgId> {
        let listed = || self.segment.calls.creations.group_of(self.id);
        let group = || self.number().map(|id| PgId(id as u32)).or_else(listed);
        matches!(self.action(), Action::NewGroup | Action::DestroyGroup).then(group)?
    }

    /// The group that it issues ops on, waits on, creates or destroys.
    pub fn pg_id(self) -> Option<PgId> {
        self.action().pg_id().or_else(|| self.group())
    }

    /// The group that it creates.
    pub fn new_group(self) -> Option<PgId> {
        matches!(self.action(), Action::NewGroup).then(|| self.group())?
    }

    /// The event that it records or waits for.
    #[inline]
    pub fn event(self) -> Option<EventId> {
        use Action::{EventRecord, HostSync, StreamWait};
        let has_one =
            matches!(self.action(), EventRecord { .. } | StreamWait { .. } | HostSync { has_event: true, .. });
        Some(EventId(has_one.then(|| self.number())?? as u32))
    }

    /// How long the work of an [`Action::Compute`] takes.
    pub fn compute_ns(self) -> Option<u64> {
        matches!(self.action(), Action::Compute { .. }).then(|| self.number())?
    }

    /// For a wait or a call about an event, what was measured on its stream.
    #[inline(always)]
    pub fn seen(self) -> Seen {
        if self.issue().is_some() {
            return Seen::Never;
        } else if self.is_in_graph() {
            return self.target_id().and_then(|op| self.first_wait_in_graph(op)).map_or(Seen::Never, Seen::Reaching);
        }
        let Some(seen) = self.columns().others.get(self.other_row(), SEEN) else { return Seen::Never };
        (if seen & 1 == 1 { Seen::Past } else { Seen::Reaching })(from_relative(seen >> 1, self.t_ns()))
    }

    /// How its ops completed, if the trace says that they did.
    #[inline(always)]
    pub fn done(self) -> Option<Completion> {
        match (self.is_done(), self.is_in_graph()) {
            (false, _) => None,
            (true, false) => Some(self.completion()),
            (true, true) => Some(self.completion_in_graph()),
        }
    }

    /// Its place in [`super::Calls::algorithms`], if the trace says how its op was run.
    pub(super) fn algorithm(self) -> Option<usize> {
        let by_call = &self.segment.calls.algorithm_by_call;
        by_call.binary_search_by_key(&self.id, |&(call, _)| call).ok().map(|at| by_call[at].1 as usize)
    }

    /// A whole launch's duration is not that of any op in it.
    fn completion_in_graph(self) -> Completion {
        self.own_completion()
            .unwrap_or_else(|| Completion { done_ns: self.completion().done_ns, ..Completion::default() })
    }

    /// For an op in a graph, what a `done` record of its own says.
    pub(super) fn own_completion(self) -> Option<Completion> {
        (!self.segment.is_opaque()).then(|| self.segment.calls.captured_completions.get(&self.id).copied())?
    }

    /// When a stream reached the first wait for an op of its graph launch.
    pub(super) fn first_wait_in_graph(self, op: CallId) -> Option<u64> {
        (!self.segment.is_opaque()).then(|| self.segment.calls.captured_waits.get(&op).copied())?
    }

    /// How the graph launch that it is part of completed, if the trace says that it did.
    #[inline]
    pub fn launch_done(self) -> Option<Completion> {
        self.segment.block.graph?.is_done.then(|| self.completion())
    }

    /// Those of one of its ops.
    #[inline]
    pub fn addresses(self, member: usize) -> Addresses {
        let (Columns { issues, batches, members, .. }, row) = (self.columns(), self.issue_row());
        match (&self.template.captured, member) {
            (Some(captured), _) => captured.addresses[member],
            (None, 0) => Addresses { input: issues.get(row, INPUT), output: issues.get(row, OUTPUT) },
            (None, _) => {
                let row = batches.get(row, 0).unwrap_or(0) as usize + member - 1;
                Addresses { input: members.get(row, INPUT), output: members.get(row, OUTPUT) }
            }
        }
    }

    #[inline(always)]
    fn completion(self) -> Completion {
        let (issues, row, called_ns) = (&self.columns().issues, self.issue_row(), self.t_ns());
        let done_ns = issues.get(row, DONE).map(|relative| from_relative(relative, called_ns));
        Completion { done_ns, duration_ns: issues.get(row, DURATION), queued_ns: issues.get(row, QUEUED) }
    }

    #[inline(always)]
    fn other(self, id: CallId) -> Option<Self> {
        match self.segment.range().contains(&id.index()) {
            true => Some(Self::new(self.segment, id.index())),
            false => self.segment.calls.get(id),
        }
    }

    #[inline]
    fn captured_number(self) -> Option<u64> {
        self.template.captured.as_ref().map(|captured| captured.number)
    }

    #[inline]
    fn number(self) -> Option<u64> {
        self.captured_number().or_else(|| self.columns().others.get(self.other_row(), NUMBER))
    }

    #[inline]
    fn columns(self) -> &'a Columns {
        &self.segment.calls.columns
    }

    #[inline]
    fn row(self) -> usize {
        let offset = if self.is_in_graph() { 0 } else { self.id.0 - self.segment.row.first_call };
        (self.segment.row.first_row + offset) as usize
    }

    #[inline]
    fn issue_row(self) -> usize {
        (self.segment.row.first_issue_row + if self.is_in_graph() { 0 } else { self.entry.issues_before }) as usize
    }

    #[inline]
    fn other_row(self) -> usize {
        self.row() - self.issue_row()
    }
}
