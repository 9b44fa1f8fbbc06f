//! Why a job did not finish: a death, a stall, a hang that the trace cannot explain, or an interruption.

use std::collections::{BTreeMap, VecDeque};

use commtrace_model::{Absence, Blocked, History, MatchedOpId};
use commtrace_schemas::{End, EndState, Rank};
use rustc_hash::FxHashSet;

use super::case::{Case, Spot};
use super::pause::{self, Patience};
use super::waits::{Waits, waiting};
use super::{Finding, Kind, deaths, idle, imported, outside, stalls, threads, words};

/// `has_cause` says that an error has been found already. Then only what cannot follow from it is added.
pub(super) fn find(
    case: Case<'_>,
    waits: &Waits<'_>,
    order: &[MatchedOpId],
    patience: Patience<'_>,
    has_cause: bool,
) -> Vec<Finding> {
    let is_frozen = |history: &History| case.evidence.frozen_ns(history.rank).is_some();
    if patience.is_pause() && !case.job.ranks.iter().any(is_frozen) {
        let waits_long =
            |(rank, call)| case.job.rank(rank).end.state == EndState::Stalled && !case.evidence.is_idle(rank, call);
        let (chain, roots) = follow_chains(case, waits, waits_long);
        let found = pause::waiting(patience, waits, &chain, &roots).or_else(|| interrupted(case));
        return found.into_iter().filter(|_| !has_cause).collect();
    }
    if let Some(finding) = (!has_cause).then(|| outside::latecomers(case)).flatten() {
        return vec![finding];
    }
    let (chain, mut roots) = follow_chains(case, waits, |(rank, call)| case.evidence.is_stuck(rank, call));
    let needless = stalls::needless_waits(case, waits, order);
    let in_needless: FxHashSet<_> = needless.iter().map(|&(_, (rank, _))| rank).collect();
    let stuck = chain.iter().flat_map(|blocked| waiting(blocked)).filter(|s| case.evidence.is_stuck(s.0, s.1));
    let stuck: FxHashSet<_> = stuck.map(|(rank, _)| rank).chain(in_needless.iter().copied()).collect();

    let mut victims = deaths::victims(case, |rank| stuck.contains(&rank));
    roots.retain(|rank, _| !victims.contains(rank) && !in_needless.contains(rank));
    // Libraries abort on a mismatch, and people kill the ranks of a job that hangs.
    victims.retain(|&rank| !has_cause || case.evidence.unfinished(rank).is_empty());

    // A wait in the background is a hang only if nothing else goes on.
    if patience.is_known() && patience.quiet_ns().is_none() && chain.iter().all(|it| threads::is_aside(case, it)) {
        roots.clear();
    }

    // A frozen rank explains every wait, unless all are frozen, as in a suspended job.
    let awake_and_stuck = stuck.iter().any(|&rank| case.evidence.frozen_ns(rank).is_none());
    let suspects = case.job.ranks.iter().filter(|_| awake_and_stuck);
    let mut findings: Vec<_> = suspects.filter_map(|history| stalls::frozen(case, history.rank)).collect();
    let has_cause = has_cause || !findings.is_empty();
    roots.retain(|&rank, _| findings.iter().all(|finding| finding.culprits != [rank]));
    let (unknown, known): (Vec<_>, Vec<_>) = roots.into_iter().partition(|&(rank, _)| {
        let history = case.job.rank(rank);
        history.end.state == EndState::Unknown && history.stall.is_none() && history.idle.since_ns().is_none()
    });
    for (rank, blocked) in known {
        let busy = idle::absent(case, rank, blocked).or_else(|| stalls::busy_elsewhere(case, rank, blocked));
        findings.push(busy.unwrap_or_else(|| stalls::stalled(case, rank, Some(blocked))));
    }
    let died_waiting = victims.first().map(|victim| stuck.contains(victim));
    if !has_cause && died_waiting != Some(false) {
        findings.extend(stalls::unexplained(case, &needless));
        let ranks: Vec<_> = unknown.iter().map(|&(rank, _)| rank).collect();
        findings.extend(unknown.first().map(|&(_, blocked)| stalls::behind_unknown(case, &ranks, blocked)));
    }
    if let Some(died_waiting) = died_waiting {
        findings.insert(if died_waiting { findings.len() } else { 0 }, deaths::finding(case, &victims));
    }
    if findings.is_empty() && !has_cause {
        findings = unawaited(case, waits, patience);
    }
    if let Some(first) = findings.first_mut() {
        first.details.extend(waits.describe_all(&chain));
        if first.anchors.is_empty() {
            first.anchors = case.job.ranks.iter().map(|history| last_place(case, history)).collect();
        }
    } else if !has_cause {
        findings.extend(interrupted(case));
    }
    findings
}

