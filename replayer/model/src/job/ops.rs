//! A rank's distinct ops, each with 0 for its key's `seq` and without its addresses.
//!
//! A custom op has the kind that it is like. Splits are packed, since they may change with every op.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use commtrace_schemas::Op;
use rustc_hash::FxHasher;

use super::Table;
use crate::OpId;

#[derive(Clone, Debug, Default)]
pub struct Ops(pub(super) Vec<StoredOp>);

#[derive(Clone, Debug)]
pub(super) struct StoredOp {
    /// Ranks share equal ones. With `sizes` it has neither splits nor counts.
    pub shape: Arc<Op>,
    pub sizes: Option<Arc<Sizes>>,
    /// What its record says, if other ranks' records have added to that.
    pub recorded: Option<Arc<StoredOp>>,
}

/// Those of an op that has splits.
#[derive(Debug)]
pub(super) struct Sizes {
    pub in_count: Option<u64>,
    pub out_count: Option<u64>,
    pub in_len: usize,
    pub out_len: usize,
    pub splits: Table<1>,
}

impl Ops {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = OpId> + use<> {
        (0..self.len()).map(OpId::new)
    }

    /// An op. One that has splits is unpacked for the purpose.
    #[inline]
    pub fn get(&self, id: OpId) -> Cow<'_, Op> {
        self.0[id.index()].unpack()
    }

    /// The same without what was worked out from other ranks.
    pub fn recorded(&self, id: OpId) -> Cow<'_, Op> {
        let op = &self.0[id.index()];
        op.recorded.as_deref().unwrap_or(op).unpack()
    }

    pub(super) fn is_amended(&self, id: OpId) -> bool {
        self.0[id.index()].recorded.is_some()
    }

    /// An op, for all but its counts and splits.
    #[inline]
    pub fn shape(&self, id: OpId) -> &Op {
        &self.0[id.index()].shape
    }

    pub fn shapes(&self) -> impl Iterator<Item = &Op> {
        self.0.iter().map(|op| &*op.shape)
    }

    pub fn has_splits(&self, id: OpId) -> bool {
        self.0[id.index()].sizes.is_some()
    }

    /// The elements of an op's input that go to one member, if its splits say so.
    pub fn in_split(&self, id: OpId, position: usize) -> Option<u64> {
        self.0[id.index()].sizes.as_ref().filter(|sizes| position < sizes.in_len)?.splits.get(position, 0)
    }

    /// The elements in an op's input and in its output.
    #[inline]
    pub fn counts(&self, id: OpId) -> [Option<u64>; 2] {
        let StoredOp { shape, sizes, .. } = &self.0[id.index()];
        sizes.as_ref().map_or([shape.in_count, shape.out_count], |sizes| [sizes.in_count, sizes.out_count])
    }

    /// The same in bytes, with 0 for what is not known.
    #[inline]
    pub fn bytes(&self, id: OpId) -> [u64; 2] {
        let element = self.shape(id).dtype.size().unwrap_or(0);
        self.counts(id).map(|count| count.unwrap_or(0).saturating_mul(element))
    }

    /// The larger of those, which is an op's size to nccl-tests.
    #[inline]
    pub fn size(&self, id: OpId) -> u64 {
        let [input, output] = self.bytes(id);
        input.max(output)
    }

    /// All of an op that bears on how it meets others and when it can run, but its sizes.
    pub(super) fn outline(&self, id: OpId) -> impl Hash {
        let op = self.shape(id);
        (op.key, op.kind, op.like, &op.name, op.is_async, op.stack, op.peer, op.root, op.tag, op.member, op.same_call)
    }

    /// Changes every op, both as it is and as it was recorded.
    pub fn change_all(&mut self, change: impl Fn(&mut Op)) {
        for op in &mut self.0 {
            let recorded = op.recorded.as_ref().map(|recorded| recorded.changed(&change).into());
            *op = StoredOp { recorded, ..op.changed(&change) };
        }
    }

    /// As [`Self::amend`], with what follows from other ranks.
    pub(super) fn infer(&mut self, id: OpId, change: impl FnOnce(&mut Op)) {
        let op = &mut self.0[id.index()];
        op.recorded = op.recorded.take().or_else(|| Some(op.clone().into()));
        self.amend(id, change);
    }

    /// Changes an op for all the calls that issue it. One that [`is_incomplete`] has a single call, or is in a graph.
    pub(super) fn amend(&mut self, id: OpId, change: impl FnOnce(&mut Op)) {
        self.0[id.index()] = self.0[id.index()].changed(change);
    }
}

impl StoredOp {
    fn changed(&self, change: impl FnOnce(&mut Op)) -> Self {
        let mut op = self.unpack().into_owned();
        change(&mut op);
        let (in_splits, out_splits) = (std::mem::take(&mut op.in_splits), std::mem::take(&mut op.out_splits));
        let sizes = (in_splits.len() + out_splits.len() > 0).then(|| {
            let (in_count, out_count, in_len, out_len) =
                (op.in_count.take(), op.out_count.take(), in_splits.len(), out_splits.len());
            let splits = Table::of_numbers(&[in_splits, out_splits].concat());
            Arc::new(Sizes { in_count, out_count, in_len, out_len, splits })
        });
        Self { shape: Arc::new(op), sizes, recorded: self.recorded.clone() }
    }

    #[inline]
    fn unpack(&self) -> Cow<'_, Op> {
        let Self { shape, sizes, .. } = self;
        let Some(Sizes { in_count, out_count, in_len, out_len, splits }) = sizes.as_deref() else {
            return Cow::Borrowed(shape);
        };

        let (in_splits, out_splits) = (splits.numbers(0..*in_len, 0), splits.numbers(*in_len..in_len + out_len, 0));
        Cow::Owned(Op { in_count: *in_count, out_count: *out_count, in_splits, out_splits, ..Op::clone(shape) })
    }
}

/// Whether other ranks' records have to supply its peer, or what it receives.
pub(super) fn is_incomplete(op: &Op) -> bool {
    (op.kind.is_p2p() && op.peer.is_none()) || super::custom::lacks_receipts(op)
}

/// A hash of the fields in which a job's ops often differ.
#[inline]
pub(super) fn hash(op: &Op) -> u64 {
    let mut hasher = FxHasher::default();
    (op.key.pg_id, op.kind, op.in_count, op.out_count, op.stack, op.graph, op.in_place).hash(&mut hasher);
    (op.peer, op.root, op.tag, op.member, op.stream, op.thread, op.dtype, op.reduce_op, op.is_async).hash(&mut hasher);
    op.name.iter().for_each(|name| name.hash(&mut hasher));
    op.dims.iter().for_each(|dim| dim.hash(&mut hasher));
    hasher.finish()
}

/// `==` for ops without splits. That compares empty vectors with `memcmp`, which takes some processors 150 ns.
pub(super) fn same(a: &Op, b: &Op) -> bool {
    macro_rules! all_equal {
        ($($field:ident)*) => {{
            let Op { $($field,)* dims, in_splits: _, out_splits: _ } = a;
            $(*$field == b.$field)&&* && dims.iter().eq(&b.dims)
        }};
    }
    all_equal!(key kind dtype in_count out_count is_async stack in_addr in_place stream thread out_addr reduce_op peer
        member root tag graph same_call scattered name like)
}
