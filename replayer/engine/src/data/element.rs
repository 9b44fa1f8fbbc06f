//! The machine types that torch's dtypes come down to.

use commtrace_model::Transfer;
use commtrace_schemas::{Dtype, ReduceOp};

/// A trace holds no values, so it does not hold `premul_sum`'s factor either. A replay uses this one.
pub(crate) const PREMUL_FACTOR: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F8E4m3,
    F8E5m2,
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    /// `None` for a dtype that is only ever moved.
    pub fn of(dtype: Dtype) -> Option<Self> {
        Some(match dtype {
            Dtype::Int8 => Self::I8,
            Dtype::Uint8 | Dtype::Bool => Self::U8,
            Dtype::Int16 => Self::I16,
            Dtype::Uint16 => Self::U16,
            Dtype::Int32 => Self::I32,
            Dtype::Uint32 => Self::U32,
            Dtype::Int64 => Self::I64,
            Dtype::Uint64 => Self::U64,
            Dtype::Float8E4m3fn => Self::F8E4m3,
            Dtype::Float8E5m2 => Self::F8E5m2,
            Dtype::Float16 | Dtype::Complex32 => Self::F16,
            Dtype::Bfloat16 => Self::Bf16,
            Dtype::Float32 | Dtype::Complex64 => Self::F32,
            Dtype::Float64 | Dtype::Complex128 => Self::F64,
            _ => return None,
        })
    }

    pub fn size(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::F8E4m3 | Self::F8E5m2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F8E4m3 | Self::F8E5m2 | Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Every whole number up to this one is exact in the type.
    pub fn exact_up_to(self) -> u64 {
        match self {
            Self::F8E5m2 => 8,
            Self::F8E4m3 => 16,
            Self::I8 | Self::U8 => 127,
            Self::Bf16 => 256,
            _ => 2048,
        }
    }

    /// The little-endian bytes of a value that is not negative, followed by zeros. An integer type rounds it down.
    pub fn encode(self, value: f64) -> [u8; 8] {
        let bits = match self {
            Self::F8E4m3 => float8::F8E4M3::from_f64(value).to_bits().into(),
            Self::F8E5m2 => float8::F8E5M2::from_f64(value).to_bits().into(),
            Self::F16 => half::f16::from_f64(value).to_bits().into(),
            Self::Bf16 => half::bf16::from_f64(value).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            _ => value as u64,
        };
        bits.to_le_bytes()
    }
}

/// How an op's elements travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Wire {
    pub element: Element,
    /// How many of those make one of the op's elements: 2 for a complex number.
    pub factor: u64,
    pub reduction: Option<ReduceOp>,
}

impl Wire {
    pub fn of(transfer: &Transfer) -> Self {
        let element = Element::of(transfer.dtype).unwrap_or(Element::U8);
        // As in torch, a sum of booleans is "or", and their product is "and".
        let reduction = transfer.reduction.map(|reduction| match (transfer.dtype, reduction) {
            (Dtype::Bool, ReduceOp::Sum | ReduceOp::Bor) => ReduceOp::Max,
            (Dtype::Bool, ReduceOp::Product | ReduceOp::Band) => ReduceOp::Min,
            _ => reduction,
        });
        Self { element, factor: transfer.element_bytes() / element.size(), reduction }
    }
}
