//! Drops all of a job that a test can do without.
//!
//! This is delta debugging: drop half of the pieces, then a quarter, and so on down to single ones, and keep each cut
//! after which the test still passes. A piece spans all ranks, as one collective does, so that a cut seldom makes a fault
//! of its own. No single piece can be dropped from the result.
//!
//! Each trial costs as much as the job that it leaves. So a large job is first grown from nothing instead, outwards from
//! the calls that matter, until it passes.

use std::collections::BTreeMap;

use commtrace_model::{Action, Call, CallId, History, Job, Kept, Options, Plan, RankBuilder, Selection, StepRange};
use commtrace_schemas::{Group, Rank, Run};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

/// With more ops than this, a job is grown before it is shrunk.
const LARGE_OPS: usize = 2000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Item {
    Call(CallId),
    Mark(usize),
}

type Piece = Vec<(Rank, Item)>;

/// The smallest job that `passes`, as this one does. `focus` has the calls near which the reason for that lies.
pub fn shrink(job: &Job, focus: &[(Rank, CallId)], passes: &(impl Fn(&Job) -> bool + ?Sized)) -> Job {
    let mut job = job.clone();
    job.run = Run { thinned: true, ..job.run };
    let grown = (job.op_count() > LARGE_OPS).then(|| grow(&job, focus, passes)).flatten();
    job = grown.unwrap_or_else(|| without(&job, &FxHashSet::default()));
    // The divisions of the job as it is, from which no piece can be dropped.
    let mut tried = Vec::new();
    // After a skipped op, the ops that meet are not the ones that belong together.
    for divide in [by_matched_op, by_line, by_matched_op, by_sort_of_context, of_context, by_matched_op] {
        let (pieces, mut smaller) = (divide(&job), None);
        let mut division = pieces.clone();
        division.iter_mut().for_each(|piece| piece.sort_unstable());
        division.sort_unstable();
        if tried.contains(&division) {
            continue;
        }
        fewest(pieces.iter().collect(), |kept: &[&Piece]| {
            let kept = FxHashSet::from_iter(kept.iter().copied().flatten());
            let trial = without(&job, &pieces.iter().flatten().filter(|item| !kept.contains(item)).collect());
            passes(&trial).then(|| smaller = Some(trial)).is_some()
        });
        match smaller {
            Some(smaller) => (job, tried) = (smaller, Vec::new()),
            None => tried.push(division),
        }
    }
    job
}

fn without(job: &Job, dropped: &FxHashSet<&(Rank, Item)>) -> Job {
    select(job, &job.ranks, |history| {
        let is_kept = |item| !dropped.contains(&(history.rank, item));
        (!is_bare(history)).then(|| part(history, history.calls.iter(), is_kept))
    })
}

/// A subset of `items` that passes, and from which no single item can be dropped.
fn fewest<T: Copy>(mut items: Vec<T>, mut passes: impl FnMut(&[T]) -> bool) -> Vec<T> {
    let mut chunk = items.len().max(1);
    loop {
        let (before, mut start) = (items.len(), 0);
        while start < items.len() {
            let rest = [&items[..start], &items[items.len().min(start + chunk)..]].concat();
            if passes(&rest) { items = rest } else { start += chunk }
        }
        if chunk == 1 && (items.len() == before || items.is_empty()) {
            return items;
        }
        chunk = chunk.div_ceil(2).min(items.len().max(1));
    }
}

/// The first job that passes of those with the 1, 2, 4… matched ops nearest to the focus. Only their ranks have calls.
fn grow(job: &Job, focus: &[(Rank, CallId)], passes: &(impl Fn(&Job) -> bool + ?Sized)) -> Option<Job> {
    let plan = Plan::of_matched_ops_in(job, &Options::default(), Selection::distinct(job, StepRange::default()));
    let (focus, bare) = (FxHashMap::from_iter(focus.iter().copied()), bare_ranks(job));
    let mut matched_ops = Vec::from_iter(plan.matched_ops.iter());
    matched_ops.par_sort_by_cached_key(|matched| {
        let distances = matched
            .participants()
            .filter_map(|participant| Some(focus.get(&participant.rank)?.0.abs_diff(participant.call.0)));
        let is_awaited = |(position, rank)| focus.contains_key(rank) && matched.participant(position).is_none();
        let is_first_lacking = matched.ordinal == matched.sequence.full();
        let awaits_focus = is_first_lacking && plan.ranks_of(*matched).iter().enumerate().any(is_awaited);
        let distance = if awaits_focus { 0 } else { distances.min().unwrap_or(u32::MAX) };
        // One that lacks a rank is where others wait, and a small one makes for quick trials.
        (distance.checked_ilog2(), matched.is_full(), matched.size())
    });
    let counts = std::iter::successors(Some(1), |&count| (count < matched_ops.len()).then_some(2 * count));
    counts.map(|count| {
        let participants = matched_ops.iter().take(count).flat_map(|matched| matched.participants()).chain(plan.skips.iter().map(|it| it.participant));
        let calls = FxHashSet::from_iter(participants.map(|participant| (participant.rank, participant.call)));
        let ranks = FxHashSet::from_iter(calls.iter().map(|&(rank, _)| rank));
        select(job, &bare, |history| {
            let is_kept = |item| !matches!(item, Item::Call(id) if history.call(id).issue().is_some() && !calls.contains(&(history.rank, id)));
            let selected = plan.selection.of(history).flat_map(|it| history.calls.range(it.calls));
            ranks.contains(&history.rank).then(|| part(history, selected, is_kept))
        })
    }).find(|job| passes(job))
}

