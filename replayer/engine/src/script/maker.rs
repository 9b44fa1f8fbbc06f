//! Makes the scripts of one run, a rank at a time.

use std::collections::BTreeMap;

use commtrace_plan::{CommId, History, Job, Options, Plan, Program, Transfer, tuning};
use commtrace_schemas::{EndState, Entry, Group, OpKind, Origin, PgId, Rank, Record, Run, Stack, shard};
use rustc_hash::FxHashSet;

use super::records::log;
use super::{Batch, Item, Script, Split, connects, roots};
use crate::protocol::Root;
use crate::soak::{Soak, SplitBoundsByOp};
use crate::wiring::Wiring;

pub(crate) struct Scripts<'a> {
    job: &'a Job,
    plan: &'a Plan,
    options: &'a Options,
    run: Run,
    tuned: bool,
    /// For each group that the run splits from another, that one.
    parents: BTreeMap<PgId, PgId>,
    /// Set for a soak.
    split_bounds: Option<SplitBoundsByOp>,
}

impl<'a> Scripts<'a> {
    pub fn new(job: &'a Job, plan: &'a Plan, options: &'a Options, backend: &str, tuned: bool) -> Self {
        let now = shard::now_ns();
        let run = Run {
            world: format!("{now:x}{:x}", std::process::id()),
            origin: Origin::Replayed,
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            started_ns: Some(now),
            replay_backend: Some(backend.to_owned()),
            world_size: job.run.world_size,
            labels: job.run.labels.clone(),
            ..Run::default()
        };
        let pg_id = |comm: CommId| plan.comm(comm).pg_id;
        let parents = plan.splits.iter().flat_map(|(id, split)| {
            split.children.iter().chain([id]).map(move |&child| (pg_id(child), pg_id(split.parent)))
        });
        Self { job, plan, options, run, tuned, parents: parents.collect(), split_bounds: None }
    }

    /// Makes them a soak's. Each round is then a trace of its own, with the first one's keys.
    pub fn soak(&mut self, soak: Soak, warn: &dyn Fn(&str)) {
        let split_bounds =
            if soak.vary_splits { SplitBoundsByOp::of(self.job, self.plan) } else { SplitBoundsByOp::default() };
        if soak.vary_splits && split_bounds.is_empty() {
            warn("--vary-splits changes nothing: the trace has no all_to_all");
        }
        self.split_bounds = Some(split_bounds);
    }

    /// The variables that a rank's process had in the job, and is to have again.
    pub fn tuning(&self, rank: usize) -> BTreeMap<String, String> {
        if self.tuned { tuning::of(&self.job.ranks[rank].process.settings) } else { BTreeMap::new() }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Script> {
        self.job.ranks.iter().map(|history| self.script(history.rank, None))
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    /// The groups, as the run's trace has them.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        self.job.groups.values().map(|group| self.group_as_run(group))
    }

    pub fn wirings(&self) -> Vec<Wiring> {
        crate::wiring::of(self.job, self.plan)
    }

    /// By rank, the roots whose ids it makes. A run that creates its communicators beforehand splits none.
    pub fn roots(&self, is_prewired: bool) -> Vec<Vec<Root>> {
        let settings = self.job.ranks.first().filter(|_| self.tuned).map(|history| &history.process.settings);
        roots::by_rank(self.plan, settings, is_prewired)
    }

    pub fn script(&self, rank: Rank, wiring: Option<Wiring>) -> Script {
        let history = self.job.rank(rank);
        let program = self.plan.program(history.rank).clone();
        let mut stacks: Vec<_> =
            history.stacks.iter().map(|(&id, frames)| Stack { id, frames: frames.to_vec() }).collect();
        stacks.sort_by_key(|stack| stack.id);
        let (splits, connects): (Vec<_>, Vec<_>) = connects(&program).partition(|id| self.plan.splits.contains_key(id));
        let comms = connects.into_iter().chain(wiring.iter().flat_map(Wiring::keys).copied());
        let with_options = self.job.groups.values().filter(|group| self.tuned && !group.options.is_empty());
        let last = history.stall.clone().map(Record::from).into_iter().chain([history.end.clone().into()]);
        let mut calls = log(history, self.plan);
        calls.values_mut().filter(|_| self.split_bounds.is_some()).for_each(|call| call.stride = 0);
        Script {
            run: self.run.clone(),
            comms: comms.map(|id| (id, self.plan.comm(id).clone())).collect(),
            splits: splits.into_iter().map(|id| (id, self.split(id, rank))).collect(),
            wiring,
            options: with_options.map(|group| (group.pg_id, group.options.clone())).collect(),
            launches: self.batches(history, &program),
            calls,
            preamble: self.groups().map(Entry::untimed).chain(stacks.into_iter().map(Entry::untimed)).collect(),
            unfinished: last.filter(|_| history.end.state != EndState::Finished).map(Entry::untimed).collect(),
            program,
        }
    }

    fn split(&self, id: CommId, rank: Rank) -> Split {
        let split = &self.plan.splits[&id];
        let is_member = |child: &CommId| self.job.position(self.plan.comm(*child).pg_id, rank).is_some();
        Split { parent: split.parent, child: split.children.iter().copied().find(is_member) }
    }

    fn group_as_run(&self, group: &Group) -> Group {
        let as_nccl = self.options.init.is_some() && group.runs_on_host();
        let backend = if as_nccl { Some("nccl".to_owned()) } else { group.backend.clone() };
        let options = if self.tuned { group.options.clone() } else { BTreeMap::new() };
        let group = Group { backend, options, ..group.clone() };
        match self.options.init {
            Some(init) => Group { init, pairs: None, parent: self.parents.get(&group.pg_id).copied(), ..group },
            None => group,
        }
    }

    fn batches(&self, history: &History, program: &Program) -> Vec<Batch> {
        let mut seen = FxHashSet::default();
        let batches = program.launches.iter().map(|launch| {
            let comm = self.plan.comm(launch.comm);
            let place = |peer: Rank| comm.ranks.iter().position(|&rank| rank == peer);
            let mut sets_up = false;
            let items = launch.parts.iter().map(|part| {
                let (op, meeting) = (history.shape(part.op), self.plan.meeting(part.meeting));
                let views = meeting.seats().take_while(|_| meeting.difference.is_some());
                let views = views.map(|seat| self.job.rank(seat.rank).ops.size(seat.op));
                sets_up |= seen.insert((launch.comm, op.kind, meeting.message));
                let transfer = Transfer::of(self.job, history.rank, &history.op(part.op))
                    .expect("a plan holds only ops that can be replayed");
                let root = meeting.seat(transfer.root).filter(|_| matches!(op.kind, OpKind::Gather | OpKind::Scatter));
                let at_root = root.and_then(|seat| seat.transfer(self.job).ok());
                Item {
                    is_uneven: at_root.as_ref().unwrap_or(&transfer).is_uneven(),
                    transfer,
                    meeting: part.meeting,
                    split_bounds: self.split_bounds.as_ref().and_then(|split_bounds| split_bounds.get(part.meeting)),
                    peer: op.peer.filter(|_| op.kind.is_p2p()).and_then(place).unwrap_or(0),
                    distance: part.first_use.then(|| self.plan.distance(meeting)),
                    room: views.max().unwrap_or(0),
                }
            });
            let items = items.collect();
            let ops = history.call(launch.call).issue().map_or(&[][..], |issue| &issue.ops);
            let member = ops.iter().position(|&op| op == launch.parts[0].op).filter(|_| ops.len() > launch.parts.len());
            Batch { items, member: member.map(|member| member as u32), sets_up }
        });
        batches.collect()
    }
}
