//! What a series of times says, when its first ones may be warm-up and each may depend on those before it.

use crate::quantile::median;

/// The share of a series, at each end, that counts as outliers: a checkpoint, a garbage collection.
const TRIMMED: f64 = 0.1;
/// Turns the median absolute deviation of a normal sample into its standard deviation.
const MAD_TO_SD: f64 = 1.4826;
/// However steady a run is, steps within this share of its usual one are not warm-up.
const LEAST_SPREAD: f64 = 0.005;

/// One run's measure of something.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// Its standard error within the run, as a share of the value. One sample has none.
    pub error: Option<f64>,
    /// The degrees of freedom of that error.
    pub freedom: f64,
}

/// Times in their order, with their outliers trimmed.
pub(super) struct Trimmed {
    pub mean: f64,
    /// Of each time from the mean of all, once the outliers are moved to the nearest time that is kept.
    pub deviations: Vec<f64>,
}

impl Trimmed {
    pub fn of(times: &[f64]) -> Option<Self> {
        let (low, high) = usual_range(times)?;
        let (all, cut) = (times.len() as f64, cut(times.len()) as f64);
        let clamped = || times.iter().map(|time| time.clamp(low, high));
        let sum = clamped().sum::<f64>();
        let mean = (sum - cut * (low + high)) / (all - 2.0 * cut);
        Some(Self { mean, deviations: clamped().map(|time| time - sum / all).collect() })
    }

    /// With Tukey and McLaughlin's error, widened for the times' correlation.
    pub fn estimate(&self) -> Estimate {
        let (value, count) = (self.mean, self.deviations.len());
        let kept = (count - 2 * cut(count)) as f64;
        let (squares, alike) = (covariance(&self.deviations, 0), correlation_time(&self.deviations));
        let error = (kept > 1.0 && value > 0.0).then(|| (squares * alike / (kept * (kept - 1.0))).sqrt() / value);
        Estimate { value, error, freedom: (kept / alike - 1.0).max((kept - 1.0).clamp(1.0, 2.0)) }
    }
}

impl Estimate {
    /// The trimmed mean of times in their order.
    pub fn of(times: &[f64]) -> Option<Self> {
        Trimmed::of(times).map(|trimmed| trimmed.estimate())
    }

    pub fn exact(value: f64) -> Self {
        Self { value, error: Some(0.0), freedom: f64::INFINITY }
    }

    /// The sum of independent parts, each times a weight. A part that has no error is given `lone_error`.
    pub fn sum(parts: impl IntoIterator<Item = (f64, Self)>, lone_error: f64) -> Option<Self> {
        let (mut value, mut variances) = (0.0, Vec::new());
        for (weight, part) in parts {
            let (error, freedom) = part.error.map_or((lone_error, f64::INFINITY), |error| (error, part.freedom));
            value += weight * part.value;
            variances.push(((weight * part.value * error).powi(2), freedom));
        }
        let (variance, freedom) = add_variances(&variances);
        (value > 0.0).then(|| Self { value, error: Some(variance.sqrt() / value), freedom })
    }
}

/// The sum of variances that each have their degrees of freedom, and Satterthwaite's degrees of freedom for it.
pub(super) fn add_variances(parts: &[(f64, f64)]) -> (f64, f64) {
    let sum: f64 = parts.iter().map(|(variance, _)| variance).sum();
    let doubt: f64 = parts.iter().map(|(variance, freedom)| variance * variance / freedom).sum();
    (sum, if doubt > 0.0 { sum * sum / doubt } else { f64::INFINITY })
}

fn cut(count: usize) -> usize {
    (count as f64 * TRIMMED) as usize
}

/// The least and the greatest of the times that are not trimmed.
pub(super) fn usual_range(times: &[f64]) -> Option<(f64, f64)> {
    let (mut sorted, cut) = (times.to_vec(), cut(times.len()));
    let last = times.len().checked_sub(cut + 1)?;
    Some([cut, last].map(|place| *sorted.select_nth_unstable_by(place, f64::total_cmp).1).into())
}

