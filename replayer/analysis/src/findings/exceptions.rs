//! Exceptions that never reach a log: one that a clean-up hides, and one from a group's creation that the job catches.

use commtrace_model::{Action, CallId, History, Return};
use commtrace_schemas::{EndState, Frame, Handling, Site};

use super::case::{Case, Spot};
use super::telling::{OF_A_CASUALTY, OF_A_STOP, mentions};
use super::{Finding, Kind, deaths, words};

/// These end a loop or the job, and are no errors.
const OF_CONTROL: [&str; 4] = ["StopIteration", "StopAsyncIteration", "GeneratorExit", "KeyboardInterrupt"];
/// A thread that issues more ops than this while it handles an exception is not cleaning up.
const MOST_OPS: usize = 32;

/// What the rank was handling when it made its last call, and its first call since it began to.
fn last_handled(history: &History) -> Option<(CallId, &Handling)> {
    history.handling.first()?;
    let is_work = |call: &commtrace_model::Call<'_>| !history.is_in_background(*call);
    let last = history.calls.iter().rev().find(is_work)?;
    let of_thread =
        |(before, _, it): &&(CallId, _, Handling)| it.thread == history.head_of(last.lane()) && *before <= last.id;
    let (first, _, handling) = history.handling.iter().rfind(of_thread)?;
    (handling.exception.is_some() && !handling.ended).then_some((*first, handling))
}

/// `rank_died`, for ranks that raised an exception and are held in its clean-up. `faults` are the disagreements and cycles,
/// which that would explain.
pub(super) fn hidden(case: Case<'_>, faults: &[Finding]) -> Option<Finding> {
    let hides = |history: &&History| {
        let Some((first, handling)) = last_handled(history).filter(|_| history.end.state != EndState::Finished) else {
            return false;
        };
        let (rank, text, since) =
            (history.rank, handling.exception.as_deref(), history.calls.range(first.index()..usize::MAX));
        let is_consequence = [&OF_CONTROL[..], &OF_A_STOP, &OF_A_CASUALTY].iter().any(|words| mentions(text, words))
            || case.evidence.failure(rank).is_some_and(|call| call < first);
        let is_at_fault =
            |fault: &Finding| fault.anchors.iter().any(|spot| spot.0 == rank) || fault.culprits.contains(&rank);
        let is_destroying = since.clone().any(|call| *call.action() == Action::DestroyGroup);
        !is_consequence
            && since.filter(|call| call.issue().is_some()).nth(MOST_OPS).is_none()
            && (faults.iter().any(is_at_fault) || (is_destroying && history.end.exception.is_none()))
    };
    let raisers = Vec::from_iter(case.job.ranks.iter().filter(hides));
    let (history, (first, handling)) = (raisers.first()?, last_handled(raisers.first()?)?);
    let (text, site) = (handling.exception.as_deref()?, Site::of(&handling.traceback));
    let place = site.as_ref().map_or_else(String::new, |site| format!(" at {site}"));
    let message = format!(
        "Rank {} raised {}{place}. Its clean-up then entered {}, so the traceback may never have been printed.",
        history.rank,
        text.lines().next().unwrap_or_default(),
        case.what_and_where((history.rank, first)),
    );
    let mut details =
        Vec::from_iter(words::stack("traceback", &Vec::from_iter(Frame::outside_runtime(&handling.traceback))));
    let also = |other: &&History| {
        Some(format!("rank {} raised {}", other.rank, last_handled(other)?.1.exception.as_ref()?.lines().next()?))
    };
    details.extend(raisers[1..].iter().take(4).filter_map(also));
    let advice =
        "Mend that error. And keep collectives out of `finally` and `except`: the other ranks do not come there.";
    let finding = Finding::new(Kind::RankDied, raisers.iter().map(|history| history.rank), message);
    let anchors = faults.first().map(|fault| fault.anchors.clone()).unwrap_or_default();
    Some(Finding {
        key: case.key((history.rank, first)),
        site,
        details,
        advice,
        anchors,
        fault_in: deaths::fault_of(text),
        ..finding
    })
}

/// `group_mismatch`, for a rank that went on without a group in which others are stuck.
pub(super) fn caught_in_creation(case: Case<'_>) -> Option<Finding> {
    let raised = case.job.ranks.iter().filter(|history| history.end.exception.is_none());
    let mut raised = raised.flat_map(|history| history.handling.iter().map(move |it| (history, it)));
    raised.find_map(|(history, (before, _, handling))| {
        let call =
            history.calls.get(CallId(before.0.checked_sub(1)?)).filter(|call| call.returned() == Return::Failed)?;
        let (pg_id, text) =
            (call.new_group()?, handling.exception.as_deref().filter(|it| deaths::is_own_in_creation(it))?);
        let stuck_in = |other: &History| {
            let is_on_it = |&&id: &&CallId| other.call(id).pg_id() == Some(pg_id);
            let call = *case.evidence.unfinished(other.rank).iter().find(is_on_it)?;
            let has_failed_too = other.handling.iter().any(|(before, _, it)| {
                before.0 == call.0 + 1 && it.exception.as_deref().is_some_and(deaths::is_own_in_creation)
            });
            (!has_failed_too).then_some((other.rank, call))
        };
        let members = case.job.groups.get(&pg_id)?.ranks.iter();
        let stuck: Vec<Spot> = members.filter_map(|&rank| stuck_in(case.job.rank(rank))).collect();
        let own = (history.rank, call.id);
        let message = format!(
            "On rank {}, {} raised {}. The job caught that and went on, while {} {} in {}.",
            history.rank,
            case.what_and_where(own),
            text.lines().next().unwrap_or_default().trim_end_matches('.'),
            words::ranks_at(stuck.first().map(|_| &stuck)?),
            words::verb("wait", stuck.len()),
            case.what(stuck[0]),
        );
        let advice = "Mend that error, or have all ranks agree on whether the group could be made.";
        let finding = Finding::new(Kind::GroupMismatch, [history.rank], message).proved_if(true);
        Some(case.about(own, Finding { advice, fault_in: deaths::fault_of(text), ..finding }))
    })
}

/// Adds what a finding's ranks were handling when they made its calls.
pub(super) fn remark(case: Case<'_>, finding: &mut Finding) {
    let handled = |&(rank, call): &Spot| {
        let (_, handling) = last_handled(case.job.rank(rank)).filter(|&(first, _)| first <= call)?;
        let place = Site::of(&handling.traceback).map_or_else(String::new, |site| format!(", raised at {site}"));
        Some(format!("rank {rank} was handling {}{place}", handling.exception.as_ref()?.lines().next()?))
    };
    if finding.kind != Kind::RankDied {
        finding.details.extend(Vec::from_iter(finding.anchors.iter().filter_map(handled).take(2)));
    }
}
