//! All that one rank needs in order to run: its program, what its ops move, and the records that it will write.

use std::collections::BTreeMap;

use commtrace_plan::{
    Action, CallId, Comm, CommId, History, Instr, Job, LaunchId, Line, MeetingId, Options, Plan, Program, Transfer,
    tuning,
};
use commtrace_schemas::{
    DestroyGroup, EndState, Entry, EventRecord, Group, HostSync, NewGroup, Op, OpKey, OpKind, Origin, PgId, Rank,
    Record, Run, Stack, StreamWait, ThreadId, Wait, shard,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::Ending;
use crate::wiring::Wiring;

#[derive(Serialize, Deserialize)]
pub(crate) struct Script {
    pub run: Run,
    pub program: Program,
    /// The communicators that the rank creates.
    pub comms: BTreeMap<CommId, Comm>,
    /// The library's options for those groups that have any.
    pub options: BTreeMap<PgId, BTreeMap<String, String>>,
    /// If it creates them all before it runs: the positions of its peers in sends and receives, on each.
    pub wiring: Option<Wiring>,
    /// By launch.
    pub launches: Vec<Batch>,
    /// By call.
    pub calls: Vec<Logged>,
    /// The records that come first: groups and stacks.
    pub preamble: Vec<Entry>,
    /// The last records of a rank that did not finish in the job. It stops in the same way, with its communicators open.
    pub unfinished: Vec<Entry>,
}

/// What one launch moves.
#[derive(Serialize, Deserialize)]
pub(crate) struct Batch {
    pub items: Vec<Item>,
    /// Its place in its call, if the call makes several launches.
    pub member: Option<u32>,
    /// Whether a library may set up connections in it: it is the first of its kind on its communicator.
    pub sets_up: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Item {
    pub transfer: Transfer,
    pub meeting: MeetingId,
    /// For a send or receive, the peer's position in the communicator.
    pub peer: usize,
    /// If the ranks disagree on the op, the bytes that the largest of their views takes.
    pub room: u64,
    /// Whether the ranks' shares differ, which in a gather or a scatter only the root's op shows.
    pub is_uneven: bool,
}

/// The records of one call, as they are in the first round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Logged {
    pub entries: Vec<Entry>,
    pub key: Option<OpKey>,
    /// How much the key's `seq` grows from one round to the next.
    pub stride: u64,
    /// Whether a `return` follows them.
    pub returns: bool,
}

impl Item {
    pub fn out_bytes(&self) -> u64 {
        self.transfer.out_count * self.transfer.element_bytes()
    }
}

impl Logged {
    pub fn key_in(&self, round: u32) -> Option<OpKey> {
        self.key.map(|key| OpKey { seq: key.seq.wrapping_add(self.stride.wrapping_mul(round.into())), ..key })
    }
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
        self.preamble.iter().find_map(|entry| match &entry.record {
            Record::Group(group) if group.pg_id == pg_id => Some(group),
            _ => None,
        })
    }

    /// The ending for an error in a launch, which names its op.
    pub fn failure(&self, launch: LaunchId, round: u32, error: &str) -> Ending {
        let (kind, key) = (self.batch(launch).items[0].transfer.kind, self.key_of(launch, round));
        Ending::Failed(format!("{kind} {}: {error}", key.unwrap_or_default()))
    }

    pub fn key_of(&self, launch: LaunchId, round: u32) -> Option<OpKey> {
        self.calls[self.program.launch(launch).call.index()].key_in(round)
    }
}

