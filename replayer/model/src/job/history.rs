//! What one rank did.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::Arc;

use commtrace_schemas::{
    Clock, Communicator, Counts, Device, End, Frame, GpuClocks, Handling, Op, OpKey, Process, Rank, StackId, Stall,
    StepSource, StreamId, ThreadId,
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Call, Calls, Hardware, HostSpans, Idle, Issue, Moment, Ops, Return, Segment, StepMark, Values, custom};
use crate::{CallId, LaneId, OpId};

/// Ranks without records share their data, and so do a job and its copies.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub rank: Rank,
    pub(super) data: Arc<RankData>,
}

#[derive(Clone, Debug, Default)]
pub struct RankData {
    pub process: Process,
    pub device: Option<Device>,
    /// What it had issued before its records begin. All is 0 unless they begin in the middle of the job.
    pub before: Counts,
    /// Ranks share equal stacks.
    pub stacks: FxHashMap<StackId, Arc<[Frame]>>,
    /// Each stack, with the call before which it was defined.
    pub stack_definitions: Vec<(StackId, CallId)>,
    /// A receive from any source has its `peer` filled in.
    pub ops: Ops,
    /// Whether any such `peer` is a guess, because the trace does not say.
    pub has_guessed_sources: bool,
    /// In the rank's order. Each graph launch is replaced by the graph's body.
    pub calls: Calls,
    /// The ops in its graphs, launched or not, in the order of their capture.
    pub captured_ops: Vec<(OpKey, OpId)>,
    pub steps: Vec<StepMark>,
    pub step_source: StepSource,
    /// Whether those come from `step` records, and not from the pattern of its calls.
    pub has_step_marks: bool,
    /// By lane, the thread at its head. It is empty if there is only the main one.
    pub lane_heads: Vec<ThreadId>,
    pub thread_names: BTreeMap<ThreadId, String>,
    /// The threads that run beside the job's work.
    pub background: Vec<ThreadId>,
    /// How many calls come before each step of an optimizer, whatever marks its steps.
    pub optimizer_steps: Vec<u32>,
    /// In order, each with its time and the call that it comes before. Exceptions that are over are left out, but for
    /// those of a group's creation.
    pub handling: Vec<(CallId, Option<u64>, Handling)>,
    pub host_spans: HostSpans,
    pub idle: Idle,
    /// Each with its time.
    pub gpu_clocks: Vec<(Option<u64>, GpuClocks)>,
    pub hardware: Hardware,
    pub values: Values,
    /// Each with the time at which it was ready.
    pub communicators: Vec<(Option<u64>, Communicator)>,
    /// The streams whose priority is not 0.
    pub priorities: FxHashMap<StreamId, i32>,
    /// What the trace says of the rank's clock, each with its time.
    pub clocks: Vec<(Option<u64>, Clock)>,
    /// Where its threads were when it stood still, if it did no work afterwards.
    pub stall: Option<Stall>,
    /// A history stops at the first hole in the records, and its end is then unknown.
    pub is_cut_off: bool,
    pub end: End,
    pub end_ns: Option<u64>,
    /// What a reader should be told about this rank's records.
    pub notes: Vec<String>,
}

impl Deref for History {
    type Target = RankData;

    #[inline]
    fn deref(&self) -> &RankData {
        &self.data
    }
}

impl History {
    pub fn data_mut(&mut self) -> &mut RankData {
        Arc::make_mut(&mut self.data)
    }

