//! The ranks of a group. Each of a large job's files lists the whole world, which must not be held as many times.

use std::sync::Arc;

use commtrace_schemas::MAX_RANKS;
use rustc_hash::FxHashSet;

/// Never empty. Equal lists are always held in the same way.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Members {
    Spaced { first: u32, stride: u32, size: u32 },
    Listed(Arc<[u32]>),
}

/// The number, if a group or a world can have that many ranks.
pub fn size(number: impl TryInto<u32>) -> Option<u32> {
    number.try_into().ok().filter(|size| (1..=MAX_RANKS).contains(size))
}

impl Members {
    pub fn all(size: u32) -> Self {
        Self::Spaced { first: 0, stride: 1, size }
    }

    pub fn spaced(first: u32, stride: u32, size: u32) -> Option<Self> {
        let stride = if size == 1 { 1 } else { stride };
        let last = size.checked_sub(1)?.checked_mul(stride)?.checked_add(first)?;
        (stride > 0 && last < MAX_RANKS).then_some(Self::Spaced { first, stride, size })
    }

    pub fn of(ranks: &[u32]) -> Option<Self> {
        let stride = ranks.get(1).map_or(1, |second| second.saturating_sub(ranks[0]));
        if ranks.windows(2).all(|pair| pair[0] < pair[1] && pair[1] - pair[0] == stride) {
            return Self::spaced(*ranks.first()?, stride, size(ranks.len())?);
        }
        let mut seen = FxHashSet::default();
        ranks.iter().all(|&rank| rank < MAX_RANKS && seen.insert(rank)).then(|| Self::Listed(ranks.into()))
    }

    /// From `[0, 4]`. A list that torch has shortened with `...` gives none.
    pub fn parse(text: &str) -> Option<Self> {
        Self::of(&serde_json::from_str::<Vec<u32>>(text).ok()?)
    }

    pub fn size(&self) -> u32 {
        match self {
            Self::Spaced { size, .. } => *size,
            Self::Listed(ranks) => ranks.len() as u32,
        }
    }

    pub fn get(&self, position: u32) -> Option<u32> {
        match self {
            Self::Spaced { first, stride, size } => (position < *size).then(|| first + position * stride),
            Self::Listed(ranks) => ranks.get(position as usize).copied(),
        }
    }

    pub fn position(&self, rank: u32) -> Option<u32> {
        match self {
            Self::Spaced { first, stride, .. } => {
                Some(rank.checked_sub(*first)? / stride).filter(|&at| self.get(at) == Some(rank))
            }
            Self::Listed(ranks) => ranks.iter().position(|&member| member == rank).map(|at| at as u32),
        }
    }

    pub fn has(&self, rank: u32) -> bool {
        self.position(rank).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.size()).filter_map(|position| self.get(position))
    }

    /// The size of the smallest world that has them.
    pub fn reach(&self) -> u32 {
        match self {
            Self::Spaced { first, stride, size } => first + (size - 1) * stride + 1,
            Self::Listed(ranks) => ranks.iter().max().map_or(0, |last| last + 1),
        }
    }
}
