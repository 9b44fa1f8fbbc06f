//! Ranks that hang because some launched a graph while others ran the same op eagerly.
//!
//! NCCL matches the two. But a server may take one communicator in its graphs and another outside them, as SGLang does,
//! and then the ranks never meet.

use commtrace_model::Blocked;

use super::case::Case;
use super::waits::{Waits, waiting};
use super::{Confidence, Explained, Finding, Kind, Severity, words};

pub(super) fn find(case: Case<'_>, waits: &Waits<'_>, explained: &mut Explained) -> Vec<Finding> {
    let mut findings = Vec::new();
    for cycle in waits.knots.iter().flat_map(|knot| &knot.cycles) {
        let &[x, y] = &cycle[..] else { continue };
        let groups = [x, y].map(|blocked| waits.group(blocked));
        if groups.iter().all(|pg_id| !explained.contains(pg_id))
            && let Some(finding) = judge(case, waits, x, y).or_else(|| judge(case, waits, y, x))
        {
            explained.extend(groups);
            findings.push(Finding { details: waits.describe_all(cycle), ..finding });
        }
    }
    findings
}

fn judge(case: Case<'_>, waits: &Waits<'_>, in_graph: &Blocked, outside: &Blocked) -> Option<Finding> {
    let (launching, eager) = (waiting(in_graph), waiting(outside));
    let [captured, issued] = [case.first_op(*launching.first()?)?, case.first_op(*eager.first()?)?];
    let [one, other] = [in_graph, outside].map(|blocked| waits.group(blocked));
    let is_same_op = captured.kind == issued.kind
        && !issued.kind.is_p2p()
        && one != other
        && case.job.groups[&one].ranks == case.job.groups[&other].ranks;
    let are_mixed = launching.iter().all(|&spot| case.call(spot).is_in_graph())
        && eager.iter().all(|&spot| !case.call(spot).is_in_graph());
    if !is_same_op || !are_mixed {
        return None;
    }
    let message = format!(
        "{} ran {} eagerly while {} launched it from a graph, which has it on {}. The two never meet.",
        words::capital(words::ranks_at(&eager)),
        case.what_and_where(eager[0]),
        words::ranks_at(&launching),
        case.group_name(one),
    );
    let culprits = if launching.len() < eager.len() { &launching } else { &eager }.iter().map(|spot| spot.0);
    let finding = case.about(eager[0], Finding::new(Kind::MixedGraphModes, culprits, message));
    let anchors = [eager, launching].concat();
    Some(Finding { severity: Severity::Error, confidence: Confidence::Suspected, anchors, ..finding })
}
