//! What a series of times says, when some may be far out and each may depend on those before it.

use crate::quantile::{median, spread};

/// The share of an op's times, at each end, that counts as outliers.
const TRIMMED: f64 = 0.1;
/// A step that is so many standard deviations from the median is an event of its own, such as a pause.
const EVENT_DEVIATIONS: f64 = 4.0;
/// However steady a run is, a standard deviation counts as this share of its step.
const LEAST_SPREAD: f64 = 0.005;
/// So many events at even intervals are the job's habit, and no chance.
const REGULAR_EVENTS: usize = 3;

/// One run's measure of something.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// Its standard error within the run, as a share of the value. One sample has none.
    pub error: Option<f64>,
    /// The degrees of freedom of that error.
    pub freedom: f64,
}

/// Steps in their order.
pub(super) struct Steps {
    pub mean: f64,
    /// Of each from a common value.
    pub deviations: Vec<f64>,
}

impl Steps {
    pub fn of(times: &[f64]) -> Option<Self> {
        let mean = (!times.is_empty()).then(|| times.iter().sum::<f64>() / times.len() as f64)?;
        Some(Self { mean, deviations: times.iter().map(|time| time - mean).collect() })
    }

    /// The median deviation, and the place of each step that is far from that, with how far.
    pub fn events(&self) -> (f64, Vec<(usize, f64)>) {
        let middle = median(&mut self.deviations.clone()).unwrap_or(0.0);
        let least = EVENT_DEVIATIONS * spread(&self.deviations, middle).max(LEAST_SPREAD * self.mean);
        (middle, self.deviations.iter().map(|it| it - middle).enumerate().filter(|(_, it)| it.abs() > least).collect())
    }

    /// The mean. Ordinary steps follow each other, which widens its error. Events come by chance, unless they are regular.
    pub fn estimate(&self) -> Estimate {
        let ((middle, events), count, mut ordinary) =
            (self.events(), self.deviations.len() as f64, self.deviations.clone());
        events.iter().for_each(|&(at, _)| ordinary[at] = middle);
        let centre = ordinary.iter().sum::<f64>() / count;
        ordinary.iter_mut().for_each(|it| *it -= centre);
        let largest = events.iter().map(|&(_, it)| it).fold(0.0, f64::max);
        let main = Vec::from_iter(events.iter().filter(|&&(_, it)| it > largest / 2.0).map(|&(at, _)| at));
        let is_regular = main.len() >= REGULAR_EVENTS && main.windows(3).all(|it| it[2] - it[1] == it[1] - it[0]);
        let by_chance = events.iter().filter(|&&(_, it)| !(is_regular && it > largest / 2.0)).map(|(_, it)| it * it);
        // How many regular ones a run holds depends on where it ends.
        let squares = by_chance.sum::<f64>() * (1.0 - events.len() as f64 / count)
            + if is_regular { largest * largest / 4.0 } else { 0.0 };
        let (variance, freedom) =
            add_variances(&[variance_of_mean(&ordinary, count), (squares / count / count, f64::INFINITY)]);
        Estimate {
            value: self.mean,
            error: (count > 1.0 && self.mean > 0.0).then(|| variance.sqrt() / self.mean),
            freedom,
        }
    }
}

/// With its degrees of freedom, for the mean of `kept` of the samples.
fn variance_of_mean(deviations: &[f64], kept: f64) -> (f64, f64) {
    let (squares, alike) = (covariance(deviations, 0), correlation_time(deviations));
    (squares * alike / (kept * (kept - 1.0)), (kept / alike - 1.0).max((kept - 1.0).clamp(1.0, 2.0)))
}

impl Estimate {
    /// The trimmed mean of times in their order, with Tukey and McLaughlin's error, widened for their correlation.
    pub fn of(times: &[f64]) -> Option<Self> {
        let (low, high) = usual_range(times)?;
        let (all, cut) = (times.len() as f64, cut(times.len()) as f64);
        let clamped = || times.iter().map(|time| time.clamp(low, high));
        let (sum, kept) = (clamped().sum::<f64>(), all - 2.0 * cut);
        let value = (sum - cut * (low + high)) / kept;
        let (variance, freedom) = variance_of_mean(&Vec::from_iter(clamped().map(|time| time - sum / all)), kept);
        Some(Self { value, error: (kept > 1.0 && value > 0.0).then(|| variance.sqrt() / value), freedom })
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
fn usual_range(times: &[f64]) -> Option<(f64, f64)> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn steady(count: usize) -> impl Iterator<Item = f64> {
        [10.0, 10.2, 9.9, 10.1, 9.8].into_iter().cycle().take(count)
    }

    #[test]
    fn an_outlier_does_not_move_the_estimate() {
        let estimate = Estimate::of(&Vec::from_iter(steady(30).chain([900.0]))).unwrap();
        assert!((estimate.value - 10.0).abs() < 0.05 && estimate.error.unwrap() < 0.01, "{estimate:?}");
    }

    #[test]
    fn a_pause_counts_in_a_step_and_is_surer_if_it_is_regular() {
        let with_pauses = |at: [usize; 3]| {
            let times = steady(40).enumerate().map(|(step, time)| time + if at.contains(&step) { 40.0 } else { 0.0 });
            Steps::of(&Vec::from_iter(times)).unwrap().estimate()
        };
        let (regular, by_chance) = (with_pauses([5, 17, 29]), with_pauses([5, 8, 29]));
        assert!((regular.value - 13.0).abs() < 0.01 && (by_chance.value - 13.0).abs() < 0.01);
        assert!(3.0 * regular.error.unwrap() < by_chance.error.unwrap(), "{regular:?} {by_chance:?}");
    }

    #[test]
    fn the_same_times_in_long_stretches_say_less() {
        let mut times = Vec::from_iter(steady(50));
        let mixed = Estimate::of(&times).unwrap();
        times.sort_by(f64::total_cmp);
        assert!(Estimate::of(&times).unwrap().error.unwrap() > 3.0 * mixed.error.unwrap());
    }
}
