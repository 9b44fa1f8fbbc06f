//! How the bits of each dtype give magnitudes.
//!
//! A *lane* is one number: an element, or half of a complex or packed one. Its *key* is its bits without the sign, or the
//! absolute value of an integer. Keys are in the order of magnitudes, and those of non-finite values come last, so one
//! integer maximum serves every dtype.

use commtrace_schemas::fingerprint::Magnitude;
use commtrace_schemas::{Dtype, Fingerprint};

#[derive(Clone, Copy)]
pub(crate) struct Format {
    /// Of a lane, in bits.
    pub width: u32,
    pub is_signed: bool,
    /// The bits of a float's fraction, and the bias of its exponent.
    float: Option<(u32, i32)>,
    pub last_finite: u64,
    /// The key of an infinity. Without one it is 0, which is never past `last_finite`.
    pub infinity: u64,
    /// Whether what would be a negative zero is its NaN.
    pub has_unsigned_zero: bool,
}

/// What a kernel finds in one tensor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub hash: u64,
    pub max_key: u64,
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
}

impl Format {
    /// An unknown dtype is read as bytes.
    pub fn of(dtype: Dtype) -> Self {
        use Dtype::*;
        let integer = |width, is_signed| Self {
            width,
            is_signed,
            float: None,
            last_finite: u64::MAX,
            infinity: 0,
            has_unsigned_zero: false,
        };
        let finite = |width, fraction, bias| Self { float: Some((fraction, bias)), ..integer(width, true) };
        let ieee = |width: u32, fraction: u32| {
            let exponents = (1u64 << (width - 1 - fraction)) - 1;
            let infinity = exponents << fraction;
            Self { last_finite: infinity - 1, infinity, ..finite(width, fraction, exponents as i32 / 2) }
        };
        match dtype {
            Float64 | Complex128 => ieee(64, 52),
            Float32 | Complex64 => ieee(32, 23),
            Float16 | Complex32 => ieee(16, 10),
            Bfloat16 => ieee(16, 7),
            Float8E5m2 => ieee(8, 2),
            Float8E4m3fn => Self { last_finite: 0x7e, ..finite(8, 3, 7) },
            Float8E4m3fnuz => Self { has_unsigned_zero: true, ..finite(8, 3, 8) },
            Float8E5m2fnuz => Self { has_unsigned_zero: true, ..finite(8, 2, 16) },
            Float8E8m0fnu => Self { is_signed: false, last_finite: 0xfe, ..finite(8, 0, 127) },
            Float4E2m1fnX2 => finite(4, 1, 1),
            Int8 | Int16 | Int32 | Int64 | Uint8 | Uint16 | Uint32 | Uint64 | Bool | Unknown => {
                integer(8 * dtype.size().unwrap_or(1) as u32, matches!(dtype, Int8 | Int16 | Int32 | Int64))
            }
        }
    }

    pub fn lane_mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    /// The sign bits of all the lanes in a word.
    pub fn signs(self) -> u64 {
        if self.is_signed { (u64::MAX / self.lane_mask()) << (self.width - 1) } else { 0 }
    }

    pub fn is_twos_complement(self) -> bool {
        self.is_signed && self.float.is_none()
    }

    pub fn fingerprint(self, Tally { hash, max_key, nan, pos_inf, neg_inf }: Tally, strided: bool) -> Fingerprint {
        let value = self.float.map_or(max_key as f64, |(bits, bias)| {
            let (exponent, fraction) =
                ((max_key >> bits) as i32, (max_key & ((1 << bits) - 1)) as f64 / (1u64 << bits) as f64);
            let is_subnormal = exponent == 0 && bits > 0;
            if is_subnormal { fraction * 2f64.powi(1 - bias) } else { (1.0 + fraction) * 2f64.powi(exponent - bias) }
        });
        Fingerprint { hash, max_abs: Magnitude(value), nan, pos_inf, neg_inf, strided }
    }
}
