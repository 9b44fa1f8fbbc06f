//! Which of `why`'s causes lie behind the slowdown of a running job.

use commtrace_model::{Job, StepRange};
use commtrace_schemas::Rank;

use super::trend::{LEAST_LOSS, RECENT, Slowdown, Step, last_of};
use crate::why::{Cause, Kind, ops_a_step, why};

/// How many ops are simulated at once, unless that is less than [`LEAST_STEPS`].
const MOST_OPS: usize = 100_000;
const LEAST_STEPS: usize = 3;
/// A cause of a slowdown has grown by this share of the loss.
const LEAST_GROWTH: f64 = 0.1;
/// On a real host, a loss of less than this in a step may be the operating system's scheduling.
const NOISE_MS: f64 = 10.0;

fn steps_of(job: &Job, rank: Rank) -> Vec<Step> {
    job.ranks.get(rank.index()).map(|history| Step::all_of(job, history)).unwrap_or_default()
}

fn causes_in(job: &Job, steps: &[Step]) -> Vec<Cause> {
    let range = || Some(StepRange { start: steps.first()?.number, end: Some(steps.last()?.number + 1) });
    range().and_then(|range| why(job, Some(range)).ok()).map(|why| why.causes).unwrap_or_default()
}

fn most_steps(job: &Job) -> usize {
    simulated_steps(ops_a_step(job))
}

/// How many steps are looked at on each side of a slowdown's start, if one has so many ops over all ranks.
pub fn simulated_steps(ops_a_step: usize) -> usize {
    (MOST_OPS / ops_a_step.max(1)).clamp(LEAST_STEPS, RECENT)
}

/// The causes that have grown since the steps before a slowdown, the one that has grown most first. `job` is the end of
/// the job, and `rank` the one whose steps showed it.
pub fn causes_of(job: &Job, rank: Rank, slowdown: &Slowdown) -> Vec<Cause> {
    let steps = steps_of(job, rank);
    let (first, most) = (steps.partition_point(|step| step.middle_ns() < slowdown.first.ns.start), most_steps(job));
    let (before, during) = (last_of(&steps[..first], most), &steps[first..steps.len().min(first + most)]);
    let (earlier, least_ms) = (causes_in(job, before), LEAST_GROWTH * (slowdown.step_ms - slowdown.usual_step_ms));
    let grown = |causes: Vec<Cause>, least_ms: f64| {
        let growth = |cause: &Cause| {
            let same = earlier.iter().filter(|it| it.kind == cause.kind && it.ranks == cause.ranks);
            cause.gain_ms - same.map(|it| it.gain_ms).sum::<f64>()
        };
        let mut causes = Vec::from_iter(causes.into_iter().filter(|cause| growth(cause) >= least_ms));
        causes.sort_by(|a, b| is_general(a).cmp(&is_general(b)).then(growth(b).total_cmp(&growth(a))));
        causes
    };
    let mut causes = grown(causes_in(job, last_of(&steps[first..], most)), least_ms);
    if causes.iter().all(is_general) {
        // What slows all ranks alike shows only beside the earlier steps, and so in half of all.
        let both = grown(causes_in(job, &steps[first - before.len()..first + during.len()]), least_ms / 2.0);
        causes.splice(..0, both.into_iter().filter(|cause| !is_general(cause)));
    }
    if let Some(own) = during.first().filter(|_| !job.rank(rank).has_step_marks) {
        let steps = causes.iter_mut().flat_map(|cause| &mut cause.steps);
        steps.for_each(|step| *step = (*step + slowdown.first.number).saturating_sub(own.number));
    }
    causes
}

fn is_general(cause: &Cause) -> bool {
    cause.kind == Kind::ExposedCommunication
}

/// The grave causes in the last steps of a job, for one that may have been slow from its start. Those that any busy host
/// shows, uneven work and pauses, are left out.
pub fn lasting_causes(job: &Job, rank: Rank) -> Vec<Cause> {
    let steps = steps_of(job, rank);
    let steps = last_of(&steps, most_steps(job));
    let mean_ms = steps.iter().map(|step| step.ms).sum::<f64>() / steps.len() as f64;
    let is_grave = |cause: &Cause| {
        let least_steps = match cause.kind {
            Kind::UnevenWork | Kind::Pauses | Kind::UntimedDelays | Kind::ExposedCommunication => return false,
            Kind::GcPauses | Kind::InputWait => LEAST_STEPS,
            _ => steps.len() - steps.len() / 4,
        };
        cause.steps.len() >= least_steps && cause.gain_ms >= NOISE_MS.max(LEAST_LOSS * (mean_ms - cause.gain_ms))
    };
    causes_in(job, steps).into_iter().filter(is_grave).collect()
}
