//! Makes the scripts of one run, a rank at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use commtrace_model::{Comm, CommId, History, Job, MatchedOpId, Options, Plan, Program, Transfer, tuning};
use commtrace_schemas::{EndState, Entry, Group, OpKind, Origin, PgId, Rank, Record, Registration, Run, shard};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Batch, Item, Script, Split, Stacks, connects, records, roots, windows};
use crate::data::ReducedValues;
use crate::protocol::Root;
use crate::soak::{Soak, SplitBoundsByOp};
use crate::wiring::Wiring;

pub(crate) struct Scripts<'a> {
    job: &'a Job,
    plan: &'a Plan,
    steps: commtrace_model::StepRange,
    run: Run,
    tuned: bool,
    groups: Arc<BTreeMap<PgId, Group>>,
    comms: Vec<Arc<Comm>>,
    /// The communicator that a rank gets from a split.
    children: FxHashMap<(CommId, Rank), CommId>,
    /// For [`Item::room`].
    rooms: FxHashMap<MatchedOpId, u64>,
    reduced: Arc<ReducedValues>,
    /// Set for a soak.
    split_bounds: Option<SplitBoundsByOp>,
}

impl<'a> Scripts<'a> {
    pub fn new(job: &'a Job, plan: &'a Plan, options: &Options, backend: &str, tuned: bool) -> Self {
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
        let parents = parents.collect();
        let registers = tuned && backend == "nccl";
        let groups = job.groups.iter().map(|(&id, group)| {
            let first = group.ranks.first().and_then(|rank| job.ranks.get(rank.index())).map(|it| &it.process);
            let high_priority = first.map_or(group.high_priority, |first| tuning::has_high_priority(group, first));
            let registered = first.filter(|_| registers).and_then(|first| tuning::registration(group, first));
            (id, Group { high_priority, registered, ..group_as_run(group, options, tuned, &parents) })
        });
        // The first child wins, where a rank is in several.
        let children = plan.splits.iter().flat_map(|(&id, split)| {
            let members = move |&child: &CommId| plan.comm(child).ranks.iter().map(move |&rank| ((id, rank), child));
            split.children.iter().rev().flat_map(members)
        });
        let disputed = plan.matched_ops.iter().enumerate().filter(|(_, matched)| matched.difference.is_some());
        let rooms = disputed.map(|(id, matched)| {
            let sizes = matched.participants().map(|participant| job.rank(participant.rank).ops.size(participant.op));
            (MatchedOpId::new(id), sizes.max().unwrap_or(0))
        });
        let mut scripts = Self {
            job,
            plan,
            steps: options.steps,
            run,
            tuned,
            groups: Arc::new(groups.collect()),
            comms: plan.comms.iter().cloned().map(Arc::new).collect(),
            children: children.collect(),
            rooms: rooms.collect(),
            reduced: Arc::default(),
            split_bounds: None,
        };
        scripts.settle_windows();
        scripts
    }

    /// A group that cannot have a symmetric window gets a registered buffer instead.
    fn settle_windows(&mut self) {
        if self.groups.values().any(|group| group.registered == Some(Registration::Windows)) {
            let unlike = windows::unlike(self.job.ranks.iter().map(|history| self.script(history.rank, None)));
            let groups = Arc::make_mut(&mut self.groups).values_mut().filter(|group| unlike.contains(&group.pg_id));
            groups.for_each(|group| group.registered = Some(Registration::Buffers));
        }
    }

    pub fn job(&self) -> &Job {
        self.job
    }

    /// Makes them a soak's. Each round is then a trace of its own, with the first one's keys.
    pub fn soak(&mut self, soak: Soak, warn: &dyn Fn(&str)) {
        let split_bounds =
            if soak.vary_splits { SplitBoundsByOp::of(self.job, self.plan) } else { SplitBoundsByOp::default() };
        if soak.vary_splits && split_bounds.is_empty() {
            warn("--vary-splits changes nothing: the trace has no all_to_all");
        }
        self.split_bounds = Some(split_bounds);
        self.settle_windows();
    }

    /// The variables that a rank's process had in the job, and is to have again.
    pub fn tuning(&self, rank: usize) -> BTreeMap<String, String> {
        if self.tuned { tuning::of(&self.job.ranks[rank].process.settings) } else { BTreeMap::new() }
    }

    pub fn all(&self) -> Vec<Script> {
        self.job.ranks.par_iter().map(|history| self.script(history.rank, None)).collect()
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    /// The groups, as the run's trace has them.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        self.groups.values().cloned()
    }

