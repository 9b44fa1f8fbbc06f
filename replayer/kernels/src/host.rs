//! The fingerprint of a tensor in the host's memory.

use commtrace_schemas::Fingerprint;
use commtrace_schemas::fingerprint::{PRIME, weight};

use crate::View;
use crate::format::{Format, Tally};
use crate::view::Dim;

/// So many bytes are hashed and then searched, while they are in the first cache.
const BLOCK: usize = 8192;
/// The words that are summed before each reduction.
const WORDS: usize = 8;
/// Those of the places of such words, and last that of the place after them, in Montgomery's form.
const WEIGHTS: [u64; WORDS + 1] = {
    let (mut weights, mut word) = ([0; _], 0);
    while word <= WORDS {
        weights[word] = montgomery_weight(8 * word as u64);
        word += 1;
    }
    weights
};
/// Of the prime, modulo 2⁶⁴, by Newton's method.
pub(crate) const INVERSE: u64 = {
    let mut inverse = PRIME;
    while PRIME.wrapping_mul(inverse) != 1 {
        inverse = inverse.wrapping_mul(2u64.wrapping_sub(PRIME.wrapping_mul(inverse)));
    }
    inverse
};

/// A weight times 2⁶⁴, by which a reduction divides.
pub(crate) const fn montgomery_weight(bytes: u64) -> u64 {
    weight(bytes + 8)
}

/// # Safety
///
/// All of the view's elements must be readable.
pub unsafe fn fingerprint(view: &View) -> Fingerprint {
    let (format, mut whole) = (Format::of(view.dtype), Fingerprint::default());
    let (mut offset, strided) = (0, !view.is_contiguous());
    let mut add = |bytes: &[u8]| {
        whole.add(&format.fingerprint(tally(bytes, format), strided), offset);
        offset += bytes.len() as u64;
    };
    // SAFETY: the caller vouches for the elements, of which each run is made.
    let run = |address: u64, bytes: u64| unsafe { std::slice::from_raw_parts(address as *const u8, bytes as usize) };
    if strided {
        let (Dim { size, stride }, mut gathered) = (view.dims[0], Vec::new());
        let (length, outer) =
            if stride == view.unit { (size * stride, &view.dims[1..]) } else { (view.unit, &view.dims[..]) };
        for_each_address(view.address, outer, &mut |address| {
            gathered.extend_from_slice(run(address, length));
            if gathered.len() >= BLOCK {
                add(&gathered);
                gathered.clear();
            }
        });
        add(&gathered);
    } else if view.bytes() > 0 {
        add(run(view.address, view.bytes()));
    }
    whole
}

fn for_each_address(address: u64, dims: &[Dim], visit: &mut impl FnMut(u64)) {
    match dims.split_last() {
        Some((outer, inner)) => {
            (0..outer.size).for_each(|at| for_each_address(address + at * outer.stride, inner, visit))
        }
        None => visit(address),
    }
}

fn tally(bytes: &[u8], format: Format) -> Tally {
    let mut tally = Tally::default();
    // By Horner's rule, from the last bytes to the first.
    for block in bytes.chunks(BLOCK).rev() {
        let (groups, rest) = block.as_chunks::<{ 8 * WORDS }>();
        if !rest.is_empty() {
            let mut padded = [0; 8 * WORDS];
            padded[..rest.len()].copy_from_slice(rest);
            tally.hash = prepend(&padded, 0);
        }
        tally.hash = groups.iter().rfold(tally.hash, |hash, group| prepend(group, hash));
        match max_key(block, format).filter(|&key| key <= format.last_finite) {
            Some(key) => tally.max_key = tally.max_key.max(key),
            None => count_each(block, format, &mut tally),
        }
    }
    Tally { hash: tally.hash % PRIME, ..tally }
}

