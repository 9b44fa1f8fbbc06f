//! What a history keeps of one run, or of several that are alike.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::StepKind;
use commtrace_schemas::PgId;

use super::op_by_op::Weights;
use super::{Profile, Quantity};
use crate::kinds::main_kind;
use crate::quantile::median;
use crate::steps::StepTime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub quantity: Quantity,
    pub pg_id: Option<PgId>,
    pub step_kind: Option<StepKind>,
    /// The median run's.
    pub value: f64,
    /// The least and the greatest of several runs, or the 10th and 90th percentiles of one run's steps.
    pub spread: Option<[f64; 2]>,
}

/// Each of its figures is the median run's.
pub fn step_time(runs: &[Profile]) -> StepTime {
    middle(runs.iter().map(|run| run.step_time))
}

/// The same for each kind of step. Where steps have kinds, a time over all would follow the mix of requests.
pub fn step_times(runs: &[Profile]) -> Vec<(Option<StepKind>, StepTime)> {
    let all = || runs.iter().flat_map(by_kind);
    let time = |kind| (kind, middle(all().filter(move |it| it.0 == kind).map(|it| it.1)));
    BTreeSet::from_iter(all().map(|(kind, _)| kind)).into_iter().map(time).collect()
}

fn by_kind(run: &Profile) -> impl Iterator<Item = (Option<StepKind>, StepTime)> + Clone {
    let kinds = run.step_kinds.iter().map(|it| (Some(it.kind).filter(|&kind| kind != <_>::default()), it.step_time));
    kinds.chain(run.step_kinds.is_empty().then_some((None, run.step_time)))
}

fn middle(times: impl Iterator<Item = StepTime> + Clone) -> StepTime {
    let of = |part: fn(StepTime) -> Option<f64>| median(&mut Vec::from_iter(times.clone().filter_map(part)));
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
            (Quantity::OpTime, None, in_ops.map(|time| time.value)),
            (Quantity::StartUpTime, None, Some(run.start_up_s).filter(|&seconds| seconds > 0.0)),
            (Quantity::StartUpMemory, None, run.start_up_memory_bytes.map(|bytes| bytes as f64)),
        ];
        let groups = run.groups.iter().map(|group| (Quantity::Bandwidth, Some(group.pg_id), group.busbw));
        for (quantity, pg_id, value) in whole.into_iter().chain(groups) {
            values.entry((quantity, pg_id, None)).or_default().extend(value);
        }
        by_kind(run)
            .for_each(|(kind, time)| values.entry((Quantity::StepTime, None, kind)).or_default().extend(time.step_ms));
    }
    let figures = values.into_iter().filter_map(|((quantity, pg_id, step_kind), mut values)| {
        let value = median(&mut values)?;
        let is_main =
            |run: &Profile| main_kind(&run.step_kinds).is_none_or(|it| it.kind == step_kind.unwrap_or_default());
        let spread = match (&values[..], runs) {
            (&[least, .., greatest], _) => Some([least, greatest]),
            (_, [run]) if quantity == Quantity::StepTime && is_main(run) => run.step_spread_ms,
            _ => None,
        };
        Some(Figure { quantity, pg_id, step_kind, value, spread })
    });
    figures.collect()
}
