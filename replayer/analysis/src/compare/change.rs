//! The change between two sides' runs, its 95% interval, and the verdict.
//!
//! A run is the unit. Its steps share a placement, a clock speed and neighbours, so however many it has, it is one draw
//! of those. With four runs or more their spread shows how much that matters; with fewer it has to be assumed. All is
//! worked out on logarithms, so that a change is a ratio.

use serde::Serialize;

use super::series::{Estimate, add_variances};

/// The standard deviation between runs, as a share, that is assumed where there are too few to measure it.
pub const ASSUMED_RUN_NOISE: f64 = 0.01;
/// With three runs the spread has one degree of freedom, and an interval from it alone would be 13 deviations wide.
const RUNS_TO_MEASURE_NOISE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Regression,
    Improvement,
    Same,
    Inconclusive,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Regression => "regression",
            Self::Improvement => "improvement",
            Self::Same => "same",
            Self::Inconclusive => "inconclusive",
        }
    }
}

/// The standard deviation between runs, as a share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Noise {
    pub between_runs: f64,
    /// Whether it was assumed, and not measured.
    pub assumed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Change {
    /// Each side's geometric mean.
    pub base: f64,
    pub new: f64,
    /// 0.12 is 12% more.
    pub change: f64,
    pub interval: Option<[f64; 2]>,
    pub noise: Noise,
}

/// The logarithms of one side's runs.
struct Side {
    runs: f64,
    mean: f64,
    squares: f64,
    /// The variance of `mean` that comes from within the runs, and its degrees of freedom.
    within: Option<(f64, f64)>,
}

impl Side {
    fn of(estimates: &[Estimate]) -> Option<Self> {
        let (logs, runs) = (|| estimates.iter().map(|it| it.value.ln()), estimates.len() as f64);
        let mean = Some(logs().sum::<f64>() / runs).filter(|mean| mean.is_finite())?;
        let within = estimates.iter().map(|it| Some(((it.error? / runs).powi(2), it.freedom)));
        let within = within.collect::<Option<Vec<_>>>().map(|parts| add_variances(&parts));
        Some(Self { runs, mean, squares: logs().map(|log| (log - mean).powi(2)).sum(), within })
    }
}

impl Change {
    /// `run_noise` replaces the assumption, and is the least that a measured spread counts as.
    pub(super) fn between(base: &[Estimate], new: &[Estimate], run_noise: Option<f64>) -> Option<Self> {
        let is_measured = base.len() + new.len() >= RUNS_TO_MEASURE_NOISE;
        let (base, new) = (Side::of(base)?, Side::of(new)?);
        let (freedom, weight) = (base.runs + new.runs - 2.0, 1.0 / base.runs + 1.0 / new.runs);
        let pooled = (base.squares + new.squares) / freedom.max(1.0);
        let least = run_noise.unwrap_or(if is_measured { 0.0 } else { ASSUMED_RUN_NOISE });
        let stated = |(base, new)| half_width(add_variances(&[base, new, (least * least * weight, f64::INFINITY)]));
        let stated = base.within.zip(new.within).map(stated);
        let own = |side: &Side| (side.squares / (side.runs - 1.0) / side.runs, side.runs - 1.0);
        let seen = half_width(match () {
            _ if !is_measured => (pooled * weight, f64::INFINITY),
            _ if base.runs.min(new.runs) < 3.0 => (pooled * weight, freedom),
            _ => add_variances(&[own(&base), own(&new)]),
        });
        // A few runs can agree by luck, and more closely than their own steps allow.
        let half = stated.or(is_measured.then(|| half_width((least * least * weight, f64::INFINITY))));
        let (half, log) = (half.map(|half| half.max(seen)), new.mean - base.mean);
        let assumed = !is_measured || least * least > pooled;
        Some(Self {
            base: base.mean.exp(),
            new: new.mean.exp(),
            change: log.exp_m1(),
            interval: half.map(|half| [(log - half).exp_m1(), (log + half).min(700.0).exp_m1()]),
            noise: Noise { between_runs: if assumed { least } else { pooled.sqrt() }, assumed },
        })
    }

    /// Whether it is beyond the threshold or the noise, and so gets causes.
    pub fn is_real(&self, threshold: f64) -> bool {
        self.change.abs() > threshold || self.interval.is_some_and(|[low, high]| low > 0.0 || high < 0.0)
    }

    /// For something of which more is worse.
    pub(super) fn verdict_on_cost(&self, threshold: f64) -> Verdict {
        verdict(self.change, self.interval, threshold)
    }

    /// For something of which less is worse.
    pub(super) fn verdict_on_rate(&self, threshold: f64) -> Verdict {
        verdict(-self.change, self.interval.map(|[low, high]| [-high, -low]), threshold)
    }
}

fn verdict(loss: f64, interval: Option<[f64; 2]>, threshold: f64) -> Verdict {
    match interval {
        Some([low, _]) if loss > threshold && low > 0.0 => Verdict::Regression,
        Some([_, high]) if loss < -threshold && high < 0.0 => Verdict::Improvement,
        Some([_, high]) if loss.abs() <= threshold && high <= threshold => Verdict::Same,
        _ => Verdict::Inconclusive,
    }
}

fn half_width((variance, freedom): (f64, f64)) -> f64 {
    variance.sqrt() * student(freedom)
}

/// The 97.5% point of Student's t: exact for 1 and 2 degrees of freedom, and else by Fisher's expansion.
fn student(freedom: f64) -> f64 {
    match freedom {
        ..1.999 => 12.706,
        ..2.999 => 4.303,
        _ => [1.5895, 2.5558, 2.8225, 2.3723, 1.96].iter().fold(0.0, |sum, term| sum / freedom + term),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn students_t_is_that_of_the_tables() {
        for (freedom, t) in [(1.0, 12.706), (3.0, 3.182), (5.0, 2.571), (30.0, 2.042), (f64::INFINITY, 1.960)] {
            assert!((student(freedom) - t).abs() < 0.005, "{freedom}: {}", student(freedom));
        }
    }

    #[test]
    fn same_needs_an_interval_that_rules_a_regression_out() {
        let of = |loss, low, high| verdict(loss, Some([low, high]), 0.05);
        assert_eq!(of(0.06, 0.01, 0.11), Verdict::Regression);
        assert_eq!(of(0.06, -0.01, 0.13), Verdict::Inconclusive);
        assert_eq!(of(0.04, 0.01, 0.07), Verdict::Inconclusive);
        assert_eq!(of(0.03, 0.02, 0.04), Verdict::Same);
        assert_eq!(of(-0.06, -0.11, -0.01), Verdict::Improvement);
        assert_eq!(verdict(0.5, None, 0.05), Verdict::Inconclusive);
    }
}
