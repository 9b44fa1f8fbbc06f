//! What one rank loses to a cut.

use std::collections::BTreeMap;

use commtrace_model::{Action, Call, Job, Kept, Return};
use commtrace_schemas::digest::Digest;
use commtrace_schemas::{ChannelCounts, Counts, EndState, GroupCounts};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cursor::{Cursor, Sequence, Total, Unit};

#[derive(Default)]
pub(super) struct RankCut {
    /// Its `before` counts all that is dropped.
    pub kept: Kept,
    pub has_holes: bool,
    /// The step that begins at the point, if one does.
    pub step: Option<u64>,
    /// For each sequence in which the rank reached the threshold, the digest of the ops below that, if it is known.
    pub digests: Vec<(Sequence, Option<Digest>)>,
    /// For each other, how many ops it never issued.
    pub shortfalls: Vec<(Sequence, u64)>,
    /// Whether an op that is dropped may never have completed, or the records are damaged.
    pub is_unsettled: bool,
}

pub(super) fn settle(job: &Job, cursor: &Cursor<'_>) -> RankCut {
    let (history, at, mut cut) = (cursor.history, &cursor.at, RankCut::default());
    let (mut start, is_beginning) = (at.calls, cursor.is_beginning(at));
    if is_beginning {
        cut.step = cursor.has_steps().then_some(0);
    } else if let Some(Unit::Mark) = cursor.next() {
        (start, cut.step) = (history.steps[at.marks].calls, Some(cursor.step_at(at).saturating_add(1)));
    }
    // Later calls lean on the groups.
    let creations = history.calls.like(|call| matches!(call.action(), Action::NewGroup | Action::DestroyGroup));
    creations
        .map(|call| call.id.index())
        .take_while(|&call| call < start)
        .for_each(|call| cut.kept.push(call..call + 1));
    cut.kept.push(start..history.calls.len());
    (cut.kept.marks, cut.kept.timed_from) = ((at.marks..history.steps.len()).collect(), start);

    let (totals, dropped_through) = drop_holes(cursor, &mut cut.kept);
    cut.has_holes = !cut.kept.dropped.is_empty();
    let mut by_queue = vec![Total::EMPTY; cursor.queues.len()];
    for (&(_, queue), total) in cursor.counters.iter().zip(&totals) {
        let Total { count, digest, through } = by_queue[queue];
        let digest = digest.zip(total.digest).map(|(a, b)| Digest { hash: a.hash.wrapping_add(b.hash), ..b });
        by_queue[queue] =
            Total { count: count.saturating_add(total.count), digest, through: through.max(total.through) };
    }
    for ((&sequence, total), threshold) in cursor.queues.iter().zip(&by_queue).zip(&cursor.thresholds) {
        match threshold.saturating_sub(total.count) {
            0 if total.count > 0 => cut.digests.push((sequence, total.digest)),
            // The job may have gone on with a rank whose records stop.
            lacking @ 1.. if history.end.state != EndState::Unknown => cut.shortfalls.push((sequence, lacking)),
            _ => {}
        }
    }
    let is_running = !matches!(history.end.state, EndState::Finished | EndState::Unknown);
    cut.is_unsettled =
        history.is_cut_off || (is_running && !is_beginning && may_be_pending(job, cursor, &by_queue, dropped_through));
    cut.kept.before = counts(cursor, &totals);
    cut
}

/// Adds what follows from the choice, which is not worth working out for every candidate.
pub(super) fn finish(cursor: &Cursor<'_>, kept: &mut Kept) {
    let history = cursor.history;
    kept.has_start_up = true;
    kept.before.longest_gap_ns = if history.is_resumed() || cursor.at.items > 0 { history.longest_gap_ns() } else { 0 };
    // A wait whose op is from before the records goes with it.
    let mut first_seqs = FxHashMap::default();
    for wait in history.calls.like(|call| call.wait().is_some() && call.target_id().is_none() && !call.is_in_graph()) {
        let Some(key) = wait.key().filter(|key| history.before.groups.iter().any(|it| it.pg_id == key.pg_id)) else {
            continue;
        };
        let first_seq = *first_seqs.entry((key.pg_id, key.is_p2p)).or_insert_with(|| {
            let mut issues = history
                .issues()
                .filter(|(call, issue)| (issue.pg_id, issue.is_p2p) == (key.pg_id, key.is_p2p) && !call.is_in_graph());
            issues.find_map(|(call, _)| Some(call.key()?.seq))
        });
        if first_seq.is_none_or(|first| key.seq < first) {
            kept.dropped.insert(wait.id, Vec::new());
        }
    }
    let (stuck, waiting): (Vec<_>, Vec<_>) = open_calls(cursor).partition(|&call| kept.has(call));
    let lanes = FxHashSet::from_iter(stuck.iter().map(|call| call.lane()));
    if waiting.iter().any(|call| !lanes.contains(&call.lane())) {
        kept.more_notes
            .push("it was still waiting for an op from before the first point that all ranks have".to_owned());
    }
}

