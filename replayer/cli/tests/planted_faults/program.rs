//! Random healthy programs. All ranks follow one global order of events, so none can wait for ever.

use std::collections::{BTreeMap, HashMap};

use commtrace_schemas::{
    Dtype, End, EndState, Entry, Frame, Group, Init, Op, OpKey, OpKind, PgId, Rank, Run, Stack, StackId, Trace, Wait,
};
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};

/// Two groups that every program has, both of all ranks.
pub const WORLD: PgId = PgId(0);
pub const TWIN: PgId = PgId(1);

#[derive(Clone, Debug)]
pub struct Program {
    pub groups: Vec<Group>,
    pub ranks: Vec<RankProgram>,
    /// How many events every rank's calls are numbered from.
    pub events: usize,
}

#[derive(Clone, Debug)]
pub struct RankProgram {
    pub calls: Vec<Call>,
    pub end: End,
}

#[derive(Clone, Debug)]
pub struct Call {
    /// Its place in the global order.
    pub event: usize,
    pub line: u32,
    pub op: Op,
    /// For an async op, how many calls come before its wait. `None` if there is no wait.
    pub wait_after: Option<usize>,
}

#[derive(Clone, Debug)]
struct Event {
    kind: OpKind,
    group: Index,
    /// The root, or the sender and the receiver.
    ranks: [Index; 2],
    count: u64,
    dtype: Dtype,
    wait_after: Option<usize>,
}

pub fn op(kind: OpKind, group: &Group, count: u64) -> Op {
    let whole = count * group.ranks.len() as u64;
    let (in_count, out_count) = match kind {
        OpKind::AllGather => (count, whole),
        OpKind::ReduceScatter => (whole, count),
        OpKind::AllToAll => (whole, whole),
        OpKind::Send => (count, 0),
        OpKind::Recv => (0, count),
        OpKind::Barrier => (0, 0),
        _ => (count, count),
    };
    let key = OpKey { seq: 0, is_p2p: kind.is_p2p(), pg_id: group.pg_id };
    let (in_count, out_count, is_async) = (Some(in_count), Some(out_count), kind.is_p2p());
    Op { key, kind, dtype: Dtype::Float32, in_count, out_count, is_async, ..Op::default() }
}

fn event() -> impl Strategy<Value = Event> {
    use OpKind::*;
    let kind = select(&[AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Barrier, Send, Send][..]);
    let dtype = select(&[Dtype::Float32, Dtype::Bfloat16, Dtype::Int64][..]);
    (kind, any::<(Index, [Index; 2])>(), 1..4u64, dtype, proptest::option::of(0..3usize)).prop_map(
        |(kind, (group, ranks), count, dtype, wait_after)| Event { kind, group, ranks, count, dtype, wait_after },
    )
}

/// A loop of a few steps over three to seven ranks, on gloo or on NCCL with either init, and then a barrier.
pub fn healthy() -> impl Strategy<Value = Program> {
    (3..8u32).prop_flat_map(|world| {
        let all: Vec<_> = (0..world).map(Rank).collect();
        let subgroups = proptest::collection::vec(subsequence(all.clone(), 2..=all.len()), 0..3);
        let library = select(&[("gloo", Init::Eager), ("nccl", Init::Eager), ("nccl", Init::Lazy)][..]);
        (subgroups, library, proptest::collection::vec(event(), 1..7), 2..5usize).prop_map(
            move |(subgroups, (backend, init), body, steps)| {
                let group = |(id, ranks)| Group {
                    pg_id: PgId(id),
                    ranks,
                    backend: Some(backend.into()),
                    init,
                    ..Group::default()
                };
                let groups = (0..).zip([all.clone(), all.clone()].into_iter().chain(subgroups)).map(group).collect();
                Program::new(groups, &body, steps)
            },
        )
    })
}

impl Program {
    fn new(groups: Vec<Group>, body: &[Event], steps: usize) -> Self {
        let rank = RankProgram { calls: Vec::new(), end: End::new(EndState::Finished) };
        let mut ranks = vec![rank; groups[0].ranks.len()];
        let events = body.iter().zip(1..).cycle().take(steps * body.len());
        for (event, (Event { kind, group, ranks: [a, b], count, dtype, wait_after }, line)) in events.enumerate() {
            let group = group.get(&groups);
            let mut add = |rank: Rank, line, op: Op| {
                let op = Op { dtype: *dtype, is_async: op.is_async || wait_after.is_some(), ..op };
                let wait_after = op.is_async.then(|| wait_after.unwrap_or(0));
                ranks[rank.index()].calls.push(Call { event, line, op, wait_after });
            };
            let first = *a.get(&group.ranks);
            if *kind == OpKind::Send {
                let others: Vec<_> = group.ranks.iter().copied().filter(|&rank| rank != first).collect();
                let second = *b.get(&others);
                add(first, line, Op { peer: Some(second), ..op(OpKind::Send, group, *count) });
                add(second, line + 50, Op { peer: Some(first), ..op(OpKind::Recv, group, *count) });
            } else {
                // The root of an op is often in a branch of its own.
                let root = kind.has_root().then_some(first);
                for &rank in &group.ranks {
                    add(rank, line + 50 * u32::from(root == Some(rank)), Op { root, ..op(*kind, group, *count) });
                }
            }
        }
        let mut program = Self { ranks, events: steps * body.len(), groups };
        program.insert(program.events, 99, |_, groups| vec![op(OpKind::Barrier, &groups[WORLD.index()], 0)]);
        program
    }

    /// Gives each rank more ops from one line, before the event with this number.
    pub fn insert(&mut self, event: usize, line: u32, ops: impl Fn(Rank, &[Group]) -> Vec<Op>) {
        for (rank, RankProgram { calls, .. }) in (0..).map(Rank).zip(&mut self.ranks) {
            let at = calls.partition_point(|call| call.event < event);
            let call = |op: Op| Call { event, line, wait_after: op.is_async.then_some(0), op };
            calls.splice(at..at, ops(rank, &self.groups).into_iter().map(call));
        }
    }

    pub fn trace(&self) -> Trace {
        let run = Run { world_size: self.ranks.len() as u32, ..Run::default() };
        let ranks: BTreeMap<_, _> = (0..).map(Rank).zip(self.ranks.iter().map(RankProgram::entries)).collect();
        Trace::from_records(run, self.groups.clone(), ranks)
    }
}

impl RankProgram {
    fn entries(&self) -> Vec<Entry> {
        let (mut entries, mut counters, mut waits) = (Vec::new(), HashMap::<_, u64>::new(), Vec::new());
        for (index, call) in self.calls.iter().enumerate() {
            let (id, frame) = (StackId(call.line), Frame::from_site(&format!("job.py:{}", call.line)));
            let seq = *counters.entry(call.op.key).and_modify(|seq| *seq += 1).or_insert(1);
            let key = OpKey { seq, ..call.op.key };
            entries.push(Entry::untimed(Stack { id, frames: vec![frame] }));
            entries.push(Entry::untimed(Op { key, stack: Some(id), ..call.op.clone() }));
            waits.extend(call.wait_after.map(|calls| ((index + calls).min(self.calls.len() - 1), key)));
            let due = waits.extract_if(.., |&mut (due, _)| due == index);
            entries.extend(due.map(|(_, key)| Entry::untimed(Wait { key: Some(key), ..Wait::default() })));
        }
        entries.push(Entry::untimed(self.end.clone()));
        entries
    }
}
