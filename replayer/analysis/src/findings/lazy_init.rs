//! `lazy_init`: hangs that come from creating communicators at their first use.

use commtrace_model::{BlockReason, Blocked, CommKind};
use rustc_hash::FxHashMap;

use super::case::{Case, spot};
use super::waits::{Waits, waiting};
use super::{Explained, Finding, Kind, words};

pub(super) fn find(case: Case<'_>, waits: &Waits<'_>, explained: &mut Explained) -> Vec<Finding> {
    let knotted = &waits.knotted;
    let mut findings = Vec::new();
    for blocked in waits.all_blocked {
        let pg_id = waits.group(blocked);
        let has_left = |rank| case.evidence.has_left(rank, pg_id);
        let for_good = knotted.contains(&blocked.reason) || blocked.absent_ranks().into_iter().any(has_left);
        if for_good && !explained.contains(&pg_id) {
            let finding = early_batch(case, waits, blocked).or_else(|| half_batched(case, waits, blocked));
            explained.extend(finding.is_some().then_some(pg_id));
            findings.extend(finding);
        }
    }
    findings
}

/// A batch is the first use of its group, and so needs the members that have no part in it.
fn early_batch(case: Case<'_>, waits: &Waits<'_>, blocked: &Blocked) -> Option<Finding> {
    if !matches!(blocked.reason, BlockReason::Connect(_)) || waits.is_message(blocked) {
        return None;
    }
    let mut batches = waiting(blocked);
    batches.retain(|&spot| case.key(spot).is_some_and(|key| key.is_p2p));
    let first = *batches.first()?;
    let message = format!(
        "A group's first use is {}, by {}. Creating the communicator needs every member, and {} cannot come.",
        case.what_and_where(first),
        words::ranks_at(&batches),
        words::ranks(&blocked.absent_ranks()),
    );
    let finding = case.about(first, Finding::new(Kind::LazyInit, batches.iter().map(|spot| spot.0), message));
    let advice = match case.job.groups[&waits.group(blocked)].pairs {
        Some(_) => {
            "Leave out lazy_init=True, or run a collective such as a barrier on the group before its first message."
        }
        None => finding.advice,
    };
    let elsewhere = waits.holding_any(blocked);
    batches.extend(elsewhere.iter().flat_map(|other| waiting(other)));
    Some(Finding { details: waits.describe_all(&elsewhere), anchors: batches, advice, ..finding })
}

/// One end of a message is in a batch and the other is not, so the two are on different communicators.
fn half_batched(case: Case<'_>, waits: &Waits<'_>, blocked: &Blocked) -> Option<Finding> {
    let comm = blocked.reason.comm(case.plan);
    if case.plan.comm(comm).kind != CommKind::Pair {
        return None;
    }
    let mut halves = FxHashMap::default();
    let of_group = case.plan.matched_ops.iter().filter(|matched| case.group_of(*matched) == waits.group(blocked));
    let (alone, batched) = of_group.filter(|matched| matched.message.is_some()).find_map(|matched| {
        let (participant, sends) = match [matched.participant(0), matched.participant(1)] {
            [Some(participant), None] => (participant, true),
            [None, Some(participant)] => (participant, false),
            _ => return None,
        };
        halves.entry((matched.message, sends)).or_insert((matched.comm, participant));
        let &(other_comm, other) = halves.get(&(matched.message, !sends))?;
        (matched.comm == comm).then_some((participant, other)).or((other_comm == comm).then_some((other, participant)))
    })?;
    let message = format!(
        "Rank {}'s {} is in no batch, and rank {}'s {} is in one. On this group a message outside a batch has a \
         communicator of its own, so the two never meet.",
        alone.rank,
        case.what_and_where(spot(alone)),
        batched.rank,
        case.what_and_where(spot(batched)),
    );
    let finding = case.about(spot(alone), Finding::new(Kind::LazyInit, [alone.rank, batched.rank], message));
    let advice = match case.job.groups[&waits.group(blocked)].pairs {
        Some(true) => "Use batch_isend_irecv at both ends or at neither, or the backend nccl in place of nccl-lazy.",
        _ => "Use batch_isend_irecv at both ends or at neither, or pass device_id to init_process_group.",
    };
    Some(Finding { advice, anchors: vec![spot(alone), spot(batched)], ..finding })
}
