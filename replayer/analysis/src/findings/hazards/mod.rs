//! What passed in this run and can hang or go wrong elsewhere. All of it is warnings.

mod buffers;
mod graphs;
mod order;
mod portability;
mod straggler;
mod unwaited;

use commtrace_plan::History;
use rayon::prelude::*;

use super::case::Case;
use super::{CheckOptions, Finding, Severity};

/// After an error the ranks may be out of step, so then only what one rank shows by itself is reported.
pub(super) fn find(case: Case<'_>, options: &CheckOptions, after_error: bool) -> Vec<Finding> {
    let of_rank =
        |find: &(dyn Fn(&History) -> Vec<Finding> + Sync)| case.job.ranks.par_iter().flat_map_iter(find).collect();
    let misuses = |history: &History| {
        buffers::find(case, history).into_iter().chain(graphs::chained_groups(case, history, options)).collect()
    };
    // Each search, and whether it needs the ranks in step.
    let searches: [(&(dyn Fn() -> Vec<Finding> + Sync), bool); 6] = [
        (&|| portability::find(case), true),
        (&|| order::find(case), true),
        (&|| graphs::mixed_modes(case), true),
        (&|| of_rank(&misuses), false),
        (&|| of_rank(&|history| unwaited::find(case, history)), false),
        (&|| straggler::find(case), true),
    ];
    let wanted = searches.into_par_iter().filter(|&(_, in_step)| !(in_step && after_error));
    let findings: Vec<_> = wanted.flat_map_iter(|(search, _)| search()).collect();
    findings.into_iter().map(|finding| Finding { severity: Severity::Warning, ..finding }).collect()
}

/// Whether the job has nothing but gloo groups, as a trial on a laptop has. Then they stand for NCCL groups. Beside
/// NCCL groups, gloo ones are gloo on the cluster too.
fn is_trial(case: Case<'_>) -> bool {
    case.job.groups.values().all(|group| group.runs_on_host())
}
