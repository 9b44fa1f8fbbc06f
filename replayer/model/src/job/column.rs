//! A column of optional numbers, bit-packed a page at a time and read in constant time.
//!
//! A page holds each number less the page's smallest, without the low bits that all share, in as few bits as the largest
//! needs. Times near each other, counters and aligned addresses so take two or three bytes, and a constant takes none.

use rustc_hash::FxHashMap;

const PAGE: usize = 128;
/// How many of the latest rows a builder keeps unpacked. A driver lets a host run about a thousand launches ahead.
const WINDOW: usize = 4096;
const ABSENT: u64 = u64::MAX;

/// Two words for each page, then the pages' bits. It is empty if all rows are absent.
#[derive(Clone, Debug, Default)]
pub struct Column(Box<[u64]>);

/// A page's second word. Its first is the smallest number.
#[derive(Clone, Copy)]
struct Layout {
    /// The word at which its bits begin.
    start: usize,
    width: u32,
    shift: u32,
    /// 1 if the page has absent rows, whose code is 0.
    bias: u64,
}

impl Layout {
    fn to_word(self) -> u64 {
        (self.start as u64) << 16 | self.bias << 15 | u64::from(self.shift << 8 | self.width)
    }

    #[inline]
    fn from_word(word: u64) -> Self {
        Self {
            start: (word >> 16) as usize,
            width: word as u32 & 127,
            shift: word as u32 >> 8 & 63,
            bias: word >> 15 & 1,
        }
    }
}

#[inline]
fn unpack(heads: &[u64], bits: &[u64], row: usize) -> Option<u64> {
    let &[base, layout] = heads.get(row / PAGE * 2..)?.first_chunk()?;
    let Layout { start, width, shift, bias } = Layout::from_word(layout);
    let bit = row % PAGE * width as usize;
    let word = |at: usize| u128::from(bits.get(start + bit / 64 + at).copied().unwrap_or(0));
    let code = ((word(0) | word(1) << 64) >> (bit % 64)) as u64 & !u64::MAX.unbounded_shl(width);
    Some(base.wrapping_add(code.checked_sub(bias)? << shift))
}

impl Column {
    /// `row` must be one that was pushed.
    #[inline]
    pub fn get(&self, row: usize) -> Option<u64> {
        unpack(&self.0, &self.0, row)
    }

