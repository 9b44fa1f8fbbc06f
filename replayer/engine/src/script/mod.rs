//! All that one rank needs in order to run: its program, what its ops move, and the records that it will write.
//!
//! What repeats is stored once: within a script, equal transfers and records, and across the scripts of a process,
//! groups, communicators and stacks. So all scripts together grow with the ops, and not with the square of the ranks.

mod maker;
mod records;
mod roots;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use commtrace_model::{Comm, CommId, Instr, LaunchId, Line, MatchedOpId, Plan, Program, Transfer};
use commtrace_schemas::{Entry, Frame, Group, OpKey, OpKind, PgId, Run, Stack, StackId};
pub(crate) use maker::Scripts;
pub(crate) use records::CallRecords;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Ending;
use crate::data::{ReducedValues, out_shares};
use crate::soak::SplitBounds;
use crate::wiring::Wiring;

#[derive(Serialize, Deserialize)]
pub(crate) struct Script {
    pub run: Run,
    pub program: Program,
    /// The communicators that the rank creates.
    pub comms: BTreeMap<CommId, Arc<Comm>>,
    /// The splits that it joins.
    pub splits: BTreeMap<CommId, Split>,
    /// If it creates them all before it runs: the positions of its peers in sends and receives, on each.
    pub wiring: Option<Wiring>,
    /// By launch.
    pub launches: Vec<Batch>,
    pub calls: CallRecords,
    /// As the run's trace has them.
    pub groups: Arc<BTreeMap<PgId, Group>>,
    /// In the order of their ids.
    pub stacks: Stacks,
    #[serde(skip)]
    pub reduced: Arc<ReducedValues>,
    /// The last records of a rank that did not finish in the job. It stops in the same way, with its communicators open.
    pub unfinished: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Stacks(Vec<(StackId, Arc<[Frame]>)>);

impl Stacks {
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.0.iter().map(|(id, frames)| Entry::untimed(Stack { id: *id, frames: frames.to_vec() }))
    }
}

/// A rank's part in a split.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Split {
    pub parent: CommId,
    /// The communicator that the rank gets, if any.
    pub child: Option<CommId>,
}

/// What one launch moves.
#[derive(Serialize, Deserialize)]
pub(crate) struct Batch {
    pub items: SmallVec<[Item; 1]>,
    /// Its place in its call, if the call makes several launches.
    pub member: Option<u32>,
    /// Whether a library may set up connections in it: it is the first of its kind on its communicator.
    pub sets_up: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Item {
    pub transfer: Arc<Transfer>,
    pub matched: MatchedOpId,
    /// For a send or receive, the peer's position in the communicator.
    pub peer: usize,
    /// If it is a first use, its turn among the launch's connections.
    pub distance: Option<usize>,
    /// If the ranks disagree on the op, the bytes that the largest of their views takes.
    pub room: u64,
    /// Whether the ranks' shares differ, which in a gather or a scatter only the root's op shows.
    pub is_uneven: bool,
    /// If a soak gives it other splits in each round.
    pub split_bounds: Option<SplitBounds>,
}

impl Item {
    /// Its size, as nccl-tests count it.
    pub fn bytes(&self) -> u64 {
        self.transfer.in_count.max(self.transfer.out_count) * self.transfer.element_bytes()
    }

    pub fn out_bytes(&self) -> u64 {
        self.transfer.out_count * self.transfer.element_bytes()
    }
}

/// The communicators that a program creates or splits, in the order of its lanes.
fn connects(program: &Program) -> impl Iterator<Item = CommId> {
    let lines = program.lanes.iter().flatten();
    lines.filter_map(|line| if let Instr::Connect(id) = line.instr { Some(id) } else { None })
}

/// The communicators that any rank creates.
pub(crate) fn created_comms(plan: &Plan) -> BTreeSet<CommId> {
    let mut created = BTreeSet::new();
    created.extend(plan.programs.iter().flat_map(connects).filter(|id| !plan.splits.contains_key(id)));
    created
}

impl Script {
    pub fn batch(&self, id: LaunchId) -> &Batch {
        &self.launches[id.index()]
    }

    /// The communicator of each launch with an op on which the ranks disagree.
    pub fn disputed_comms(&self) -> impl Iterator<Item = CommId> {
        let launches = self.program.launches.iter().zip(&self.launches);
        launches.filter(|(_, batch)| batch.items.iter().any(|item| item.room > 0)).map(|(launch, _)| launch.comm)
    }

    /// The most compute that the rank is given between two launches: for that long, a healthy device may be silent.
    pub fn longest_compute_ns(&self) -> u64 {
        let stretches =
            self.program.lanes.iter().flat_map(|lines| lines.split(|line| matches!(line.instr, Instr::Launch(_))));
        let ns = |line: &Line| if let Instr::Compute(_, _, ns) = line.instr { ns } else { 0 };
        stretches.map(|lines| lines.iter().map(ns).fold(0, u64::saturating_add)).max().unwrap_or(0)
    }

    pub fn computes(&self) -> bool {
        self.program.lanes.iter().flatten().any(|line| matches!(line.instr, Instr::Compute(..)))
    }

    /// A group, as the run's trace has it.
    pub fn group(&self, pg_id: PgId) -> Option<&Group> {
        self.groups.get(&pg_id)
    }

    /// The ending for an error in a launch, which names its op.
    pub fn failure(&self, launch: LaunchId, round: u32, error: &str) -> Ending {
        let (op, key) = (&self.batch(launch).items[0].transfer, self.key_of(launch, round));
        let name = op.name.as_deref().unwrap_or(op.kind.name());
        Ending::Failed(format!("{name} {}: {error}", key.unwrap_or_default()))
    }

    pub fn key_of(&self, launch: LaunchId, round: u32) -> Option<OpKey> {
        self.calls.key_in(self.program.launch(launch).call, round)
    }
}

impl crate::WrongData {
    /// `offset` is in bytes from the start of the item's output.
    pub(crate) fn at(script: &Script, launch: LaunchId, round: u32, item: &Item, offset: u64) -> Self {
        let key = script.key_of(launch, round).unwrap_or_default();
        let (transfer, element) = (&item.transfer, offset / item.transfer.element_bytes());
        let position = match transfer.kind {
            OpKind::Recv => Some(item.peer),
            _ if transfer.reduction.is_some() => None,
            _ => out_shares(transfer).position(|(start, count)| element < start + count),
        };
        let comm = script.comms.get(&script.program.launch(launch).comm);
        Self {
            rank: script.program.rank,
            key,
            kind: transfer.kind,
            name: transfer.name.clone(),
            element,
            offset: element * transfer.element_bytes(),
            sender: position.and_then(|position| comm?.ranks.get(position).copied()),
        }
    }
}
