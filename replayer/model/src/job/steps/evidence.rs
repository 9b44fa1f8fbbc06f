//! Reads from a history what the rules for steps need, and puts their decisions into it as marks.

use std::ops::Range;

use commtrace_schemas::{EndState, Frame, OpKind, Step, StepSource};
use rustc_hash::FxHashMap;

use super::marks::{self, Mark, StepEnd};
use super::repetition::{self, Kind, Symbol};
use crate::job::{Action, Call, History, Seen, StepMark};
use crate::{CallId, LaneId};

/// Finds the rank's steps, by the best evidence that it has.
pub(in crate::job) fn settle(history: &mut History, mut marks: Vec<(Step, StepMark)>) {
    let of_optimizers = marks.iter().filter(|(step, _)| step.source == StepSource::Optimizer);
    history.data_mut().optimizer_steps = of_optimizers.map(|(_, mark)| mark.calls as u32).collect();
    let (steps, source) = match marks.iter().map(|(step, _)| step.source).min_by_key(|source| source.rating()) {
        Some(best) => {
            marks.retain(|(step, _)| step.source.rating() == best.rating());
            let (ends, marks_a_step) =
                marks::step_ends(&Vec::from_iter((0..marks.len()).map(|at| describe(history, &marks, at))));
            history.data_mut().before.steps /= marks_a_step as u64;
            let end = |&StepEnd { mark, gathers }: &StepEnd| match gathers {
                0 => marks[mark].1,
                _ => after_gathers(history, &marks[mark - 1..], gathers),
            };
            (ends.iter().map(end).collect(), best.max(StepSource::User))
        }
        None => {
            // Another thread's ops, such as a heartbeat, fall anywhere among the main thread's.
            let lane = history.work_lane();
            let mut steps = from_repetition(history, Some(lane));
            let is_other_work = |(call, _): (Call<'_>, _)| call.lane() != lane && !history.is_in_background(call);
            if steps.is_empty() && history.calls.distinct().any(is_other_work) {
                steps = from_repetition(history, None);
            }
            let source = if steps.is_empty() { StepSource::Unknown } else { StepSource::Pattern };
            (steps, source)
        }
    };
    (history.data_mut().steps, history.data_mut().step_source) = (steps, source);
}

fn describe(history: &History, marks: &[(Step, StepMark)], index: usize) -> Mark {
    let ((step, mark), before) = (&marks[index], index.checked_sub(1).map(|index| marks[index].1));
    let same_step = step.same_step.or((step.source != StepSource::Optimizer).then_some(false));
    let mut it = Mark { same_step, ..Mark::default() };
    if same_step == Some(false) {
        return it;
    }
    let mut back_ns = before.map_or_else(|| history.calls.iter().next()?.t_ns(), |before| before.t_ns);
    it.compute_ns = back_ns.zip(mark.t_ns).map(|(start, end)| end.saturating_sub(start));
    for call in calls_of(history, before.map_or(0, |before| before.calls)..mark.calls, Some(mark.lane)) {
        // Calls that return together count once.
        if let Some((entered, left)) = call.t_ns().max(back_ns).zip(call.returned_ns()) {
            it.compute_ns = it.compute_ns.map(|ns| ns.saturating_sub(left.saturating_sub(entered)));
            back_ns = Some(left.max(entered));
        }
        match op_kind(history, call) {
            Some(kind) if kind.hands_out() && !call.is_in_graph() => it.gathers += 1,
            kind => it.has_other_ops |= kind.is_some(),
        }
    }
    it
}

/// Those of one lane, or of all. No step ends inside a graph, so its first op stands for all of it.
fn calls_of(history: &History, calls: Range<usize>, lane: Option<LaneId>) -> impl Iterator<Item = Call<'_>> {
    let calls = history.calls.segments_in(calls.clone()).flat_map(move |segment| {
        let is_graph = segment.graph_run().is_some();
        let calls = segment.calls_in(calls.clone()).filter(move |call| !is_graph || call.issue().is_some());
        calls.take(if is_graph { 1 } else { usize::MAX })
    });
    calls.filter(move |&call| lane.is_none_or(|lane| lane == call.graph_run().map_or(call.lane(), |run| run.lane)))
}

fn op_kind(history: &History, call: Call<'_>) -> Option<OpKind> {
    Some(history.shape(call.issue()?.ops[0]).kind)
}

