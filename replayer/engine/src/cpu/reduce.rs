//! The arithmetic of reductions. Integers wrap, and narrow floats are rounded after each step, as on a device.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use commtrace_schemas::ReduceOp;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::data::{Element, PREMUL_FACTOR, Wire};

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
        ($wide:ty, $widen:expr, $narrow:expr) => {{
            let (widen, narrow) = ($widen, $narrow);
            match op {
                ReduceOp::Product => fold(inputs, output, |a, b| narrow(widen(a) * widen(b))),
                ReduceOp::Min => fold(inputs, output, |a, b| narrow(<$wide>::min(widen(a), widen(b)))),
                ReduceOp::Max => fold(inputs, output, |a, b| narrow(<$wide>::max(widen(a), widen(b)))),
                _ => fold(inputs, output, |a, b| narrow(widen(a) + widen(b))),
            }
            match op {
                ReduceOp::Avg => map(output, |sum| narrow(widen(sum) / ranks as $wide)),
                ReduceOp::PremulSum => map(output, |sum| narrow(widen(sum) * <$wide>::from(PREMUL_FACTOR))),
                _ => {}
            }
        }};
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
        Element::F16 => floats!(f32, f16::to_f32, f16::from_f32),
        Element::Bf16 => floats!(f32, bf16::to_f32, bf16::from_f32),
        Element::F32 => floats!(f32, std::convert::identity::<f32>, std::convert::identity::<f32>),
        Element::F64 => floats!(f64, std::convert::identity::<f64>, std::convert::identity::<f64>),
    }
}

fn fold<'a, T: Pod>(mut inputs: impl Iterator<Item = &'a [u8]>, output: &mut [u8], combine: impl Fn(T, T) -> T) {
    if let Some(first) = inputs.next() {
        output.copy_from_slice(first);
    }
    for input in inputs {
        cast_slice_mut(output).iter_mut().zip(cast_slice(input)).for_each(|(sum, &value)| *sum = combine(*sum, value));
    }
}

fn map<T: Pod>(output: &mut [u8], change: impl Fn(T) -> T) {
    cast_slice_mut(output).iter_mut().for_each(|value| *value = change(*value));
}
