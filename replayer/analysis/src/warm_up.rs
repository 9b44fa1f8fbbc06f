//! Which of a run's first steps are warm-up: those that are unlike what comes later, and settle.

use crate::quantile::{median, quantile, spread};

/// However steady a run is, steps within this share of its usual one are not warm-up.
const LEAST_SPREAD: f64 = 0.015;
/// The total that a warm-up must score, and by how much a total may fall before it is clear that the run has settled.
const LEAST_SCORE: f64 = 2.5;

/// How many of the first times are unlike the second half of the series.
///
/// Each scores its distance from that half's median in standard deviations, less 1. The warm-up is the beginning with
/// the highest total, so it takes in a slow decay, and an ordinary step or two between slow ones. What keeps coming
/// back counts as ordinary. A beginning that lasts over a quarter of the run is no warm-up, though it may have one of
/// its own.
pub(crate) fn warm_up(times: &[f64]) -> usize {
    let mut late = times[times.len() / 2..].to_vec();
    let Some(usual) = median(&mut late) else { return 0 };
    let most = (times.len() / 4).max(((times.len() - 1) / 2).min(3));
    let least_spread = spread(&late, usual).max(usual * LEAST_SPREAD).max(f64::MIN_POSITIVE);
    let mut length = |sign: f64| {
        let recurring = quantile(&mut late, 0.5 + 0.4 * sign).map_or(0.0, |time| (time - usual).abs() / 1.3);
        let (spread, mut total, mut best) = (least_spread.max(recurring), 0.0f64, (LEAST_SCORE, 0));
        for (index, time) in times[..times.len() / 2].iter().enumerate() {
            total += (sign * (time - usual) / spread).clamp(0.0, 4.0) - 1.0;
            if total > best.0 {
                best = (total, index + 1);
            } else if total < if best.1 > 0 { best.0 } else { 0.0 } - LEAST_SCORE {
                break;
            }
        }
        best.1
    };
    match length(1.0).max(length(-1.0)) {
        length if length <= most => length,
        length if (times[0] - usual).abs() > (times[length - 1] - usual).abs() => warm_up(&times[..length]),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(first: &[f64]) -> usize {
        warm_up(&Vec::from_iter(first.iter().copied().chain([10.0, 10.2, 9.9, 10.1, 9.8].into_iter().cycle().take(30))))
    }

    #[test]
    fn warm_up_is_the_unsteady_beginning() {
        assert_eq!(after(&[]), 0);
        assert_eq!(after(&[90.0, 30.0, 15.0, 12.0, 10.6]), 5);
        assert_eq!(after(&[90.0, 10.0, 50.0]), 3);
        assert_eq!(after(&[2.0, 2.0]), 2);
        assert_eq!((warm_up(&[]), warm_up(&[1.0]), warm_up(&[0.0; 4])), (0, 0, 0));
    }

    #[test]
    fn what_comes_later_lasts_or_recurs_is_no_warm_up() {
        assert_eq!(after(&[10.0, 10.0, 10.0, 10.0, 500.0]), 0);
        assert_eq!(after(&[[10.0; 5], [16.0; 5], [16.0; 5]].concat()), 0);
        assert_eq!(after(&[16.0; 20]), 0);
        assert_eq!(after(&[&[90.0][..], &[16.0; 20]].concat()), 1);
        assert_eq!(warm_up(&[14.0, 10.0, 10.0].repeat(16)), 0);
    }
}
