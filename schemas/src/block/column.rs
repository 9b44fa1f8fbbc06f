//! A column of signed numbers as bytes: `[factor, tokens]`, with the low bits of large numbers kept apart.
//!
//! A number is divided by the factor, and its sign moved to its lowest bit. Below 128 it is then its own token. Else the
//! token says how many bits it has. In a column whose numbers recur, as addresses do, those bits follow the token in whole
//! bytes, where zstd finds the repeats. In any other they are noise, and go to the block's `bits`.

use super::predict::{Column, common_factor};
use crate::unpack::{Malformed, malformed};

/// The lowest token that is no number, and how many low bits it stands for.
const ESCAPE: u8 = 128;
const ESCAPE_BITS: u32 = ESCAPE.ilog2();

/// Whether the column with this number is one whose numbers recur.
pub(super) fn recurs(column: usize) -> bool {
    use Column::*;
    [Template, Seq, Id, Address, Size].iter().any(|&it| it as usize == column)
}

/// Bits, each byte filled from its lowest.
#[derive(Default)]
pub(super) struct BitWriter {
    pub bytes: Vec<u8>,
    pending: u64,
    filled: u32,
}

impl BitWriter {
    #[inline]
    fn push(&mut self, bits: u64, count: u32) {
        self.pending |= bits << self.filled;
        self.filled += count;
        if self.filled >= u64::BITS {
            self.bytes.extend(self.pending.to_le_bytes());
            self.filled -= u64::BITS;
            self.pending = bits >> (count - self.filled);
        }
    }

    /// Fills the last byte.
    pub fn finish(&mut self) {
        self.bytes.extend(&self.pending.to_le_bytes()[..self.filled.div_ceil(8) as usize]);
        (self.pending, self.filled) = (0, 0);
    }
}

/// Appends the column's tokens, and returns its factor. Without `bits`, low bits follow their token.
pub(super) fn write(numbers: &[u64], tokens: &mut Vec<u8>, mut bits: Option<&mut BitWriter>) -> u64 {
    let factor = common_factor(numbers.iter().map(|number| number.cast_signed().unsigned_abs()));
    let factor = if factor > i64::MAX.cast_unsigned() { 1 } else { factor };
    tokens.reserve(numbers.len());
    for &number in numbers {
        let signed =
            if factor > 1 && number != 0 { number.cast_signed() / factor.cast_signed() } else { number as i64 };
        let number = (signed << 1 ^ signed >> 63).cast_unsigned();
        if number < ESCAPE.into() {
            tokens.push(number as u8);
            continue;
        }
        let count = number.ilog2();
        tokens.push(ESCAPE + (count - ESCAPE_BITS) as u8);
        let low = number ^ 1 << count;
        match &mut bits {
            Some(bits) => bits.push(low, count),
            None => tokens.extend(&low.to_le_bytes()[..count.div_ceil(8) as usize]),
        }
    }
    factor
}

/// For each token: the number without its low bits, a mask of those, and how many they are.
static TOKENS: [(u64, u64, usize); 256] = {
    let (mut table, mut token) = ([(0, 0, 0); 256], 0);
    while token < 256 {
        table[token] = match token.checked_sub(ESCAPE as usize) {
            None => (token as u64, 0, 0),
            Some(above) if above < (u64::BITS - ESCAPE_BITS) as usize => {
                let count = above + ESCAPE_BITS as usize;
                (1 << count, (1 << count) - 1, count)
            }
            // More bits than any block has.
            Some(_) => (0, 0, 1 << 32),
        };
        token += 1;
    }
    table
};

#[inline(always)]
fn signed(number: u64, factor: u64) -> u64 {
    (number >> 1 ^ (number & 1).wrapping_neg()).wrapping_mul(factor)
}

pub(super) struct BitReader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> BitReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }
}

/// At least 64 bits from this bit on, with 0 for those past the end.
#[inline(always)]
fn window(bytes: &[u8], at: usize) -> u64 {
    #[cold]
    fn padded(bytes: &[u8], from: usize) -> [u8; 16] {
        std::array::from_fn(|index| bytes.get(from + index).copied().unwrap_or(0))
    }
    let word = bytes.get(at / 8..at / 8 + 16).map_or_else(|| padded(bytes, at / 8), |word| word.try_into().unwrap());
    (u128::from_le_bytes(word) >> (at % 8)) as u64
}

/// Appends the column's numbers.
pub(super) fn read(
    factor: u64,
    mut tokens: &[u8],
    bits: Option<&mut BitReader<'_>>,
    numbers: &mut Vec<u64>,
) -> Result<(), Malformed> {
    if tokens.is_ascii() {
        numbers.extend(tokens.iter().map(|&token| signed(token.into(), factor)));
    } else if let Some(reader) = bits {
        let (bytes, mut at, start) = (reader.bytes, reader.at, numbers.len());
        numbers.resize(start + tokens.len(), 0);
        for (number, &token) in numbers[start..].iter_mut().zip(tokens) {
            let (high, mask, count) = TOKENS[usize::from(token)];
            *number = signed(high | window(bytes, at) & mask, factor);
            at += count;
        }
        reader.at = at;
        if at > 8 * bytes.len() {
            return malformed("a block has too few bits");
        }
    } else {
        while let Some((&token, rest)) = tokens.split_first() {
            if token < ESCAPE {
                numbers.push(signed(token.into(), factor));
                tokens = rest;
                continue;
            }
            let (high, mask, count) = TOKENS[usize::from(token)];
            numbers.push(signed(high | window(rest, 0) & mask, factor));
            tokens = rest.get(count.div_ceil(8)..).map_or_else(|| malformed("a column ends within a number"), Ok)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_width_come_back() {
        let all = Vec::from_iter((0..64).flat_map(|bits| [1u64 << bits, (1 << bits) - 1, !0 << bits, 0x5555 << bits]));
        for numbers in [all, vec![1 << 63, 0], vec![0; 3], vec![3000, 1000u64.wrapping_neg(), 0, 1_000_000]] {
            for is_noise in [false, true] {
                let (mut tokens, mut bits, mut found) = (Vec::new(), BitWriter::default(), Vec::new());
                let factor = write(&numbers, &mut tokens, is_noise.then_some(&mut bits));
                bits.finish();
                read(factor, &tokens, is_noise.then_some(&mut BitReader::new(&bits.bytes)), &mut found).unwrap();
                assert_eq!(found, numbers);
            }
        }
    }
}
