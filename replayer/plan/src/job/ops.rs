//! A rank's ops. A job repeats a few ops many times, so all that repeats is stored once.

use std::hash::{Hash, Hasher};

use commtrace_schemas::{Op, Rank};
use rustc_hash::{FxHashMap, FxHasher};

use super::custom;
use crate::OpId;

/// An op's *form* is its record with 0 for its key's `seq` and for its addresses. That of a custom op has the kind
/// that it is like.
#[derive(Clone, Debug, Default)]
pub struct Ops {
    forms: Vec<Op>,
    /// The latest form with each hash. A collision only stores a form twice.
    by_hash: FxHashMap<u64, u32>,
    instances: Vec<Instance>,
}

#[derive(Clone, Copy, Debug)]
struct Instance {
    form: u32,
    seq: u64,
    in_addr: u64,
    out_addr: u64,
}

impl Ops {
    pub fn len(&self) -> usize {
        self.instances.len()
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = OpId> + use<> {
        (0..self.len()).map(OpId::new)
    }

    /// Each op's form, in order.
    pub fn forms(&self) -> impl Iterator<Item = &Op> {
        self.ids().map(|id| self.form(id))
    }

    /// Each form once, also those that an op had before it was amended.
    pub fn distinct(&self) -> &[Op] {
        &self.forms
    }

    /// The addresses of an op's input and output.
    #[inline]
    pub fn addresses(&self, id: OpId) -> (Option<u64>, Option<u64>) {
        let (form, instance) = (self.form(id), self.instances[id.index()]);
        (form.in_addr.map(|_| instance.in_addr), form.out_addr.map(|_| instance.out_addr))
    }

    /// A number that only ops of one form share. Those of one rank count up from 0.
    #[inline]
    pub(crate) fn form_number(&self, id: OpId) -> usize {
        self.instances[id.index()].form as usize
    }

    #[inline]
    pub(super) fn form(&self, id: OpId) -> &Op {
        &self.forms[self.form_number(id)]
    }

    pub(super) fn record(&self, id: OpId) -> Op {
        let mut op = self.form(id).clone();
        (op.key.seq, (op.in_addr, op.out_addr)) = (self.instances[id.index()].seq, self.addresses(id));
        op.kind = custom::recorded_kind(&op);
        op
    }

    /// It takes what it needs out of `op`.
    pub(super) fn push(&mut self, op: &mut Op) -> OpId {
        let take = |address: &mut Option<u64>| address.as_mut().map_or(0, std::mem::take);
        let (seq, in_addr, out_addr) = (std::mem::take(&mut op.key.seq), take(&mut op.in_addr), take(&mut op.out_addr));
        custom::take_likeness(op);
        let form = self.intern(op);
        self.instances.push(Instance { form, seq, in_addr, out_addr });
        OpId::new(self.len() - 1)
    }

    pub(super) fn set_peer(&mut self, id: OpId, peer: Option<Rank>) {
        self.amend(id, |op| op.peer = peer);
    }

    /// Changes one op's form, and no other op's.
    pub(super) fn amend(&mut self, id: OpId, change: impl FnOnce(&mut Op)) {
        let mut form = self.form(id).clone();
        change(&mut form);
        self.instances[id.index()].form = self.intern(&mut form);
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.instances.truncate(len);
    }

    /// Frees what only adding ops needs.
    pub(super) fn shrink(&mut self) {
        self.by_hash = FxHashMap::default();
        self.forms.shrink_to_fit();
        self.instances.shrink_to_fit();
    }

    #[inline]
    fn intern(&mut self, op: &mut Op) -> u32 {
        let mut hasher = FxHasher::default();
        (op.key.pg_id, op.kind, op.in_count, op.out_count, op.stack, op.graph).hash(&mut hasher);
        (op.peer.or(op.root), op.tag, op.member, op.stream, op.thread, op.dtype, op.reduce_op, op.is_async)
            .hash(&mut hasher);
        op.name.iter().for_each(|name| name.hash(&mut hasher));
        op.in_splits.iter().chain(&op.out_splits).for_each(|&share| hasher.write_u64(share));
        let next = self.forms.len() as u32;
        let form = self.by_hash.entry(hasher.finish()).or_insert(next);
        if !self.forms.get(*form as usize).is_some_and(|known| same(known, op)) {
            *form = next;
            self.forms.push(std::mem::take(op));
        }
        *form
    }
}

/// As `==`, which compares splits with `memcmp`. That takes some processors 150 ns on two empty vectors.
fn same(a: &Op, b: &Op) -> bool {
    macro_rules! all_equal {
        ($($field:ident)*) => {{
            let Op { $($field,)* in_splits, out_splits } = a;
            $(*$field == b.$field &&)* in_splits.iter().eq(&b.in_splits) && out_splits.iter().eq(&b.out_splits)
        }};
    }
    all_equal!(key kind dtype in_count out_count is_async stack in_addr in_place stream thread out_addr reduce_op peer
        member root tag graph same_call scattered name like)
}
