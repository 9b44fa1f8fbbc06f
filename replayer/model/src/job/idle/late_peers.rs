//! Ranks do not get a request at the same moment. One that has it first can only wait for its peers, so its step begins
//! with theirs.

use std::ops::Range;

use commtrace_schemas::{OpKind, PgId, Rank};
use rustc_hash::FxHashMap;

use crate::{History, Job};

/// When a rank had its work and a peer had not, each with the index of the mark that ends the step.
pub type ForPeers = Vec<(usize, Range<u64>)>;

/// For each step that a rank waited for: the index of its mark, its number, and when the last wait for it ended.
fn wakes(history: &History) -> impl Iterator<Item = (usize, usize, u64)> {
    let (waits, marks) = (&history.idle.waits, &history.steps);
    (history.first_step().max(1)..marks.len()).filter_map(move |mark| {
        let (from_ns, to_ns) = marks[mark - 1].t_ns.zip(marks[mark].t_ns)?;
        let wait = waits[..waits.partition_point(|wait| wait.end <= to_ns)].last().filter(|wait| wait.end > from_ns)?;
        Some((mark, history.steps_before() + mark - history.first_step(), wait.end))
    })
}

/// The groups on which it needs all members in most steps. A pipeline's stages, which begin in turn, share none.
fn lockstep_groups(history: &History) -> Vec<PgId> {
    let mut counts = FxHashMap::<PgId, usize>::default();
    for (op, repeats) in history.op_counts().map(|(op, repeats)| (history.shape(op), repeats)) {
        if matches!(op.kind, OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll) {
            *counts.entry(op.key.pg_id).or_default() += repeats;
        }
    }
    counts.into_iter().filter(|&(_, count)| 2 * count > history.steps.len()).map(|(pg_id, _)| pg_id).collect()
}

/// Only ranks of one host are compared, since the times are short.
pub(super) fn find(job: &Job) -> Vec<(Rank, ForPeers)> {
    let idlers = job.ranks.iter().filter(|history| !history.idle.waits.is_empty());
    let idlers = Vec::from_iter(idlers.map(|history| (history, lockstep_groups(history))));
    let mut latest = FxHashMap::<_, u64>::default();
    for (history, groups) in &idlers {
        for ((_, step, wake_ns), &pg_id) in wakes(history).flat_map(|wake| groups.iter().map(move |id| (wake, id))) {
            let latest_ns = latest.entry((&history.process.host, pg_id, step)).or_default();
            *latest_ns = wake_ns.max(*latest_ns);
        }
    }
    let of_rank = |(history, groups): &(&History, Vec<PgId>)| {
        let waits = wakes(history).filter_map(|(mark, step, wake_ns)| {
            let last_ns = groups.iter().map(|&pg_id| latest[&(&history.process.host, pg_id, step)]).max()?;
            (wake_ns < last_ns).then_some((mark, wake_ns..last_ns))
        });
        (history.rank, waits.collect())
    };
    idlers.iter().map(of_rank).collect()
}