fn covariance(deviations: &[f64], lag: usize) -> f64 {
    deviations.iter().zip(&deviations[lag.min(deviations.len())..]).map(|(a, b)| a * b).sum()
}

/// How many samples in a row are worth one independent sample.
///
/// A short series hides much of its own correlation, so this is the larger of two estimates: that of a first-order
/// autoregression, corrected for its bias, and Geyer's sum of the autocorrelations while their pairs are positive.
fn correlation_time(deviations: &[f64]) -> f64 {
    let (count, squares) = (deviations.len() as f64, covariance(deviations, 0));
    if squares <= 0.0 || deviations.len() < 4 {
        return 1.0;
    }
    let at = |lag| covariance(deviations, lag) / squares;
    let first = (at(1) + (1.0 + 3.0 * at(1)) / count).min(0.99);
    let pairs = (0..(deviations.len() / 4).min(128)).map(|pair| at(2 * pair) + at(2 * pair + 1));
    let summed = 2.0 * pairs.take_while(|&pair| pair > 0.0).sum::<f64>() - 1.0;
    ((1.0 + first) / (1.0 - first)).max(summed).clamp(1.0, count / 2.0)
}

/// How many of the first times, half at most, are unlike the second half of the series.
///
/// Each scores its distance from that half's median in standard deviations, less 1. The warm-up is the beginning with the
/// highest total, so it takes in a slow decay, and an ordinary step or two between slow ones. A score is capped, so
/// that one late spike does not drag in all that came before it.
pub(super) fn warm_up(times: &[f64]) -> usize {
    let (early, late) = times.split_at(times.len() / 2);
    let Some(usual) = median(&mut late.to_vec()) else { return 0 };
    let deviation = median(&mut Vec::from_iter(late.iter().map(|time| (time - usual).abs()))).unwrap_or(0.0);
    let spread = (deviation * MAD_TO_SD).max(usual * LEAST_SPREAD).max(f64::MIN_POSITIVE);
    let length = |sign: f64| {
        let (mut total, mut best) = (0.0, (2.5, 0));
        for (index, time) in early.iter().enumerate() {
            total += (sign * (time - usual) / spread).clamp(-4.0, 4.0) - 1.0;
            if total > best.0 {
                best = (total, index + 1);
            }
        }
        best.1
    };
    length(1.0).max(length(-1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steady(count: usize) -> impl Iterator<Item = f64> {
        [10.0, 10.2, 9.9, 10.1, 9.8].into_iter().cycle().take(count)
    }

    #[test]
    fn warm_up_is_the_unsteady_beginning() {
        let after = |first: &[f64]| warm_up(&Vec::from_iter(first.iter().copied().chain(steady(30))));
        assert_eq!(after(&[]), 0);
        assert_eq!(after(&[90.0, 30.0, 15.0, 12.0, 10.6]), 5);
        assert_eq!(after(&[90.0, 10.0, 50.0]), 3);
        assert_eq!(after(&[2.0, 2.0]), 2);
        assert_eq!(after(&[10.0, 10.0, 10.0, 10.0, 500.0]), 0);
        assert_eq!((warm_up(&[]), warm_up(&[1.0]), warm_up(&[0.0; 4])), (0, 0, 0));
    }

    #[test]
    fn an_outlier_does_not_move_the_estimate() {
        let estimate = Estimate::of(&Vec::from_iter(steady(30).chain([900.0]))).unwrap();
        assert!((estimate.value - 10.0).abs() < 0.05 && estimate.error.unwrap() < 0.01, "{estimate:?}");
    }

    #[test]
    fn the_same_times_in_long_stretches_say_less() {
        let mut times = Vec::from_iter(steady(50));
        let mixed = Estimate::of(&times).unwrap();
        times.sort_by(f64::total_cmp);
        assert!(Estimate::of(&times).unwrap().error.unwrap() > 3.0 * mixed.error.unwrap());
    }
}
