//! A rank's calls, with each distinct thing stored once.
//!
//! A *template* is what a call has in common with its repeats. A *block* is a distinct sequence of templates, each with
//! what became of that call: a step, a graph's body, a row of `new_group` calls. A *segment* is one occurrence of a
//! block. What does not repeat is in *columns*, with a row for each call. A graph launch has one row for all its calls,
//! so it costs the same whatever the size of its graph.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use super::call::Algorithm;
use super::template::{State, Template};
use super::{Action, Call, Completion, Creations, GraphRun, Ops, Table};
use crate::CallId;
use crate::selection::mix;

#[derive(Clone, Debug, Default)]
pub struct Calls {
    pub(super) templates: Vec<Template>,
    pub(super) blocks: Vec<Block>,
    pub(super) segments: Vec<SegmentRow>,
    pub(super) columns: Columns,
    /// The ops in graph launches that have `done` records of their own.
    pub(super) captured_completions: FxHashMap<CallId, Completion>,
    /// For those ops, when a stream reached the first wait for each.
    pub(super) captured_waits: FxHashMap<CallId, u64>,
    /// The distinct ones, and in the order of the calls the place of each call's that has one.
    pub(super) algorithms: Vec<Algorithm>,
    pub(super) algorithm_by_call: Vec<(CallId, u32)>,
    pub creations: Creations,
    pub(super) len: usize,
}

/// The times other than `CALLED` are relative to it.
#[derive(Clone, Debug, Default)]
pub(super) struct Columns {
    /// A row for each call or launch.
    pub calls: Table<2>,
    /// A row for each issue or launch.
    pub issues: Table<6>,
    /// The same rows. For a batch, the row of its second member.
    pub batches: Table<1>,
    /// The addresses of each member of a batch but its first.
    pub members: Table<2>,
    /// A row for each other call.
    pub others: Table<2>,
    pub has_times: bool,
    pub has_stream_times: bool,
    pub has_durations: bool,
}

// Of `Columns::calls`.
pub(super) const CALLED: usize = 0;
pub(super) const RETURNED: usize = 1;
// Of `Columns::issues`, and the first two of `Columns::members`.
pub(super) const INPUT: usize = 0;
pub(super) const OUTPUT: usize = 1;
pub(super) const SEQ: usize = 2;
pub(super) const DONE: usize = 3;
pub(super) const DURATION: usize = 4;
pub(super) const QUEUED: usize = 5;
// Of `Columns::others`.
/// Twice the time, and 1 more if the stream was past the call by then.
pub(super) const SEEN: usize = 0;
/// An unmatched wait's `seq`, an event's id, a duration, or a group that [`Creations`] does not have.
pub(super) const NUMBER: usize = 1;

/// Keeps a difference of either sign in a column's range, with a bit to spare.
const ORIGIN: u64 = 1 << 62;

#[inline]
pub(super) fn to_relative(t_ns: u64, called_ns: Option<u64>) -> u64 {
    t_ns.wrapping_sub(called_ns.unwrap_or(0)).wrapping_add(ORIGIN)
}

#[inline]
pub(super) fn from_relative(relative: u64, called_ns: Option<u64>) -> u64 {
    relative.wrapping_sub(ORIGIN).wrapping_add(called_ns.unwrap_or(0))
}