/// Each rank without any call.
fn bare_ranks(job: &Job) -> Vec<History> {
    let bare = |builder: &mut RankBuilder<'_>, it: &History| {
        if is_bare(it) { it.clone() } else { builder.select(it, &Kept::none(it)) }
    };
    Job::build(job.run.clone(), [], job.ranks.par_iter(), bare).ranks
}

fn is_bare(history: &History) -> bool {
    history.calls.is_empty() && history.steps.is_empty()
}

/// A launch goes with its last op.
fn part<'a>(history: &History, calls: impl Iterator<Item = Call<'a>>, is_kept: impl Fn(Item) -> bool) -> Kept {
    let (mut kept, mut has_ops) = (Kept::none(history), true);
    for call in calls {
        if !call.continues_graph() {
            has_ops = !call.is_in_graph()
                || call.segment.calls().any(|it| it.issue().is_some() && is_kept(Item::Call(it.id)));
        }
        if has_ops && is_kept(Item::Call(call.id)) {
            kept.push(call.id.index()..call.id.index() + 1);
        }
    }
    kept.marks = (0..history.steps.len()).filter(|&mark| is_kept(Item::Mark(mark))).collect();
    kept
}

/// A job with just the groups that are still named. A rank of which `keep` gives nothing is as in `others`.
fn select(job: &Job, others: &[History], keep: impl Fn(&History) -> Option<Kept> + Sync) -> Job {
    let parts: Vec<_> = job.ranks.par_iter().map(|history| keep(history).map(Box::new)).collect();
    let named = job.ranks.par_iter().zip(&parts).flat_map_iter(|(history, kept)| {
        let calls = kept.iter().flat_map(|kept| &kept.calls).flat_map(|calls| history.calls.range(calls.clone()));
        let captured = history.captured_ops.iter().map(|(key, _)| key.pg_id);
        let used = calls.filter_map(|call| call.issue().map(|issue| issue.pg_id).or_else(|| call.group()));
        used.chain(captured).chain(history.before.groups.iter().map(|group| group.pg_id))
    });
    let named: FxHashSet<_> = named.collect();
    let groups = job.groups.values().filter(|group| named.contains(&group.pg_id));
    let groups =
        Vec::from_iter(groups.map(|it| Group { parent: it.parent.filter(|id| named.contains(id)), ..it.clone() }));
    Job::build(job.run.clone(), &groups, job.ranks.par_iter().zip(parts), |builder, (history, kept)| {
        kept.map_or_else(|| others[history.rank.index()].clone(), |kept| builder.select(history, &kept))
    })
}

/// One piece for each collective or message. Where the ops of a batch are in several, any of them keeps all.
fn by_matched_op(job: &Job) -> Vec<Piece> {
    let plan = Plan::of_matched_ops_in(job, &Options::default(), Selection::default());
    let item = |participant: commtrace_model::Participant| (participant.rank, Item::Call(participant.call));
    let matched_ops = plan.matched_ops.iter().map(|matched| matched.participants().map(item).collect());
    matched_ops.chain(plan.skips.iter().map(|skip| vec![item(skip.participant)])).collect()
}

/// One piece for all that each line issues on each group.
fn by_line(job: &Job) -> Vec<Piece> {
    let mut pieces = BTreeMap::<_, Piece>::new();
    for history in &job.ranks {
        for (call, issue) in history.issues() {
            let (site, op) = (job.site(history.rank, call.stack()), issue.ops[0]);
            let line = (site, issue.pg_id, history.shape(op).kind, history.ops.counts(op)[0]);
            pieces.entry(line).or_default().push((history.rank, Item::Call(call.id)));
        }
    }
    pieces.into_values().collect()
}

/// One piece for all of [`context`] that is of one sort. Most faults need none of most sorts.
fn by_sort_of_context(job: &Job) -> Vec<Piece> {
    let mut pieces = BTreeMap::<_, Piece>::new();
    context(job).into_iter().for_each(|((sort, _), piece)| pieces.entry(sort).or_default().extend(piece));
    pieces.into_values().collect()
}

fn of_context(job: &Job) -> Vec<Piece> {
    context(job).into_values().collect()
}

/// What is not an op: each group's creation and end, and a rank's n-th step mark, sync or wait between streams.
fn context(job: &Job) -> BTreeMap<(&'static str, usize), Piece> {
    let mut pieces = BTreeMap::<_, Piece>::new();
    for history in &job.ranks {
        let mut counts = BTreeMap::<_, usize>::new();
        for call in history.calls.iter() {
            let sort = match call.action() {
                Action::Issue(_) | Action::Wait(_) => continue,
                Action::Compute { .. } => "compute",
                Action::DestroyGroup => "destroy_group",
                Action::EventRecord { .. } => "event_record",
                Action::HostSync { .. } => "host_sync",
                Action::NewGroup => "new_group",
                Action::StreamWait { .. } => "stream_wait",
            };
            let number = call
                .group()
                .map_or_else(|| *counts.entry(sort).and_modify(|count| *count += 1).or_default(), |it| it.index());
            pieces.entry((sort, number)).or_default().push((history.rank, Item::Call(call.id)));
        }
        for mark in (0..history.steps.len()).filter(|_| history.has_step_marks) {
            pieces.entry(("step", mark)).or_default().push((history.rank, Item::Mark(mark)));
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    #[test]
    fn keeps_just_the_items_that_matter() {
        let passes = |items: &[u32]| items.contains(&17) && items.contains(&940);
        assert_eq!(super::fewest((0..1000).collect(), passes), [17, 940]);
    }
}
