//! Ranks that wait for each other in a cycle.
//!
//! A cycle over two groups has three readings: a rank swapped two ops, it skipped one, or it made one too many. Where
//! hosts run ahead, the counts of their ops tell which. Where they stop at the first op, the call sites have to.

use commtrace_plan::{Obstacle, Standstill};
use commtrace_schemas::{OpKind, PgId};

use super::align::Edit;
use super::case::{Case, Spot};
use super::disagreement::{Basis, Sequence, passed_by, shortfall};
use super::group_order::{self, Sides};
use super::symbol::{Shape, Symbols};
use super::waits::{Waits, waiting};
use super::{Explained, Finding, Kind, words};

/// The most cycles of one knot that are judged. Each takes a pass over the job.
const MAX_CYCLES: usize = 32;

pub(super) fn cycles(case: Case<'_>, waits: &Waits<'_>, explained: &Explained) -> Vec<Finding> {
    let mut findings = Vec::new();
    for knot in waits.knots() {
        if knot.standstills.iter().any(|standstill| explained.contains(&waits.group(standstill))) {
            continue;
        }
        // A cycle of messages alone is a deadlock whatever else waits, and so comes before the cycles that it causes.
        let of_messages = |cycle: &&Vec<&Standstill>| cycle.iter().all(|standstill| waits.is_message(standstill));
        let any_of_messages = knot.cycles.iter().any(|cycle| of_messages(&cycle));
        for cycle in knot.cycles.iter().filter(|cycle| !any_of_messages || of_messages(cycle)).take(MAX_CYCLES) {
            let mut finding = judge(case, waits, cycle).unwrap_or_else(|| of_messages_in(case, waits, cycle));
            finding.details.extend(waits.describe_all(cycle));
            findings.push(finding);
        }
    }
    findings
}

fn judge(case: Case<'_>, waits: &Waits<'_>, cycle: &[&Standstill]) -> Option<Finding> {
    let links = || cycle.iter().copied().zip(cycle.iter().copied().cycle().skip(1));
    if cycle.iter().any(|standstill| waits.is_message(standstill)) {
        let (message, collective) = links().find(|(this, next)| waits.is_message(this) && !waits.is_message(next))?;
        return of_message_and_collective(case, waits, message, collective);
    }
    let &[x, y] = cycle else {
        return group_order::of_ring(case, links().flat_map(|(before, place)| waits.torn(place, before)).collect());
    };
    let mut sides = Sides::judge(case, waits.torn(x, y), waits.torn(y, x))?;
    let mut reading = read(case, &sides);
    if sides.basis == Basis::Tie && reading != Some(Reading::Skipped) {
        std::mem::swap(&mut sides.usual, &mut sides.odd);
        reading = read(case, &sides).filter(|&reading| reading == Reading::Skipped);
    }
    let ranks = |spots: &[Spot]| spots.iter().map(|spot| spot.0).collect::<Vec<_>>();
    let skip = reading.and_then(|reading| {
        let is_skip = reading == Reading::Skipped;
        let (holders, lackers) = if is_skip { (&sides.usual, &sides.odd) } else { (&sides.odd, &sides.usual) };
        let place = if waiting(x).contains(&holders[0]) { x } else { y };
        let sequence = Sequence::of(case, place.obstacle.comm(case.plan), None)?;
        shortfall(&sequence, [&ranks(holders), &ranks(lackers)], is_skip, sides.basis)
    });
    let passed = || {
        let (usual, odd) = (sides.usual[0], sides.odd[0]);
        let place = if waiting(x).contains(&usual) { x } else { y };
        let swapped = case.frames(usual) == case.frames(odd) || makes_up(case, usual, odd);
        let meeting = place.obstacle.meeting().filter(|_| !swapped && went_past(case, usual, odd))?;
        passed_by(case, case.plan.meeting(meeting), [&ranks(&sides.usual), &ranks(&sides.odd)], sides.basis)
    };
    skip.or_else(passed).or_else(|| Some(sides.finding(case)))
}