    /// See [`Ops::get`].
    #[inline]
    pub fn op(&self, id: OpId) -> Cow<'_, Op> {
        self.ops.get(id)
    }

    /// See [`Ops::shape`].
    #[inline]
    pub fn shape(&self, id: OpId) -> &Op {
        self.ops.shape(id)
    }

    /// The records of the ops that a call issues.
    pub fn op_records<'a>(&'a self, call: Call<'a>) -> impl Iterator<Item = (OpId, Op)> {
        call.issue().into_iter().flat_map(|issue| issue.ops.iter().enumerate()).map(move |(member, &id)| {
            let (op, addresses) = (self.op(id).into_owned(), call.addresses(member));
            let (key, kind) = (call.key().unwrap_or(op.key), custom::recorded_kind(&op));
            (id, Op { key, kind, in_addr: addresses.input, out_addr: addresses.output, ..op })
        })
    }

    #[inline]
    pub fn call(&self, id: CallId) -> Call<'_> {
        self.calls.get(id).expect("a call's id comes from its rank")
    }

    #[inline]
    pub fn issues(&self) -> impl DoubleEndedIterator<Item = (Call<'_>, &Issue)> + Clone {
        let segments = self.calls.segments().filter(|segment| segment.has_issues());
        segments.flat_map(|segment| segment.calls().filter_map(|call| Some((call, call.issue()?))))
    }

    /// The calls and step marks, in the rank's order. A graph launch's first call stands for all of it, unless the
    /// trace says how its ops completed one by one.
    #[inline]
    pub fn moments(&self) -> impl Iterator<Item = Moment<'_>> {
        self.moments_after(0)
    }

    /// The same without so many of the first marks, and the calls before them.
    #[inline]
    pub fn moments_after(&self, mut marks: usize) -> impl Iterator<Item = Moment<'_>> {
        let marks_by = |segment: Segment<'_>| self.steps.partition_point(|step| step.calls <= segment.range().start);
        let last_marks = self.calls.segments().next_back().map_or(0, marks_by).max(marks)..self.steps.len();
        let first_call = marks.checked_sub(1).map_or(0, |last| self.steps[last].calls);
        let moments = self
            .calls
            .segments_in(first_call..if first_call < self.calls.len() { usize::MAX } else { 0 })
            .flat_map(move |segment| {
                let (start, first_mark) = (segment.range().start, marks);
                marks += self.steps[marks..].iter().take_while(|step| step.calls <= start).count();
                let calls = segment.calls_in(start..if segment.is_opaque() { start + 1 } else { usize::MAX });
                (first_mark..marks).map(Moment::Step).chain(calls.map(Moment::Call))
            });
        moments.chain(last_marks.map(Moment::Step))
    }

    /// What sorts moments into the rank's order.
    pub fn place_in_order(&self, moment: Moment<'_>) -> (usize, usize) {
        match moment {
            Moment::Call(call) => (call.id.index(), usize::MAX),
            Moment::Step(index) => (self.steps[index].calls, index),
        }
    }

    /// The lane and the time of a call or a step mark.
    pub fn place_of(&self, moment: Moment<'_>) -> (LaneId, Option<u64>) {
        match moment {
            Moment::Call(call) => (call.lane(), call.t_ns()),
            Moment::Step(index) => (self.steps[index].lane, self.steps[index].t_ns),
        }
    }

    /// The ops of [`Calls::distinct`], each with how many it stands for. An op can come more than once.
    pub fn op_counts(&self) -> impl Iterator<Item = (OpId, usize)> {
        let issues = self.calls.distinct().filter_map(|(call, repeats)| Some((call.issue()?, repeats)));
        issues.flat_map(|(issue, repeats)| issue.ops.iter().map(move |&op| (op, repeats)))
    }

    /// How many ops ran.
    pub fn op_count(&self) -> usize {
        self.op_counts().map(|(_, repeats)| repeats).sum()
    }

    /// The waits among [`Calls::distinct`].
    pub fn distinct_waits(&self) -> impl Iterator<Item = (Call<'_>, usize)> {
        self.calls.distinct().filter(|(call, _)| call.wait().is_some())
    }

    /// Whether its source says when calls return, so that a call without a return was never left.
    pub fn has_returns(&self) -> bool {
        let shows_return = |call: Call<'_>| call.is_in_graph() || !call.action().is_instant();
        self.calls.distinct().any(|(call, _)| shows_return(call) && call.returned() != Return::Open)
    }

    /// The longest time between two of its ops or launches, start-up and waits for work aside, also before its
    /// records begin.
    pub fn longest_gap_ns(&self) -> u64 {
        let calls = self.moments().filter_map(|moment| if let Moment::Call(call) = moment { Some(call) } else { None });
        let (issues, mut last_ns) = (calls.filter(|call| call.issue().is_some() || call.is_in_graph()), None);
        let gaps = issues.filter_map(Call::t_ns).filter_map(|t_ns| Some(last_ns.replace(t_ns)?..t_ns));
        let gaps = gaps.skip(usize::from(!self.is_resumed())).filter(|gap| !self.idle.overlaps(gap));
        // Its counts do not tell such a wait from a gap.
        let before_ns = if self.idle.is_marked() { 0 } else { self.before.longest_gap_ns };
        gaps.map(|gap| gap.end.saturating_sub(gap.start)).fold(before_ns, u64::max)
    }

    /// Whether it had stood still for long enough to call that a stall.
    pub fn has_stall(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| !stall.early)
    }

    pub fn head_of(&self, lane: LaneId) -> ThreadId {
        self.lane_heads.get(lane.index()).copied().unwrap_or_default()
    }

    #[inline]
    pub fn is_in_background(&self, call: Call<'_>) -> bool {
        !self.background.is_empty() && self.background.contains(&self.head_of(call.lane()))
    }

    /// Its last op that is not of a thread in the background.
    pub fn last_issue(&self) -> Option<Call<'_>> {
        self.issues().map(|(call, _)| call).rfind(|&call| !self.is_in_background(call))
    }

    /// The lane that does the job's work: the one that marks steps, or else that moves the most data.
    pub fn work_lane(&self) -> LaneId {
        if let Some(mark) = self.steps.last().filter(|_| self.has_step_marks) {
            return mark.lane;
        }
        let mut bytes = vec![0u64; self.lane_heads.len()];
        for (call, repeats) in self.calls.distinct().take_while(|_| !self.lane_heads.is_empty()) {
            let Some(issue) = call.issue().filter(|_| !self.is_in_background(call)) else { continue };
            let (sum, size) =
                (&mut bytes[call.graph_run().map_or(call.lane(), |run| run.lane).index()], self.ops.size(issue.ops[0]));
            *sum = sum.saturating_add(size.max(1).saturating_mul(repeats as u64));
        }
        LaneId::new((0..bytes.len()).rev().max_by_key(|&lane| bytes[lane]).unwrap_or(0))
    }

    /// Innermost first.
    pub fn frames(&self, stack: Option<StackId>) -> &[Frame] {
        stack.and_then(|id| self.stacks.get(&id)).map_or(&[], |frames| frames)
    }

    /// Equal for stacks that go through the same lines of the job and its libraries, on whichever ranks.
    pub fn hash_lines(&self, stack: Option<StackId>) -> u64 {
        FxBuildHasher.hash_one(Vec::from_iter(Frame::outside_runtime(self.frames(stack)).map(Frame::site)))
    }
}
