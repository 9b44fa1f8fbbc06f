//! Whether some runs are slower than others, whether that is noise, and why.
//!
//! Each run is first cut down to a [`Profile`]. `series` turns its steps into one estimate, `change` turns the runs'
//! estimates into an interval and a verdict, and `pairing` and `causes` say where the time went.
//! `by_kind` takes the place of `series` for runs whose steps differ in their work.

mod by_kind;
mod causes;
mod change;
mod classes;
pub mod data;
mod figures;
mod fitness;
mod gates;
mod groups;
mod in_step;
mod op_by_op;
mod pairing;
mod profile;
mod rates;
pub mod series;
mod setup;

pub use causes::{Breakdown, Cause, Parts, RankChange, Share, SiteShare, What};
pub use change::{ASSUMED_RUN_NOISE, Change, Noise, Verdict};
use commtrace_model::StepKind;
pub use figures::{Figure, figures, step_time, step_times};
pub use fitness::{Health, unfit};
pub use gates::{Measure, Quantity};
use op_by_op::Weights;
pub use pairing::{Edit, OpChange, OpCost};
pub use profile::Profile;
pub use rates::{GroupRate, SlowestGroup, slowest_groups};
use serde::Serialize;
pub use setup::{Difference, mismatches};

/// The standard deviation, as a share, that is assumed for the time of an op that a run has only once.
pub const LONE_OP_NOISE: f64 = 0.1;

/// All numbers are shares: 0.05 is 5%.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// By how much a step may grow.
    pub threshold: f64,
    /// The standard deviation between runs. See [`ASSUMED_RUN_NOISE`].
    pub run_noise: Option<f64>,
    /// By how much a group's bus bandwidth may fall.
    pub bandwidth_threshold: Option<f64>,
    /// By how much the communicators' memory may grow.
    pub memory_threshold: Option<f64>,
    pub strict: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { threshold: 0.05, run_noise: None, bandwidth_threshold: None, memory_threshold: None, strict: false }
    }
}

/// Its fields are the JSON of `compare`.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Over all gates.
    pub verdict: Verdict,
    /// 0.12 is 12% slower. Both are those of the first measure.
    pub step_change: Option<f64>,
    pub interval: Option<[f64; 2]>,
    /// False after a regression, a fault in a new run, or a strict failure.
    pub passed: bool,
    pub comparable: bool,
    /// Step time or else time in ops, then bandwidths and start-up.
    pub measures: Vec<Measure>,
    /// The largest first. It is empty if the change is within both the threshold and the noise.
    pub causes: Vec<Cause>,
    /// Where steps have kinds, the one that has changed most. The causes, the breakdown and the ops are of its steps.
    pub explained_kind: Option<StepKind>,
    /// How many of the new runs' steps are left out, since the base has none like them.
    pub unlike_steps: usize,
    pub breakdown: Breakdown,
    /// The one whose time changed most comes first.
    pub ops: Vec<OpChange>,
    pub differences: Vec<Difference>,
    pub warnings: Vec<String>,
    /// Null unless the gate is strict.
    pub strict_failures: Option<Vec<String>>,
    pub base: Vec<Profile>,
    pub new: Vec<Profile>,
}

impl Comparison {
    /// The step time, or the time in ops.
    pub fn time(&self) -> &Measure {
        &self.measures[0]
    }

    /// Whether a new run hung, died or gave wrong data.
    pub fn is_at_fault(&self) -> bool {
        self.new.iter().any(|run| run.health.fault.is_some())
    }
}

/// The first measure of [`compare`] alone, which is far cheaper.
pub fn compare_time(base: &[Profile], new: &[Profile], options: &Options) -> Measure {
    match by_kind::compare([base, new], options) {
        Some(mut by_kind) => by_kind.measures.swap_remove(0),
        None => compare_all_steps(base, new, options),
    }
}

