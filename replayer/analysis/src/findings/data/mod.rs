//! Where the numbers went wrong, in a trace that was recorded with `--data`.

mod episodes;
mod forerunners;
mod mismatch;
mod non_finite;
mod replicas;

use commtrace_model::{CallId, History, Options, Plan, Selection};

use super::case::Case;
use super::deaths::SIGABRT;
use super::{Finding, Kind};
use crate::origin::Place;

/// The findings, earliest first, and notes.
pub(super) fn find(case: Case<'_>) -> (Vec<Finding>, Vec<String>) {
    if !case.job.has_values() {
        return Default::default();
    }
    // Data differs between rounds that are otherwise the same, so every op is matched.
    let plan = Plan::of_matched_ops_in(case.job, &Options::default(), Selection::default());
    let case = Case { plan: &plan, memo: &Default::default(), ..case };
    let (mut findings, ((non_finite, note), diverged)) =
        rayon::join(|| mismatch::find(case), || (non_finite::find(case), replicas::find(case)));
    findings.extend(non_finite.into_iter().chain(diverged));
    findings.sort_by_key(|finding| finding.step);
    (findings, Vec::from_iter(note))
}

/// Whether an error leaves the buffers of ops with whatever happened to be in them.
pub(super) fn spoils_data(finding: &Finding) -> bool {
    finding.is_error() && matches!(finding.kind, Kind::OpMismatch | Kind::SizeMismatch | Kind::DtypeMismatch)
}

/// Whether NCCL may have given up on an op, whose output's kernel then ran all the same.
fn may_be_aborted(history: &History, call: CallId) -> bool {
    let is_nccls = |text: &str| ["NCCL", "DistBackendError"].iter().any(|word| text.contains(word));
    let has_aborted = history.end.signal == Some(SIGABRT) || history.end.exception.as_deref().is_some_and(is_nccls);
    has_aborted && history.device.is_some() && history.step_of(call) + 1 >= history.numbered_steps()
}

/// Points a finding at a place.
fn about(case: Case<'_>, place: Place, finding: Finding) -> Finding {
    let finding = Finding { step: Some(place.step(case.job)), parameter: place.parameter(case.job), ..finding };
    let finding = match place.values(case.job) {
        Some(values) => case.about((place.rank, values.call), finding),
        None => finding,
    };
    Finding { site: place.site(case.job).cloned(), ..finding }
}
