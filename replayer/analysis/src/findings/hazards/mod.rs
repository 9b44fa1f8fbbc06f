//! What passed in this run and can hang or go wrong elsewhere. All of it is warnings.

mod buffers;
mod dims;
mod graphs;
mod optimizers;
mod order;
mod portability;
mod straggler;
mod unwaited;

pub(super) use buffers::shares_buffer;
use rayon::prelude::*;

use super::case::Case;
use super::{CheckOptions, Finding, Severity};

/// What each rank shows by itself. It holds after an error too, when the ranks may be out of step.
pub(super) fn of_single_ranks(case: Case<'_>, options: &CheckOptions) -> Vec<Finding> {
    let of_rank = |history| {
        let mut misuses = buffers::find(case, history);
        misuses.extend(graphs::chained_groups(case, history, options));
        (misuses, unwaited::find(case, history))
    };
    let (misuses, unwaited): (Vec<_>, Vec<_>) =
        case.job.ranks.par_iter().filter(|it| !it.calls.is_empty()).map(of_rank).unzip();
    misuses.into_iter().chain(unwaited).flatten().map(as_warning).collect()
}

/// For a job without errors: all hazards, with those of single ranks in their place.
pub(super) fn all(case: Case<'_>, of_single_ranks: Vec<Finding>) -> Vec<Finding> {
    let searches = [dims::find, optimizers::find, portability::find, order::find, graphs::mixed_modes, straggler::find];
    let mut findings: Vec<_> = searches.par_iter().map(|search| search(case)).collect();
    findings.insert(searches.len() - 1, of_single_ranks);
    findings.into_iter().flatten().map(as_warning).collect()
}

fn as_warning(finding: Finding) -> Finding {
    Finding { severity: Severity::Warning, ..finding }
}

/// Whether the job has nothing but gloo groups, as a trial on a laptop has. Then they stand for NCCL groups. Beside
/// NCCL groups, gloo ones are gloo on the cluster too.
fn is_trial(case: Case<'_>) -> bool {
    case.job.groups.values().all(|group| group.runs_on_host())
}
