//! What the ranks of an op must agree on.

use crate::{Dtype, Op, OpKind, Rank, ReduceOp};

/// The first way in which ranks disagree on an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Difference {
    Kind,
    Dtype,
    Size,
    Root,
    ReduceOp,
}

/// What is the same on all ranks of an op. A field is `None` where its kind has none, or its source does not give it.
///
/// The splits of an all-to-all are agreed on in pairs, and are not here. [`crate::digest`] covers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    /// `Send` for a receive too. For a custom op, the kind that it is like, if any.
    pub kind: OpKind,
    /// A hash of its name if it is a custom op, and else 0.
    pub name: Option<u32>,
    pub dtype: Option<Dtype>,
    pub root: Option<Rank>,
    /// The count of the whole buffer.
    pub total: Option<u64>,
    /// The count of each rank's part, where the kind has parts and they are equal. Of a gather or a scatter only the root
    /// knows whether they are meant to be.
    pub share: Option<u64>,
    pub reduction: Option<ReduceOp>,
}

/// An op's kind, or the one that a custom op is like.
#[inline]
pub(crate) fn traffic_kind(op: &Op) -> OpKind {
    op.like.filter(|&like| op.kind == OpKind::Custom && like != OpKind::Unknown).unwrap_or(op.kind)
}

impl Signature {
    /// It is the same for a custom op whose `kind` has been replaced with its `like`.
    #[inline]
    pub fn of(op: &Op) -> Self {
        use OpKind::*;
        let (kind, input, output) = (traffic_kind(op), op.in_count, op.out_count);
        let if_even = |own: Option<u64>, splits: &[u64]| own.filter(|&own| splits.iter().all(|&split| split == own));
        let (total, share) = match kind {
            AllReduce | Broadcast | Reduce | Send | Recv => (input.max(output), None),
            AllGather => (output, if_even(input, &op.out_splits)),
            ReduceScatter => (input, if_even(output, &op.in_splits)),
            Gather => (None, input),
            Scatter => (None, output),
            AllToAll | Barrier | Custom | Unknown => (None, None),
        };
        // The two ends of a message may well have different names.
        let is_named = (op.kind == Custom || op.like == Some(kind)) && !kind.is_p2p();
        let name = || crc32fast::hash(op.name.as_deref().unwrap_or(Custom.name()).as_bytes());
        let reduction = kind.reduces().then(|| op.reduce_op.unwrap_or(ReduceOp::Sum));
        Self {
            kind: if kind == Recv { Send } else { kind },
            name: (kind != Unknown).then(|| if is_named { name() } else { 0 }),
            dtype: Some(op.dtype).filter(|&dtype| dtype != Dtype::Unknown && !matches!(kind, Barrier | Custom)),
            root: op.root.filter(|_| kind.has_root()),
            total,
            share,
            reduction: reduction.filter(|&reduction| reduction != ReduceOp::Unknown),
        }
    }

    /// The first way in which two are known to differ. What a source does not give differs from nothing.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
            a.zip(b).is_some_and(|(a, b)| a != b)
        }
        let kind = |it: &Self| Some(it.kind).filter(|kind| !matches!(kind, OpKind::Unknown | OpKind::Custom));
        let tests = [
            (Difference::Kind, differ(kind(self), kind(other)) || differ(self.name, other.name)),
            (Difference::Dtype, differ(self.dtype, other.dtype)),
            (Difference::Root, differ(self.root, other.root)),
            (Difference::Size, differ(self.total, other.total) || differ(self.share, other.share)),
            (Difference::ReduceOp, differ(self.reduction, other.reduction)),
        ];
        tests.into_iter().find_map(|(difference, found)| found.then_some(difference))
    }
}
