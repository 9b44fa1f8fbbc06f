//! The groups that a rank created, in order. In torch every rank creates every group, also those that it is not in.

use std::sync::Arc;

use commtrace_schemas::PgId;

use super::abridge::Brevity;
use super::{History, Return, Shared};
use crate::CallId;

/// How many calls stay on either side of a place that a finding may show.
pub(super) const MARGIN: usize = 4;

/// It has only groups that exist.
#[derive(Clone, Debug, Default)]
pub struct Creations {
    /// Ranks that made the same calls share these.
    pub groups: Arc<[PgId]>,
    /// The places in `groups` that have a call, and their calls.
    calls: Vec<(usize, CallId)>,
}

impl Creations {
    /// The call that created the group at this place. An abridged job has it wherever two ranks' groups part.
    pub fn call(&self, place: usize) -> Option<CallId> {
        self.calls.binary_search_by_key(&place, |&(place, _)| place).ok().map(|at| self.calls[at].1)
    }

    /// The places that have a call, each with it.
    pub fn calls(&self) -> impl Iterator<Item = (usize, CallId)> {
        self.calls.iter().copied()
    }

    /// Keeps what the first so many calls created.
    pub(super) fn truncate(&mut self, calls: usize) {
        let kept = self.calls.partition_point(|(_, call)| call.index() < calls);
        if let Some(&(place, _)) = self.calls.get(kept) {
            self.groups = self.groups[..place].into();
            self.calls.truncate(kept);
        }
    }
}

/// Follows a rank's calls of `new_group`, and drops those in the middle of a long row of them as a bystander.
#[derive(Default)]
pub(super) struct Creating {
    groups: Vec<PgId>,
    calls: Vec<(usize, CallId)>,
    /// How many of the last `calls` are such a row.
    in_a_row: usize,
}

impl Creating {
    /// Takes note of the rank's next call. `last_mark` is how many of its calls come before its last step mark.
    pub fn add(&mut self, pg_id: PgId, history: &mut History, last_mark: usize, shared: &Shared, brevity: &Brevity) {
        let is_member = shared.members.position(pg_id, history.rank).is_some();
        if !shared.groups.contains_key(&pg_id) {
            return;
        }
        let (place, calls) = (self.groups.len(), &mut history.calls);
        let is_over = |&(_, call): &(usize, CallId)| {
            call.index() + 1 == calls.len() && matches!(calls[call.index()].returned, Return::Returned(_))
        };
        if !self.calls.last().is_some_and(is_over) || last_mark == calls.len() {
            self.in_a_row = 0;
        }
        if self.in_a_row > 2 * MARGIN && brevity.drops_creation(place - MARGIN - 1) {
            // Nothing refers to these last calls by their ids: all have returned.
            calls.remove(calls.len() - MARGIN - 1);
            let at = self.calls.len() - MARGIN - 1;
            self.calls.remove(at);
            self.calls[at..].iter_mut().for_each(|(_, call)| call.0 -= 1);
        }
        self.in_a_row = if is_member { 0 } else { self.in_a_row + 1 };
        self.groups.push(pg_id);
        self.calls.push((place, CallId::new(calls.len())));
    }

    pub fn finish(self, shared: &Shared) -> Creations {
        Creations { groups: shared.created(&self.groups), calls: self.calls }
    }
}