/// One rank waits in a message, and its peer in a collective. Either has gone past the op that the other is in.
fn of_message_and_collective(
    case: Case<'_>,
    waits: &Waits<'_>,
    message: &Standstill,
    collective: &Standstill,
) -> Option<Finding> {
    let (waiter, peer) = (*waiting(message).first()?, *waits.torn(collective, message).first()?);
    let is_whole = |id| case.plan.meeting(id).seats.iter().all(Option::is_some);
    let peer_has_its_part = message.obstacle.meeting().is_some_and(is_whole);
    let holders: Vec<_> = collective.present.iter().map(|&(rank, _)| rank).collect();
    let ranks = [&holders[..], &[waiter.0]];
    let sequence = Sequence::of(case, collective.obstacle.comm(case.plan), None);
    let swapped = peer_has_its_part && makes_up(case, peer, waiter);
    let (by_habit, basis) = (!swapped && went_past(case, peer, waiter), Basis::Majority);
    let skipped =
        sequence.filter(|_| peer_has_its_part || by_habit).and_then(|all| shortfall(&all, ranks, true, basis));
    let meeting = collective.obstacle.meeting().filter(|_| by_habit);
    if let Some(finding) = skipped.or_else(|| passed_by(case, case.plan.meeting(meeting?), ranks, basis)) {
        return Some(finding);
    }
    let pair = if case.first_op(waiter)?.kind == OpKind::Send { [waiter.0, peer.0] } else { [peer.0, waiter.0] };
    let pair = message.obstacle.meeting().map_or(Some(pair), |id| case.plan.meeting(id).message);
    let sequence = Sequence::of(case, message.obstacle.comm(case.plan), pair)?;
    let mut finding = shortfall(&sequence, [&[waiter.0], &[peer.0]], true, Basis::Majority)?;
    finding.details.push(format!("or else rank {} skipped {}", waiter.0, case.what_and_where(peer)));
    Some(finding)
}

/// Whether a rank's op at `odd` usually comes after the collective at `usual`.
fn went_past(case: Case<'_>, usual: Spot, odd: Spot) -> bool {
    matches!(Symbols::new(case).by_habit(usual, odd), Some(Edit::Missing(_)))
}

/// Whether that collective is the rank's next op, as it is if the rank has merely swapped the two.
fn makes_up(case: Case<'_>, usual: Spot, odd: Spot) -> bool {
    let next = case.job.rank(odd.0).issues().map(|(call, _)| (odd.0, call)).find(|&next| next > odd);
    next.is_some_and(|next| case.key(next) == case.key(usual) && case.site(next) == case.site(usual))
}

/// What the odd side did, if it did not swap two ops.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Skipped,
    Added,
}

fn read(case: Case<'_>, sides: &Sides) -> Option<Reading> {
    let (usual, odd) = (sides.usual[0], sides.odd[0]);
    let (usual_op, odd_op) = (case.first_op(usual)?, case.first_op(odd)?);
    let count = |rank, pg_id: PgId| {
        case.job.rank(rank).issued_ops().filter(|op| op.key.pg_id == pg_id && !op.kind.is_p2p()).count() as i64
    };
    let lead = |pg_id| count(usual.0, pg_id) - count(odd.0, pg_id);
    match (lead(usual_op.key.pg_id), lead(odd_op.key.pg_id)) {
        (1.., 0) => return Some(Reading::Skipped),
        (0, ..0) => return Some(Reading::Added),
        (1.., ..0) => {}
        _ => return None,
    }

    let mut symbols = Symbols::new(case);
    let (usual_place, odd_place) = (symbols.place(usual)?, symbols.place(odd)?);
    if usual_place == odd_place {
        return None;
    }
    match symbols.by_habit(usual, odd) {
        Some(Edit::Missing(_)) => return Some(Reading::Skipped),
        Some(Edit::Extra(_)) => return Some(Reading::Added),
        None => {}
    }
    let past = symbols.past(usual);
    let in_loop = |place| past.iter().filter(|&&earlier| earlier == place).count() >= 2;
    if in_loop(odd_place) && !past.contains(&usual_place) {
        return Some(Reading::Added);
    }
    // The odd side's op is one that the program has for everybody, so they got to it too early.
    let is_odd = |rank| sides.odd.iter().any(|spot| spot.0 == rank);
    let mut others = case.job.ranks.iter().map(|history| history.rank).filter(|&rank| !is_odd(rank));
    if others.any(|rank| symbols.past(case.end_of(rank)).contains(&odd_place)) {
        return Some(Reading::Skipped);
    }
    let alike = |op: &&_| Shape::of(op) == Shape::of(odd_op) && op.key.pg_id == odd_op.key.pg_id;
    (in_loop(usual_place) && !case.job.rank(usual.0).ops.iter().any(|op| alike(&op))).then_some(Reading::Added)
}

/// `p2p_cycle`, for a cycle with a send or a receive in it.
fn of_messages_in(case: Case<'_>, waits: &Waits<'_>, cycle: &[&Standstill]) -> Finding {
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
    if cycle.iter().all(|standstill| !matches!(standstill.obstacle, Obstacle::Meeting(_))) {
        message +=
            " The first message between two ranks blocks the host until the peer comes, also for isend and irecv.";
    }
    let finding = Finding::new(Kind::P2pCycle, spots.iter().map(|spot| spot.0), message);
    Finding { anchors: spots, ..first.iter().fold(finding, |finding, &spot| case.about(spot, finding)) }
}
