//! A column of signed numbers as bytes: `[factor, tokens]`, with the low bits of large numbers kept apart.
//!
//! A number is divided by the factor, and its sign moved to its lowest bit. Below 128 it is then its own token. Else the
//! token says how many bits it has. In a column whose numbers recur, as addresses do, those bits follow the token in whole
//! bytes, where zstd finds the repeats. In any other they are noise, and go to the block's `bits`.

use std::hint::select_unpredictable;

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

/// So many bits fit in a word that is read or written at any bit of a byte.
const WORD_BITS: u32 = u64::BITS - 8;

/// Bits, each byte filled from its lowest.
#[derive(Default)]
pub(super) struct BitWriter {
    pub bytes: Vec<u8>,
    /// How many bits there are.
    len: usize,
}

/// Appends the column's tokens, and returns its factor. Without `bits`, low bits follow their token.
pub(super) fn write(numbers: &mut [u64], tokens: &mut Vec<u8>, bits: Option<&mut BitWriter>) -> u64 {
    let factor = common_factor(numbers.iter().map(|number| number.cast_signed().unsigned_abs()));
    let factor = if factor > i64::MAX.cast_unsigned() { 1 } else { factor };
    if factor > 1 {
        let divided = |number: u64| (number.cast_signed() / factor.cast_signed()).cast_unsigned();
        numbers.iter_mut().filter(|number| **number != 0).for_each(|number| *number = divided(*number));
    }
    let mut all = 0;
    for number in &mut *numbers {
        *number = *number << 1 ^ (number.cast_signed() >> 63).cast_unsigned();
        all |= *number;
    }
    match bits {
        _ if all < ESCAPE.into() => tokens.extend(numbers.iter().map(|&number| number as u8)),
        Some(bits) => write_noise(numbers, all.ilog2(), tokens, bits),
        None => {
            for &number in &*numbers {
                if number < ESCAPE.into() {
                    tokens.push(number as u8);
                    continue;
                }
                let (token, low, count) = parts(number);
                tokens.push(token);
                tokens.extend(low.to_le_bytes());
                tokens.truncate(tokens.len() - 8 + count.div_ceil(8) as usize);
            }
        }
    }
    factor
}

/// A number's token, its low bits and how many they are. It has no branch, which noise would defeat.
#[inline(always)]
fn parts(number: u64) -> (u8, u64, u32) {
    let (is_large, log) = (number >= ESCAPE.into(), (number | 1).ilog2());
    let count = select_unpredictable(is_large, log, 0);
    let token = select_unpredictable(is_large, log as u8 + (ESCAPE - ESCAPE_BITS as u8), number as u8);
    (token, number & ((1 << count) - 1), count)
}

/// No number has more than `most` low bits.
fn write_noise(numbers: &[u64], most: u32, tokens: &mut Vec<u8>, BitWriter { bytes, len }: &mut BitWriter) {
    let first = tokens.len();
    tokens.resize(first + numbers.len(), 0);
    bytes.resize((*len + numbers.len() * most as usize) / 8 + 8, 0);
    let (room, mut at, mut filled) = (&mut bytes[..], *len / 8, *len as u32 % 8);
    let mut word = u64::from(room[at]);
    let mut push = |low: u64, count: u32| {
        word |= low << filled;
        room[at..at + 8].copy_from_slice(&word.to_le_bytes());
        filled += count;
        (at, word, filled) = (at + filled as usize / 8, word >> (filled & !7), filled % 8);
    };
    for (slot, &number) in tokens[first..].iter_mut().zip(numbers) {
        let (token, low, count) = parts(number);
        *slot = token;
        if count <= WORD_BITS {
            push(low, count);
        } else {
            push(low & u64::from(u32::MAX), 32);
            push(low >> 32, count - 32);
        }
    }
    *len = 8 * at + filled as usize;
    bytes.truncate(len.div_ceil(8));
}

/// For each token: the number without its low bits, a mask of those, and how many they are.
struct Tokens {
    high: [u64; 256],
    mask: [u64; 256],
    count: [u8; 256],
}

const LAST_TOKEN: u8 = ESCAPE + (u64::BITS - 1 - ESCAPE_BITS) as u8;

