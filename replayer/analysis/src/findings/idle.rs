//! Ranks that wait for work. That is no hang, unless others wait for them in an op, or another has stopped on its way.

use commtrace_model::{Blocked, History};
use commtrace_schemas::{EndState, Rank, Site};

use super::case::Case;
use super::waits::waiting;
use super::{FaultIn, Finding, Kind, stalls, words};

const MOST_REMARKS: usize = 2;

/// `waits for work on the message queue at server.py:41, and has for 12 s`.
pub(super) fn doing(history: &History) -> Option<String> {
    history.idle.since_ns()?;
    let on = history.idle.on.as_ref().map(|(_, queue)| format!(" on {queue}")).unwrap_or_default();
    let at = Site::of(stalls::standing(history)).map(|site| format!(" at {site}")).unwrap_or_default();
    let time = history.idle_ns().map(|ns| format!(", and has for {}", words::duration(ns))).unwrap_or_default();
    Some(format!("waits for work{on}{at}{time}"))
}

/// `missing_op`, for a rank that waits for work while others wait for it in `awaited`.
pub(super) fn absent(case: Case<'_>, rank: Rank, awaited: &Blocked) -> Option<Finding> {
    let (history, spots) = (case.job.rank(rank), waiting(awaited));
    let (doing, &op) = (doing(history)?, spots.first()?);
    let (missed, others) = (case.what_and_where(op), words::ranks_at(&spots));
    let message = format!("Rank {rank} {doing}. It never came to {missed}, which {others} issued.");
    let advice = "Find out why this rank did not run the forward pass that the others are in: a message that it never \
                  got, an early return or a caught exception.";
    let finding = Finding { advice, fault_in: FaultIn::Code, ..Finding::new(Kind::MissingOp, [rank], message) };
    let details = words::stack("stack", &stalls::standing(history)).into_iter().collect();
    Some(Finding { details, ..case.about(op, finding) })
}

/// The same for a cycle in which some ranks wait for work in an op, such as a broadcast of requests, whose root waits for
/// them in a forward pass.
pub(super) fn in_cycle(case: Case<'_>, cycle: &[&Blocked]) -> Option<Finding> {
    let is_idle = |blocked: &&Blocked| waiting(blocked).iter().all(|&(rank, call)| case.evidence.is_idle(rank, call));
    let (idle, at_work): (Vec<&Blocked>, Vec<_>) = cycle.iter().copied().partition(is_idle);
    let idlers = Vec::from_iter(idle.into_iter().flat_map(waiting));
    at_work.into_iter().find_map(|awaited| {
        let mut culprits = awaited.absent_ranks();
        culprits.retain(|&rank| case.job.rank(rank).idle.since_ns().is_some());
        let &first = culprits.first().filter(|_| !idlers.is_empty())?;
        let mut finding = absent(case, first, awaited)?;
        finding
            .message
            .extend((culprits.len() > 1).then(|| format!(" The same goes for {}.", words::ranks(&culprits[1..]))));
        Some(Finding { culprits, anchors: [idlers.clone(), waiting(awaited)].concat(), ..finding })
    })
}

/// Says which of a finding's culprits wait for work, unless it does so itself.
pub(super) fn remark(case: Case<'_>, finding: &mut Finding) {
    let remark = |&rank: &Rank| Some((rank, doing(case.job.rank(rank))?));
    let remarks = finding.culprits.iter().filter(|_| finding.kind != Kind::RankDied).filter_map(remark);
    let untold = remarks.take(MOST_REMARKS).filter(|(_, doing)| !finding.message.contains(doing));
    let lines = Vec::from_iter(untold.map(|(rank, doing)| format!("rank {rank} {doing}")));
    finding.details.extend(lines);
}

fn unfinished<'a>(case: Case<'a>) -> impl Iterator<Item = &'a History> {
    case.job.ranks.iter().filter(|history| history.end.state != EndState::Finished)
}

/// Whether all ranks that have not finished wait for work, and some do.
pub(super) fn is_everybody(case: Case<'_>) -> bool {
    unfinished(case).next().is_some() && unfinished(case).all(|history| history.idle.since_ns().is_some())
}

/// For a job that is quiet: `rank_stalled` for the ranks that never got back to the wait that the others are in.
pub(super) fn stalled_beside(case: Case<'_>) -> Option<Vec<Finding>> {
    let (idle, rest): (Vec<_>, Vec<_>) = unfinished(case).partition(|history| history.idle.since_ns().is_some());
    let idle = Vec::from_iter(idle.iter().map(|history| history.rank));
    let finding = |history: &History| {
        let mut finding = stalls::stalled(case, history.rank, None);
        finding.details.push(format!("{} {} for work", words::ranks(&idle), words::verb("wait", idle.len())));
        finding
    };
    (!idle.is_empty()).then(|| rest.into_iter().map(finding).collect())
}
