//! `untimed_delays`: steps that took longer than the simulation does with the times that they borrow. Their hosts' gaps
//! are their own, so the rest was lost on a GPU, in a transfer or in a launch, and no edit can take it out.

use super::edit::Edit;
use super::gaps::middle_and_spread;
use super::pauses::DEVIATIONS;
use super::{Cause, Kind, LEAST_GAIN, Study};
use crate::count;
use crate::findings::words::duration;

/// A step must be longer by this share of its simulated self. Less can come of the choice of what it borrows from.
const LEAST_OF_A_STEP: f64 = 0.1;

/// By step of the study, whether some op in it has another's times.
fn borrowers(study: &Study<'_>) -> Vec<bool> {
    let mut borrows = vec![false; study.steps.len()];
    let borrowed = study.plan.matched_ops.iter().filter(|it| study.transfers.op(it.id).is_borrowed);
    for first in borrowed.filter_map(|it| it.participants().next()) {
        if let Some(step) = study.step_of(first.rank, first.call) {
            borrows[step] = true;
        }
    }
    borrows
}

pub(super) fn cause(study: &Study<'_>) -> Option<Cause> {
    let (missing_ms, least_ms) = (study.mean_ms() - study.simulated_ms(), LEAST_GAIN * study.mean_ms());
    let borrows = (missing_ms >= least_ms).then(|| borrowers(study)).filter(|it| it.contains(&true))?;
    let steps = study.real_and_simulated_ms()?;
    let errors = || steps.iter().map(|[real, simulated]| real - simulated);
    // The simulation's own error shows in most steps.
    let (usual_ms, spread_ms) = middle_and_spread(errors());
    let delays = errors()
        .map(|ms| ms - usual_ms)
        .enumerate()
        .filter(|&(step, ms)| borrows[step] && ms > (LEAST_OF_A_STEP * steps[step][1]).max(DEVIATIONS * spread_ms));
    let (late, delays_ms): (Vec<_>, Vec<f64>) = delays.unzip();
    let sum_ms: f64 = delays_ms.iter().sum();
    let gain_ms = Some(missing_ms.min(sum_ms / steps.len() as f64)).filter(|&ms| ms >= least_ms)?;
    let [mean, longest] = [sum_ms / late.len() as f64, delays_ms.into_iter().fold(0.0, f64::max)];
    let [mean, longest] = [mean, longest].map(|ms| duration((ms * 1e6) as u64));
    let message = format!(
        "{} without times from the GPU lost {mean} on average, and up to {longest}: on a GPU, in a transfer or \
         inside an op's launch.",
        count(late.len(), "step")
    );
    Some(Cause::new(study, Edit { steps: late, message, ..Edit::new(Kind::UntimedDelays) }, gain_ms, None))
}