#[derive(Clone, Debug)]
pub(super) struct Block {
    pub entries: Box<[BlockEntry]>,
    pub graph: Option<LaunchedGraph>,
    pub issues: u32,
    /// Its first segment, and how many it has.
    pub first_segment: u32,
    pub repeats: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LaunchedGraph {
    pub run: GraphRun,
    /// Whether the launch as a whole has a `done` record, and whether any of its ops has.
    pub is_done: bool,
    pub has_op_completions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlockEntry {
    pub template: u32,
    pub state: State,
    pub issues_before: u32,
}

impl Hash for BlockEntry {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(u64::from(self.template) << 8 | u64::from(self.state.0));
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentRow {
    pub block: u32,
    pub first_call: u32,
    pub first_row: u32,
    pub first_issue_row: u32,
}

/// One occurrence of a block.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub(super) calls: &'a Calls,
    pub(super) row: &'a SegmentRow,
    pub(super) block: &'a Block,
}

impl<'a> Segment<'a> {
    /// Equal for the segments of one rank that have equal calls, with equal outcomes. It counts from 0.
    pub fn block_id(self) -> usize {
        self.row.block as usize
    }

    #[inline]
    pub fn range(self) -> Range<usize> {
        let start = self.row.first_call as usize;
        start..start + self.block.entries.len()
    }

    pub fn graph_run(self) -> Option<GraphRun> {
        self.block.graph.map(|graph| graph.run)
    }

    /// Whether it is a graph launch of which the trace knows nothing op by op.
    #[inline]
    pub fn is_opaque(self) -> bool {
        self.block.graph.is_some_and(|graph| !graph.has_op_completions)
    }

    /// A hash of its ops' addresses, to tell it from other segments of its block. Those of a graph never change.
    pub fn hash_addresses(self) -> u64 {
        let Columns { issues, batches, members, .. } = &self.calls.columns;
        let first = self.row.first_issue_row as usize;
        let rows = first..first + if self.block.graph.is_some() { 0 } else { self.block.issues as usize };
        let mut hasher = FxHasher::default();
        [INPUT, OUTPUT].into_iter().for_each(|column| issues.scan(rows.clone(), column, |it| hasher.write_u64(it)));

        if let Some(start) = rows.clone().find_map(|row| batches.get(row, 0)) {
            let further = self.calls().filter_map(|call| Some(call.issue()?.ops.len() - 1)).sum::<usize>();
            let rows = start as usize..start as usize + further;
            [INPUT, OUTPUT]
                .into_iter()
                .for_each(|column| members.scan(rows.clone(), column, |it| hasher.write_u64(it)));
        }
        hasher.finish()
    }

    #[inline]
    pub fn has_issues(self) -> bool {
        self.block.issues > 0
    }

    #[inline]
    pub fn calls(self) -> impl DoubleEndedIterator<Item = Call<'a>> + Clone {
        self.calls_in(self.range())
    }

    #[inline]
    pub fn calls_in(self, range: Range<usize>) -> impl DoubleEndedIterator<Item = Call<'a>> + Clone {
        let own = self.range();
        (range.start.max(own.start)..range.end.min(own.end)).map(move |index| Call::new(self, index))
    }
}

