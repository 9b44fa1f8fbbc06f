//! Folds a rank's rows into blocks, once all that became of them is known.

use std::hash::BuildHasher;
use std::sync::Arc;

use commtrace_schemas::Op;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::facts::Message;
use super::graphs::Graphs;
use super::tables::OpTable;
use super::{Reader, Row, Sort};
use crate::job::calls::{Block, BlockEntry, CALLED, Columns, DURATION, LaunchedGraph, SEEN, SegmentRow};
use crate::job::ops::is_incomplete;
use crate::job::template::{State, Template};
use crate::job::{Calls, steps};
use crate::{Action, History, Table};

/// A row of `new_group` calls is cut into blocks of this many, so that ranks with 10,000 groups have few blocks.
const CREATIONS_IN_A_BLOCK: usize = 64;

impl Reader<'_> {
    /// `silent` is the last rank that had no record but its end, with which the next such rank shares its data.
    pub fn finish(mut self, silent: &mut History) -> History {
        let is_silent = self.rows.is_empty()
            && self.marks.is_empty()
            && self.data.stacks.is_empty()
            && self.ops.ops.is_empty()
            && !self.has_facts;
        if is_silent {
            if (&silent.end, silent.end_ns, &silent.notes) != (&self.data.end, self.data.end_ns, &self.data.notes) {
                silent.data = Arc::new(self.data);
            }
            return History { rank: self.rank, data: Arc::clone(&silent.data) };
        }
        let is_work = |row: &Row| {
            row.sort == Sort::Launch || !self.data.background.contains(&self.templates.get(row.template).thread)
        };
        if self.data.stall.is_some() && self.rows[self.stalled_after..].iter().any(is_work) {
            self.data.stall = None;
        }
        self.data.calls.algorithms.extend(self.algorithms.drain(..));
        self.data.calls.algorithm_by_call.sort_by_key(|&(call, _)| call);
        self.data.calls.algorithm_by_call.dedup_by_key(|&mut (call, _)| call);
        let (batches, members) = self.settle_issues();
        let Self {
            shared, rank, rows, columns, mut data, calls, ops, templates, graphs, created, marks, threads, ..
        } = self;
        (data.lane_heads, data.has_step_marks) = (threads.heads(), !marks.is_empty());
        data.ops = ops.ops;
        data.ops.0.shrink_to_fit();
        data.calls.creations.groups = shared.created(&created);
        (data.calls.len, data.calls.templates) = (calls as usize, templates.finish());
        let (calls, issues, others) = (columns.calls.finish(), columns.issues.finish(), columns.others.finish());
        let (has_durations, has_stream_times) = (issues.has_any(DURATION), others.has_any(SEEN));
        let has_times = has_durations || calls.has_any(CALLED);
        data.calls.columns =
            Columns { calls, issues, batches, members, others, has_times, has_stream_times, has_durations };
        fold(&mut data.calls, rows, &graphs, marks.iter().map(|(_, mark)| mark.calls));
        data.values.settle(&data.calls);
        let mut history = History { rank, data: Arc::new(data) };
        steps::settle(&mut history, marks);
        // A step ends between two blocks.
        let data = history.data_mut();
        let begins_segment =
            |call| data.calls.segments.binary_search_by_key(&call, |it| it.first_call as usize).is_ok();
        if !data.steps.iter().all(|step| step.calls == data.calls.len || begins_segment(step.calls)) {
            fold(&mut data.calls, rows, &graphs, data.steps.iter().map(|step| step.calls));
        }
        history
    }

    /// Gives batches their further members, and ops their peers. An op that is still incomplete gets an id of its own.
    /// Returns [`Columns::batches`] and [`Columns::members`].
    fn settle_issues(&mut self) -> (Table<1>, Table<2>) {
        if self.members.is_empty() && !self.has_incomplete_ops {
            return Default::default();
        }
        let (mut members, mut sources) = (std::mem::take(&mut self.members), std::mem::take(&mut self.sources));
        members.sort_by_key(|member| member.row);
        sources.sort_by_key(|&(row, ..)| row);
        let (addresses, mut next) = (members.iter().map(|it| [it.addresses.input, it.addresses.output]).collect(), 0);
        let issues = (0..).zip(&*self.rows).filter(|(_, row)| matches!(row.sort, Sort::Issue | Sort::Launch));
        let seconds = Table::from_iter(issues.map(|(index, _)| {
            let count = members[next..].iter().take_while(|member| member.row == index).count();
            next += count;
            [(count > 0).then_some((next - count) as u64)]
        }));
        let (mut members, mut sources) =
            (members.into_iter().peekable(), sources.chunk_by(|a, b| a.0 == b.0).peekable());
        let (mut ops, mut with_peer) = (Vec::new(), FxHashMap::default());
        let mut batches = FxHashMap::<u32, FxHashMap<Vec<_>, u32>>::default();
        for index in 0..self.rows.len() as u32 {
            let Row { template, sort: Sort::Issue, .. } = self.rows[index as usize] else { continue };
            let is_batch = members.peek().is_some_and(|member| member.row == index);

            if !(is_batch || self.has_incomplete_ops) {
                continue;
            }
            let Action::Issue(issue) = &self.templates.get(template).action else { continue };
            ops.clear();
            ops.push(issue.ops[0]);
            while let Some(member) = members.next_if(|member| member.row == index) {
                ops.push(member.op);
            }
            let own = sources.next_if(|it| it[0].0 == index).unwrap_or_default();
            // The records may begin inside a batch.
            let named = own.iter().map(|&(_, member, _)| member as usize + 1).max().filter(|_| self.has_counts);
            let gone = named.unwrap_or(0).saturating_sub(ops.len());
            for &(_, member, message @ Message { peer, .. }) in own {
                let Some(member) = (member as usize).checked_sub(gone) else {
                    self.count_earlier(message);
                    continue;
                };
                if let Some(id) = ops.get_mut(member).filter(|id| self.ops.ops.shape(**id).peer.is_none()) {
                    *id = *with_peer.entry((*id, peer)).or_insert_with(|| {
                        let op = Op { peer: Some(peer), ..self.ops.ops.shape(*id).clone() };
                        self.ops.intern(OpTable::shape(self.shared, &op))
                    });
                }
            }
            for id in ops.iter_mut().filter(|_| self.has_incomplete_ops) {
                if is_incomplete(&self.ops.ops.get(*id)) {
                    *id = self.ops.push(self.ops.ops.0[id.index()].clone());
                }
            }
            let known = batches.entry(template).or_default();
            self.rows[index as usize].template = known.get(&ops).copied().unwrap_or_else(|| {
                let mut batch: Template = self.templates.get(template).clone();
                if let Action::Issue(issue) = &mut batch.action {
                    issue.ops = ops[..].into();
                }
                *known.entry(ops.clone()).or_insert(self.templates.intern(batch))
            });
        }
        (seconds, addresses)
    }
}

