//! What the ranks did, as tables.

mod any_source;
mod build;
mod call;
mod calls;
mod creations;
pub mod custom;
mod cut;
mod direct_peers;
mod endings;
mod hardware;
mod history;
mod host_spans;
mod idle;
mod kept;
mod ops;
mod reading;
mod shared;
mod sites;
mod splice;
mod steps;
mod table;
mod template;
mod values;
mod writing;

pub use build::RankBuilder;
pub use call::{Call, Completion, Moment, Return, Seen, StepMark};
pub use calls::{Calls, Segment};
use commtrace_schemas::{EndState, Group, PgId, Rank, Run};
pub use creations::{Creations, GroupList};
pub use hardware::{Hardware, Link};
pub use history::{History, RankData};
pub use host_spans::{HostSpanRow, HostSpans};
pub use idle::Idle;
use indexmap::IndexMap;
pub use kept::Kept;
pub use ops::Ops;
use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashSet};
pub use shared::distinct_creations;
use shared::{Memberships, Shared};
pub use splice::{Cut, Splice};
pub use steps::{StepClass, StepKind, StepRange, StepWork};
pub use table::Table;
pub use template::{Action, Addresses, GraphRun, Issue, WaitCall};
pub use values::{OpValues, UpdateValues, Values};

/// In the order of their ids.
pub type Groups = IndexMap<PgId, Group, FxBuildHasher>;

/// A whole trace, digested.
#[derive(Clone, Debug)]
pub struct Job {
    pub run: Run,
    pub groups: Groups,
    /// By rank.
    pub ranks: Vec<History>,
    members: Memberships,
    /// The groups that ran their ops on the host.
    on_host: FxHashSet<PgId>,
    sites: sites::Sites,
}

impl Job {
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
    #[inline]
    pub fn runs_on_host(&self, pg_id: PgId) -> bool {
        !self.on_host.is_empty() && self.on_host.contains(&pg_id)
    }

    /// Whether a call is an op, or a wait for one, on a group whose ops ran on the host.
    #[inline]
    pub fn is_on_host(&self, call: Call<'_>) -> bool {
        call.action().pg_id().is_some_and(|pg_id| self.runs_on_host(pg_id))
    }

    /// Whether a call stopped the host, as the job ran, until some communication was over.
    pub fn blocks_on_ops(&self, history: &History, call: Call<'_>) -> bool {
        match call.action() {
            Action::Issue(issue) => {
                // torch may make a sync op as a launch and a wait.
                !issue.is_async
                    && (custom::stops_host(history.shape(issue.ops[0])) || self.is_on_host(call))
                    && call.next().is_none_or(|next| next.target_id() != Some(call.id))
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
