//! What the ranks did, as tables.

mod any_source;
mod cut;
mod history;
mod reading;
mod steps;

use std::collections::BTreeMap;

use commtrace_schemas::{EndState, Entry, Group, OpKind, PgId, Rank, Run, Trace};
pub use history::{Action, Call, Completion, GraphRun, History, Issue, Moment, Return, Seen, StepMark, WaitCall};
use rustc_hash::FxHashMap;
pub use steps::StepRange;

use crate::CallId;

/// A whole trace, digested.
#[derive(Clone, Debug)]
pub struct Job {
    pub run: Run,
    pub groups: BTreeMap<PgId, Group>,
    /// By rank.
    pub ranks: Vec<History>,
    positions: FxHashMap<(PgId, Rank), usize>,
}

impl Job {
    /// `ranks` gives each rank's records in turn, so that only one rank's are in memory at a time.
    pub fn new(run: Run, groups: Vec<Group>, ranks: impl Iterator<Item = Vec<Entry>>) -> Self {
        let ranks: Vec<_> = (0..).map(Rank).zip(ranks).map(|(rank, entries)| reading::read(rank, entries)).collect();
        let (mut defined, mut positions) = (BTreeMap::new(), FxHashMap::default());
        // A group that cannot be is left undefined, and its ops are then reported as skipped.
        for group in groups {
            let members: FxHashMap<_, _> =
                group.ranks.iter().enumerate().map(|(at, &r)| ((group.pg_id, r), at)).collect();
            let sound = members.len() == group.ranks.len() && group.ranks.iter().all(|rank| rank.index() < ranks.len());
            if sound && !defined.contains_key(&group.pg_id) {
                positions.extend(members);
                defined.insert(group.pg_id, group);
            }
        }
        let mut job = Self { run, groups: defined, ranks, positions };
        any_source::resolve(&mut job);
        job
    }

    pub fn of(trace: &Trace) -> Self {
        Self::new(trace.run.clone(), trace.groups.clone(), trace.ranks().map(|rank| trace.read_rank(rank)))
    }

    pub fn rank(&self, rank: Rank) -> &History {
        &self.ranks[rank.index()]
    }

    /// The place of `rank` within a group, if the group exists and has it.
    pub fn position(&self, pg_id: PgId, rank: Rank) -> Option<usize> {
        self.positions.get(&(pg_id, rank)).copied()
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
                let op = history.op(issue.ops[0]);
                !op.is_async
                    && (op.kind == OpKind::Barrier || self.is_on_host(call))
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
