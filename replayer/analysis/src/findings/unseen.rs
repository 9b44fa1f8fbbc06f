//! What may be concluded about ranks whose recorder could not see some kind of call.

use commtrace_model::{History, Witness};
use commtrace_schemas::{Rank, Unseen};

use super::case::Case;
use super::{Finding, Kind, words};

/// Drops the findings that a missing call could have caused. A hang then gets one that blames nobody.
pub(super) fn vet(case: Case<'_>, findings: &mut Vec<Finding>) {
    let blind = Vec::from_iter(case.job.ranks.iter().filter(|history| !history.process.unseen.is_empty()));
    let is_in_doubt = |finding: &mut Finding| {
        let is_involved = |history: &&&History| {
            is_about_one_rank(finding.kind)
                .then_some(history.rank)
                .is_none_or(|rank| finding.culprits.binary_search(&rank).is_ok())
        };
        let mut involved = blind.iter().filter(is_involved);
        involved
            .any(|history| history.process.unseen.iter().any(|&calls| can_feign(case, history, calls, finding.kind)))
    };
    let dropped = Vec::from_iter(findings.extract_if(.., is_in_doubt).filter(Finding::is_error));
    if dropped.is_empty() || findings.iter().any(Finding::is_error) {
        return;
    }
    let has_hung = |&rank: &Rank| {
        case.evidence.has_stalled(rank)
            || case.evidence.unfinished(rank).iter().any(|&call| case.evidence.is_stuck(rank, call))
    };
    let hung = Vec::from_iter(case.job.ranks.iter().map(|history| history.rank).filter(has_hung));
    if !hung.is_empty() {
        let message = format!(
            "{} stood still. The recorder did not see some kinds of call, so the trace cannot tell who waited for whom.",
            words::capital(words::ranks(&hung))
        );
        let advice = "Compare the ranks' stacks, and see the notes. A later commtrace may know this torch.";
        let stalls = dropped.into_iter().filter(|finding| finding.kind == Kind::RankStalled);
        let place = |it: Finding| Some(format!("{} stood at {}", words::ranks(&it.culprits), it.site?));
        let details = stalls.filter_map(place).take(MOST_PLACES).collect();
        findings.insert(0, Finding { advice, details, ..Finding::new(Kind::UnexplainedHang, [], message) });
    }
}

/// Enough to show a pattern, in a job of any size.
const MOST_PLACES: usize = 16;

/// Whether a finding rests on its culprits' records alone.
fn is_about_one_rank(kind: Kind) -> bool {
    matches!(kind, Kind::NeverWaited | Kind::UnorderedGroups | Kind::RankStalled)
}

/// Whether a rank without such `calls` in its records can look as if it had a fault of this `kind`.
fn can_feign(case: Case<'_>, history: &History, calls: Unseen, kind: Kind) -> bool {
    use Kind::*;
    match (calls, kind) {
        // It stands outside communication only if it cannot be in a call that was not seen.
        (_, RankStalled) if case.evidence.frozen_ns(history.rank).is_some() => false,
        (Unseen::Waits, RankStalled) => {
            case.issues(history.rank).any(|(call, _)| !case.evidence.completed(history.rank, call.id))
        }
        (Unseen::Creations, RankStalled) => may_be_in_torch_distributed(history),
        (Unseen::Ops | Unseen::Unknown, RankStalled | Straggler) => true,
        (Unseen::Waits, NeverWaited | UnorderedGroups | Straggler) => true,
        (Unseen::Batches, NeverWaited | UnorderedGroups | P2pCycle | LazyInit | GroupOrder) => true,
        (Unseen::Creations, GroupMismatch | LazyInit | P2pCycle | GroupOrder) => true,
        (
            Unseen::Launches,
            MissingOp | ExtraOp | OpMismatch | SizeMismatch | DtypeMismatch | RankStalled | Straggler,
        ) => !history.captured_ops.is_empty(),
        _ => false,
    }
}

fn may_be_in_torch_distributed(history: &History) -> bool {
    history.stall.as_ref().is_none_or(|stall| {
        let mut innermost = stall.threads.iter().flat_map(|thread| thread.frames.iter().take_while(|it| it.internal));
        innermost.any(|frame| frame.file.contains("torch/distributed/"))
    })
}
