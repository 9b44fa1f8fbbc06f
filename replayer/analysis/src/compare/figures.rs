//! What a history keeps of one run, or of several that are alike.

use std::collections::BTreeMap;

use commtrace_schemas::PgId;

use super::op_by_op::Weights;
use super::{Profile, Quantity};
use crate::quantile::median;
use crate::steps::StepTime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub quantity: Quantity,
    pub pg_id: Option<PgId>,
    /// The median run's.
    pub value: f64,
    /// The least and the greatest of several runs, or the 10th and 90th percentiles of one run's steps.
    pub spread: Option<[f64; 2]>,
}

/// Each of its figures is the median run's.
pub fn step_time(runs: &[Profile]) -> StepTime {
    let of = |part: fn(StepTime) -> Option<f64>| {
        median(&mut Vec::from_iter(runs.iter().filter_map(|run| part(run.step_time))))
    };
    StepTime {
        step_ms: of(|it| it.step_ms),
        mean_step_ms: of(|it| it.mean_step_ms),
        p99_step_ms: of(|it| it.p99_step_ms),
    }
}

pub fn figures(runs: &[Profile]) -> Vec<Figure> {
    let (mut values, weights) = (BTreeMap::<_, Vec<f64>>::new(), Weights::new(runs));
    for run in runs {
        let in_ops = run.step_time.step_ms.is_none().then(|| weights.time(run)).flatten();
        let whole = [
            (Quantity::StepTime, None, run.step_time.step_ms),
            (Quantity::OpTime, None, in_ops.map(|time| time.value)),
            (Quantity::StartUpTime, None, Some(run.start_up_s).filter(|&seconds| seconds > 0.0)),
            (Quantity::StartUpMemory, None, run.start_up_memory_bytes.map(|bytes| bytes as f64)),
        ];
        let groups = run.groups.iter().map(|group| (Quantity::Bandwidth, Some(group.pg_id), group.busbw));
        for (quantity, pg_id, value) in whole.into_iter().chain(groups) {
            values.entry((quantity, pg_id)).or_default().extend(value);
        }
    }
    let figures = values.into_iter().filter_map(|((quantity, pg_id), mut values)| {
        let value = median(&mut values)?;
        let spread = match (&values[..], runs) {
            (&[least, .., greatest], _) => Some([least, greatest]),
            (_, [run]) if quantity == Quantity::StepTime => run.step_spread_ms,
            _ => None,
        };
        Some(Figure { quantity, pg_id, value, spread })
    });
    figures.collect()
}