/// The second of `marks`, moved past the gathers after it that are like those before it.
fn after_gathers(history: &History, marks: &[(Step, StepMark)], gathers: usize) -> StepMark {
    let (before, mark) = (marks[0].1, marks[1].1);
    let next = marks.get(2).map_or(history.calls.len(), |(_, next)| next.calls);
    let ops = |calls| calls_of(history, calls, Some(mark.lane)).filter(|call| call.issue().is_some());
    let what = |call: Call<'_>| (op_kind(history, call), call.action().pg_id(), call.stack());
    let alike = ops(mark.calls..next).zip(ops(before.calls..mark.calls)).take_while(|&(a, b)| what(a) == what(b));
    let Some((last, _)) = alike.take(gathers).last() else { return mark };
    StepMark { lane: mark.lane, stream: mark.stream, work: mark.work, ..mark_after(history, last.id, next) }
}

/// The steps in the calls of one lane, or of all.
fn from_repetition(history: &History, lane: Option<LaneId>) -> Vec<StepMark> {
    let (mut ids, mut lines, mut symbols) = (FxHashMap::default(), FxHashMap::default(), Vec::new());
    let mut symbol_of = |call: Call<'_>| {
        let op = call.issue().map(|issue| (issue.pg_id, history.shape(issue.ops[0])));
        let kind = match op.map(|(_, op)| op.kind) {
            Some(_) if call.is_in_graph() => Kind::Launch,
            Some(OpKind::Send | OpKind::Recv) => Kind::Message,
            Some(OpKind::Barrier) => Kind::Barrier,
            Some(OpKind::Broadcast) => Kind::Broadcast,
            Some(_) => Kind::Collective,
            None => Kind::Sync,
        };
        let stack = call.host_stack();
        let what = (kind, call.lane(), op.map(|(pg_id, op)| (pg_id, op.kind, op.name.as_deref())));
        // Sizes may change from step to step, so they tell ops apart only where nothing better does.
        let size = op.filter(|_| stack.is_none()).map(|(_, op)| (op.in_count, op.out_count));
        *ids.entry((what, stack, size)).or_insert_with(|| {
            let (id, site) =
                (symbols.len() as u32, Frame::outside_runtime(history.frames(stack)).next().map(Frame::site));
            symbols.push(Symbol { kind, line: *lines.entry((what, site.ok_or(stack))).or_insert(id) });
            id
        })
    };
    let (mut by_template, mut text, mut calls, mut syncs_in_a_row) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let counts = |call: &Call<'_>| matches!(call.action(), Action::Issue(_) | Action::HostSync { .. });
    for call in calls_of(history, 0..usize::MAX, lane).filter(counts) {
        by_template.resize(by_template.len().max(call.template_id() + 1), None);
        let symbol = match call.is_in_graph() {
            true => symbol_of(call),
            false => *by_template[call.template_id()].get_or_insert_with(|| symbol_of(call)),
        };
        // A row of syncs may have any length. Its first ends what came before, and its last may begin what follows.
        let is_sync = call.issue().is_none();
        if is_sync && syncs_in_a_row == 2 {
            (_, _, syncs_in_a_row) = (text.pop(), calls.pop(), 1);
        }
        if !is_sync || text.last() != Some(&symbol) {
            text.push(symbol);
            calls.push(call.id);
            syncs_in_a_row = if is_sync { syncs_in_a_row + 1 } else { 0 };
        }
    }
    let ends = repetition::step_ends(&text, &symbols, history.end.state == EndState::Finished);
    let limits = ends.iter().skip(1).map(|end| calls[end - 1].index()).chain([usize::MAX]);
    ends.iter().zip(limits).map(|(end, limit)| mark_after(history, calls[end - 1], limit)).collect()
}

/// A mark after a call, and after the waits and syncs that follow it before the call `limit`.
fn mark_after(history: &History, id: CallId, limit: usize) -> StepMark {
    let call = history.call(id);
    let after = if call.is_in_graph() { call.segment.range().end } else { id.index() + 1 };
    let trailing = history.calls.range(after..limit.max(after)).take_while(|call| {
        !call.is_in_graph()
            && matches!(call.action(), Action::Wait(_) | Action::StreamWait { .. } | Action::HostSync { .. })
    });
    let calls = after + trailing.count();
    let (last, mut earlier) = (history.call(CallId::new(calls - 1)), history.calls.range(0..calls).rev());
    let stream = earlier.find_map(|call| call.graph_run().map(|run| run.stream).or(call.action().stream()));
    let t_ns = last.returned_ns().or(last.t_ns());
    StepMark {
        calls,
        lane: last.lane(),
        t_ns,
        stream: stream.unwrap_or_default(),
        seen: Seen::Never,
        work: <_>::default(),
    }
}
