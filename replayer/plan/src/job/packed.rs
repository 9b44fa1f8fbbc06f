//! Small forms of what a job has millions of.

use std::num::NonZeroU32;
use std::ops::Deref;
use std::{fmt, slice};

use crate::OpId;

/// An `Option<u64>` of ns in eight bytes, which needs no alignment.
#[derive(Clone, Copy, PartialEq)]
pub struct Time([u8; 8]);

impl Time {
    pub fn get(self) -> Option<u64> {
        Some(u64::from_ne_bytes(self.0)).filter(|&ns| ns != u64::MAX)
    }
}

impl From<Option<u64>> for Time {
    #[inline]
    fn from(ns: Option<u64>) -> Self {
        Self(ns.map_or(u64::MAX, |ns| ns.min(u64::MAX - 1)).to_ne_bytes())
    }
}

impl fmt::Debug for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// A place in one of a history's tables. An optional one is no larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Row(NonZeroU32);

impl Row {
    /// Adds a row to a table.
    pub(super) fn push<T>(table: &mut Vec<T>, row: T) -> Self {
        table.push(row);
        Self(u32::try_from(table.len()).ok().and_then(NonZeroU32::new).expect("no table has 2^32 rows"))
    }

    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// The ops of one call: a slice that is never empty.
#[derive(Clone, Debug)]
pub enum Members {
    One(OpId),
    Two([OpId; 2]),
    /// The box keeps the other two cases small.
    More(Box<Vec<OpId>>),
}

impl Members {
    pub(super) fn push(&mut self, op: OpId) {
        match self {
            Self::One(first) => *self = Self::Two([*first, op]),
            Self::Two([first, second]) => *self = Self::More(Box::new(vec![*first, *second, op])),
            Self::More(ops) => ops.push(op),
        }
    }
}

impl Deref for Members {
    type Target = [OpId];

    #[inline]
    fn deref(&self) -> &[OpId] {
        match self {
            Self::One(op) => slice::from_ref(op),
            Self::Two(ops) => ops,
            Self::More(ops) => ops,
        }
    }
}

impl<'a> IntoIterator for &'a Members {
    type Item = &'a OpId;
    type IntoIter = slice::Iter<'a, OpId>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
