//! What the readers of all ranks have in common.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError};

use commtrace_schemas::{Group, PgId, Rank, Stack, Trace};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::History;
use super::abridge::{Brevity, Survey};
use super::reading::Reader;

/// For each rank, its groups in the order of their ids, each with the rank's position in it.
#[derive(Clone, Debug)]
pub(super) struct Memberships(Vec<Vec<(PgId, u32)>>);

impl Memberships {
    pub fn new(groups: &BTreeMap<PgId, Group>, world_size: usize) -> Self {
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

pub(super) struct Shared<'a> {
    pub groups: &'a BTreeMap<PgId, Group>,
    pub members: &'a Memberships,
    stacks: Pool<Stack>,
    creations: Pool<[PgId]>,
}

impl<'a> Shared<'a> {
    pub fn new(groups: &'a BTreeMap<PgId, Group>, members: &'a Memberships) -> Self {
        Self { groups, members, stacks: Pool(Mutex::default()), creations: Pool(Mutex::default()) }
    }

    pub fn read(&self, trace: &Trace, rank: Rank, brevity: &Brevity) -> (History, Survey) {
        let mut reader = Reader::new(self, rank, brevity);
        trace.for_each_record(rank, |mut entry| reader.take(&mut entry));
        reader.finish()
    }

    pub fn stack(&self, stack: Stack) -> Arc<Stack> {
        self.stacks.share(FxBuildHasher.hash_one((stack.id, &stack.frames)), stack.into())
    }

    pub fn created(&self, groups: &[PgId]) -> Arc<[PgId]> {
        self.creations.share(FxBuildHasher.hash_one(groups), groups.into())
    }
}

/// One copy of each value, by its hash.
struct Pool<T: ?Sized>(Mutex<FxHashMap<u64, Arc<T>>>);

impl<T: ?Sized + PartialEq> Pool<T> {
    fn share(&self, hash: u64, value: Arc<T>) -> Arc<T> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(hash).or_insert(value.clone()).clone();
        if *known == *value { known } else { value }
    }
}

/// The ranks' lists of created groups. One that several ranks share comes once.
pub fn distinct_creations(ranks: &[History]) -> impl Iterator<Item = &[PgId]> {
    let mut seen = FxHashSet::default();
    ranks.iter().map(|history| &*history.creations.groups).filter(move |groups| seen.insert(groups.as_ptr()))
}
