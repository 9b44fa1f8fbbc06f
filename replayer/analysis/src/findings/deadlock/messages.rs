//! Cycles with a send or a receive in them.
//!
//! Where a rank waits in a message and its peer in a collective, one of the two has gone past the other's op.

use commtrace_model::{BlockReason, Blocked, MatchedOp};
use commtrace_schemas::OpKind;

use super::{makes_up, went_past};
use crate::findings::case::{Case, Spot};
use crate::findings::disagreement::{Basis, Sequence, passed_by, shortfall};
use crate::findings::waits::{Waits, waiting};
use crate::findings::{Explained, Finding, Kind, words};

/// Cycles in which no message has its other end. Seen one by one, each of these would pass for a skipped op.
pub(in crate::findings) fn of_lone_messages(
    case: Case<'_>,
    waits: &Waits<'_>,
    explained: &mut Explained,
) -> Vec<Finding> {
    let is_lone = |blocked: &&Blocked| {
        let mut matched_ops = waiting(blocked).into_iter().flat_map(|spot| case.matched_ops(spot));
        waits.is_message(blocked) && matched_ops.all(|matched| !matched.is_full())
    };
    let mut cycles: Vec<_> = waits.knots.iter().flat_map(|knot| &knot.cycles).collect();
    cycles.retain(|cycle| cycle.iter().all(|place| is_lone(place) && !explained.contains(&waits.group(place))));
    explained.extend(cycles.iter().copied().flatten().map(|blocked| waits.group(blocked)));
    let finding = |found: &Vec<_>| Finding { details: waits.describe_all(found), ..cycle(case, waits, found) };
    cycles.into_iter().map(finding).collect()
}

/// The finding if the rank at `waiter` skipped the collective: its peer has issued the message's other end, or the job's
/// earlier rounds say so.
pub(super) fn skipped_collective(case: Case<'_>, collective: &Blocked, waiter: Spot, peer: Spot) -> Option<Finding> {
    let is_whole = case.matched_ops(waiter).all(MatchedOp::is_full);
    let by_habit = went_past(case, peer, waiter) && !(is_whole && makes_up(case, peer, waiter));
    let holders: Vec<_> = collective.present.iter().map(|&(rank, _)| rank).collect();
    let ranks = [&holders[..], &[waiter.0]];
    let sequence = Sequence::of(case, collective.reason.comm(case.plan), None).filter(|_| is_whole || by_habit)?;
    shortfall(&sequence, ranks, true, Basis::Majority).or_else(|| {
        let matched = collective.reason.matched().filter(|_| by_habit)?;
        passed_by(case, case.plan.matched(matched), ranks, Basis::Majority)
    })
}

/// The finding if the rank at `peer` has no part in the message that waits for it.
pub(super) fn skipped_message(case: Case<'_>, message: &Blocked, waiter: Spot, peer: Spot) -> Option<Finding> {
    let pair = if case.first_op(waiter)?.kind == OpKind::Send { [waiter.0, peer.0] } else { [peer.0, waiter.0] };
    let pair = message.reason.matched().map_or(Some(pair), |id| case.plan.matched(id).message);
    let sequence = Sequence::of(case, message.reason.comm(case.plan), pair)?;
    let mut finding = shortfall(&sequence, [&[waiter.0], &[peer.0]], true, Basis::Majority)?;
    finding.details.push(format!("or else rank {} skipped {}", waiter.0, case.what_and_where(peer)));
    Some(finding)
}

/// `p2p_cycle`.
pub(super) fn cycle(case: Case<'_>, waits: &Waits<'_>, cycle: &[&Blocked]) -> Finding {
    let links = cycle.iter().cycle().skip(cycle.len() - 1).zip(cycle);
    let sides: Vec<_> = links.map(|(before, place)| waits.torn(place, before)).collect();
    let spots: Vec<Spot> = sides.concat();
    let mut ring: Vec<_> = sides.iter().filter(|side| !side.is_empty()).map(|side| words::ranks_at(side)).collect();
    ring.extend(ring.first().cloned());
    if ring.len() > 9 {
        let hidden = ring.len() - 8;
        ring.splice(6..ring.len() - 2, [format!("{hidden} more")]);
    }
    let first = spots.iter().copied().find(|&spot| case.key(spot).is_some_and(|key| key.is_p2p));
    let start = first.map_or_else(String::new, |spot| format!(" Rank {} is in {}.", spot.0, case.what_and_where(spot)));
    let mut message = format!("Each rank waits for the next: {}.{start}", ring.join(" -> "));
    if cycle.iter().all(|blocked| !matches!(blocked.reason, BlockReason::MatchedOp(_))) {
        message +=
            " The first message between two ranks blocks the host until the peer comes, also for isend and irecv.";
    }
    // The peer has issued its end of this message, and is busy connecting to another rank.
    let is_behind_another = |(place, next): (&&Blocked, &&Blocked)| {
        let BlockReason::FirstUse(id) = place.reason else { return false };
        waits.torn(next, place).into_iter().any(|peer| case.matched_ops(peer).any(|matched| matched.id == id))
    };
    let in_turns = cycle.iter().zip(cycle.iter().cycle().skip(1)).any(is_behind_another);
    if in_turns {
        message +=
            " NCCL connects a batch's new peers one after another, and lets none go on before the last has come.";
    }
    let mut finding = Finding::new(Kind::P2pCycle, spots.iter().map(|spot| spot.0), message);
    // Any one of them could break the cycle. They share the fault if they all came to it by the same code.
    let way = |&spot: &Spot| {
        let earlier = case.issues(spot.0).take_while(move |(call, _)| call.id <= spot.1);
        let history = case.job.rank(spot.0);
        earlier.map(move |(call, issue)| (history.frames(call.stack()), history.shape(issue.ops[0]).kind))
    };
    finding = finding.proved_if(spots.iter().skip(1).all(|spot| way(spot).eq(way(&spots[0]))));
    if in_turns {
        finding.advice = "Connect these ranks beforehand, with one small all_to_all on the group. Or give each message \
                          a batch of its own the first time.";
    }
    Finding { anchors: spots, ..first.iter().fold(finding, |finding, &spot| case.about(spot, finding)) }
}
