//! What the ranks did, as tables.

mod abridge;
mod any_source;
mod call;
mod creations;
pub mod custom;
mod cut;
mod direct_peers;
mod history;
mod ops;
mod outline;
mod packed;
mod reading;
mod shared;
mod steps;

use std::collections::BTreeMap;

use abridge::Brevity;
pub use call::{Action, Call, Completion, GraphRun, Issue, Moment, Return, Seen, StepMark, WaitCall};
use commtrace_schemas::{EndState, Entry, Group, PgId, Rank, Run, Trace};
pub use creations::Creations;
pub use history::History;
pub use ops::Ops;
pub use outline::LeftOut;
pub use packed::{Members, Row, Time};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
pub use shared::distinct_creations;
use shared::{Memberships, Shared};
pub use steps::StepRange;

use crate::CallId;

/// A whole trace, digested.
#[derive(Clone, Debug)]
pub struct Job {
    pub run: Run,
    pub groups: BTreeMap<PgId, Group>,
    /// By rank.
    pub ranks: Vec<History>,
    members: Memberships,
}

impl Job {
    /// `ranks` gives each rank's records in turn.
    pub fn new(run: Run, groups: Vec<Group>, ranks: impl Iterator<Item = Vec<Entry>>) -> Self {
        let (ranks, whole) = (Vec::from_iter(ranks), Brevity::default());
        Self::read(run, groups, ranks.len(), |shared| {
            let read = |(rank, entries): (usize, Vec<Entry>)| {
                let mut reader = reading::Reader::new(shared, Rank(rank as u32), &whole);
                entries.into_iter().for_each(|mut entry| reader.take(&mut entry));
                reader.finish().0
            };
            ranks.into_iter().enumerate().map(read).collect()
        })
    }

    pub fn of(trace: &Trace) -> Self {
        let (ranks, whole) = ((0..trace.run.world_size).into_par_iter().map(Rank), Brevity::default());
        Self::read(trace.run.clone(), trace.groups.clone(), ranks.len(), |shared| {
            ranks.map(|rank| shared.read(trace, rank, &whole).0).collect()
        })
    }

    fn read(run: Run, defined: Vec<Group>, world_size: usize, ranks: impl FnOnce(&Shared) -> Vec<History>) -> Self {
        let mut groups = BTreeMap::new();
        // A group that cannot be is left undefined, and its ops are then reported as skipped.
        for group in defined {
            let mut seen = FxHashSet::default();
            if group.ranks.iter().all(|&rank| rank.index() < world_size && seen.insert(rank)) {
                groups.entry(group.pg_id).or_insert(group);
            }
        }
        let members = Memberships::new(&groups, world_size);
        let mut job = Self { run, ranks: ranks(&Shared::new(&groups, &members)), groups, members };
        direct_peers::resolve(&mut job);
        any_source::resolve(&mut job);
        custom::complete_receipts(&mut job);
        job
    }

    #[inline]
    pub fn rank(&self, rank: Rank) -> &History {
        &self.ranks[rank.index()]
    }

    /// The place of `rank` within a group, if the group exists and has it.
    pub fn position(&self, pg_id: PgId, rank: Rank) -> Option<usize> {
        self.members.position(pg_id, rank)
    }

    /// The groups that a rank is in, in the order of their ids.
    pub fn groups_of(&self, rank: Rank) -> impl Iterator<Item = PgId> {
        self.members.of(rank).iter().map(|&(pg_id, _)| pg_id)
    }

    /// The place of a group among those. In a mesh, "my tensor-parallel group" has the same role on every rank.
    pub fn role(&self, pg_id: PgId, rank: Rank) -> Option<usize> {
        self.members.role(pg_id, rank)
    }

    /// How many ops ran, over all ranks.
    pub fn op_count(&self) -> usize {
        self.ranks.par_iter().map(History::op_count).sum()
    }

    /// Whether a group exists, and ran its ops on the host.
    pub fn runs_on_host(&self, pg_id: PgId) -> bool {
        self.groups.get(&pg_id).is_some_and(Group::runs_on_host)
    }

    /// Whether a call is an op, or a wait for one, on a group whose ops ran on the host.
    pub fn is_on_host(&self, call: &Call) -> bool {
        let key = call.issue().map(|issue| issue.key).or_else(|| call.wait()?.key);
        key.is_some_and(|key| self.runs_on_host(key.pg_id))
    }

    /// Whether a call stopped the host, as the job ran, until some communication was over.
    pub fn blocks_on_ops(&self, history: &History, id: CallId) -> bool {
        let call = history.call(id);
        match &call.action {
            Action::Issue(issue) => {
                // torch may make a sync op as a launch and a wait.
                let next = history.calls.get(id.index() + 1).and_then(Call::wait);
                let op = history.form(issue.ops[0]);
                !op.is_async
                    && (custom::stops_host(op) || self.is_on_host(call))
                    && next.is_none_or(|wait| wait.target != Some(id))
            }
            Action::Wait(wait) => wait.blocks || self.is_on_host(call),
            _ => false,
        }
    }

    /// Whether every rank ran to its end.
    pub fn finished(&self) -> bool {
        self.ranks.iter().all(|history| history.end.state == EndState::Finished)
    }
}
