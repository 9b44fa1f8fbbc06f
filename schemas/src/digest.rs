//! Digests of what ranks must agree on. A `counts` record carries them, so that a reader who starts there can tell
//! whether the ranks agreed on the ops that it does not read.
//!
//! What all ranks of an op have alike gives a hash that is equal on all. What they agree on in pairs, as the splits of an
//! all-to-all, gives a balance: each rank adds a hash of what it sends to each other one, and subtracts one of what it
//! expects from each. The balances of a group's ranks then sum to 0. Folding is linear, so those of many ops do too.

use crate::signature::traffic_kind;
use crate::{Group, GroupCounts, Op, OpKind, Rank, Signature};

/// Of one op, or of a sequence of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub hash: u32,
    pub balance: u32,
}

/// A rank's place in a group.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    position: u32,
    size: u32,
    /// As the `root` of its ops names it.
    rank: Rank,
}

impl Place {
    /// `None` if it is no member.
    pub fn of(group: &Group, rank: Rank) -> Option<Self> {
        if let Some(seat) = &group.seat {
            return (seat.rank < seat.size).then_some(Self {
                position: seat.rank,
                size: seat.size,
                rank: Rank(seat.rank),
            });
        }
        // Most groups are in order, and some are large.
        let position =
            group.ranks.binary_search(&rank).ok().or_else(|| group.ranks.iter().position(|&it| it == rank))?;
        Some(Self { position: position as u32, size: group.ranks.len() as u32, rank })
    }
}

/// Whether the ranks of an op agree on its sizes in pairs, so that its digest needs the rank's place.
#[inline]
pub fn is_pairwise(op: &Op) -> bool {
    matches!(traffic_kind(op), OpKind::AllToAll | OpKind::Gather | OpKind::Scatter)
}

impl Digest {
    /// What this rank's end of an op adds to a sequence. `None` if that needs a place, and there is none.
    #[inline]
    pub fn of(op: &Op, place: impl FnOnce() -> Option<Place>) -> Option<Self> {
        let balance = if is_pairwise(op) { balance(op, place()?) } else { 0 };
        Some(Self { hash: hash(op), balance })
    }

    /// That of the counted collectives. Format 1 has no balance, and a hash that covers less, so it vouches for nothing.
    pub fn of_counts(counts: &GroupCounts) -> Option<Self> {
        counts.balance.map(|balance| Self { hash: counts.digest, balance })
    }

    /// The digest of a sequence, from that of all but its last op. An empty one has the default.
    #[inline]
    pub fn then(self, op: Self) -> Self {
        self.then_many(op, 1)
    }

    /// The same for the digest of `count` more ops.
    #[inline]
    pub fn then_many(self, ops: Self, count: u64) -> Self {
        // The powers of an odd number repeat after 2³⁰.
        let factor = 0x0100_0193u32.wrapping_pow(count as u32);
        let fold = |before: u32, last: u32| before.wrapping_mul(factor).wrapping_add(last);
        Self { hash: fold(self.hash, ops.hash), balance: fold(self.balance, ops.balance) }
    }
}

#[inline]
fn mix(value: u64) -> u64 {
    (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline]
fn high(value: u64) -> u32 {
    (mix(value) >> 32) as u32
}

/// What is the same on all ranks that agree on the op.
#[inline]
pub fn hash(op: &Op) -> u32 {
    let Signature { kind, name, dtype, root, total, share, reduction } = Signature::of(op);
    let (dtype, reduction) = (dtype.unwrap_or_default() as u64, reduction.unwrap_or_default() as u64);
    let words = kind as u64 | dtype << 8 | reduction << 16 | u64::from(root.unwrap_or_default().0) << 32;
    let shares = match kind {
        OpKind::AllGather => shares(share, &op.out_splits),
        OpKind::ReduceScatter => shares(share, &op.in_splits),
        _ => 0,
    };
    high(mix(words).wrapping_add(total.unwrap_or(0)).wrapping_add(mix(shares ^ u64::from(name.unwrap_or(0)) << 32)))
}

/// Every rank of an all-gather or a reduce-scatter knows all shares.
#[inline]
fn shares(even: Option<u64>, splits: &[u64]) -> u64 {
    even.unwrap_or_else(|| splits.iter().fold(0, |hash, &split| mix(hash).wrapping_add(split)))
}

/// The two ends of a transfer, which weigh positions differently so that an exchange of counts between them shows.
#[derive(Clone, Copy)]
enum End {
    From = 1,
    To = 2,
}

impl End {
    /// The sum of the weights of the first positions. Each weight is odd, so that no product loses bits.
    #[inline]
    fn weights_before(self, position: u32) -> u32 {
        let hash = |position: u32| high(mix(u64::from(position) | (self as u64) << 32));
        hash(position).wrapping_sub(hash(0)).wrapping_mul(2).wrapping_add(position)
    }

    #[inline]
    fn weight(self, position: u32) -> u32 {
        self.weights_before(position.wrapping_add(1)).wrapping_sub(self.weights_before(position))
    }

    /// The hashes of a buffer's parts, each times the weight of its position. Without splits, each part has `even`.
    fn weigh(self, splits: &[u64], even: u64, size: u32) -> u32 {
        if splits.is_empty() {
            return self.weights_before(size).wrapping_mul(high(even));
        }
        let mut before = 0;
        let terms = (1..).zip(splits).map(|(next, &split)| {
            let through = self.weights_before(next);
            through.wrapping_sub(std::mem::replace(&mut before, through)).wrapping_mul(high(split))
        });
        terms.fold(0, u32::wrapping_add)
    }
}

#[inline(never)]
fn balance(op: &Op, Place { position, size, rank }: Place) -> u32 {
    let even = |count: u64| count / u64::from(size);
    // The root is in the hash, so only the other end needs a weight.
    let with_root = |own: u64, whole: Option<u64>, splits| {
        let is_root = op.root.map_or(position == 0, |root| root == rank);
        let expected = if is_root { End::From.weigh(splits, whole.map_or(own, even), size) } else { 0 };
        End::From.weight(position).wrapping_mul(high(own)).wrapping_sub(expected)
    };
    match (traffic_kind(op), op.in_count, op.out_count) {
        (OpKind::AllToAll, Some(input), Some(output)) => {
            let sent = End::From.weight(position).wrapping_mul(End::To.weigh(&op.in_splits, even(input), size));
            sent.wrapping_sub(End::To.weight(position).wrapping_mul(End::From.weigh(
                &op.out_splits,
                even(output),
                size,
            )))
        }
        (OpKind::Gather, Some(own), whole) => with_root(own, whole, &op.out_splits),
        (OpKind::Scatter, whole, Some(own)) => with_root(own, whole, &op.in_splits),
        // What a source does not give differs from nothing.
        _ => 0,
    }
}
