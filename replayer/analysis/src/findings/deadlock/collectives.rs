//! Two collectives that wait for each other.
//!
//! This has three readings: a rank swapped two ops, it skipped one, or it made one too many. Where hosts run ahead, the
//! counts of their ops tell which. Where they stop at the first op, the call sites have to.

use commtrace_model::Blocked;
use commtrace_model::align::Edit;
use commtrace_schemas::{PgId, Signature};

use super::{makes_up, went_past};
use crate::findings::Finding;
use crate::findings::case::{Case, Spot};
use crate::findings::disagreement::{Basis, Sequence, passed_by, shortfall};
use crate::findings::group_order::Sides;
use crate::findings::symbol::Symbols;
use crate::findings::waits::{Waits, waiting};

pub(super) fn judge(case: Case<'_>, waits: &Waits<'_>, x: &Blocked, y: &Blocked) -> Option<Finding> {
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
        let sequence = Sequence::of(case, place.reason.comm(case.plan), None)?;
        shortfall(&sequence, [&ranks(holders), &ranks(lackers)], is_skip, sides.basis)
    });
    let passed = || {
        let (usual, odd) = (sides.usual[0], sides.odd[0]);
        let place = if waiting(x).contains(&usual) { x } else { y };
        let swapped = case.frames(usual) == case.frames(odd) || makes_up(case, usual, odd);
        let matched = place.reason.matched().filter(|_| !swapped && went_past(case, usual, odd))?;
        passed_by(case, case.plan.matched(matched), [&ranks(&sides.usual), &ranks(&sides.odd)], sides.basis)
    };
    let Some(mut finding) = skip.or_else(passed) else { return Some(sides.finding(case)) };
    if case.last_issue(sides.odd[0].0)? == sides.odd[0] {
        let or_skipped = if reading == Some(Reading::Added) { ", or the other one skipped" } else { "" };
        finding
            .details
            .push(format!("the trace stops at these two ops, so they may also have been swapped{or_skipped}"));
    }
    Some(finding.proved_if(sides.basis != Basis::Tie))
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
        let history = case.job.rank(rank);
        let is_counted = |op: &commtrace_schemas::Op| op.key.pg_id == pg_id && !op.kind.is_p2p();
        history
            .op_counts()
            .filter(|&(op, _)| is_counted(history.shape(op)))
            .map(|(_, repeats)| repeats as i64)
            .sum::<i64>()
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
    let history = case.job.rank(usual.0);
    let alike = |op| {
        history.shape(op).key.pg_id == odd_op.key.pg_id && Signature::of(&history.op(op)) == Signature::of(&odd_op)
    };
    (in_loop(usual_place) && !history.ops.ids().any(alike)).then_some(Reading::Added)
}