/// Makes the blocks and segments. A segment ends at each of `ends`, and around launches and rows of creations.
fn fold(calls: &mut Calls, rows: &[Row], graphs: &Graphs, ends: impl Iterator<Item = usize>) {
    let (mut blocks, mut segments) = (Blocks::default(), Vec::new());
    let (mut ends, mut entries, mut launches) = (ends.peekable(), Vec::new(), FxHashMap::default());
    let (mut first_row, mut first_issue_row) = (0, 0);
    while let Some(&first) = rows.get(first_row) {
        entries.clear();
        let (block, row_count, issue_rows) = if first.sort == Sort::Launch {
            let flags = graphs.flags.get(&(first_row as u32));
            let mut make = || blocks.of_launch(graphs, first, flags.map_or(&[], Vec::as_slice), &calls.templates);
            (
                if flags.is_some() {
                    make()
                } else {
                    *launches.entry((first.template, first.state)).or_insert_with(make)
                },
                1,
                1,
            )
        } else {
            while ends.next_if(|&end| end <= first.call as usize).is_some() {}
            let is_creation = first.sort == Sort::Creation;
            let most = ends.peek().map_or(usize::MAX, |end| end - first.call as usize);
            let most = if is_creation { most.min(CREATIONS_IN_A_BLOCK) } else { most };
            let (mut issues_before, goes_on) =
                (0, |row: &&Row| row.sort != Sort::Launch && (row.sort == Sort::Creation) == is_creation);
            for &Row { template, state, sort, .. } in rows[first_row..].iter().take(most).take_while(goes_on) {
                entries.push(BlockEntry { template, state, issues_before });
                issues_before += u32::from(sort == Sort::Issue);
            }
            (blocks.intern(&entries, None, issues_before), entries.len(), issues_before)
        };
        let known = &mut blocks.all[block as usize];
        if known.repeats == 0 {
            known.first_segment = segments.len() as u32;
        }
        known.repeats += 1;
        segments.push(SegmentRow { block, first_call: first.call, first_row: first_row as u32, first_issue_row });
        (first_row, first_issue_row) = (first_row + row_count, first_issue_row + issue_rows);
    }
    segments.shrink_to_fit();
    blocks.all.shrink_to_fit();
    (calls.blocks, calls.segments) = (blocks.all, segments);
}

#[derive(Default)]
struct Blocks {
    all: Vec<Block>,
    /// The latest with each hash. A collision only stores a block twice.
    by_hash: FxHashMap<u64, u32>,
}

impl Blocks {
    fn intern(&mut self, entries: &[BlockEntry], graph: Option<LaunchedGraph>, issues: u32) -> u32 {
        let next = self.all.len() as u32;
        let id = self.by_hash.entry(FxBuildHasher.hash_one((entries, graph))).or_insert(next);
        if !self.all.get(*id as usize).is_some_and(|known| known.graph == graph && *known.entries == *entries) {
            *id = next;
            self.all.push(Block { entries: entries.into(), graph, issues, first_segment: 0, repeats: 0 });
        }
        *id
    }

    /// `flags` are what later records say of single calls in it.
    fn of_launch(&mut self, graphs: &Graphs, launch: Row, flags: &[(u32, u8)], templates: &[Template]) -> u32 {
        let (compiled, mut issues) = (&graphs.compiled[launch.template as usize], 0);
        let mut entries = compiled.entries.clone();
        for entry in &mut entries {
            let is_issue = matches!(templates[entry.template as usize].action, Action::Issue(_));
            entry.state.0 |= launch.state.0 & if is_issue { u8::MAX } else { !State::DONE };
            issues += u32::from(is_issue);
        }
        flags.iter().for_each(|&(offset, flags)| entries[offset as usize].state.add(flags));
        let has_op_completions = flags.iter().any(|&(_, flags)| flags == State::DONE);
        self.intern(
            &entries,
            Some(LaunchedGraph { run: compiled.run, is_done: launch.state.has(State::DONE), has_op_completions }),
            issues,
        )
    }
}
