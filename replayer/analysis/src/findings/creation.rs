//! `group_mismatch`: ranks that disagree on which groups there are.
//!
//! torch names a group by counting calls of `new_group`, and members meet under that name. Ranks may make different
//! calls and be fine, as with `use_local_synchronization`, so a difference is reported only where it did harm.

mod splits;

use std::cell::LazyCell;
use std::collections::BTreeMap;

use commtrace_model::{BlockReason, distinct_creations};
use commtrace_schemas::{Group, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::case::{Case, Spot};
use super::waits::Waits;
use super::{Explained, Finding, Kind, words};

pub(super) fn find(case: Case<'_>, waits: &Waits<'_>, explained: &mut Explained) -> Vec<Finding> {
    let mut findings = outsiders(case, explained);
    if waits.all_blocked.is_empty() && case.job.finished() {
        return findings;
    }
    findings.extend(in_splits(case, waits, explained).or_else(|| {
        let (a, b) = strangers(case, waits).or_else(|| namesakes(case))?;
        parted(case, &[a, b], explained)
    }));
    findings
}

/// The finding for a split that a rank will never join.
pub(super) fn in_splits(case: Case<'_>, waits: &Waits<'_>, explained: &mut Explained) -> Option<Finding> {
    let missed = splits::Missed::find(case, waits)?;
    let finding = missed.ranks_at_odds(case).and_then(|ranks| parted(case, &ranks, explained));
    explained.insert(waits.group(missed.blocked));
    Some(finding.unwrap_or_else(|| missed.finding(case, waits)))
}

/// The finding for ranks that will make no more calls of `new_group`, and of which the first two have made different
/// ones.
fn parted(case: Case<'_>, stuck: &[Rank], explained: &mut Explained) -> Option<Finding> {
    let parting = created(case, stuck[0]).iter().zip(created(case, stuck[1])).take_while(|(a, b)| a == b).count();
    explained.extend(distinct_creations(&case.job.ranks).flat_map(|groups| groups.iter().skip(parting)));
    compare(case, stuck, parting)
}

fn created<'a>(case: Case<'a>, rank: Rank) -> &'a [PgId] {
    &case.job.rank(rank).calls.creations.groups
}

fn has_created(case: Case<'_>, rank: Rank, pg_id: PgId) -> bool {
    case.job.rank(rank).calls.creations.groups.place(pg_id).is_some()
}

/// Ranks that issue ops on a group which they are not in.
fn outsiders(case: Case<'_>, explained: &mut Explained) -> Vec<Finding> {
    let mut by_group = BTreeMap::<_, Vec<Spot>>::new();
    for participant in case.plan.skips.iter().map(|skip| skip.participant) {
        let pg_id = case.shape(participant).key.pg_id;
        if case.job.groups.contains_key(&pg_id) && case.job.position(pg_id, participant.rank).is_none() {
            by_group.entry(pg_id).or_default().push((participant.rank, participant.call));
        }
    }
    explained.extend(by_group.keys());
    let finding = |(pg_id, spots): (PgId, Vec<Spot>)| {
        let (who, members) = (words::capital(words::ranks_at(&spots)), words::ranks(&case.job.groups[&pg_id].ranks));
        let message = format!("{who} issued {}, and that group has only {members}.", case.what_and_where(spots[0]));
        let finding =
            case.about(spots[0], Finding::new(Kind::GroupMismatch, spots.iter().map(|s| s.0), message).proved_if(true));
        Finding { anchors: spots, ..finding }
    };
    by_group.into_iter().map(finding).collect()
}

/// A rank that waits on a group, and a member which never created that group and never will.
fn strangers(case: Case<'_>, waits: &Waits<'_>) -> Option<(Rank, Rank)> {
    let has = |rank, pg_id| has_created(case, rank, pg_id);
    let knotted = &waits.knotted;
    let is_split = |reason| matches!(reason, BlockReason::Connect(comm) if case.plan.splits.contains_key(&comm));
    waits.all_blocked.iter().filter(|blocked| !is_split(blocked.reason)).find_map(|blocked| {
        let (group, waiter) = (&case.job.groups[&waits.group(blocked)], blocked.present[0].0);
        let is_twin =
            |other: &&Group| (other.ranks == group.ranks || share_a_name(group, other)) && !has(waiter, other.pg_id);
        let twins = LazyCell::new(|| Vec::from_iter(case.job.groups.values().filter(is_twin)));
        let deadlocked =
            |held_by: &[_]| knotted.contains(&blocked.reason) && held_by.iter().any(|o| knotted.contains(o));
        let stranger = blocked.absent.iter().find(|absence| {
            let gone = case.evidence.has_left(absence.rank, group.pg_id) || deadlocked(&absence.held_by);
            !has(absence.rank, group.pg_id) && (gone || twins.iter().any(|twin| has(absence.rank, twin.pg_id)))
        })?;
        has(waiter, group.pg_id).then_some((waiter, stranger.rank))
    })
}

