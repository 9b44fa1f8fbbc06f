//! Runs whose steps are long and short in the same places, as two replays of one trace are, or two jobs on the same data.
//!
//! That pattern is no noise. So such runs are measured on the steps that all of them have, and a run's error comes from
//! what is left of its steps once the mean run's are taken away. For two runs, this is a test for paired samples.

use super::Profile;
use super::series::{Estimate, Steps};

/// With fewer steps, unrelated runs are too often alike by luck.
const LEAST_STEPS: usize = 5;
/// Runs have a pattern if no more than this share of their steps' variance is left without it.
const MOST_LEFT: f64 = 1.0 / 3.0;

/// Each side's step times, if the runs have a pattern in common.
pub(super) fn estimates(sides: [&[Profile]; 2]) -> Option<[Vec<Estimate>; 2]> {
    let runs = || sides.into_iter().flatten();
    let start = runs().map(|run| run.first_step).max()?;
    let end = runs().map(|run| run.first_step + run.step_times_ms.len()).min()?;
    let count = end.checked_sub(start).filter(|&count| count >= LEAST_STEPS)?;
    // A run that lacks some steps cannot be lined up, and one that is much longer would lose too many.
    let common = runs().map(|run| {
        let times = &run.step_times_ms;
        let fits = times.len() as f64 == run.periods && times.len() <= 2 * count;
        Steps::of(&times[start - run.first_step..][..count]).filter(|it| fits && it.mean > 0.0)
    });
    let common = common.collect::<Option<Vec<_>>>().filter(|all| all.len() > 1)?;
    let all = common.len() as f64;
    let mean_at = |step| common.iter().map(|run| run.deviations[step] / run.mean).sum::<f64>() / all;
    let pattern = Vec::from_iter((0..count).map(mean_at));
    // The mean run is made of these runs, so it has taken one run's worth of their noise with it.
    let kept = (all - 1.0) / all;
    let rests = Vec::from_iter(common.iter().map(|run| {
        let rest = run.deviations.iter().zip(&pattern).map(|(own, shared)| (own - shared * run.mean) / kept.sqrt());
        Steps { deviations: rest.collect(), ..*run }
    }));
    let squares = |runs: &[Steps]| -> f64 {
        runs.iter().flat_map(|run| run.deviations.iter().map(|it| (it / run.mean).powi(2))).sum()
    };
    (squares(&rests) < MOST_LEFT * squares(&common)).then(|| {
        let estimates = rests.iter().map(Steps::estimate);
        let mut base = Vec::from_iter(estimates.map(|it| Estimate { freedom: it.freedom * kept, ..it }));
        let new = base.split_off(sides[0].len());
        [base, new]
    })
}