/// The blocked calls at which ranks were stuck, with those that these wait for, and the ranks at the chains' ends. Each
/// of those comes with a place where it is awaited, and such places are first in the list.
fn follow_chains<'a>(
    case: Case<'_>,
    waits: &Waits<'a>,
    waits_long: impl Fn(Spot) -> bool,
) -> (Vec<&'a Blocked>, BTreeMap<Rank, &'a Blocked>) {
    let is_stuck = |blocked: &Blocked| {
        let stuck = |&(rank, call): &(Rank, Option<_>)| waits_long((rank, call.unwrap_or_default()));
        let stalled = |absence: &Absence| case.evidence.has_stalled(absence.rank);
        let for_good = blocked.present.iter().any(stuck) || blocked.absent.iter().any(stalled);
        for_good && !case.job.groups[&waits.group(blocked)].idle
    };
    let mut queue: VecDeque<_> = waits.all_blocked.iter().filter(|blocked| is_stuck(blocked)).collect();
    let mut seen: FxHashSet<_> = queue.iter().map(|blocked| blocked.reason).collect();
    let (mut direct, mut indirect, mut roots) = (Vec::new(), Vec::new(), BTreeMap::new());
    while let Some(blocked) = queue.pop_front() {
        let mut ends_here = false;
        for absence in &blocked.absent {
            // A rank that is still moving is only passing through the op that the trace caught it in.
            let moving = case.job.rank(absence.rank).end.state == EndState::Running;
            let holding: Vec<_> = waits.holding(absence).filter(|other| !moving || is_stuck(other)).collect();
            if holding.is_empty() && !case.evidence.has_left(absence.rank, waits.group(blocked)) {
                roots.entry(absence.rank).or_insert(blocked);
                ends_here = true;
            }
            queue.extend(holding.into_iter().filter(|other| seen.insert(other.reason)));
        }
        if ends_here { direct.push(blocked) } else { indirect.push(blocked) }
    }
    ([direct, indirect].concat(), roots)
}

/// For ranks that stalled with nobody waiting for them.
fn unawaited(case: Case<'_>, waits: &Waits<'_>, patience: Patience<'_>) -> Vec<Finding> {
    if waits.all_blocked.iter().any(|blocked| case.job.groups[&waits.group(blocked)].idle) {
        return Vec::new();
    } else if patience.is_known() {
        let quiet = |quiet_ns| idle::stalled_beside(case).unwrap_or_else(|| vec![outside::all_quiet(case, quiet_ns)]);
        return patience.quiet_ns().map(quiet).unwrap_or_default();
    }
    let stalled = case.job.ranks.iter().filter(|history| case.evidence.has_stalled(history.rank));
    // Without returns or a stack, the trace does not say that a rank ever came out of its last op.
    let last_op = |history: &History| {
        let silent = !case.evidence.has_returns(history.rank) && history.stall.is_none();
        case.last_issue(history.rank).filter(|&last| silent && !case.call(last).is_done())
    };
    let (inside, outside): (Vec<_>, Vec<_>) = stalled.partition(|history| last_op(history).is_some());
    let turn = |spot: Spot| (case.key(spot).map_or(0, |key| key.pg_id.index()), spot);
    let inside: Vec<_> = inside.into_iter().filter_map(last_op).map(turn).collect();
    // Another tool's files do not tell a rank that stands still from one that has finished.
    let outside = outside
        .into_iter()
        .filter(|_| !imported::is_imported(case))
        .map(|history| stalls::stalled(case, history.rank, None));
    stalls::unexplained(case, &inside).into_iter().chain(outside).collect()
}

/// The op that a rank never got through, or else the place after its last call.
fn last_place(case: Case<'_>, history: &History) -> Spot {
    let rank = history.rank;
    case.evidence.unfinished(rank).first().map_or_else(|| case.end_of(rank), |&call| (rank, call))
}

fn interrupted(case: Case<'_>) -> Option<Finding> {
    let ends = || case.job.ranks.iter().map(|history| &history.end);
    let cause = if case.job.finished() && case.plan.matched_ops.sequences.iter().all(|it| it.full() == it.ids().len()) {
        return None;
    } else if let Some(end) = ends().find(|end| deaths::was_stopped(end)) {
        format!("The job was stopped by {}.", end.signal.map_or("Ctrl-C".to_owned(), words::signal))
    } else if ends().any(End::is_end_of_range) && imported::is_imported(case) {
        "The files end at different points of the job, or some are missing.".to_owned()
    } else if ends().any(End::is_end_of_range) {
        "The recording ended with its range of steps.".to_owned()
    } else if ends().any(|end| end.state == EndState::Died) {
        "The job's ranks were killed all at once.".to_owned()
    } else if idle::is_everybody(case) {
        "The job was waiting for work when the trace was taken.".to_owned()
    } else if ends().any(|end| matches!(end.state, EndState::Running | EndState::Stalled)) {
        "The job was still running when the trace was taken.".to_owned()
    } else {
        return None;
    };
    Some(Finding::new(Kind::Interrupted, [], format!("{cause} Up to there its ranks agree, and none was stuck.")))
}
