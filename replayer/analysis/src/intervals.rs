//! Sets of times.

use std::ops::Range;

/// Sorted, with no two touching.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Intervals(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Intervals {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            kept.end = if joins { kept.end.max(next.end) } else { kept.end };
            joins
        });
        Self(ranges)
    }
}

impl Intervals {
    pub fn length(&self) -> u64 {
        self.length_within(&(0..u64::MAX))
    }

    pub fn length_within(&self, span: &Range<u64>) -> u64 {
        self.within(span.clone()).map(|part| part.end - part.start).sum()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.0.iter().flat_map(|range| other.within(range.clone())).collect()
    }

    fn within(&self, span: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let rest = &self.0[self.0.partition_point(|range| range.end <= span.start)..];
        let parts = rest.iter().map(move |range| range.start.max(span.start)..range.end.min(span.end));
        parts.take_while(|part| !part.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::Intervals;

    #[test]
    fn overlaps_count_once() {
        let set = Intervals::from_iter([20..30, 0..10, 5..8, 10..12, 40..40]);
        assert_eq!((set.length(), set.length_within(&(11..25))), (22, 6));
        assert_eq!(set.intersection(&Intervals::from_iter([8..22, 29..50])), Intervals(vec![8..12, 20..22, 29..30]));
    }
}
