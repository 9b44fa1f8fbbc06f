//! What may be concluded from another tool's files. They have no streams, and some of their groups are guesses.

use commtrace_model::{Participant, Witness};
use commtrace_schemas::Rank;

use super::case::{Case, Spot};
use super::waits::Waits;
use super::{Explained, Finding, Kind, words};

pub(super) fn is_imported(case: Case<'_>) -> bool {
    case.job.run.imported_from.is_some()
}

/// Whether a blocked call of the model can be the job's. Where its streams are assumed, it is only if the job hung.
pub(super) fn trusts_blocked(case: Case<'_>) -> bool {
    !is_imported(case) || case.job.ranks.iter().any(|history| case.evidence.has_stalled(history.rank))
}

/// Whether a rank that is in no op, or alone in one, explains the hang. A cycle of messages beside that is not to be
/// trusted: in dumps that begin in mid-job, which messages meet is assumed.
pub(super) fn has_plainer_cause(case: Case<'_>, waits: &Waits<'_>) -> bool {
    let mut absences = waits.all_blocked.iter().flat_map(|blocked| &blocked.absent);
    let is_alone = |rank| case.evidence.unfinished(rank).iter().any(|&call| is_alone_in(case, (rank, call)));
    is_imported(case)
        && (absences.any(|absence| absence.held_by.is_empty() && case.evidence.has_stalled(absence.rank))
            || case.job.ranks.iter().any(|history| is_alone(history.rank)))
}

/// Whether a call is a collective that all other members completed.
pub(super) fn is_alone_in(case: Case<'_>, spot: Spot) -> bool {
    case.matched_ops(spot).any(|matched| {
        let mut others = matched.participants().filter(|participant| participant.rank != spot.0).peekable();
        let has_completed = |participant: Participant| case.evidence.completed(participant.rank, participant.call);
        matched.message.is_none() && others.peek().is_some() && others.all(has_completed)
    })
}

/// Nothing is looked for in these.
pub(super) fn guessed_groups(case: Case<'_>) -> Explained {
    case.job.groups.values().filter(|group| group.guessed).map(|group| group.pg_id).collect()
}

/// Drops the findings that rest on a guess. A hang that is then left without a finding gets one that blames nobody.
pub(super) fn vet(case: Case<'_>, findings: &mut Vec<Finding>) {
    let guessed = guessed_groups(case);
    let stalled = case.job.ranks.iter().filter(|it| !guessed.is_empty() && case.evidence.has_stalled(it.rank));
    let in_doubt: Vec<Spot> = Vec::from_iter(stalled.filter_map(|history| {
        let mut open = history.issues().filter(|(call, issue)| !call.is_done() && guessed.contains(&issue.pg_id));
        Some((history.rank, open.next()?.0.id))
    }));
    let is_in_doubt = |rank: &Rank| in_doubt.iter().any(|spot| spot.0 == *rank);
    // Hosts that are not named may have different clocks.
    let has_clocks = !is_imported(case) || case.job.ranks.iter().all(|history| history.process.host.is_some());
    findings.retain(|finding| match finding.kind {
        _ if finding.key.is_some_and(|key| guessed.contains(&key.pg_id)) => false,
        Kind::RankStalled => !finding.culprits.iter().any(is_in_doubt),
        Kind::Straggler => has_clocks,
        _ => true,
    });
    if let Some(&first) = in_doubt.first().filter(|_| !findings.iter().any(Finding::is_error)) {
        let (who, op) = (words::capital(words::ranks_at(&in_doubt)), case.what_and_where(first));
        let message = format!("{who} never completed {op}. The files do not say who else is in that group.");
        let advice = "Add the files of all ranks, and pass --world-size. A rank of that group that is not named here never came.";
        findings.insert(0, case.about(first, Finding { advice, ..Finding::new(Kind::UnexplainedHang, [], message) }));
    }
}