static TOKENS: Tokens = {
    let (mut table, mut token) = (Tokens { high: [0; 256], mask: [0; 256], count: [0; 256] }, 0);
    while token <= LAST_TOKEN as usize {
        table.high[token] = token as u64;
        if token >= ESCAPE as usize {
            let count = token - ESCAPE as usize + ESCAPE_BITS as usize;
            (table.high[token], table.mask[token], table.count[token]) = (1 << count, (1 << count) - 1, count as u8);
        }
        token += 1;
    }
    table
};

#[inline(always)]
fn signed(number: u64, factor: u64) -> u64 {
    (number >> 1 ^ (number & 1).wrapping_neg()).wrapping_mul(factor)
}

pub(super) struct BitReader<'a> {
    /// The bits, and whatever follows them, so that a whole word can nearly always be read.
    bytes: &'a [u8],
    at: usize,
    len: usize,
}

impl<'a> BitReader<'a> {
    /// The bits are the first `len` of the bytes.
    pub fn new(bytes: &'a [u8], len: usize) -> Self {
        Self { bytes, at: 0, len: 8 * len }
    }
}

/// The number that a token and the bits from `at` on stand for.
#[inline(always)]
fn number(token: u8, bytes: &[u8], at: usize) -> u64 {
    #[cold]
    fn long_or_last(bytes: &[u8], at: usize) -> u64 {
        let word = std::array::from_fn(|index| bytes.get(at / 8 + index).copied().unwrap_or(0));
        (u128::from_le_bytes(word) >> (at % 8)) as u64
    }
    let token = usize::from(token);
    let bits = match bytes.get(at / 8..at / 8 + 8) {
        Some(word) if TOKENS.count[token] <= WORD_BITS as u8 => {
            u64::from_le_bytes(word.try_into().expect("it has 8 bytes")) >> (at % 8)
        }
        _ => long_or_last(bytes, at),
    };
    TOKENS.high[token] | bits & TOKENS.mask[token]
}

/// Puts the column's numbers at the start of `numbers`, which has one for each token's byte. Returns how many they are.
pub(super) fn read(
    factor: u64,
    tokens: &[u8],
    bits: Option<&mut BitReader<'_>>,
    numbers: &mut [u64],
) -> Result<usize, Malformed> {
    let small = |numbers: &mut [u64], tokens: &[u8]| {
        numbers.iter_mut().zip(tokens).for_each(|(slot, &token)| *slot = signed(token.into(), factor));
    };
    let highest = tokens.iter().fold(0, |highest, &token| token.max(highest));
    if highest == 0 {
        numbers.fill(0);
    } else if highest < ESCAPE {
        small(numbers, tokens);
    } else if let Some(reader) = bits {
        let (bytes, mut at) = (reader.bytes, reader.at);
        for (slot, &token) in numbers.iter_mut().zip(tokens) {
            *slot = signed(number(token, bytes, at), factor);
            at += usize::from(TOKENS.count[usize::from(token)]);
        }
        reader.at = at;
        if at > reader.len || highest > LAST_TOKEN {
            return malformed("a block has too few bits");
        }
    } else {
        let (mut at, mut found) = (0, 0);
        while let Some(&token) = tokens.get(at) {
            if let Some(run) = tokens[at..].first_chunk::<8>().filter(|run| run.is_ascii()) {
                small(&mut numbers[found..found + 8], run);
                (at, found) = (at + 8, found + 8);
                continue;
            }
            numbers[found] = signed(number(token, tokens, 8 * (at + 1)), factor);
            (at, found) = (at + 1 + usize::from(TOKENS.count[usize::from(token)]).div_ceil(8), found + 1);
            if at > tokens.len() || token > LAST_TOKEN {
                return malformed("a column ends within a number");
            }
        }
        return Ok(found);
    }
    Ok(tokens.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_width_come_back() {
        let all = Vec::from_iter((0..64).flat_map(|bits| [1u64 << bits, (1 << bits) - 1, !0 << bits, 0x5555 << bits]));
        for numbers in [all, vec![1 << 63, 0], vec![0; 3], vec![3000, 1000u64.wrapping_neg(), 0, 1_000_000]] {
            for is_noise in [false, true] {
                let (mut tokens, mut bits) = (Vec::new(), BitWriter::default());
                let factor = write(&mut numbers.clone(), &mut tokens, is_noise.then_some(&mut bits));
                let (mut reader, mut found) = (BitReader::new(&bits.bytes, bits.bytes.len()), vec![7; tokens.len()]);
                let count = read(factor, &tokens, is_noise.then_some(&mut reader), &mut found).unwrap();
                assert_eq!(found[..count], numbers);
            }
        }
    }
}