#[inline]
fn prepend(group: &[u8; 8 * WORDS], hash: u64) -> u64 {
    let words = group.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).chain([hash]);
    let sum: u128 = words.zip(WEIGHTS).map(|(word, weight)| u128::from(word) * u128::from(weight)).sum();
    let multiple = u128::from((sum as u64).wrapping_mul(INVERSE)) * u128::from(PRIME);
    (sum >> 64) as u64 + PRIME - (multiple >> 64) as u64
}

/// In loops that the compiler turns into vector instructions. The rare formats have none.
fn max_key(block: &[u8], format: Format) -> Option<u64> {
    macro_rules! of {
        ($unsigned:ty, $signed:ty) => {{
            let lanes = block.as_chunks().0.iter().map(|&lane| <$signed>::from_le_bytes(lane));
            u64::from(match (format.is_signed, format.is_twos_complement()) {
                (true, false) => lanes.fold(0, |max, lane| (lane & <$signed>::MAX).max(max)) as $unsigned,
                (true, true) => lanes.fold(0, |max, lane| lane.unsigned_abs().max(max)),
                (false, _) => lanes.fold(0, |max, lane| (lane as $unsigned).max(max)),
            })
        }};
    }
    match format.width {
        8 if !format.has_unsigned_zero => Some(of!(u8, i8)),
        16 => Some(of!(u16, i16)),
        32 => Some(of!(u32, i32)),
        64 => Some(of!(u64, i64)),
        _ => None,
    }
}

/// For floats.
fn count_each(block: &[u8], format: Format, tally: &mut Tally) {
    let sign = format.signs() & format.lane_mask();
    for bytes in block.chunks(format.width.div_ceil(8) as usize) {
        let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        for lane in (0..8 * bytes.len()).step_by(format.width as usize).map(|shift| bits >> shift & format.lane_mask())
        {
            match lane & !sign {
                _ if format.has_unsigned_zero && lane == sign => tally.nan += 1,
                key if key <= format.last_finite => tally.max_key = tally.max_key.max(key),
                key if key != format.infinity => tally.nan += 1,
                key if key == lane => tally.pos_inf += 1,
                _ => tally.neg_inf += 1,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use commtrace_schemas::Dtype;
    use proptest::prelude::*;

    use super::*;

    fn of(bytes: &[u8], dtype: Dtype) -> Fingerprint {
        let view = View::flat(bytes.as_ptr() as u64, dtype, bytes.len() as u64 / dtype.size().unwrap()).unwrap();
        // SAFETY: the view is of the slice.
        unsafe { fingerprint(&view) }
    }

    proptest! {
        #[test]
        fn the_hash_is_the_bytes_modulo_the_prime_and_parts_add_up(
            bytes in prop::collection::vec(any::<u8>(), 0..3 * BLOCK),
            cut: prop::sample::Index,
        ) {
            let remainder = bytes.iter().rfold(0, |rest, &byte| (rest * 256 + u128::from(byte)) % u128::from(PRIME));
            let (whole, cut) = (of(&bytes, Dtype::Float8E5m2), cut.index(bytes.len() + 1));
            prop_assert_eq!(u128::from(whole.hash), remainder);
            let mut joined = of(&bytes[..cut], Dtype::Float8E5m2);
            joined.add(&of(&bytes[cut..], Dtype::Float8E5m2), cut as u64);
            prop_assert_eq!(joined, whole);
        }

        #[test]
        fn floats_are_counted_as_the_language_sees_them(values in prop::collection::vec(prop::num::f64::ANY, 0..40)) {
            let found = of(&Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes())), Dtype::Float64);
            let count = |test: fn(&f64) -> bool| values.iter().copied().filter(test).count() as u64;
            prop_assert_eq!(
                [found.nan, found.pos_inf, found.neg_inf],
                [count(|it| it.is_nan()), count(|&it| it == f64::INFINITY), count(|&it| it == f64::NEG_INFINITY)]
            );
            prop_assert_eq!(found.max_abs.0, values.iter().filter(|it| it.is_finite()).fold(0.0, |max, it| it.abs().max(max)));
        }
    }
}
