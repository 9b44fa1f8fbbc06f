//! Quantiles of a sample.

/// The `q` quantile, interpolated between neighbours. It reorders `values`.
pub(crate) fn quantile(values: &mut [f64], q: f64) -> Option<f64> {
    let place = q * values.len().checked_sub(1)? as f64;
    let (_, &mut below, larger) = values.select_nth_unstable_by(place.floor() as usize, f64::total_cmp);
    let above = larger.iter().copied().min_by(f64::total_cmp).filter(|_| place.fract() > 0.0).unwrap_or(below);
    Some(below + (above - below) * place.fract())
}

pub(crate) fn median(values: &mut [f64]) -> Option<f64> {
    quantile(values, 0.5)
}

/// The lower of two middle values, and 0 of none.
pub(crate) fn lower_median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let place = (values.len().saturating_sub(1) / 2) as f64 / values.len().saturating_sub(1).max(1) as f64;
    quantile(&mut values, place).unwrap_or(0.0)
}

/// The standard deviation of a normal sample whose values lie as far from their median, at the median, as these do.
pub(crate) fn spread(values: &[f64], middle: f64) -> f64 {
    1.4826 * median(&mut Vec::from_iter(values.iter().map(|value| (value - middle).abs()))).unwrap_or(0.0)
}