fn compare_all_steps(base: &[Profile], new: &[Profile], options: &Options) -> Measure {
    let (sides, threshold) = ([base, new], Some(options.threshold));
    if op_by_op::have_like_steps(sides) {
        let change = match in_step::estimates(sides) {
            Some([base, new]) => Change::between(&base, &new, options.run_noise),
            None => gates::change_in(sides, options, |run| run.step),
        };
        return Measure::new(sides, Quantity::StepTime, change, threshold);
    }
    let [base, new] = groups::with_common_ids(base, new);
    let (sides, weights) = ([&*base, &*new], Weights::new(&base));
    Measure::new(sides, Quantity::OpTime, gates::change_in(sides, options, |run| weights.time(run)), threshold)
}

pub fn compare(base: &[Profile], new: &[Profile], options: &Options) -> Comparison {
    let by_kind::ByKind { mut measures, focus, unlike_steps } =
        by_kind::compare([base, new], options).unwrap_or_else(|| by_kind::ByKind {
            measures: vec![compare_all_steps(base, new, options)],
            focus: None,
            unlike_steps: 0,
        });
    let renamed = groups::with_common_ids(base, new);
    let (sides, time) = (renamed.each_ref().map(|runs| &**runs), measures[0].change);
    let weights = (measures[0].quantity == Quantity::OpTime).then(|| Weights::new(sides[0]));
    measures.extend(gates::bandwidths(sides, options).into_iter().chain(gates::start_up(sides, options)));
    measures.retain(|measure| measure.change.is_some() || measure.verdict.is_some());
    let worst = [Verdict::Regression, Verdict::Inconclusive].map(Some);
    let worst = worst.into_iter().find(|&verdict| measures.iter().any(|it| it.verdict == verdict));
    let verdict = worst.unwrap_or(measures[0].verdict).unwrap_or(Verdict::Inconclusive);

    // Times that only one side has would pass for a change.
    let is_timed = base.iter().chain(new).all(Profile::has_op_times);
    let compared_as = by_kind::compared_as(sides);
    let narrowed =
        |kind, runs: &[Profile]| Vec::from_iter(runs.iter().map(|run| run.narrowed(|it| compared_as(it) == kind)));
    let narrowed = focus.map(|(kind, _)| sides.map(|runs| narrowed(kind, runs)));
    let sides = narrowed.as_ref().map_or(sides, |sides| sides.each_ref().map(Vec::as_slice));
    let mut ops = pairing::pair(sides.map(|runs| pairing::costs(runs, weights.as_ref(), is_timed)));
    ops.retain(|op| weights.is_some() || !pairing::is_of_warm_up(op, sides));
    let breakdown = Breakdown::of(sides, &ops, is_timed && weights.is_none());
    let real = time.filter(|time| time.is_real(options.threshold));
    let real = real.map(|time| focus.map_or(time, |(_, change)| change));

    let mismatches = mismatches(base, new);
    let mut warnings = Vec::from_iter(mismatches.iter().map(|why| format!("the runs are not comparable: {why}")));
    warnings.extend(fitness::of_runs(base.iter().chain(new)));
    let strict_failures = options.strict.then(|| {
        let doubted = measures.iter().filter(|it| it.verdict == Some(Verdict::Inconclusive));
        Vec::from_iter(warnings.iter().cloned().chain(doubted.map(|it| format!("{} is inconclusive", it.name()))))
    });
    let mut comparison = Comparison {
        verdict,
        step_change: time.map(|time| time.change),
        interval: time.and_then(|time| time.interval),
        passed: verdict != Verdict::Regression && strict_failures.as_ref().is_none_or(Vec::is_empty),
        comparable: mismatches.is_empty(),
        measures,
        causes: real.map_or_else(Vec::new, |time| breakdown.causes(sides, &ops, time.new - time.base)),
        explained_kind: focus.map(|(kind, _)| kind),
        unlike_steps,
        breakdown,
        ops,
        differences: setup::differences(sides),
        warnings,
        strict_failures,
        base: base.to_vec(),
        new: new.to_vec(),
    };
    comparison.passed &= !comparison.is_at_fault();
    comparison
}
