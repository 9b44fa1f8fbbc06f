//! The groups that a rank created, in order. In torch every rank creates every group, also those that it is not in.

use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use commtrace_schemas::PgId;
use rustc_hash::FxHashMap;

use crate::CallId;

/// It has only groups that exist.
#[derive(Clone, Debug, Default)]
pub struct Creations {
    /// Ranks that made the same calls share these.
    pub groups: Arc<GroupList>,
    pub(super) rows: Vec<CreationRow>,
}

#[derive(Debug, Default)]
pub struct GroupList {
    groups: Vec<PgId>,
    places: OnceLock<FxHashMap<PgId, usize>>,
}

impl GroupList {
    /// Where a group first comes.
    pub fn place(&self, pg_id: PgId) -> Option<usize> {
        let places = || self.groups.iter().copied().enumerate().rev().map(|(place, pg_id)| (pg_id, place)).collect();
        self.places.get_or_init(places).get(&pg_id).copied()
    }
}

impl From<&[PgId]> for GroupList {
    fn from(groups: &[PgId]) -> Self {
        Self { groups: groups.to_vec(), places: OnceLock::new() }
    }
}

impl Deref for GroupList {
    type Target = [PgId];

    fn deref(&self) -> &[PgId] {
        &self.groups
    }
}

/// Calls of `new_group` with nothing between them.
#[derive(Clone, Debug)]
pub struct CreationRow {
    /// In [`Creations::groups`].
    pub places: Range<usize>,
    pub first_call: usize,
}

impl CreationRow {
    pub fn calls(&self) -> Range<usize> {
        self.first_call..self.first_call + self.places.len()
    }
}

impl Creations {
    pub fn rows(&self) -> &[CreationRow] {
        &self.rows
    }

    /// The call that created the group at this place.
    pub fn call(&self, place: usize) -> Option<CallId> {
        let row = self.rows.get(self.rows.partition_point(|row| row.places.end <= place))?;
        Some(CallId::new(row.first_call + place - row.places.start))
    }

    /// The places of the groups that some calls create, each with its call.
    pub fn among(&self, calls: Range<usize>) -> impl Iterator<Item = (usize, CallId)> {
        let rows = &self.rows[self.rows.partition_point(|row| row.calls().end <= calls.start)..];
        rows.iter().take_while(move |row| row.first_call < calls.end).flat_map(move |row| {
            let shared = row.first_call.max(calls.start)..row.calls().end.min(calls.end);
            shared.map(|call| (row.places.start + call - row.first_call, CallId::new(call)))
        })
    }

    pub(super) fn group_of(&self, call: CallId) -> Option<PgId> {
        self.among(call.index()..call.index() + 1).next().map(|(place, _)| self.groups[place])
    }

    /// Keeps what the first so many calls created.
    pub(super) fn truncate(&mut self, calls: usize) {
        let Some((kept, _)) = self.among(calls..usize::MAX).next() else { return };
        self.groups = Arc::new(self.groups[..kept].into());
        self.rows.retain(|row| row.places.start < kept);
        self.rows.last_mut().into_iter().for_each(|row| row.places.end = row.places.end.min(kept));
    }
}
