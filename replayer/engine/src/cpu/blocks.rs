//! Cuts a buffer into blocks, and finds whose parts lie in each.

use std::ops::Range;

/// Data goes in blocks of this size, which stay in the cache from their first use to their last.
pub(super) const BLOCK_BYTES: u64 = 32 << 10;

pub(super) fn blocks(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    bytes.clone().step_by(BLOCK_BYTES as usize).map(move |start| start..bytes.end.min(start + BLOCK_BYTES))
}

/// The bytes of each rank's part of a buffer, by position.
pub(super) struct Parts(Vec<Range<u64>>);

impl Parts {
    /// `shares` has each part's start and length, in elements of `size` bytes.
    pub fn new(shares: impl Iterator<Item = (u64, u64)>, size: u64) -> Self {
        Self(shares.map(|(start, count)| start * size..(start + count) * size).collect())
    }

    /// Each part that reaches into `block`: its position, its start, and which of its own bytes lie there.
    pub fn within(&self, block: &Range<u64>) -> impl Iterator<Item = (usize, u64, Range<u64>)> {
        let first = self.0.partition_point(|part| part.end <= block.start);
        let parts = (first..).zip(&self.0[first..]).take_while(|(_, part)| part.start < block.end);
        parts.map(|(position, &Range { start, end })| {
            (position, start, block.start.saturating_sub(start)..block.end.min(end) - start)
        })
    }
}
