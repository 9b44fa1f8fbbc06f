//! `group_mismatch`: ranks that disagree on which groups there are.
//!
//! torch names a group by counting calls of `new_group`, and members meet under that name. Ranks may make different
//! calls and be fine, as with `use_local_synchronization`, so a difference is reported only where it did harm.

use std::collections::BTreeMap;

use commtrace_plan::{Action, CallId};
use commtrace_schemas::{Group, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::case::{Case, Spot};
use super::waits::Waits;
use super::{Explained, Finding, Kind, words};

type Creations = Vec<(PgId, CallId)>;

pub(super) fn find(case: Case<'_>, waits: &Waits<'_>, explained: &mut Explained) -> Vec<Finding> {
    let mut findings = outsiders(case, explained);
    if waits.standstills.is_empty() && case.job.finished() {
        return findings;
    }
    let creation = |(index, action): (usize, &Action)| match action {
        Action::NewGroup(pg_id) if case.job.groups.contains_key(pg_id) => Some((*pg_id, CallId::new(index))),
        _ => None,
    };
    let actions = case.job.ranks.iter().map(|history| history.calls.iter().map(|call| &call.action).enumerate());
    let creations: Vec<Creations> = actions.map(|actions| actions.filter_map(creation).collect()).collect();
    if let Some((a, b)) = strangers(case, waits, &creations).or_else(|| namesakes(case, &creations)) {
        let parting = creations[a.index()].iter().zip(&creations[b.index()]).take_while(|(a, b)| a.0 == b.0).count();
        explained.extend(creations.iter().flat_map(|all| all.iter().skip(parting)).map(|&(pg_id, _)| pg_id));
        findings.extend(compare(case, &creations, [a, b], parting));
    }
    findings
}

/// Ranks that issue ops on a group which they are not in.
fn outsiders(case: Case<'_>, explained: &mut Explained) -> Vec<Finding> {
    let mut by_group = BTreeMap::<_, Vec<Spot>>::new();
    for seat in case.plan.skips.iter().map(|skip| skip.seat) {
        let pg_id = case.op(seat).key.pg_id;
        if case.job.groups.contains_key(&pg_id) && case.job.position(pg_id, seat.rank).is_none() {
            by_group.entry(pg_id).or_default().push((seat.rank, seat.call));
        }
    }
    explained.extend(by_group.keys());
    let finding = |(pg_id, spots): (PgId, Vec<Spot>)| {
        let (who, members) = (words::capital(words::ranks_at(&spots)), words::ranks(&case.job.groups[&pg_id].ranks));
        let message = format!("{who} issued {}, and that group has only {members}.", case.what_and_where(spots[0]));
        let finding = case.about(spots[0], Finding::new(Kind::GroupMismatch, spots.iter().map(|s| s.0), message));
        Finding { anchors: spots, ..finding }
    };
    by_group.into_iter().map(finding).collect()
}

/// A rank that waits on a group, and a member which never created that group and never will.
fn strangers(case: Case<'_>, waits: &Waits<'_>, creations: &[Creations]) -> Option<(Rank, Rank)> {
    let has = |rank: Rank, pg_id| creations[rank.index()].iter().any(|&(created, _)| created == pg_id);
    let knotted: FxHashSet<_> = waits.knots().iter().flat_map(|knot| &knot.standstills).map(|s| s.obstacle).collect();
    waits.standstills.iter().find_map(|standstill| {
        let (group, waiter) = (&case.job.groups[&waits.group(standstill)], standstill.present[0].0);
        let is_twin = |&(pg_id, _): &(PgId, CallId)| {
            let other = &case.job.groups[&pg_id];
            (other.ranks == group.ranks || share_a_name(group, other)) && !has(waiter, pg_id)
        };
        let deadlocked =
            |held_by: &[_]| knotted.contains(&standstill.obstacle) && held_by.iter().any(|o| knotted.contains(o));
        let stranger = standstill.absent.iter().find(|absence| {
            let gone = case.evidence.has_left(absence.rank, group.pg_id) || deadlocked(&absence.held_by);
            !has(absence.rank, group.pg_id) && (gone || creations[absence.rank.index()].iter().any(is_twin))
        })?;
        has(waiter, group.pg_id).then_some((waiter, stranger.rank))
    })
}

/// Members of two groups that took one name, one of them stuck there. Such groups cross each other's rendezvous.
fn namesakes(case: Case<'_>, creations: &[Creations]) -> Option<(Rank, Rank)> {
    let mut by_name = FxHashMap::<_, Vec<&Group>>::default();
    case.job.groups.values().for_each(|group| by_name.entry(&group.name).or_default().push(group));
    creations.iter().zip(&case.job.ranks).find_map(|(created, history)| {
        let (rank, call) = (history.rank, *case.evidence.unfinished(history.rank).first()?);
        let pg_id = match &history.call(call).action {
            Action::NewGroup(pg_id) => *pg_id,
            Action::Issue(issue) if issue.key.seq == 1 => issue.key.pg_id,
            _ => return None,
        };
        let group = case.job.groups.get(&pg_id)?;
        let unknown_here = |other: &Group| created.iter().all(|&(pg_id, _)| pg_id != other.pg_id);
        let other = by_name[&group.name].iter().find(|other| share_a_name(group, other) && unknown_here(other))?;
        let made_it = |rank: &&Rank| creations[rank.index()].iter().any(|&(pg_id, _)| pg_id == other.pg_id);
        let failed = case.evidence.is_stuck(rank, call) || case.evidence.failure(rank).is_some();
        Some((rank, *other.ranks.iter().find(made_it).filter(|_| failed && !unknown_here(group))?))
    })
}

/// Groups that were split from another share a name by design.
fn share_a_name(a: &Group, b: &Group) -> bool {
    a.name.is_some() && a.name == b.name && a.backend == b.backend && a.parent.is_none() && b.parent.is_none()
}

/// Judges the first call of `new_group` on which two ranks differ, with all ranks that got there as they did.
fn compare(case: Case<'_>, creations: &[Creations], pair: [Rank; 2], parting: usize) -> Option<Finding> {
    let groups = |rank: Rank| creations[rank.index()].iter().map(|&(pg_id, _)| pg_id);
    let mut by_group = BTreeMap::<_, Vec<Rank>>::new();
    for rank in case.job.ranks.iter().map(|history| history.rank) {
        let choice = groups(rank).nth(parting);
        if groups(rank).take(parting).eq(groups(pair[0]).take(parting)) && (choice.is_some() || pair.contains(&rank)) {
            by_group.entry(choice).or_default().push(rank);
        }
    }
    let members = |pg_id: PgId| &case.job.groups[&pg_id].ranks;
    // A rank that has skipped a call makes the one that the others make later, or none.
    let skips = |rank: Rank, other: Rank| {
        let later = |ours| groups(other).skip(parting + 1).any(|theirs| members(theirs) == members(ours));
        groups(rank).nth(parting).is_none_or(later)
    };
    let mut camps: Vec<_> = by_group.into_values().collect();
    camps.sort_by_key(|ranks| usize::MAX - ranks.len());
    let [first, second, ..] = &camps[..] else { return None };
    let (tied, a_skips, b_skips) =
        (first.len() == second.len(), skips(first[0], second[0]), skips(second[0], first[0]));
    if tied && a_skips && !b_skips {
        camps.swap(0, 1);
    }
    let undecided = tied && a_skips == b_skips;

    let spot = |rank: Rank| creations[rank.index()].get(parting).map(|&(_, call)| (rank, call));
    let [usual, odd] = [0, 1].map(|camp| spot(camps[camp][0]));
    let told = |call: Option<Spot>, other: Option<Spot>| match (call, other) {
        (Some(call), other) => format!("called {}", case.told_from(call, other.unwrap_or(call))),
        (None, _) => "created no group".to_owned(),
    };
    let (ours, theirs) = (words::capital(words::ranks(&camps[1])), words::ranks(&camps[0]));
    let mut message = format!("{ours} {} where {theirs} {}.", told(odd, usual), told(usual, odd));
    message += " From there on their groups have different names, and the members cannot find each other.";
    if tied {
        message += " There is no majority.";
    }
    let culprits = camps.iter().skip(usize::from(!undecided)).flatten().copied();
    let (shown, other) = if skips(camps[1][0], camps[0][0]) { (usual, odd) } else { (odd, usual) };
    Some(Finding {
        site: shown.and_then(|shown| case.parting_site(shown, other.unwrap_or(shown))),
        anchors: camps.iter().flatten().map(|&rank| spot(rank).unwrap_or_else(|| case.end_of(rank))).collect(),
        ..Finding::new(Kind::GroupMismatch, culprits, message)
    })
}
