//! `straggler`: a rank that [`crate::why`] finds slow in nearly every step, at a high cost.

use commtrace_model::{History, StepRange};
use commtrace_schemas::{Origin, Rank};

use crate::findings::case::Case;
use crate::findings::{Finding, Kind, imported, words};
use crate::why::{Cause, Study, ops_a_step};

const MIN_STEPS: usize = 3;
const SHARE_OF_STEPS: f64 = 0.9;
const SHARE_OF_A_STEP: f64 = 0.2;
/// A trace that the model is further off than this has times that do not fit together.
const MOST_ERROR: f64 = 0.2;
/// On a real host, less than this is the operating system's scheduling.
const NOISE_MS: f64 = 5.0;
/// A long job gets a glance at its last steps, and a longer look only if that shows a slow rank. These are their ops.
const GLANCE_OPS: usize = 10_000;
const LOOK_OPS: usize = 300_000;

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let job = case.job;
    let timed = job.ranks.iter().filter(|history| history.calls.has_times() && history.numbered_steps() > 0);
    // The first step has the start-up in it.
    let first = timed.clone().map(|history| history.steps_before() + 1).max().unwrap_or(0);
    let end = timed.clone().map(History::numbered_steps).min().unwrap_or(0);
    if end < first + MIN_STEPS || timed.count() < 2 {
        return Vec::new();
    }
    let per_step = ops_a_step(job);
    let last = |ops: usize, least| StepRange {
        start: end.saturating_sub((ops / per_step).max(least)).max(first),
        end: Some(end),
    };
    let (glance, look) = (last(GLANCE_OPS, 1), last(LOOK_OPS, MIN_STEPS));
    let shows_any = |study: Study<'_>| study.slow_ranks(SHARE_OF_A_STEP / 2.0).next().is_some();
    let study =
        (glance == look || Study::new(job, Some(glance)).is_some_and(shows_any)).then(|| Study::new(job, Some(look)));
    let Some(study) = study.flatten() else { return Vec::new() };
    let causes = study.slow_ranks(SHARE_OF_A_STEP).map(|simulate| simulate());
    let is_grave = |cause: &Cause| {
        cause.steps.len() as f64 >= SHARE_OF_STEPS * (end - look.start) as f64
            && cause.gain_ms > noise_ms(case, cause.ranks[0]).max(SHARE_OF_A_STEP * study.mean_ms())
            && study.error() < MOST_ERROR
    };
    let finding = |Cause { ranks, site, message, gain_ms, before, .. }| {
        let [gain, step] = [gain_ms, study.mean_ms()].map(|ms| words::duration((ms * 1e6) as u64));
        let finding = Finding::new(Kind::Straggler, ranks, format!("{message} That costs {gain} of a step of {step}."));
        let finding = before.into_iter().fold(finding, |finding, call| case.about(call, finding));
        if finding.site == site { finding } else { Finding { site, called_from: Vec::new(), ..finding } }
    };
    causes.filter(is_grave).map(finding).collect()
}

/// Processes that share a GPU take turns on it.
fn noise_ms(case: Case<'_>, rank: Rank) -> f64 {
    let is_measured = matches!(case.job.run.origin, Origin::Recorded | Origin::Replayed) || imported::is_imported(case);
    let gpu = |history: &'_ History| history.device.as_ref().and_then(|device| device.uuid.clone());
    let own = gpu(case.job.rank(rank));
    let sharing = case.job.ranks.iter().filter(|history| own.is_some() && gpu(history) == own).count();
    if is_measured { NOISE_MS * sharing.max(1) as f64 } else { 0.0 }
}
