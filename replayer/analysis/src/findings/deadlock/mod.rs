//! Ranks that wait for each other in a cycle.

mod collectives;
mod messages;

use commtrace_model::Blocked;
use commtrace_model::align::Edit;
pub(super) use messages::of_lone_messages;

use super::case::{Case, Spot};
use super::symbol::Symbols;
use super::waits::{Waits, waiting};
use super::{Explained, Finding, group_order, idle, imported};

/// The most cycles of one knot that are judged. Each takes a pass over the job.
const MAX_CYCLES: usize = 32;

pub(super) fn cycles(case: Case<'_>, waits: &Waits<'_>, explained: &Explained) -> Vec<Finding> {
    let (mut findings, doubts_messages) = (Vec::new(), imported::has_plainer_cause(case, waits));
    let is_explained =
        |blocked| explained.contains(&waits.group(blocked)) || (doubts_messages && waits.is_message(blocked));
    for knot in &waits.knots {
        if knot.all_blocked.iter().copied().any(is_explained) {
            continue;
        }
        // A cycle of messages alone is a deadlock whatever else waits, and so comes before the cycles that it causes.
        let of_messages = |cycle: &&Vec<&Blocked>| cycle.iter().all(|blocked| waits.is_message(blocked));
        let any_of_messages = knot.cycles.iter().any(|cycle| of_messages(&cycle));
        for cycle in knot.cycles.iter().filter(|cycle| !any_of_messages || of_messages(cycle)).take(MAX_CYCLES) {
            let judged = idle::in_cycle(case, cycle).or_else(|| judge(case, waits, cycle));
            let mut finding = judged.unwrap_or_else(|| messages::cycle(case, waits, cycle));
            finding.details.extend(waits.describe_all(cycle));
            findings.push(finding);
        }
    }
    findings
}

/// The finding for a cycle, unless its fault lies in the order of its messages.
fn judge(case: Case<'_>, waits: &Waits<'_>, cycle: &[&Blocked]) -> Option<Finding> {
    let links = || cycle.iter().copied().zip(cycle.iter().copied().cycle().skip(1));
    if cycle.iter().any(|blocked| waits.is_message(blocked)) {
        let (message, collective) = links().find(|(this, next)| waits.is_message(this) && !waits.is_message(next))?;
        let (waiter, peer) = (*waiting(message).first()?, *waits.torn(collective, message).first()?);
        let skipped = || messages::skipped_message(case, message, waiter, peer);
        messages::skipped_collective(case, collective, waiter, peer).or_else(skipped)
    } else if let &[x, y] = cycle {
        collectives::judge(case, waits, x, y)
    } else {
        group_order::of_ring(case, links().flat_map(|(before, place)| waits.torn(place, before)).collect())
    }
}

/// Whether a rank's op at `odd` usually comes after the collective at `usual`.
fn went_past(case: Case<'_>, usual: Spot, odd: Spot) -> bool {
    matches!(Symbols::new(case).by_habit(usual, odd), Some(Edit::Missing(_)))
}

/// Whether that collective is the rank's next op, as it is if the rank has merely swapped the two.
fn makes_up(case: Case<'_>, usual: Spot, odd: Spot) -> bool {
    let next = case
        .job
        .rank(odd.0)
        .calls
        .range(odd.1.index() + 1..usize::MAX)
        .find(|call| call.issue().is_some())
        .map(|call| (odd.0, call.id));
    next.is_some_and(|next| case.key(next) == case.key(usual) && case.site(next) == case.site(usual))
}
