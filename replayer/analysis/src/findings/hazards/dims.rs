//! `size_mismatch`: tensors of one size and different shapes, whose elements do not line up.

use commtrace_model::{MatchedOp, Participant};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::case::{Case, spot};
use crate::findings::{Finding, Kind, words};

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let has_dims = case.job.ranks.iter().any(|history| history.ops.shapes().any(|op| !op.dims.is_empty()));
    let (collectives, mut seen) =
        (case.plan.matched_ops.iter().filter(|it| has_dims && it.message.is_none()), FxHashSet::default());
    collectives
        .filter_map(|matched| judge(case, matched))
        .filter(|it| seen.insert((it.line(), it.culprits.clone())))
        .collect()
}

/// Where one dimension ends and the next begins, in elements from the end.
fn strides(dims: &[u64]) -> Vec<u64> {
    let mut strides = Vec::from_iter(dims.iter().rev().scan(1u64, |stride, &dim| {
        *stride = stride.saturating_mul(dim);
        Some(*stride)
    }));
    strides.retain(|&stride| stride != 1);
    strides.dedup();
    strides
}

/// Whether they have as many elements, and neither is a view of the other that only joins dimensions.
fn clash(a: &[u64], b: &[u64]) -> bool {
    let (a, b) = (strides(a), strides(b));
    let within = |a: &[u64], b: &[u64]| a.iter().all(|stride| b.contains(stride));
    a.last() == b.last() && a.last() != Some(&0) && !within(&a, &b) && !within(&b, &a)
}

fn judge(case: Case<'_>, matched: MatchedOp<'_>) -> Option<Finding> {
    let dims = |participant: Participant| &case.shape(participant).dims[..];
    let first = dims(matched.participants().next()?);
    matched.participants().find(|&other| !dims(other).iter().eq(first))?;
    let mut by_dims = FxHashMap::<_, Vec<_>>::default();
    matched.participants().for_each(|it| by_dims.entry(dims(it)).or_default().push(spot(it)));
    let mut sides = Vec::from_iter(by_dims.into_iter().filter(|(dims, _)| !dims.is_empty()));
    sides.sort_by_key(|(_, spots)| (usize::MAX - spots.len(), spots[0]));
    let ((usual, most), others) = sides.split_first()?;
    let line = |spot| case.site(spot).map(|site| site.line);
    let (odd, few) = others.iter().find(|(dims, spots)| clash(usual, dims) && line(spots[0]) == line(most[0]))?;
    let told = |dims: &[u64]| Vec::from_iter(dims.iter().map(u64::to_string)).join(" x ");
    let is_tie = few.len() == most.len();
    let message = format!(
        "In {}, {} passed a tensor of {} where {} passed one of {}. The sizes are equal, so it completed with elements \
         that do not belong together.{}",
        case.what_and_where(few[0]),
        words::ranks_at(few),
        told(odd),
        words::ranks_at(most),
        told(usual),
        if is_tie { " There is no majority, so both sides are named." } else { "" },
    );
    let culprits = few.iter().chain(most.iter().filter(|_| is_tie)).map(|spot| spot.0);
    let advice =
        "Look for a transpose, or a shape that depends on the rank's data. Flatten the tensors if it is meant.";
    Some(
        case.about(
            few[0],
            Finding { advice, ..Finding::new(Kind::SizeMismatch, culprits, message).proved_if(!is_tie) },
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::clash;

    #[test]
    fn only_shapes_whose_rows_differ_clash() {
        assert!(clash(&[8, 32], &[32, 8]) && clash(&[2, 3, 4], &[3, 2, 4]));
        for (a, b) in [
            (&[1, 256][..], &[8, 32][..]),
            (&[4, 8, 8], &[32, 8]),
            (&[8, 1], &[1, 8]),
            (&[2, 3], &[4, 3]),
            (&[0, 3], &[3, 0]),
        ] {
            assert!(!clash(a, b), "{a:?} {b:?}");
        }
    }
}
