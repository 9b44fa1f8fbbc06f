//! Drops the ops in which ranks wait for work, such as the broadcasts of a loop that polls for requests.

use commtrace_model::{Call, History, Job, Kept};
use commtrace_schemas::{OpKind, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// Ops that meet by their order: a group's collectives, or its messages with one sender, receiver and tag.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Channel {
    pg_id: PgId,
    message: Option<([Option<Rank>; 2], i64)>,
}

/// The calls that a rank makes as part of a wait, each with its channel and its ordinal there.
fn polls(history: &History) -> Vec<(Call<'_>, Channel, usize)> {
    let (mut counts, mut polls) = (FxHashMap::<Channel, usize>::default(), Vec::new());
    for (call, issue) in history.issues().take_while(|_| !history.idle.waits.is_empty()) {
        for op in issue.ops.iter().map(|&op| history.shape(op)) {
            let ends =
                if op.kind == OpKind::Send { [Some(history.rank), op.peer] } else { [op.peer, Some(history.rank)] };
            let channel = Channel { pg_id: issue.pg_id, message: issue.is_p2p.then_some((ends, op.tag)) };
            let ordinal = *counts.entry(channel).and_modify(|count| *count += 1).or_default();
            // The first stays: it creates the communicator, and steps are numbered from a rank's first op.
            polls.extend(
                (ordinal > 0 && issue.ops.len() == 1 && history.idle.covers(call)).then_some((call, channel, ordinal)),
            );
        }
    }
    polls
}

/// The job without the ops that are part of a wait on all their ranks, or `None` if it has no such ops.
pub fn without_polls(job: &Job) -> Option<Job> {
    let polls = Vec::from_par_iter(job.ranks.par_iter().map(polls));
    let mut idlers = FxHashMap::<Channel, Vec<u32>>::default();
    for &(_, channel, ordinal) in polls.iter().flatten() {
        let counts = idlers.entry(channel).or_default();
        counts.resize(counts.len().max(ordinal + 1), 0);
        counts[ordinal] += 1;
    }
    let is_dropped = |&&(_, channel, ordinal): &&(Call<'_>, Channel, usize)| {
        let members = || job.groups.get(&channel.pg_id).map_or(0, |group| group.ranks.len());
        idlers[&channel][ordinal] as usize == if channel.message.is_some() { 2 } else { members() }
    };
    polls.iter().flatten().find(is_dropped)?;
    let ranks = job.ranks.par_iter().zip(&polls);
    Some(Job::build(job.run.clone(), job.groups.values(), ranks, |builder, (history, polls)| {
        let dropped = polls.iter().filter(is_dropped).map(|(call, ..)| call.id.index());
        let mut rest = builder.select(history, &Kept::without(history, dropped));
        let data = rest.data_mut();
        (data.host_spans, data.gpu_clocks) = (history.host_spans.clone(), history.gpu_clocks.clone());
        rest
    }))
}