impl Calls {
    /// With each graph launch counted as its graph's body.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn get(&self, id: CallId) -> Option<Call<'_>> {
        (id.index() < self.len)
            .then(|| Call::new(self.segment(&self.segments[self.segment_of(id.index())]), id.index()))
    }

    /// As [`Self::get`], and quicker where each call is soon after the last.
    #[inline]
    pub fn cursor<'a>(&'a self) -> impl FnMut(CallId) -> Call<'a> {
        let mut at = 0;
        move |id| {
            let has =
                |at: usize| self.segments.get(at).is_some_and(|row| self.segment(row).range().contains(&id.index()));
            at = if has(at) {
                at
            } else if has(at + 1) {
                at + 1
            } else {
                self.segment_of(id.index())
            };
            Call::new(self.segment(&self.segments[at]), id.index())
        }
    }

    #[inline]
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Call<'_>> + Clone {
        self.segments().flat_map(Segment::calls)
    }

    #[inline]
    pub fn range(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = Call<'_>> + Clone {
        self.segments_in(range.clone()).flat_map(move |segment| segment.calls_in(range.clone()))
    }

    #[inline]
    pub fn segments(&self) -> impl DoubleEndedIterator<Item = Segment<'_>> + Clone {
        self.segments.iter().map(|row| self.segment(row))
    }

    /// Those that have any of these calls.
    #[inline]
    pub fn segments_in(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = Segment<'_>> + Clone {
        let end = self.segments.partition_point(|segment| (segment.first_call as usize) < range.end);
        self.segments[self.segment_of(range.start).min(end)..end].iter().map(|row| self.segment(row))
    }

    /// The first segment of each block, in their order, and how many segments the block has.
    pub fn blocks(&self) -> impl Iterator<Item = (Segment<'_>, usize)> + Clone {
        self.blocks.iter().map(|block| (self.segment(&self.segments[block.first_segment as usize]), block.repeats))
    }

    /// The calls of [`Self::blocks`], each with how many it stands for. They differ from those only in their columns.
    pub fn distinct(&self) -> impl Iterator<Item = (Call<'_>, usize)> + Clone {
        self.blocks().flat_map(|(segment, repeats)| segment.calls().map(move |call| (call, repeats)))
    }

    /// The calls that pass a test which reads no column. A block that has none is passed over.
    pub fn like<'a>(&'a self, test: impl Fn(Call<'a>) -> bool + Copy) -> impl Iterator<Item = Call<'a>> {
        let has_any = Vec::from_iter(self.blocks().map(|(segment, _)| segment.calls().any(test)));
        let segments = self.segments().take(if has_any.contains(&true) { usize::MAX } else { 0 });
        let segments = segments.filter(move |segment| has_any[segment.block_id()]);
        segments.flat_map(move |segment| segment.calls().filter(move |&call| test(call)))
    }

    /// For each block, a hash of all that it says but its ops' sizes.
    pub(crate) fn outlines(&self, ops: &Ops) -> Vec<u64> {
        let of_template = |Template { action, thread, lane, stack, distance, captured: _ }: &Template| {
            let mut hasher = FxHasher::default();
            (thread, lane, stack, distance).hash(&mut hasher);
            match action {
                Action::Issue(issue) => issue.ops.iter().for_each(|&op| ops.outline(op).hash(&mut hasher)),
                other => other.hash(&mut hasher),
            }
            FxBuildHasher.hash_one((hasher.finish(), action.stream()))
        };
        let templates = Vec::from_iter(self.templates.iter().map(of_template));
        let add = |hash, entry: &BlockEntry| mix([hash ^ u64::from(entry.state.0), templates[entry.template as usize]]);
        self.blocks.iter().map(|block| block.entries.iter().fold(FxBuildHasher.hash_one(block.graph), add)).collect()
    }

    /// Whether any stream was seen at a call.
    pub(super) fn has_stream_times(&self) -> bool {
        self.columns.has_stream_times
    }

    /// Whether any op or graph launch was timed on the device.
    pub(crate) fn has_durations(&self) -> bool {
        self.columns.has_durations
    }

    /// Whether any graph was launched.
    pub fn has_launches(&self) -> bool {
        self.blocks.iter().any(|block| block.graph.is_some())
    }

    /// Whether any call has a time, or any op a duration.
    pub fn has_times(&self) -> bool {
        self.columns.has_times || !self.captured_completions.is_empty()
    }

    /// Keeps the first so many.
    pub(super) fn truncate(&mut self, len: usize) {
        self.segments.truncate(self.segments.partition_point(|segment| (segment.first_call as usize) < len));
        self.blocks.retain(|block| (block.first_segment as usize) < self.segments.len());
        if let Some((last, earlier)) = self.segments.split_last_mut() {
            let mut block = self.blocks[last.block as usize].clone();
            if let Some(dropped) = block.entries.get(len - last.first_call as usize) {
                block.issues = dropped.issues_before;
                block.entries = block.entries[..len - last.first_call as usize].into();
                self.blocks.pop_if(|block| block.first_segment as usize == earlier.len());
                (last.block, block.first_segment) = (self.blocks.len() as u32, earlier.len() as u32);
                self.blocks.push(block);
            }
        }
        self.blocks.iter_mut().for_each(|block| block.repeats = 0);
        self.segments.iter().for_each(|segment| self.blocks[segment.block as usize].repeats += 1);
        self.creations.truncate(len);
        self.len = self.len.min(len);
    }

    #[inline]
    fn segment_of(&self, call: usize) -> usize {
        self.segments.partition_point(|segment| segment.first_call as usize <= call).saturating_sub(1)
    }

    #[inline]
    fn segment<'a>(&'a self, row: &'a SegmentRow) -> Segment<'a> {
        Segment { calls: self, row, block: &self.blocks[row.block as usize] }
    }
}
