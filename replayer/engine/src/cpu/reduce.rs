//! The arithmetic of reductions. Integers wrap, and narrow floats are rounded after each step, as on a device.

use std::convert::identity;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use commtrace_schemas::ReduceOp;
use float8::{F8E4M3, F8E5M2};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::data::{Element, PREMUL_FACTOR, Wire};

/// float16 is converted this many elements at a time, for which processors have instructions.
const F16_RUN: usize = 256;

/// Reduces `inputs`, each as long as `output`, into it.
pub(super) fn reduce<'a>(wire: Wire, inputs: impl ExactSizeIterator<Item = &'a [u8]>, output: &mut [u8]) {
    let (op, ranks) = (wire.reduction.unwrap_or(ReduceOp::Sum), inputs.len());
    macro_rules! integers {
        ($type:ty) => {{
            match op {
                ReduceOp::Product => fold(inputs, output, <$type>::wrapping_mul),
                ReduceOp::Min => fold(inputs, output, <$type>::min),
                ReduceOp::Max => fold(inputs, output, <$type>::max),
                ReduceOp::Band => fold(inputs, output, |a: $type, b| a & b),
                ReduceOp::Bor => fold(inputs, output, |a: $type, b| a | b),
                ReduceOp::Bxor => fold(inputs, output, |a: $type, b| a ^ b),
                _ => fold(inputs, output, <$type>::wrapping_add),
            }
            match op {
                ReduceOp::Avg => map(output, |sum: $type| (i128::from(sum) / ranks as i128) as $type),
                ReduceOp::PremulSum => map(output, |sum: $type| sum.wrapping_mul(PREMUL_FACTOR as $type)),
                _ => {}
            }
        }};
    }
    macro_rules! floats {
        ($wide:ty, $fold:ident, $map:ident, $widen:expr, $narrow:expr) => {{
            let (widen, narrow) = ($widen, $narrow);
            match op {
                ReduceOp::Product => $fold(inputs, output, |a, b| narrow(widen(a) * widen(b))),
                ReduceOp::Min => $fold(inputs, output, |a, b| narrow(<$wide>::min(widen(a), widen(b)))),
                ReduceOp::Max => $fold(inputs, output, |a, b| narrow(<$wide>::max(widen(a), widen(b)))),
                _ => $fold(inputs, output, |a, b| narrow(widen(a) + widen(b))),
            }
            match op {
                ReduceOp::Avg => $map(output, |sum| narrow(widen(sum) / ranks as $wide)),
                ReduceOp::PremulSum => $map(output, |sum| narrow(widen(sum) * <$wide>::from(PREMUL_FACTOR))),
                _ => {}
            }
        }};
        ($wide:ty, $widen:expr, $narrow:expr) => {
            floats!($wide, fold, map, $widen, $narrow)
        };
    }
    match wire.element {
        Element::I8 => integers!(i8),
        Element::U8 => integers!(u8),
        Element::I16 => integers!(i16),
        Element::U16 => integers!(u16),
        Element::I32 => integers!(i32),
        Element::U32 => integers!(u32),
        Element::I64 => integers!(i64),
        Element::U64 => integers!(u64),
        Element::F8E4m3 => floats!(f32, |bits| F8E4M3::from_bits(bits).to_f32(), |x| F8E4M3::from_f32(x).to_bits()),
        Element::F8E5m2 => floats!(f32, |bits| F8E5M2::from_bits(bits).to_f32(), |x| F8E5M2::from_f32(x).to_bits()),
        Element::F16 => floats!(f32, fold_f16, map_f16, identity::<f32>, identity::<f32>),
        Element::Bf16 => floats!(f32, widen_bf16, narrow_bf16),
        Element::F32 => floats!(f32, identity::<f32>, identity::<f32>),
        Element::F64 => floats!(f64, identity::<f64>, identity::<f64>),
    }
}

fn fold<'a, T: Pod>(mut inputs: impl Iterator<Item = &'a [u8]>, output: &mut [u8], combine: impl Fn(T, T) -> T) {
    let Some(first) = inputs.next() else { return };
    let Some(second) = inputs.next() else { return output.copy_from_slice(first) };
    let sums: &mut [T] = cast_slice_mut(output);
    vectorized(|| {
        let pairs = cast_slice(first).iter().zip(cast_slice(second));
        sums.iter_mut().zip(pairs).for_each(|(sum, (&a, &b))| *sum = combine(a, b));
    });
    for input in inputs {
        vectorized(|| sums.iter_mut().zip(cast_slice(input)).for_each(|(sum, &value)| *sum = combine(*sum, value)));
    }
}

fn map<T: Pod>(output: &mut [u8], change: impl Fn(T) -> T) {
    vectorized(|| cast_slice_mut(output).iter_mut().for_each(|value| *value = change(*value)));
}

fn fold_f16<'a>(mut inputs: impl Iterator<Item = &'a [u8]>, output: &mut [u8], combine: impl Fn(f32, f32) -> f32) {
    if let Some(first) = inputs.next() {
        output.copy_from_slice(first);
    }
    let mut values = [0.0; F16_RUN];
    for input in inputs {
        let mut runs = cast_slice::<_, f16>(input).chunks(F16_RUN);
        widened(output, |sums| {
            runs.next().unwrap_or_default().convert_to_f32_slice(&mut values[..sums.len()]);
            sums.iter_mut().zip(&values).for_each(|(sum, &value)| *sum = combine(*sum, value));
        });
    }
}

fn map_f16(output: &mut [u8], change: impl Fn(f32) -> f32) {
    widened(output, |values| values.iter_mut().for_each(|value| *value = change(*value)));
}

/// Lets `change` work on each run of float16s as float32s.
fn widened(output: &mut [u8], mut change: impl FnMut(&mut [f32])) {
    let mut wide = [0.0; F16_RUN];
    for run in cast_slice_mut::<_, f16>(output).chunks_mut(F16_RUN) {
        let wide = &mut wide[..run.len()];
        run.convert_to_f32_slice(wide);
        change(wide);
        run.convert_from_f32_slice(wide);
    }
}

// Unlike `half`'s, these two do not branch on NaN, so that a loop over them is vectorized.

fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// To the nearest, and a tie to the even one. Arithmetic on bfloat16s makes no NaN that this would round away.
fn narrow_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

/// Runs a loop with the processor's wide registers, if it has them.
fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(work) };
    }
    work();
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn bfloat16_is_rounded_as_by_the_library() {
        for (a, b) in (0..=u16::MAX).flat_map(|a| [0x3f80, 0x3b81, 0xc2f7, 0x7f7f, 0xffc1].map(|b| (a, b))) {
            let sum = widen_bf16(a) + widen_bf16(b);
            let (ours, theirs) = (bf16::from_bits(narrow_bf16(sum)), bf16::from_f32(sum));
            assert!(ours == theirs || (ours.is_nan() && theirs.is_nan()), "{a:#x} + {b:#x}");
        }
    }
}
