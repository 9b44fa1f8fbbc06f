//! Columns of optional numbers, bit-packed a page of rows at a time and read in constant time.
//!
//! A page holds each number less its column's smallest there, without the low bits that all share, in as few bits as the
//! largest needs. Times near each other, counters and aligned addresses so take two or three bytes, and a constant none.

use std::hint::select_unpredictable;
use std::ops::Range;

use rustc_hash::FxHashMap;

const PAGE: usize = 128;
/// How many of the latest rows a builder keeps unpacked. A driver lets a host run about a thousand launches ahead.
const WINDOW: usize = 4096;
const ABSENT: u64 = u64::MAX;
/// So many bits fit in a word that is read at any bit of a byte. A wider number takes a whole word.
const MOST_BITS: u32 = u64::BITS - 8;
/// A head is two words: the smallest number, and a [`Layout`].
const HEAD: usize = 16;

/// A head for each page and column, then their bits, then a word of padding. It is empty if all rows are absent.
#[derive(Clone, Debug, Default)]
pub struct Table<const COLUMNS: usize>(Box<[u8]>);

#[derive(Clone, Copy)]
struct Layout {
    /// The byte at which its bits begin.
    start: usize,
    width: u8,
    shift: u8,
    /// 1 if it has absent rows, whose code is 0.
    bias: u8,
}

impl Layout {
    fn to_word(self) -> u64 {
        (self.start as u64) << 24 | u64::from_le_bytes([self.width, self.shift, self.bias, 0, 0, 0, 0, 0])
    }

    #[inline(always)]
    fn from_word(word: u64) -> Self {
        let [width, shift, bias, ..] = word.to_le_bytes();
        Self { start: (word >> 24) as usize, width, shift, bias }
    }

    #[inline(always)]
    fn unpack(self, least: u64, bits: &[u8], row: usize) -> Option<u64> {
        let bit = row % PAGE * usize::from(self.width);
        let code = word(bits, self.start + bit / 8)? >> (bit % 8) & MASKS[usize::from(self.width)];
        Some(least.wrapping_add(code.checked_sub(self.bias.into())?.wrapping_shl(self.shift.into())))
    }
}

static MASKS: [u64; 256] = {
    let (mut masks, mut width) = ([u64::MAX; 256], 0);
    while width < 64 {
        masks[width] = (1 << width) - 1;
        width += 1;
    }
    masks
};

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..at + 8)?.first_chunk()?))
}

#[inline(always)]
fn head(heads: &[u8], index: usize) -> Option<(u64, Layout)> {
    let head = heads.as_chunks::<HEAD>().0.get(index)?;
    Some((word(head, 0)?, Layout::from_word(word(head, 8)?)))
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    /// `row` must be one that it was given.
    #[inline(always)]
    pub fn get(&self, row: usize, column: usize) -> Option<u64> {
        let (least, layout) = head(&self.0, row / PAGE * COLUMNS + column)?;
        layout.unpack(least, &self.0, row)
    }

    /// Gives some rows of a column, with 0 for an absent number. It gives none if the table is empty.
    #[inline]
    pub fn scan(&self, rows: Range<usize>, column: usize, mut visit: impl FnMut(u64)) {
        for page in rows.start / PAGE..rows.end.div_ceil(PAGE) {
            let Some((least, layout)) = head(&self.0, page * COLUMNS + column) else { break };
            let rows = rows.start.max(page * PAGE)..rows.end.min((page + 1) * PAGE);
            rows.for_each(|row| visit(layout.unpack(least, &self.0, row).unwrap_or(0)));
        }
    }

    /// Some rows of a column, with 0 for an absent number.
    pub fn numbers(&self, rows: Range<usize>, column: usize) -> Vec<u64> {
        let mut numbers = Vec::with_capacity(rows.len());
        self.scan(rows.clone(), column, |number| numbers.push(number));
        numbers.resize(rows.len(), 0);
        numbers
    }

    /// Whether a column has any number.
    pub fn has_any(&self, column: usize) -> bool {
        let heads = head(&self.0, 0).map_or(0, |(_, first)| first.start / HEAD);
        (column..heads).step_by(COLUMNS).any(|index| word(&self.0, index * HEAD) != Some(ABSENT))
    }
}

impl Table<1> {
    pub fn of_numbers(numbers: &[u64]) -> Self {
        let mut pages = Pages::default();
        if numbers.contains(&ABSENT) {
            return numbers.iter().map(|&number| [Some(number)]).collect();
        }
        numbers.chunks(PAGE).for_each(|page| pages.add(page));
        pages.finish()
    }
}