/// Makes the scripts of one run, a rank at a time.
pub(crate) struct Scripts<'a> {
    job: &'a Job,
    plan: &'a Plan,
    options: &'a Options,
    run: Run,
    tuned: bool,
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
        Self { job, plan, options, run, tuned }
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

    pub fn script(&self, rank: Rank, wiring: Option<Wiring>) -> Script {
        let history = self.job.rank(rank);
        let program = self.plan.program(history.rank).clone();
        let connects = program
            .lanes
            .iter()
            .flatten()
            .filter_map(|line| if let Instr::Connect(id) = line.instr { Some(id) } else { None });
        let mut stacks: Vec<_> = history.stacks.values().map(|stack| Stack::clone(stack)).collect();
        stacks.sort_by_key(|stack| stack.id);
        let comms = connects.chain(wiring.iter().flat_map(Wiring::keys).copied());
        let with_options = self.job.groups.values().filter(|group| self.tuned && !group.options.is_empty());
        let last = history.stall.clone().map(Record::from).into_iter().chain([history.end.clone().into()]);
        Script {
            run: self.run.clone(),
            comms: comms.map(|id| (id, self.plan.comm(id).clone())).collect(),
            wiring,
            options: with_options.map(|group| (group.pg_id, group.options.clone())).collect(),
            launches: self.batches(history, &program),
            calls: log(history, &program),
            preamble: self.groups().map(Entry::untimed).chain(stacks.into_iter().map(Entry::untimed)).collect(),
            unfinished: last.filter(|_| history.end.state != EndState::Finished).map(Entry::untimed).collect(),
            program,
        }
    }

    fn group_as_run(&self, group: &Group) -> Group {
        let as_nccl = self.options.init.is_some() && group.runs_on_host();
        let backend = if as_nccl { Some("nccl".to_owned()) } else { group.backend.clone() };
        let options = if self.tuned { group.options.clone() } else { BTreeMap::new() };
        Group { backend, init: self.options.init.unwrap_or(group.init), options, ..group.clone() }
    }

    fn batches(&self, history: &History, program: &Program) -> Vec<Batch> {
        let mut seen = FxHashSet::default();
        let batches = program.launches.iter().map(|launch| {
            let comm = self.plan.comm(launch.comm);
            let place = |peer: Rank| comm.ranks.iter().position(|&rank| rank == peer);
            let mut sets_up = false;
            let items = launch.parts.iter().map(|part| {
                let (op, meeting) = (history.form(part.op), self.plan.meeting(part.meeting));
                let views = meeting.seats.iter().flatten().take_while(|_| meeting.difference.is_some());
                let views = views.map(|seat| self.job.rank(seat.rank).form(seat.op));
                sets_up |= seen.insert((launch.comm, op.kind, meeting.message));
                let transfer =
                    Transfer::of(self.job, history.rank, op).expect("a plan holds only ops that can be replayed");
                let root =
                    meeting.seats.get(transfer.root).filter(|_| matches!(op.kind, OpKind::Gather | OpKind::Scatter));
                let at_root = root.and_then(|seat| seat.as_ref()?.transfer(self.job).ok());
                Item {
                    is_uneven: at_root.as_ref().unwrap_or(&transfer).is_uneven(),
                    transfer,
                    meeting: part.meeting,
                    peer: op.peer.filter(|_| op.kind.is_p2p()).and_then(place).unwrap_or(0),
                    room: views.map(|op| op.in_bytes().max(op.out_bytes())).max().unwrap_or(0),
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

/// The records of each call. An op keeps its key, unless that was used before, as by an earlier launch of its graph.
fn log(history: &History, program: &Program) -> Vec<Logged> {
    let launched = program.launches.iter().flat_map(|launch| launch.parts.iter().map(|part| (launch.call, part.op)));
    let launched: FxHashSet<_> = launched.collect();
    let (mut last_seq, mut calls) = (FxHashMap::<_, u64>::default(), Vec::<Logged>::new());
    for (index, call) in history.calls.iter().enumerate() {
        let (thread, stack, mut key) = (ThreadId(call.lane.0), call.stack, None);
        let records: Vec<Record> = match call.action {
            Action::Issue(ref issue) => {
                let ops = issue.ops.iter().filter(|&&op| launched.contains(&(CallId::new(index), op)));
                let seq = last_seq.entry((issue.key.pg_id, issue.key.is_p2p)).or_default();
                *seq = issue.key.seq.max(seq.saturating_add(1));
                let (own, stream) = (OpKey { seq: *seq, ..issue.key }, issue.stream);
                key = ops.clone().next().map(|_| own);
                let ops = ops.map(|&op| history.op(op));
                ops.map(|op| Op { key: own, stream, thread, graph: None, ..op }.into()).collect()
            }
            Action::Wait(ref wait) => {
                key = wait.target.and_then(|target| calls[target.index()].key);
                let (blocks, stream, member) = (wait.blocks, wait.stream, wait.member);
                key.iter()
                    .map(|_| Wait { key, blocks, stack, stream, thread, member, ..Wait::default() }.into())
                    .collect()
            }
            Action::NewGroup(pg_id) => vec![NewGroup { pg_id, stack, thread }.into()],
            Action::DestroyGroup(pg_id) => vec![DestroyGroup { pg_id, stack, thread }.into()],
            Action::EventRecord { event, stream } => vec![EventRecord { event, stream, thread, graph: None }.into()],
            Action::StreamWait { event, stream } => vec![StreamWait { event, stream, thread, graph: None }.into()],
            // It is written when its time is spent, if it is.
            Action::Compute { .. } => Vec::new(),
            Action::HostSync { stream, event } => vec![HostSync { stack, stream, thread, event }.into()],
        };
        let returns = !records.is_empty() && !call.action.is_instant();
        calls.push(Logged { entries: records.into_iter().map(Entry::untimed).collect(), key, stride: 0, returns });
    }
    for logged in &mut calls {
        logged.stride = logged.key.map_or(0, |key| last_seq[&(key.pg_id, key.is_p2p)]);
    }
    calls
}

impl crate::WrongData {
    /// `offset` is in bytes from the start of the item's output.
    pub(crate) fn at(script: &Script, launch: LaunchId, round: u32, item: &Item, offset: u64) -> Self {
        let key = script.key_of(launch, round).unwrap_or_default();
        Self {
            rank: script.program.rank,
            key,
            kind: item.transfer.kind,
            element: offset / item.transfer.element_bytes(),
        }
    }
}
