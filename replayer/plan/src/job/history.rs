//! What one rank did.

use std::sync::Arc;

use commtrace_schemas::{
    Clock, Communicator, Counts, Device, End, Frame, Op, Process, Rank, Stack, StackId, Stall, StepSource, StreamId,
};
use rustc_hash::FxHashMap;

use super::{Call, Completion, Creations, GraphRun, Issue, LeftOut, Moment, Ops, Row, StepMark, Time, WaitCall};
use crate::{CallId, LaneId, OpId};

#[derive(Clone, Debug, Default)]
pub struct History {
    pub rank: Rank,
    pub process: Process,
    pub device: Option<Device>,
    /// What it had issued before its records begin. All is 0 unless they begin in the middle of the job.
    pub before: Counts,
    /// Ranks share equal stacks.
    pub stacks: FxHashMap<StackId, Arc<Stack>>,
    /// Each op once, also one that a graph runs many times. A receive from any source has its `peer` filled in.
    pub ops: Ops,
    /// The receives from any source whose `peer` is a guess, because the trace does not say.
    pub guessed_sources: Vec<OpId>,
    /// In the rank's order. Each graph launch is replaced by the graph's body.
    pub calls: Vec<Call>,
    pub creations: Creations,
    /// What an abridged job lacks of the graphs' bodies.
    pub left_out: LeftOut,
    pub steps: Vec<StepMark>,
    pub step_source: StepSource,
    /// Each with the time at which it was ready.
    pub communicators: Vec<(Option<u64>, Communicator)>,
    /// In the rank's order.
    pub graph_runs: Vec<GraphRun>,
    /// The three times of each [`Completion`].
    pub(super) completions: Vec<[Time; 3]>,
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

impl History {
    /// An op's whole record. It is made anew, so [`Self::form`] is quicker.
    pub fn op(&self, id: OpId) -> Op {
        self.ops.record(id)
    }

    /// An op's record, with 0 for its key's `seq` and for its addresses. A custom op has the kind that it is like.
    #[inline]
    pub fn form(&self, id: OpId) -> &Op {
        self.ops.form(id)
    }

    #[inline]
    pub fn done(&self, issue: &Issue) -> Option<Completion> {
        issue.done.map(|row| self.completion(row))
    }

    #[inline]
    pub fn completion(&self, row: Row) -> Completion {
        let [done_ns, duration_ns, queued_ns] = self.completions[row.index()].map(Time::get);
        Completion { done_ns, duration_ns, queued_ns }
    }

    /// The graph launch that a call is part of.
    pub fn graph_run(&self, call: &Call) -> Option<GraphRun> {
        call.graph_run.map(|row| self.graph_runs[row.index()])
    }

    #[inline]
    pub fn call(&self, id: CallId) -> &Call {
        &self.calls[id.index()]
    }

    pub fn issues(&self) -> impl DoubleEndedIterator<Item = (CallId, &Issue)> {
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
            Moment::Call(id) => (self.call(id).lane, self.call(id).t_ns()),
            Moment::Step(index) => (self.steps[index].lane, self.steps[index].t_ns),
        }
    }

    /// Whether a call belongs to the same graph launch as the one before it.
    pub fn continues_graph(&self, id: CallId) -> bool {
        let run = self.call(id).graph_run;
        run.is_some() && id.index().checked_sub(1).is_some_and(|before| self.calls[before].graph_run == run)
    }

    /// The form of every op among its calls, in order: one in a graph as often as the graph was launched.
    pub fn issued_ops(&self) -> impl Iterator<Item = &Op> {
        self.issues().flat_map(|(_, issue)| &issue.ops).map(|&id| self.form(id))
    }

    /// How many ops ran, with those that an abridged job leaves out.
    pub fn op_count(&self) -> usize {
        let left_out = self.left_out.ops(0..usize::MAX).into_iter().map(|(_, times)| times);
        self.issues().map(|(_, issue)| issue.ops.len()).chain(left_out).sum()
    }

    pub fn waits(&self) -> impl Iterator<Item = &WaitCall> {
        self.calls.iter().filter_map(Call::wait)
    }

    /// The innermost frame of the job's own code in a stack.
    pub fn site(&self, stack: Option<StackId>) -> Option<&Frame> {
        self.stacks.get(&stack?)?.site()
    }
}