impl<const COLUMNS: usize> FromIterator<[Option<u64>; COLUMNS]> for Table<COLUMNS> {
    fn from_iter<I: IntoIterator<Item = [Option<u64>; COLUMNS]>>(rows: I) -> Self {
        let (mut pages, mut page, mut len) = (Pages::default(), [[0; PAGE]; COLUMNS], 0);
        rows.into_iter().for_each(|row| {
            page.iter_mut().zip(row).for_each(|(column, value)| column[len % PAGE] = raw(value));
            len += 1;
            if len % PAGE == 0 {
                page.iter().for_each(|column| pages.add(column));
            }
        });
        page.iter().filter(|_| len % PAGE > 0).for_each(|column| pages.add(&column[..len % PAGE]));
        pages.finish()
    }
}

#[inline(always)]
fn raw(value: Option<u64>) -> u64 {
    value.map_or(ABSENT, |value| value.min(ABSENT - 1))
}

#[derive(Default)]
struct Pages {
    heads: Vec<[u64; 2]>,
    /// With a word of padding after the first `len`.
    bits: Vec<u8>,
    len: usize,
}

impl Pages {
    /// Adds one column of a page.
    fn add(&mut self, values: &[u64]) {
        let (first, start) = (values[0], self.len);
        let differing = values.iter().fold(0, |bits, value| bits | (value ^ first));
        self.bits.resize(self.bits.len().max(start + 8 * values.len() + 8), 0);
        if differing == 0 {
            let layout = Layout { start, width: 0, shift: 0, bias: (first == ABSENT).into() };
            return self.heads.push([first, layout.to_word()]);
        }
        let (least, most) = values.iter().fold((first, first), |(least, most), &it| (least.min(it), most.max(it)));
        let or_least = |value: u64| select_unpredictable(value == ABSENT, least, value);
        let bias = u64::from(most == ABSENT);
        let (most, differing) = match bias {
            0 => (most, differing),
            _ => {
                values.iter().map(|&it| or_least(it)).fold((0, 0), |(most, bits), it| (it.max(most), bits | it ^ least))
            }
        };
        let shift = differing.trailing_zeros() % 64;
        let width = u64::BITS - (((most - least) >> shift) + bias).leading_zeros();
        let width = if width > MOST_BITS { u64::BITS } else { width };
        self.heads.push([least, Layout { start, width: width as u8, shift: shift as u8, bias: bias as u8 }.to_word()]);
        self.len += (values.len() * width as usize).div_ceil(8);
        let code = |value: u64| (value - least) >> shift;
        match bias {
            0 => pack(values, code, width, &mut self.bits[start..]),
            _ => pack(
                values,
                |it| select_unpredictable(it == ABSENT, 0, code(it).wrapping_add(1)),
                width,
                &mut self.bits[start..],
            ),
        }
    }

    /// Leaves it empty.
    fn finish<const COLUMNS: usize>(&mut self) -> Table<COLUMNS> {
        let (moved, mut bytes) = (self.heads.len() * HEAD, Vec::new());
        if self.heads.iter().any(|&[least, _]| least != ABSENT) {
            bytes.reserve_exact(moved + self.len + 8);
            for &[least, layout] in &self.heads {
                bytes.extend([least, layout + ((moved as u64) << 24)].map(u64::to_le_bytes).as_flattened());
            }
            bytes.extend(&self.bits[..self.len + 8]);
        }
        self.heads.clear();
        self.len = 0;
        Table(bytes.into())
    }
}

/// Writes codes of so many bits each. Two that fit in a word go together.
#[inline(always)]
fn pack(values: &[u64], code: impl Fn(u64) -> u64, width: u32, room: &mut [u8]) {
    let (mut at, mut pending, mut filled) = (0, 0u64, 0);
    let mut push = |bits: u64, count: u32| {
        pending |= bits << filled;
        room[at..at + 8].copy_from_slice(&pending.to_le_bytes());
        filled += count;
        (at, pending, filled) = (at + filled as usize / 8, pending.unbounded_shr(filled & !7), filled % 8);
    };
    let (pairs, rest) = if 2 * width <= MOST_BITS { values.as_chunks() } else { (&[][..], values) };
    pairs.iter().for_each(|&[first, second]| push(code(first) | code(second) << width, 2 * width));
    rest.iter().for_each(|&value| push(code(value), width));
}

/// Builds a table whose rows may be changed after they were pushed. It can be used again after [`Self::finish`].
pub(super) struct TableBuilder<const COLUMNS: usize> {
    packed: Pages,
    /// The rows from `first_unpacked` on, as a ring of pages.
    window: Box<[[[u64; PAGE]; COLUMNS]; WINDOW / PAGE]>,
    first_unpacked: usize,
    len: usize,
    /// By row and column, what was set after its page had been packed.
    late: FxHashMap<(usize, usize), Option<u64>>,
}

