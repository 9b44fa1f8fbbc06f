//! The arithmetic of a [`Fingerprint`].
//!
//! Its hash is a buffer's bytes, read as one number, modulo a prime. So any one flipped bit changes it, as does a swap
//! of two unequal elements of up to 32 bits. And the hash of buffers laid end to end follows from theirs: threads can
//! share the work, and what an all-gather must give is known from its inputs.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::Fingerprint;

/// `(PRIME - 1) / 2` is prime too, so no two places in a buffer have the same weight. With 60 bits, sixteen products
/// with a word fit in 128.
pub const PRIME: u64 = 0x09e3_779b_97f4_c807;

pub const fn multiply(a: u64, b: u64) -> u64 {
    (a as u128 * b as u128 % PRIME as u128) as u64
}

/// What a hash is multiplied by when so many bytes come before its buffer.
pub const fn weight(bytes: u64) -> u64 {
    let (mut result, mut square, mut left) = (1, 256, bytes);
    while left > 0 {
        if left & 1 == 1 {
            result = multiply(result, square);
        }
        (square, left) = (multiply(square, square), left >> 1);
    }
    result
}

/// A number that is finite and not negative.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(transparent)]
pub struct Magnitude(pub f64);

impl PartialEq for Magnitude {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Magnitude {}

impl Hash for Magnitude {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl Fingerprint {
    /// Takes in a part of the buffer, which begins so many bytes into it.
    pub fn add(&mut self, part: &Self, offset: u64) {
        self.hash = (self.hash % PRIME + multiply(part.hash, weight(offset))) % PRIME;
        self.max_abs.0 = self.max_abs.0.max(part.max_abs.0);
        self.nan = self.nan.saturating_add(part.nan);
        self.pos_inf = self.pos_inf.saturating_add(part.pos_inf);
        self.neg_inf = self.neg_inf.saturating_add(part.neg_inf);
        self.strided |= part.strided;
    }

    /// How many infinities it has, of either sign.
    pub fn infinite(&self) -> u64 {
        self.pos_inf.saturating_add(self.neg_inf)
    }

    pub fn is_finite(&self) -> bool {
        self.nan | self.pos_inf | self.neg_inf == 0
    }
}
