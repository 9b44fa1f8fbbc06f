//! Runs whose steps differ in their work, as a server's do, are compared like with like.
//!
//! For each kind of step, the base gives a curve of the usual time over the number of tokens. A run's measure is how much
//! longer its steps take than that curve says. So it does not matter how many steps of each kind and size a run has. Steps
//! that lie off the curve have no like in the base, and are left out.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::{StepKind, StepWork};

use super::series::{Estimate, Steps};
use super::{Change, LONE_OP_NOISE, Measure, Options, Profile, Quantity, Verdict};
use crate::quantile::{median, spread};

/// A step's time is nearly linear in its tokens between two sizes of which one is at most so many times the other.
const WIDEST_SPAN: f64 = 2.0;
/// A kind has a gate of its own if each side has so many steps of it.
const LEAST_STEPS: usize = 5;
/// Doubt about a kind that seems slower is doubt about the run, if it takes this share of the time.
const LEAST_SHARE: f64 = 0.1;

pub(super) struct ByKind {
    /// The one that decides comes first: that of a kind which has regressed, or else that of all.
    pub measures: Vec<Measure>,
    /// The kind that has changed most, and how.
    pub focus: Option<(StepKind, Change)>,
    /// How many of the new runs' steps have no like in the base.
    pub unlike_steps: usize,
}

/// The base's steps of one kind with much the same number of tokens.
struct Knot {
    tokens: Option<f64>,
    ms: f64,
    steps: f64,
    /// The usual time that the new runs' steps take from it.
    used_ms: f64,
}

/// By [`commtrace_model::StepClass::size`].
struct Curve(BTreeMap<Option<u32>, Knot>);

/// A step's time, and the curve's.
#[derive(Clone, Copy)]
struct Pair {
    ms: f64,
    usual_ms: f64,
}

impl Curve {
    fn of(steps: impl Iterator<Item = (StepWork, f64)>) -> Self {
        let mut classes = BTreeMap::<_, (Vec<f64>, Vec<f64>)>::new();
        for (work, ms) in steps {
            let (tokens, times) = classes.entry(work.class().size).or_default();
            tokens.extend(work.tokens.map(|tokens| tokens as f64));
            times.push(ms);
        }
        let knots = classes.into_iter().filter_map(|(size, (mut tokens, mut times))| {
            let ms = median(&mut times).filter(|&ms| ms > 0.0)?;
            Some((size, Knot { tokens: median(&mut tokens), ms, steps: times.len() as f64, used_ms: 0.0 }))
        });
        Self(knots.collect())
    }

    /// For a new run's step: from the knot of its size, or else from the two around it.
    fn take(&mut self, work: StepWork) -> Option<f64> {
        let size = work.class().size;
        let shares = if self.0.contains_key(&size) {
            [(size, 1.0), (size, 0.0)]
        } else {
            let [(&below, low), (&above, high)] = [self.0.range(..size).next_back()?, self.0.range(size..).next()?];
            let (low, high) = low.tokens.zip(high.tokens).filter(|&(low, high)| high <= WIDEST_SPAN * low)?;
            let share = (work.tokens? as f64 - low) / (high - low);
            [(below, 1.0 - share), (above, share)]
        };
        let take = |(size, share): (_, f64)| {
            let knot = self.0.get_mut(&size)?;
            knot.used_ms += share * knot.ms;
            Some(share * knot.ms)
        };
        shares.into_iter().map(take).sum()
    }

    /// For a step of the base, if the new runs have any like it.
    fn used(&self, work: StepWork) -> Option<f64> {
        self.0.get(&work.class().size).filter(|knot| knot.used_ms > 0.0).map(|knot| knot.ms)
    }

    /// The variance, in that of one step, which comes from the new runs' leaning on knots that have few steps.
    fn imbalance(&self) -> f64 {
        let used = || self.0.values().filter(|knot| knot.used_ms > 0.0);
        let (ms, steps) = used().fold((0.0, 0.0), |(ms, steps), knot| (ms + knot.used_ms, steps + knot.steps));
        (used().map(|knot| (knot.used_ms / ms).powi(2) / knot.steps).sum::<f64>() - 1.0 / steps).max(0.0)
    }
}

/// A run's mean step, if a usual one takes `mean_ms`.
fn estimate(pairs: &[Pair], mean_ms: f64, imbalance: f64) -> Option<Estimate> {
    let (count, usual_ms) = (pairs.len() as f64, pairs.iter().map(|it| it.usual_ms).sum::<f64>());
    let ratio = Some(pairs.iter().map(|it| it.ms).sum::<f64>() / usual_ms).filter(|&ratio| ratio > 0.0)?;
    let deviations = pairs.iter().map(|it| (it.ms - ratio * it.usual_ms) * mean_ms * count / usual_ms).collect();
    let steps = Steps { mean: ratio * mean_ms, deviations };
    let (estimate, noise) = (steps.estimate(), spread(&steps.deviations, 0.0) / steps.mean);
    Some(Estimate { error: estimate.error.map(|error| error.hypot(noise * imbalance.sqrt())), ..estimate })
}

