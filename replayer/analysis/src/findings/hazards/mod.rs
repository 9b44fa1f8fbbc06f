//! What passed in this run and can hang or go wrong elsewhere. All of it is warnings.

mod buffers;
mod graphs;
mod order;
mod portability;
mod straggler;
mod unwaited;

use super::case::Case;
use super::{CheckOptions, Finding, Severity};

/// After an error the ranks may be out of step, so then only what one rank shows by itself is reported.
pub(super) fn find(case: Case<'_>, options: &CheckOptions, after_error: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !after_error {
        findings.extend(portability::find(case));
        findings.extend(order::find(case));
        findings.extend(graphs::mixed_modes(case));
    }
    for history in &case.job.ranks {
        findings.extend(buffers::find(case, history));
        findings.extend(graphs::chained_groups(case, history, options));
    }
    findings.extend(case.job.ranks.iter().flat_map(|history| unwaited::find(case, history)));
    if !after_error {
        findings.extend(straggler::find(case));
    }
    findings.into_iter().map(|finding| Finding { severity: Severity::Warning, ..finding }).collect()
}

/// Whether the job has nothing but gloo groups, as a trial on a laptop has. Then they stand for NCCL groups. Beside
/// NCCL groups, gloo ones are gloo on the cluster too.
fn is_trial(case: Case<'_>) -> bool {
    case.job.groups.values().all(|group| group.runs_on_host())
}
