//! Digests of what ranks must agree on. A `counts` record carries them, so that a reader who starts there can tell
//! whether the ranks agreed on the ops that it does not read.

use crate::{Op, OpKind};

/// What each end of an op contributes to a digest. It is the same on all ranks that agree on the op.
#[inline]
pub fn shape(op: &Op) -> u32 {
    use OpKind::*;
    let (input, output) = (op.in_count.unwrap_or(0), op.out_count.unwrap_or(0));
    let size = match op.kind {
        AllReduce | Broadcast | Reduce | Send | Recv => input.max(output),
        ReduceScatter => input,
        AllGather => output,
        // Only the root knows whether the shares are meant to differ.
        Gather | Scatter => 0,
        AllToAll | Barrier | Custom | Unknown => 0,
    };
    let kind = if op.kind == Recv { Send } else { op.kind };
    let dtype = if matches!(kind, Barrier | Custom) { 0 } else { op.dtype as u64 };
    let reduction = op.reduction().map_or(0, |reduction| reduction as u64);
    let root = op.root.filter(|_| kind.has_root()).map_or(0, |root| u64::from(root.0));
    let words = kind as u64 | dtype << 8 | reduction << 16 | root << 32;
    let mix = |value: u64| (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(words).wrapping_add(size)) >> 32) as u32
}

/// The digest of a sequence, from that of all but its last op. An empty one has 0.
#[inline]
pub fn fold(digest: u32, shape: u32) -> u32 {
    digest.wrapping_mul(0x0100_0193).wrapping_add(shape)
}
