//! `lazy_init`: hangs that come from creating communicators at their first use.

use commtrace_plan::{CommKind, Obstacle, Standstill};
use rustc_hash::FxHashMap;

use super::case::{Case, spot};
use super::waits::{Waits, waiting};
use super::{Explained, Finding, Kind, words};

pub(super) fn find(case: Case<'_>, waits: &Waits<'_>, explained: &mut Explained) -> Vec<Finding> {
    let knotted = &waits.knotted;
    let mut findings = Vec::new();
    for standstill in waits.standstills {
        let pg_id = waits.group(standstill);
        let has_left = |rank| case.evidence.has_left(rank, pg_id);
        let for_good = knotted.contains(&standstill.obstacle) || standstill.absent_ranks().into_iter().any(has_left);
        if for_good && !explained.contains(&pg_id) {
            let finding = early_batch(case, waits, standstill).or_else(|| half_batched(case, waits, standstill));
            explained.extend(finding.is_some().then_some(pg_id));
            findings.extend(finding);
        }
    }
    findings
}

/// A batch is the first use of its group, and so needs the members that have no part in it.
fn early_batch(case: Case<'_>, waits: &Waits<'_>, standstill: &Standstill) -> Option<Finding> {
    if !matches!(standstill.obstacle, Obstacle::Connect(_)) || waits.is_message(standstill) {
        return None;
    }
    let mut batches = waiting(standstill);
    batches.retain(|&spot| case.key(spot).is_some_and(|key| key.is_p2p));
    let first = *batches.first()?;
    let message = format!(
        "A group's first use is {}, by {}. Creating the communicator needs every member, and {} cannot come.",
        case.what_and_where(first),
        words::ranks_at(&batches),
        words::ranks(&standstill.absent_ranks()),
    );
    let finding = case.about(first, Finding::new(Kind::LazyInit, batches.iter().map(|spot| spot.0), message));
    let advice = match case.job.groups[&waits.group(standstill)].pairs {
        Some(_) => {
            "Leave out lazy_init=True, or run a collective such as a barrier on the group before its first message."
        }
        None => finding.advice,
    };
    let elsewhere = waits.holding_any(standstill);
    batches.extend(elsewhere.iter().flat_map(|other| waiting(other)));
    Some(Finding { details: waits.describe_all(&elsewhere), anchors: batches, advice, ..finding })
}

/// One end of a message is in a batch and the other is not, so the two are on different communicators.
fn half_batched(case: Case<'_>, waits: &Waits<'_>, standstill: &Standstill) -> Option<Finding> {
    let comm = standstill.obstacle.comm(case.plan);
    if case.plan.comm(comm).kind != CommKind::Pair {
        return None;
    }
    let mut halves = FxHashMap::default();
    let of_group = case.plan.meetings.iter().filter(|meeting| case.group_of(*meeting) == waits.group(standstill));
    let (alone, batched) = of_group.filter(|meeting| meeting.message.is_some()).find_map(|meeting| {
        let (seat, sends) = match [meeting.seat(0), meeting.seat(1)] {
            [Some(seat), None] => (seat, true),
            [None, Some(seat)] => (seat, false),
            _ => return None,
        };
        halves.entry((meeting.message, sends)).or_insert((meeting.comm, seat));
        let &(other_comm, other) = halves.get(&(meeting.message, !sends))?;
        (meeting.comm == comm).then_some((seat, other)).or((other_comm == comm).then_some((other, seat)))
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
    let advice = match case.job.groups[&waits.group(standstill)].pairs {
        Some(true) => "Use batch_isend_irecv at both ends or at neither, or the backend nccl in place of nccl-lazy.",
        _ => "Use batch_isend_irecv at both ends or at neither, or pass device_id to init_process_group.",
    };
    Some(Finding { advice, anchors: vec![spot(alone), spot(batched)], ..finding })
}
