//! Which first uses stop the host, because NCCL has yet to connect their ranks.
//!
//! NCCL connects two ranks for messages when they first exchange one, and it runs an all-to-all, a gather and a scatter
//! as messages. It connects a communicator's rings and trees at its first collective if it can, and else at creation.

use std::collections::BTreeMap;

use commtrace_schemas::{Op, OpKind, Process};
use rayon::prelude::*;

use crate::custom::is_custom;
use crate::{Comm, CommId, CommKind, Job, MatchedOp, MatchedOps, Options, Participant, release};

/// The first NCCL that can put off connecting its rings and trees.
const RUNTIME_CONNECT_SINCE: [u32; 2] = [2, 22];

pub(crate) fn mark_connecting(job: &Job, options: &Options, comms: &[Comm], matched_ops: &mut MatchedOps) {
    let is_candidate = |matched: &MatchedOp<'_>| {
        matched.is_first && !options.runs_on_host(&job.groups[&comms[matched.comm.index()].pg_id])
    };
    // For each communicator with messages, the first collective of each sort that is made of messages too.
    let mut earlier = BTreeMap::<CommId, BTreeMap<_, MatchedOp<'_>>>::new();
    for matched in matched_ops.iter().filter(|matched| is_candidate(matched) && matched.message.is_some()) {
        if comms[matched.comm.index()].kind == CommKind::Group {
            earlier.entry(matched.comm).or_default();
        }
    }
    let of_collectives =
        matched_ops.sequences.iter().filter(|it| it.message.is_none() && earlier.contains_key(&it.comm));
    for matched in Vec::from_iter(of_collectives).into_iter().flat_map(|sequence| matched_ops.of(sequence)) {
        if let Some(firsts) = earlier.get_mut(&matched.comm)
            && let Some(op) = first_op(job, matched).filter(|op| is_made_of_messages(op))
        {
            firsts.entry((op.kind, op.root.filter(|_| op.kind.has_root()))).or_insert(matched);
        }
    }
    let at_run_time = Vec::from_par_iter(job.ranks.par_iter().map(|history| connects_at_run_time(&history.process)));
    let connects = |matched: MatchedOp<'_>| match matched.message {
        Some([from, to]) => {
            let sorts = [(OpKind::AllToAll, None), (OpKind::Gather, Some(to)), (OpKind::Scatter, Some(from))];
            let mut collectives = sorts.iter().filter_map(|sort| earlier.get(&matched.comm)?.get(sort));
            !collectives.any(|&collective| precedes(job, comms, collective, matched))
        }
        None => {
            let mut ranks = comms[matched.comm.index()].ranks.iter();
            first_op(job, matched).is_some_and(is_made_of_messages) || ranks.all(|rank| at_run_time[rank.index()])
        }
    };
    let connecting = Vec::from_iter(matched_ops.iter().filter(|it| is_candidate(it) && connects(*it)).map(|it| it.id));
    connecting.into_iter().for_each(|id| matched_ops.rows[id.index()].connects = true);
}

fn first_op<'a>(job: &'a Job, matched: MatchedOp<'_>) -> Option<&'a Op> {
    matched.participants().next().map(|participant| job.rank(participant.rank).shape(participant.op))
}

fn is_made_of_messages(op: &Op) -> bool {
    matches!(op.kind, OpKind::AllToAll | OpKind::Gather | OpKind::Scatter) && !is_custom(op)
}

/// Whether each rank that issued the message had issued the collective before.
fn precedes(job: &Job, comms: &[Comm], collective: MatchedOp<'_>, message: MatchedOp<'_>) -> bool {
    let pg_id = comms[collective.comm.index()].pg_id;
    let in_collective = |participant: Participant| collective.participant(job.position(pg_id, participant.rank)?);
    message
        .participants()
        .all(|participant| in_collective(participant).is_some_and(|before| before.call < participant.call))
}

/// That needs CUDA's virtual memory API, which servers such as SGLang turn off.
fn connects_at_run_time(process: &Process) -> bool {
    let is_off = |name| process.settings.get(name).is_some_and(|value| value.trim().parse() == Ok(0));
    let is_too_old = release(process, "nccl").is_some_and(|version| version < RUNTIME_CONNECT_SINCE);
    !(is_off("NCCL_CUMEM_ENABLE") || is_off("NCCL_RUNTIME_CONNECT") || is_too_old)
}