/// One kind's steps that have their like on the other side.
struct Matched {
    kind: StepKind,
    /// By side: each run's mean step, and how many steps they have in all.
    estimates: [Vec<Estimate>; 2],
    steps: [usize; 2],
    mean_ms: f64,
}

impl Matched {
    fn of([base, new]: [&[Profile]; 2], kind: StepKind, is_of_kind: impl Fn(StepKind) -> bool) -> Option<Self> {
        let own = |run: &Profile| Vec::from_iter(run.steps().filter(|(work, _)| is_of_kind(work.kind)));
        let mut curve = Curve::of(base.iter().flat_map(own));
        let pairs = |runs: &[Profile], usual: &mut dyn FnMut(StepWork) -> Option<f64>| {
            let mut pair = |(work, ms)| Some(Pair { ms, usual_ms: usual(work)? });
            Vec::from_iter(runs.iter().map(|run| Vec::from_iter(own(run).into_iter().filter_map(&mut pair))))
        };
        let new = pairs(new, &mut |work| curve.take(work));
        let base = pairs(base, &mut |work| curve.used(work));
        let steps = [&base, &new].map(|runs| runs.iter().map(Vec::len).sum::<usize>());
        let mean_ms = base.iter().flatten().map(|it| it.usual_ms).sum::<f64>() / steps[0] as f64;
        let [base, new] = [(base, 0.0), (new, curve.imbalance())].map(|(runs, imbalance)| {
            runs.iter().map(|pairs| estimate(pairs, mean_ms, imbalance)).collect::<Option<Vec<_>>>()
        });
        Some(Self { kind, estimates: [base?, new?], steps, mean_ms })
    }
}

/// What a kind is compared as. Where the runs have no graph mode of its phase in common, that is what has changed, and
/// the phase is compared as a whole.
pub(super) fn compared_as(sides: [&[Profile]; 2]) -> impl Fn(StepKind) -> StepKind + use<> {
    let kinds = sides.into_iter().flatten().map(|run| BTreeSet::from_iter(run.step_kinds.iter().map(|it| it.kind)));
    let common = kinds.reduce(|a, b| &a & &b).unwrap_or_default();
    move |kind| {
        if common.iter().any(|it| it.phase == kind.phase) { kind } else { StepKind { graph_mode: None, ..kind } }
    }
}

/// `None` unless each run's marks say what its steps work on.
pub(super) fn compare(sides: [&[Profile]; 2], options: &Options) -> Option<ByKind> {
    if sides.into_iter().flatten().any(|run| run.step_kinds.is_empty() || run.step.is_none()) {
        return None;
    }
    let compared_as = compared_as(sides);
    let kinds = BTreeSet::from_iter(sides[0].iter().flat_map(|run| &run.step_kinds).map(|it| compared_as(it.kind)));
    let matched = kinds.into_iter().filter_map(|kind| Matched::of(sides, kind, |it| compared_as(it) == kind));
    let matched = Vec::from_iter(matched);
    let measure = |step_kind, [base, new]: &[Vec<Estimate>; 2]| {
        let change = Change::between(base, new, options.run_noise);
        Measure { step_kind, ..Measure::new(sides, Quantity::StepTime, change, Some(options.threshold)) }
    };
    let steps = matched.iter().map(|it| it.steps[0] as f64).sum::<f64>();
    let all_ms = matched.iter().map(|it| it.steps[0] as f64 * it.mean_ms).sum::<f64>();
    let mut measures = Vec::from_iter(matched.iter().map(|it| {
        let (mut measure, share) = (measure(Some(it.kind), &it.estimates), it.steps[0] as f64 * it.mean_ms / all_ms);
        let change = measure.change.map_or(0.0, |change| change.change);
        let is_doubt =
            measure.verdict == Some(Verdict::Inconclusive) && !(change > options.threshold && share >= LEAST_SHARE);
        if matched.len() > 1 && (is_doubt || it.steps.iter().any(|&steps| steps < LEAST_STEPS)) {
            (measure.threshold, measure.verdict) = (None, None);
        }
        (measure, share * change)
    }));
    let has_regressed = |measure: &Measure| measure.verdict == Some(Verdict::Regression);
    measures.sort_by(|a, b| has_regressed(&b.0).cmp(&has_regressed(&a.0)).then(b.1.abs().total_cmp(&a.1.abs())));
    let mut measures = Vec::from_iter(measures.into_iter().map(|(measure, _)| measure));
    let focus = measures.first().and_then(|measure| measure.step_kind.zip(measure.change));
    if matched.len() != 1 {
        // Each run is given the base's mix of kinds.
        let mixed = |side: usize, run: usize| {
            Estimate::sum(matched.iter().map(|it| (it.steps[0] as f64 / steps, it.estimates[side][run])), LONE_OP_NOISE)
        };
        let estimates = [0, 1].map(|side| (0..sides[side].len()).filter_map(|run| mixed(side, run)).collect());
        measures.insert(usize::from(measures.first().is_some_and(has_regressed)), measure(None, &estimates));
    }
    let new_steps = sides[1].iter().map(|run| run.step_times_ms.len()).sum::<usize>();
    Some(ByKind { measures, focus, unlike_steps: new_steps - matched.iter().map(|it| it.steps[1]).sum::<usize>() })
}