    pub fn is_all_absent(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<Option<u64>> for Column {
    fn from_iter<I: IntoIterator<Item = Option<u64>>>(values: I) -> Self {
        let (mut pages, mut page, mut len) = (Pages::default(), [ABSENT; PAGE], 0);
        values.into_iter().for_each(|value| {
            page[len] = raw(value);
            len = (len + 1) % PAGE;
            if len == 0 {
                pages.add(&page);
            }
        });
        pages.add(&page[..len]);
        pages.finish()
    }
}

#[inline]
fn raw(value: Option<u64>) -> u64 {
    value.map_or(ABSENT, |value| value.min(ABSENT - 1))
}

#[derive(Default)]
struct Pages {
    heads: Vec<u64>,
    bits: Vec<u64>,
    has_values: bool,
}

impl Pages {
    fn add(&mut self, values: &[u64]) {
        let (mut least, mut most, mut ones, mut zeros, mut bias) = (ABSENT, 0, 0, 0, 0);
        let is_constant = values.iter().all(|&value| value == values[0]);
        for &value in &values[..if is_constant { values.len().min(1) } else { values.len() }] {
            if value == ABSENT {
                bias = 1;
            } else {
                (least, most, ones, zeros) = (least.min(value), most.max(value), ones | value, zeros | !value);
            }
        }
        let shift = (ones & zeros).trailing_zeros() % 64;
        let width = most.checked_sub(least).map_or(0, |range| 64 - ((range >> shift) + bias).leading_zeros());
        self.heads.extend([least, Layout { start: self.bits.len(), width, shift, bias }.to_word()]);
        self.has_values |= least != ABSENT;
        let (mut pending, mut filled) = (0u128, 0);
        for &value in values.iter().take_while(|_| width > 0) {
            let code = if value == ABSENT { 0 } else { ((value - least) >> shift) + bias };
            pending |= u128::from(code) << (filled % 64);
            filled += width;
            if filled >= 64 {
                self.bits.push(pending as u64);
                (pending, filled) = (pending >> 64, filled - 64);
            }
        }
        self.bits.extend((filled > 0).then_some(pending as u64));
    }

    /// Leaves it empty.
    fn finish(&mut self) -> Column {
        let moved = (self.heads.len() as u64) << 16;
        self.heads.iter_mut().skip(1).step_by(2).for_each(|layout| *layout += moved);
        let words =
            if std::mem::take(&mut self.has_values) { [&self.heads[..], &self.bits].concat() } else { Vec::new() };
        self.heads.clear();
        self.bits.clear();
        Column(words.into())
    }
}

/// Builds a column whose rows may be set after they were pushed. It can be used again after [`Self::finish`].
pub(super) struct ColumnBuilder {
    packed: Pages,
    /// The rows from `first_unpacked` on, as a ring.
    window: Box<[u64; WINDOW]>,
    first_unpacked: usize,
    len: usize,
    /// Rows that were set after their pages had been packed.
    late: FxHashMap<usize, Option<u64>>,
}

impl Default for ColumnBuilder {
    fn default() -> Self {
        let window = vec![0; WINDOW].try_into().expect("it has that length");
        Self { packed: Pages::default(), window, first_unpacked: 0, len: 0, late: FxHashMap::default() }
    }
}

impl ColumnBuilder {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn push(&mut self, value: Option<u64>) {
        if self.len - self.first_unpacked == WINDOW {
            self.pack();
        }
        self.window[self.len % WINDOW] = raw(value);
        self.len += 1;
    }

    #[inline]
    pub fn set(&mut self, row: usize, value: Option<u64>) {
        if row >= self.first_unpacked { self.window[row % WINDOW] = raw(value) } else { self.set_late(row, value) }
    }

    #[inline]
    pub fn get(&self, row: usize) -> Option<u64> {
        if row >= self.first_unpacked {
            Some(self.window[row % WINDOW]).filter(|&value| value != ABSENT)
        } else {
            self.get_packed(row)
        }
    }

    pub fn finish(&mut self) -> Column {
        while self.first_unpacked < self.len {
            self.pack();
        }
        let mended = (!self.late.is_empty()).then(|| (0..self.len).map(|row| self.get_packed(row)).collect());
        let packed = self.packed.finish();
        (self.first_unpacked, self.len, self.late) = Default::default();
        mended.unwrap_or(packed)
    }

    #[inline(never)]
    fn pack(&mut self) {
        let rows = PAGE.min(self.len - self.first_unpacked);
        self.packed.add(&self.window[self.first_unpacked % WINDOW..][..rows]);
        self.first_unpacked += rows;
    }

    #[cold]
    fn set_late(&mut self, row: usize, value: Option<u64>) {
        self.late.insert(row, value);
    }

    #[cold]
    fn get_packed(&self, row: usize) -> Option<u64> {
        self.late.get(&row).copied().unwrap_or_else(|| unpack(&self.packed.heads, &self.packed.bits, row))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_back_numbers_of_every_width_and_those_set_late() {
        let mut builder = ColumnBuilder::default();
        for width in 0..=64 {
            let noise = |row: u64| row.wrapping_mul(0x9e37_79b9_7f4a_7c15).checked_shr(64 - width).unwrap_or(0);
            let value = |row: u64| (row % 300 != 7).then(|| (noise(row) << (width % 5)).min(ABSENT - 1));
            let mut values = Vec::from_iter((0..2 * WINDOW as u64 + 77).map(value));
            values.iter().for_each(|&value| builder.push(value));
            for (row, value) in
                [(3, None), (7, Some(1 << 60)), (2 * WINDOW, Some(5))].into_iter().take(width as usize % 4)
            {
                builder.set(row, value);
                values[row] = value;
            }
            assert!(values.iter().enumerate().all(|(row, &value)| builder.get(row) == value));
            let column = builder.finish();
            assert!(values.iter().enumerate().all(|(row, &value)| column.get(row) == value), "width {width}");
        }
    }

    #[test]
    fn absent_rows_take_no_space() {
        let column = Column::from_iter([None; 1000]);
        assert!(column.is_all_absent() && column.get(999).is_none());
    }
}
