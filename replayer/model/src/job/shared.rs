//! What the readers of all ranks have in common.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError};

use commtrace_schemas::{Op, PgId, Rank};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{GroupList, Groups, History, ops};

/// For each rank, its groups in the order of their ids, each with the rank's position in it.
#[derive(Clone, Debug)]
pub(super) struct Memberships(Vec<Vec<(PgId, u32)>>);

impl Memberships {
    pub fn new(groups: &Groups, world_size: usize) -> Self {
        let mut of_rank = vec![Vec::new(); world_size];
        for group in groups.values() {
            group.ranks.iter().zip(0..).for_each(|(rank, at)| of_rank[rank.index()].push((group.pg_id, at)));
        }
        Self(of_rank)
    }

    pub fn of(&self, rank: Rank) -> &[(PgId, u32)] {
        self.0.get(rank.index()).map_or(&[], Vec::as_slice)
    }

    pub fn role(&self, pg_id: PgId, rank: Rank) -> Option<usize> {
        self.of(rank).binary_search_by_key(&pg_id, |&(pg_id, _)| pg_id).ok()
    }

    pub fn position(&self, pg_id: PgId, rank: Rank) -> Option<usize> {
        self.role(pg_id, rank).map(|role| self.of(rank)[role].1 as usize)
    }
}

pub(super) struct Shared {
    defined: FxHashSet<PgId>,
    ops: Pool<Op>,
    creations: Pool<GroupList>,
}

impl Shared {
    pub fn new(groups: &Groups) -> Self {
        Self { defined: groups.keys().copied().collect(), ops: Pool::new(), creations: Pool::new() }
    }

    #[inline]
    pub fn is_defined(&self, pg_id: PgId) -> bool {
        self.defined.contains(&pg_id)
    }

    /// `op` has no splits, and `hash` is its [`ops::hash`].
    pub fn op(&self, hash: u64, op: &Op) -> Arc<Op> {
        self.ops.intern(hash, |known| ops::same(known, op), || op.clone().into())
    }

    pub fn created(&self, groups: &[PgId]) -> Arc<GroupList> {
        self.creations.intern(FxBuildHasher.hash_one(groups), |known| **known == *groups, || Arc::new(groups.into()))
    }
}

/// One copy of each value, by its hash. A collision only stores a value twice.
struct Pool<T>([Mutex<FxHashMap<u64, Arc<T>>>; 64]);

impl<T> Pool<T> {
    fn new() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }

    fn intern(&self, hash: u64, is_equal: impl FnOnce(&T) -> bool, make: impl Fn() -> Arc<T>) -> Arc<T> {
        let mut part = self.0[(hash >> 32) as usize % self.0.len()].lock().unwrap_or_else(PoisonError::into_inner);
        let known = part.entry(hash).or_insert_with(&make);
        if is_equal(known) { Arc::clone(known) } else { make() }
    }
}

/// The ranks' lists of created groups. One that several ranks share comes once.
pub fn distinct_creations(ranks: &[History]) -> impl Iterator<Item = &[PgId]> {
    let mut seen = FxHashSet::default();
    ranks.iter().map(|history| &**history.calls.creations.groups).filter(move |groups| seen.insert(groups.as_ptr()))
}