impl<const COLUMNS: usize> Default for TableBuilder<COLUMNS> {
    fn default() -> Self {
        let window = vec![[[0; PAGE]; COLUMNS]; WINDOW / PAGE].try_into().expect("it has that length");
        Self { packed: Pages::default(), window, first_unpacked: 0, len: 0, late: FxHashMap::default() }
    }
}

impl<const COLUMNS: usize> TableBuilder<COLUMNS> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the row.
    #[inline(always)]
    pub fn push(&mut self, values: [Option<u64>; COLUMNS]) -> u32 {
        let row = self.len;
        if row - self.first_unpacked == WINDOW {
            self.pack();
        }
        let page = &mut self.window[row % WINDOW / PAGE];
        page.iter_mut().zip(values).for_each(|(column, value)| column[row % PAGE] = raw(value));
        self.len = row + 1;
        row as u32
    }

    /// Sets some columns of a row, from `first` on.
    #[inline(always)]
    pub fn set<const N: usize>(&mut self, row: u32, first: usize, values: [Option<u64>; N]) {
        let row = row as usize;
        if row < self.first_unpacked {
            return self.set_late(row, first, &values);
        }
        let columns = &mut self.window[row % WINDOW / PAGE][first..];
        columns.iter_mut().zip(values).for_each(|(column, value)| column[row % PAGE] = raw(value));
    }

    #[inline(always)]
    pub fn get(&self, row: u32, column: usize) -> Option<u64> {
        let row = row as usize;
        if row < self.first_unpacked {
            return self.get_packed(row, column);
        }
        Some(self.window[row % WINDOW / PAGE][column][row % PAGE]).filter(|&value| value != ABSENT)
    }

    pub fn finish(&mut self) -> Table<COLUMNS> {
        while self.first_unpacked < self.len {
            self.pack();
        }
        let rows = (0..self.len).map(|row| std::array::from_fn(|column| self.get_packed(row, column)));
        let mended = (!self.late.is_empty()).then(|| rows.collect());
        let packed = self.packed.finish();
        (self.first_unpacked, self.len, self.late) = Default::default();
        mended.unwrap_or(packed)
    }

    #[inline(never)]
    fn pack(&mut self) {
        let rows = PAGE.min(self.len - self.first_unpacked);
        self.window[self.first_unpacked % WINDOW / PAGE].iter().for_each(|column| self.packed.add(&column[..rows]));
        self.first_unpacked += rows;
    }

    #[cold]
    fn set_late(&mut self, row: usize, first: usize, values: &[Option<u64>]) {
        self.late.extend((first..).zip(values).map(|(column, &value)| ((row, column), value)));
    }

    #[cold]
    fn get_packed(&self, row: usize, column: usize) -> Option<u64> {
        self.late.get(&(row, column)).copied().unwrap_or_else(|| {
            let [least, layout] = self.packed.heads[row / PAGE * COLUMNS + column];
            Layout::from_word(layout).unpack(least, &self.packed.bits, row)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_back_numbers_of_every_width_and_those_set_late() {
        let mut builder = TableBuilder::default();
        for width in 0..=64 {
            let noise = |row: u64| row.wrapping_mul(0x9e37_79b9_7f4a_7c15).checked_shr(64 - width).unwrap_or(0);
            let value = |row: u64| (row % 300 != 7).then(|| (noise(row) << (width % 5)).min(ABSENT - 1));
            let mut rows = Vec::from_iter((0..2 * WINDOW as u64 + 77).map(|row| [None, value(row), Some(9)]));
            rows.iter().for_each(|&row| _ = builder.push(row));
            for (row, value) in
                [(3, None), (7, Some(1 << 60)), (2 * WINDOW, Some(5))].into_iter().take(width as usize % 4)
            {
                builder.set(row as u32, 1, [value]);
                rows[row][1] = value;
            }
            assert!((0..).zip(&rows).all(|(row, values)| builder.get(row, 1) == values[1]));
            let table = builder.finish();
            let found = (0..rows.len()).map(|row| [0, 1, 2].map(|column| table.get(row, column)));
            assert!(found.eq(rows.iter().copied()), "width {width}");
            assert_eq!(table.numbers(100..400, 1), Vec::from_iter(rows[100..400].iter().map(|it| it[1].unwrap_or(0))));
            assert_eq!([0, 1, 2].map(|column| table.has_any(column)), [false, true, true]);
        }
    }

    #[test]
    fn absent_rows_take_no_space() {
        let table = Table::from_iter([[None; 2]; 1000]);
        assert!(table.0.is_empty() && table.get(999, 1).is_none());
    }
}