    pub fn wirings(&self) -> Vec<Wiring> {
        crate::wiring::of(self.job, self.plan)
    }

    /// By rank, the roots whose ids it makes. A run that creates its communicators beforehand splits none.
    pub fn roots(&self, is_prewired: bool) -> Vec<Vec<Root>> {
        let settings = self.job.ranks.first().filter(|_| self.tuned).map(|history| &*history.process.settings);
        roots::by_rank(self.plan, settings, is_prewired)
    }

    pub fn script(&self, rank: Rank, wiring: Option<Wiring>) -> Script {
        let history = self.job.rank(rank);
        let program = self.plan.program(history.rank).clone();
        let mut stacks: Vec<_> = history.stacks.iter().map(|(&id, frames)| (id, Arc::clone(frames))).collect();
        stacks.sort_by_key(|&(id, _)| id);
        let (splits, connects): (Vec<_>, Vec<_>) = connects(&program).partition(|id| self.plan.splits.contains_key(id));
        let comms = connects.into_iter().chain(wiring.iter().flat_map(Wiring::keys).copied());
        let last = history.stall.clone().map(Record::from).into_iter().chain([history.end.clone().into()]);
        let split = |id| Split { parent: self.plan.splits[&id].parent, child: self.children.get(&(id, rank)).copied() };
        Script {
            run: self.run.clone(),
            comms: comms.map(|id| (id, Arc::clone(&self.comms[id.index()]))).collect(),
            splits: splits.into_iter().map(|id| (id, split(id))).collect(),
            wiring,
            launches: self.batches(history, &program),
            calls: records::of(history, self.plan, self.steps, self.split_bounds.is_some()),
            groups: Arc::clone(&self.groups),
            stacks: Stacks(stacks),
            reduced: Arc::clone(&self.reduced),
            unfinished: last.filter(|_| history.end.state != EndState::Finished).map(Entry::untimed).collect(),
            program,
        }
    }

    fn batches(&self, history: &History, program: &Program) -> Vec<Batch> {
        let (mut seen, mut transfers) = (FxHashSet::default(), FxHashMap::default());
        let batches = program.launches.iter().map(|launch| {
            let comm = self.plan.comm(launch.comm);
            let in_group = |peer| self.job.position(comm.pg_id, peer).filter(|&at| comm.ranks.get(at) == Some(&peer));
            let place = |peer: Rank| in_group(peer).or_else(|| comm.ranks.iter().position(|&rank| rank == peer));
            let mut sets_up = false;
            let items = launch.parts.iter().map(|part| {
                let (op, matched) = (history.shape(part.op), self.plan.matched(part.matched));
                sets_up |= seen.insert((launch.comm, op.kind, matched.message));
                let transfer = Arc::clone(transfers.entry(part.op).or_insert_with(|| {
                    let transfer = Transfer::of(self.job, history.rank, &history.op(part.op));
                    Arc::new(transfer.expect("a plan holds only ops that can be replayed"))
                }));
                let root =
                    matched.participant(transfer.root).filter(|_| matches!(op.kind, OpKind::Gather | OpKind::Scatter));
                let at_root = root.and_then(|participant| participant.transfer(self.job).ok());
                Item {
                    is_uneven: at_root.as_ref().unwrap_or(&transfer).is_uneven(),
                    transfer,
                    matched: part.matched,
                    split_bounds: self.split_bounds.as_ref().and_then(|split_bounds| split_bounds.get(part.matched)),
                    peer: op.peer.filter(|_| op.kind.is_p2p()).and_then(place).unwrap_or(0),
                    distance: part.first_use.then(|| self.plan.distance(matched)),
                    room: self.rooms.get(&part.matched).copied().unwrap_or(0),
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

/// `parents` has, for each group that the run splits from another, that one.
fn group_as_run(group: &Group, options: &Options, tuned: bool, parents: &BTreeMap<PgId, PgId>) -> Group {
    let as_nccl = options.init.is_some() && group.runs_on_host();
    let backend = if as_nccl { Some("nccl".to_owned()) } else { group.backend.clone() };
    let group =
        Group { backend, options: if tuned { group.options.clone() } else { BTreeMap::new() }, ..group.clone() };
    match options.init {
        Some(init) => Group { init, pairs: None, parent: parents.get(&group.pg_id).copied(), ..group },
        None => group,
    }
}