/// Members of two groups that took one name, one of them stuck there. Such groups cross each other's rendezvous.
fn namesakes(case: Case<'_>) -> Option<(Rank, Rank)> {
    let mut by_name = FxHashMap::<_, Vec<&Group>>::default();
    case.job.groups.values().for_each(|group| by_name.entry(&group.name).or_default().push(group));
    case.job.ranks.iter().find_map(|history| {
        let (rank, call) = (history.rank, *case.evidence.unfinished(history.rank).first()?);
        let pg_id = history
            .call(call)
            .new_group()
            .or_else(|| Some(history.call(call).key().filter(|key| key.seq == 1)?.pg_id))?;
        let group = case.job.groups.get(&pg_id)?;
        let unknown_here = |other: &Group| !has_created(case, rank, other.pg_id);
        let other = by_name[&group.name].iter().find(|other| share_a_name(group, other) && unknown_here(other))?;
        let made_it = |rank: &&Rank| has_created(case, **rank, other.pg_id);
        let failed = case.evidence.is_stuck(rank, call) || case.evidence.failure(rank).is_some();
        Some((rank, *other.ranks.iter().find(made_it).filter(|_| failed && !unknown_here(group))?))
    })
}

/// The members of a split communicator meet through its parent, whatever its name.
fn share_a_name(a: &Group, b: &Group) -> bool {
    let meets_by_name = |group: &Group| group.name.is_some() && (group.parent.is_none() || group.runs_on_host());
    meets_by_name(a) && meets_by_name(b) && a.name == b.name && a.backend == b.backend
}

/// Judges the first call of `new_group` on which two ranks differ, with all ranks that got there as they did.
fn compare(case: Case<'_>, stuck: &[Rank], parting: usize) -> Option<Finding> {
    let (first, stuck) = (stuck[0], FxHashSet::from_iter(stuck));
    let groups = |rank: Rank| created(case, rank).iter().copied();
    let mut by_group = BTreeMap::<_, Vec<Rank>>::new();
    for rank in case.job.ranks.iter().map(|history| history.rank) {
        let choice = groups(rank).nth(parting);
        if created(case, rank).starts_with(&created(case, first)[..parting])
            && (choice.is_some() || stuck.contains(&rank))
        {
            by_group.entry(choice).or_default().push(rank);
        }
    }
    let members = |pg_id: PgId| &case.job.groups[&pg_id].ranks;
    // A rank that has skipped a call makes the one that the others make later, or none.
    let skips = |rank: Rank, other: Rank| {
        let later = |ours| groups(other).skip(parting + 1).any(|theirs| members(theirs) == members(ours));
        groups(rank).nth(parting).is_none_or(later)
    };
    let mut all_agreeing: Vec<_> = by_group.into_values().collect();
    all_agreeing.sort_by_key(|ranks| usize::MAX - ranks.len());
    let [first, second, ..] = &all_agreeing[..] else { return None };
    let (tied, a_skips, b_skips) =
        (first.len() == second.len(), skips(first[0], second[0]), skips(second[0], first[0]));
    if tied && a_skips && !b_skips {
        all_agreeing.swap(0, 1);
    }
    let undecided = tied && a_skips == b_skips;

    let spot = |rank: Rank| case.job.rank(rank).calls.creations.call(parting).map(|call| (rank, call));
    let [usual, odd] = [0, 1].map(|agreeing| spot(all_agreeing[agreeing][0]));
    let told = |call: Option<Spot>, other: Option<Spot>| match (call, other) {
        (Some(call), other) => format!("called {}", case.told_from(call, other.unwrap_or(call))),
        (None, _) => "created no group".to_owned(),
    };
    let (ours, theirs) = (words::capital(words::ranks(&all_agreeing[1])), words::ranks(&all_agreeing[0]));
    let mut message = format!("{ours} {} where {theirs} {}.", told(odd, usual), told(usual, odd));
    let is_split = |spot: Spot| case.call(spot).new_group().is_some_and(|id| splits::is_child(case, id));
    let is_split = usual.into_iter().chain(odd).any(is_split);
    message += match is_split {
        true => " Each such call splits the default group, so from there on the ranks' splits do not line up.",
        false => " From there on their groups have different names, and the members cannot find each other.",
    };
    if tied {
        message += " There is no majority.";
    }
    let culprits = all_agreeing.iter().skip(usize::from(!undecided)).flatten().copied();
    let (shown, other) = if skips(all_agreeing[1][0], all_agreeing[0][0]) { (usual, odd) } else { (odd, usual) };
    let finding = Finding::new(Kind::GroupMismatch, culprits, message).proved_if(!tied);
    Some(Finding {
        advice: if is_split { splits::ADVICE } else { finding.advice },
        site: shown.and_then(|shown| case.parting_site(shown, other.unwrap_or(shown))),
        anchors: all_agreeing.iter().flatten().map(|&rank| spot(rank).unwrap_or_else(|| case.end_of(rank))).collect(),
        ..finding
    })
}
