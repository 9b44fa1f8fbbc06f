//! Interns one rank's ops and templates.

use std::hash::BuildHasher;
use std::sync::Arc;

use commtrace_schemas::{Op, OpKey, StackId, ThreadId};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::job::ops::{self, Sizes, StoredOp};
use crate::job::template::Template;
use crate::job::{Shared, custom};
use crate::{Action, LaneId, OpId, Ops, Table};

#[derive(Default)]
pub(super) struct OpTable {
    pub ops: Ops,
    /// The latest op with each hash. A collision only stores an op twice.
    by_hash: FxHashMap<u64, OpId>,
}

impl OpTable {
    /// The shape of a record that `rows::split` has made a template.
    pub fn shape(shared: &Shared, op: &Op) -> Arc<Op> {
        let is_plain = op.like.is_none() && op.in_splits.is_empty() && op.out_splits.is_empty();
        if is_plain {
            return shared.op(ops::hash(op), op);
        }
        let has_splits = !(op.in_splits.is_empty() && op.out_splits.is_empty());
        let [in_count, out_count] = [op.in_count, op.out_count].map(|count| count.filter(|_| !has_splits));
        let (in_splits, out_splits, name) = (Vec::new(), Vec::new(), op.name.clone());
        let mut op = Op {
            key: OpKey { seq: 0, ..op.key },
            in_count,
            out_count,
            in_splits,
            out_splits,
            name,
            dims: op.dims.clone(),
            ..*op
        };
        custom::take_likeness(&mut op);
        shared.op(ops::hash(&op), &op)
    }

    /// Gives an op an id that no other has.
    pub fn push(&mut self, op: StoredOp) -> OpId {
        self.ops.0.push(op);
        OpId::new(self.ops.len() - 1)
    }

    /// `shape` comes from the job's pool, so its address stands for it.
    pub fn intern(&mut self, shape: Arc<Op>) -> OpId {
        let hash = Arc::as_ptr(&shape) as u64;
        match self
            .by_hash
            .get(&hash)
            .filter(|id| !self.ops.has_splits(**id) && Arc::ptr_eq(&self.ops.0[id.index()].shape, &shape))
        {
            Some(&id) => id,
            None => self.add(hash, StoredOp { shape, sizes: None, recorded: None }),
        }
    }

    pub fn intern_with_splits(
        &mut self,
        shape: &Arc<Op>,
        counts: [Option<u64>; 2],
        in_len: usize,
        splits: &[u64],
    ) -> OpId {
        let hash = FxBuildHasher.hash_one((Arc::as_ptr(shape), counts, splits));
        let is_same = |known: &StoredOp| {
            Arc::ptr_eq(&known.shape, shape)
                && known.sizes.as_ref().is_some_and(|sizes| {
                    ([sizes.in_count, sizes.out_count], sizes.in_len, sizes.in_len + sizes.out_len)
                        == (counts, in_len, splits.len())
                        && sizes.splits.numbers(0..splits.len(), 0) == splits
                })
        };
        if let Some(&id) = self.by_hash.get(&hash).filter(|id| is_same(&self.ops.0[id.index()])) {
            return id;
        }
        let ([in_count, out_count], out_len) = (counts, splits.len() - in_len);
        let sizes = Sizes { in_count, out_count, in_len, out_len, splits: Table::of_numbers(splits) };
        self.add(hash, StoredOp { shape: Arc::clone(shape), sizes: Some(sizes.into()), recorded: None })
    }

    fn add(&mut self, hash: u64, op: StoredOp) -> OpId {
        let id = self.push(op);
        self.by_hash.insert(hash, id);
        id
    }
}

#[derive(Default)]
pub(super) struct Templates {
    all: IndexSet<Template, FxBuildHasher>,
    /// For each, the variant of it that was last asked for.
    latest: Vec<(LaneId, u32, u32)>,
    variants: FxHashMap<(u32, LaneId, u32), u32>,
}

impl Templates {
    pub fn get(&self, id: u32) -> &Template {
        &self.all[id as usize]
    }

    pub fn intern(&mut self, template: Template) -> u32 {
        let (lane, distance) = (template.lane, template.distance);
        let (id, is_new) = self.all.insert_full(template);
        self.latest.extend(is_new.then_some((lane, distance, id as u32)));
        id as u32
    }

    /// That of a call on the main lane which waits for nothing.
    pub fn base(&mut self, action: Action, stack: Option<StackId>, thread: ThreadId) -> u32 {
        self.intern(Template { action, thread, lane: LaneId(0), stack, distance: 0, captured: None })
    }

    #[inline]
    pub fn variant(&mut self, base: u32, lane: LaneId, distance: u32) -> u32 {
        match self.latest[base as usize] {
            (known_lane, known_distance, id) if (known_lane, known_distance) == (lane, distance) => id,
            _ => self.find_variant(base, lane, distance),
        }
    }

    fn find_variant(&mut self, base: u32, lane: LaneId, distance: u32) -> u32 {
        let id = self.variants.get(&(base, lane, distance)).copied().unwrap_or_else(|| {
            let id = self.intern(Template { lane, distance, ..self.get(base).clone() });
            self.variants.insert((base, lane, distance), id);
            id
        });
        self.latest[base as usize] = (lane, distance, id);
        id
    }

    pub fn finish(self) -> Vec<Template> {
        let mut all = Vec::from_iter(self.all);
        all.shrink_to_fit();
        all
    }
}