/// Returns the totals with the holes, and how many calls lie up to the last op that is dropped.
fn drop_holes(cursor: &Cursor<'_>, kept: &mut Kept) -> (Vec<Total>, usize) {
    let (mut totals, mut through, mut owed) = (cursor.at.totals.clone(), cursor.at.calls, cursor.owed());
    let mut left =
        Vec::from_iter(cursor.thresholds.iter().zip(&cursor.at.passed).map(|(most, &it)| most.saturating_sub(it)));
    for (unit, calls) in cursor.units().filter_map(|unit| Some((unit, unit.calls()?))) {
        if owed == 0 {
            break;
        } else if cursor.totals(unit).iter().all(|&(counter, _)| left[cursor.counters[counter].1] == 0) {
            continue;
        }
        for (call, member, counter, digest) in cursor.ops_in(calls) {
            if let left @ 1.. = &mut left[cursor.counters[counter].1] {
                (*left, owed, through) = (*left - 1, owed.saturating_sub(1), call.index() + 1);
                totals[counter].add(Total { count: 1, digest, through });
                kept.dropped.entry(call).or_default().push(member);
            }
        }
    }
    (totals, through)
}

/// The calls that the rank is known never to have come out of. A launch's first stands for it.
fn open_calls<'a>(cursor: &Cursor<'a>) -> impl Iterator<Item = Call<'a>> {
    let has_returns = cursor.history.has_returns();
    cursor.history.calls.like(move |call| has_returns && call.returned() == Return::Open && !call.continues_graph())
}

/// Whether an op that is dropped may never have completed.
fn may_be_pending(job: &Job, cursor: &Cursor<'_>, by_queue: &[Total], dropped_through: usize) -> bool {
    let history = cursor.history;
    let is_about_dropped = |call: Call<'_>| match call.action() {
        _ if call.is_in_graph() => call.id.index() < dropped_through,
        Action::Issue(_) => call.id.index() < dropped_through,
        Action::Wait(wait) => wait.pg_id.is_some() && call.target_id().is_none_or(|op| op.index() < dropped_through),
        _ => false,
    };
    if open_calls(cursor).any(is_about_dropped) {
        return true;
    }
    // By queue, whether an op completed that is no earlier than the last that is dropped.
    let mut is_settled = Vec::from_iter(
        cursor.queues.iter().zip(by_queue).map(|(it, total)| total.through == 0 || job.runs_on_host(it.pg_id)),
    );
    let mut open = is_settled.iter().filter(|&&it| !it).count();
    let first = by_queue.iter().map(|total| total.through).filter(|&through| through > 0).min().unwrap_or(1);
    let done = history.calls.range(first - 1..usize::MAX).filter(|call| call.is_done());
    for (call, _, counter, _) in done.flat_map(|call| cursor.ops_in(call.id.index()..call.id.index() + 1)) {
        let queue = cursor.counters[counter].1;
        open -= usize::from(
            call.index() + 1 >= by_queue[queue].through && !std::mem::replace(&mut is_settled[queue], true),
        );
        if open == 0 {
            break;
        }
    }
    // The device may also have stopped before the first op that was read.
    let mut on_device =
        history.calls.distinct().filter(|&(call, _)| call.issue().is_some() && !job.is_on_host(call)).peekable();
    tracks_completion(cursor)
        && (open > 0 || (on_device.peek().is_some() && on_device.all(|(call, _)| !call.is_done())))
}

pub(super) fn tracks_completion(Cursor { history, .. }: &Cursor<'_>) -> bool {
    history
        .device
        .as_ref()
        .map_or_else(|| history.calls.distinct().any(|(call, _)| call.is_done()), |it| it.tracks_completion)
}

fn counts(cursor: &Cursor<'_>, totals: &[Total]) -> Counts {
    let mut counters: Vec<_> = cursor.counters.iter().zip(totals).filter(|(_, total)| total.count > 0).collect();
    counters.sort_by_key(|((counter, _), _)| *counter);
    let mut groups = BTreeMap::new();
    for (&(counter, _), &Total { count, digest, .. }) in counters {
        let group =
            groups.entry(counter.pg_id).or_insert(GroupCounts { pg_id: counter.pg_id, ..GroupCounts::default() });
        let hash = digest.map_or(0, |digest| digest.hash);
        let Some((peer, tag, receives)) = counter.channel else {
            (group.collectives, group.digest, group.balance) = (count, hash, digest.map(|digest| digest.balance));
            continue;
        };
        let sent = group.channels.pop_if(|last| (last.peer, last.tag) == (peer, tag));
        let channel = sent.unwrap_or(ChannelCounts { peer, tag, ..ChannelCounts::default() });
        group.channels.push(match receives {
            true => ChannelCounts { received: count, received_digest: hash, ..channel },
            false => ChannelCounts { sent: count, sent_digest: hash, ..channel },
        });
    }
    let (steps, launches) = (cursor.step_at(&cursor.at), cursor.at.launches);
    Counts { groups: groups.into_values().collect(), steps, launches, longest_gap_ns: 0 }
}
