//! Comparing runs that have no steps, by the time that the mean rank spent in ops.

use std::collections::BTreeMap;

use commtrace_schemas::{OpKind, PgId, StepSource};

use super::classes::ClassKey;
use super::series::Estimate;
use super::{LONE_OP_NOISE, Profile};

/// A call site is left out, since an edit moves it.
type Shape = (OpKind, PgId, Option<u64>);

fn shape(key: &ClassKey) -> Shape {
    (key.kind, key.pg_id, key.bytes)
}

fn counts(run: &Profile) -> BTreeMap<Shape, f64> {
    let mut counts = BTreeMap::new();
    run.ops.iter().for_each(|class| *counts.entry(shape(&class.key)).or_default() += class.count);
    counts
}

/// Whether all runs have steps, and a step means the same in each. One that was inferred from the pattern of ops is the
/// shortest stretch that repeats, which an edit can make a part or a multiple of the other side's.
pub(super) fn have_like_steps(sides: [&[Profile]; 2]) -> bool {
    let runs = || sides.into_iter().flatten();
    let agree = |number: fn(&Profile) -> f64| runs().zip(runs().skip(1)).all(|(a, b)| number(a) == number(b));
    runs().all(|run| run.step.is_some())
        && (runs().all(|run| run.step_source != Some(StepSource::Pattern))
            || agree(|run| run.periods + run.warm_up_steps as f64)
            || agree(|run| (run.ops.iter().map(|class| class.count).sum::<f64>() / run.periods).round()))
}

/// Counts each op that the first base run has as often as that run does, so that a longer run is not a slower one.
pub(super) struct Weights(BTreeMap<Shape, f64>);

impl Weights {
    pub fn new(base: &[Profile]) -> Self {
        Self(base.first().map(counts).unwrap_or_default())
    }

    /// One for each of the run's classes. A run that has most of its ops just as often as the base is no longer than the
    /// base, so it has the others more or less often by an edit, which must show.
    pub fn of(&self, run: &Profile) -> Vec<f64> {
        let own = counts(run);
        let as_often: f64 = self.0.iter().filter(|&(shape, count)| own.get(shape) == Some(count)).map(|it| it.1).sum();
        let is_as_long = 2.0 * as_often > self.0.values().sum();
        let weight = |shape| self.0.get(&shape).filter(|_| !is_as_long).map_or(1.0, |count| count / own[&shape]);
        run.ops.iter().map(|class| weight(shape(&class.key))).collect()
    }

    /// In ms.
    pub fn time(&self, run: &Profile) -> Option<Estimate> {
        let parts = run.ops.iter().zip(self.of(run)).flat_map(|(class, weight)| {
            [class.transfer, class.waiting]
                .into_iter()
                .flatten()
                .map(move |time| (weight * class.count * class.reach, time))
        });
        Estimate::sum(parts, LONE_OP_NOISE)
    }
}
