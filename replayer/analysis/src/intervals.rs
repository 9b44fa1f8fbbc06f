//! Sets of times.

use std::ops::Range;

/// Sorted, with no two touching.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Intervals(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Intervals {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            kept.end = if joins { kept.end.max(next.end) } else { kept.end };
            joins
        });
        Self(ranges)
    }
}

impl Intervals {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Range<u64>> {
        self.0.iter()
    }

    pub fn length(&self) -> u64 {
        self.length_within(&(0..u64::MAX))
    }

    pub fn length_within(&self, span: &Range<u64>) -> u64 {
        self.within(span.clone()).map(|part| part.end - part.start).sum()
    }

    #[inline]
    pub fn overlaps(&self, span: &Range<u64>) -> bool {
        !self.0.is_empty() && self.within(span.clone()).next().is_some()
    }

    /// As [`Self::length_within`], and quicker where each span begins soon after the last.
    pub fn cursor(&self) -> impl FnMut(Range<u64>) -> u64 {
        let mut first = 0;
        move |span| {
            let is_before = |range: &Range<u64>| range.end <= span.start;
            let near = &self.0[first..self.0.len().min(first + 32)];
            let is_near =
                first.checked_sub(1).is_none_or(|last| is_before(&self.0[last])) && !near.last().is_some_and(is_before);
            first = if is_near {
                first + near.iter().take_while(|it| is_before(it)).count()
            } else {
                self.0.partition_point(is_before)
            };
            parts(&self.0[first..], span).map(|part| part.end - part.start).sum()
        }
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let (mut shared, mut rest) = (Vec::new(), &other.0[..]);
        for range in self.0.iter().take_while(|_| !other.0.is_empty()) {
            rest = &rest[rest.iter().take_while(|it| it.end <= range.start).count()..];
            shared.extend(parts(rest, range.clone()));
        }
        Self(shared)
    }

    /// All other times.
    pub fn complement(&self) -> Self {
        let (starts, ends) = (self.0.iter().map(|range| range.end), self.0.iter().map(|range| range.start));
        [0].into_iter().chain(starts).zip(ends.chain([u64::MAX])).map(|(start, end)| start..end).collect()
    }

    fn within(&self, span: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        parts(&self.0[self.0.partition_point(|range| range.end <= span.start)..], span)
    }
}

/// What a span has of some ranges, none of which ends before it.
#[inline]
fn parts(ranges: &[Range<u64>], span: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    ranges
        .iter()
        .map(move |range| range.start.max(span.start)..range.end.min(span.end))
        .take_while(|part| !part.is_empty())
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
