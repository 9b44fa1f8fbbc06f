//! One rank's records. All ranks keep time by slots: an op is issued, runs and completes within one.

use std::collections::HashMap;
use std::io;

use commtrace_schemas::{
    Device, Done, Dtype, End, EndState, Frame, GraphCapture, GraphId, GraphLaunch, HostSync, NewGroup, Op, OpKey,
    OpKind, PgId, Process, Rank, Record, Return, Stack, StackId, Stall, Step, StepSource, StreamId, ThreadId,
    ThreadStack, Wait, Waited,
};

use crate::layout::{Layout, WORLD};
use crate::{Args, Hang};

pub const START_NS: u64 = 1_800_000_000_000_000_000;
const SLOT_NS: u64 = 1_000_000;
/// When in its slot an op completes.
const DONE_NS: u64 = 400_000;
const OPS_IN_A_STEP: u64 = 20;
const LAYERS: u32 = 3;
const ACTIVATIONS: u64 = 1 << 20;
const BUCKET: u64 = 6 << 20;
const GRAPH: GraphId = GraphId(0);

type Sink<'a> = &'a mut dyn FnMut(Option<u64>, Record) -> io::Result<()>;

pub fn write(args: &Args, layout: &Layout, rank: Rank, sink: Sink) -> io::Result<()> {
    let (seqs, stacks) = Default::default();
    let mut writer = Writer { args, layout, rank, sink, slot: 0, now_ns: START_NS, seqs, stacks };
    writer.set_up()?;
    let steps = args.ops.div_ceil(args.graph_ops.unwrap_or(OPS_IN_A_STEP));
    for step in 1..=steps {
        let hang = args.hang.filter(|_| step == steps);
        if args.graph_ops.is_some() { writer.decode(step, hang) } else { writer.train(hang) }?;
        if hang.is_some() {
            return writer.stall();
        }
        writer.put(Return::default())?;
        writer.put(Step { source: StepSource::User, ..Step::default() })?;
    }
    writer.put(End { exit_code: Some(0), ..End::new(EndState::Finished) })
}

struct Writer<'a> {
    args: &'a Args,
    layout: &'a Layout,
    rank: Rank,
    sink: Sink<'a>,
    slot: u64,
    now_ns: u64,
    seqs: HashMap<(PgId, bool), u64>,
    /// By the line of train.py.
    stacks: HashMap<u32, StackId>,
}

/// An op that has been issued, and when.
type Issued = (OpKey, u64);

impl Writer<'_> {
    fn set_up(&mut self) -> io::Result<()> {
        let (layout, rank) = (self.layout, self.rank.0);
        let versions = [("torch", "2.11.0"), ("nccl", "2.28.9")].map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        let host = Some(format!("node{:04}", rank / 8));
        self.put(Process { host, pid: Some(4000 + rank % 8), versions, ..Process::default() })?;
        let (kind, index) = ("cuda".to_owned(), Some(rank % 8));
        self.put(Device { kind, index, tracks_completion: true, ..Device::default() })?;
        let (own, stack) = (&layout.of_rank[self.rank.index()], self.stack(10)?);
        for group in layout.groups.iter().filter(|group| !self.args.members_only || own.contains(&group.pg_id)) {
            // A file has each group once, among the world's records.
            if self.args.shards {
                (self.sink)(None, group.clone().into())?;
            }
            self.put(NewGroup { pg_id: group.pg_id, stack, ..NewGroup::default() })?;
            self.put(Return::default())?;
        }
        self.slot = layout.groups.len() as u64;
        for &pg_id in &own[4..] {
            self.slot = layout.groups.len() as u64 + u64::from(pg_id.0);
            self.run(pg_id, OpKind::AllReduce, [1, 1], 12)?;
        }
        self.slot = 2 * layout.groups.len() as u64;
        if let Some(ops) = self.args.graph_ops {
            self.put(GraphCapture { graph: GRAPH, stream: StreamId(1), ..GraphCapture::default() })?;
            for _ in 0..ops {
                let op = self.op(own[1], OpKind::AllReduce, [4096; 2], 14)?;
                self.put(Op { graph: Some(GRAPH), stream: StreamId(1), is_async: false, ..op })?;
            }
        }
        Ok(())
    }

    /// A step, as far as the host's sync at its end.
    fn train(&mut self, hang: Option<Hang>) -> io::Result<()> {
        let [tp, _, dp] = self.layout.of_rank[self.rank.index()][1..4] else { unreachable!("a range of three") };
        let (part, whole) = (ACTIVATIONS, ACTIVATIONS * u64::from(self.args.tp));
        let mut buckets = Vec::new();
        for (backward, line) in [(false, 20), (true, 40)] {
            for layer in 0..LAYERS {
                self.run(tp, OpKind::AllGather, [part, whole], line)?;
                self.run(tp, OpKind::ReduceScatter, [whole, part], line + 2)?;
                if backward && layer + 1 < LAYERS {
                    buckets.push(self.issue(dp, OpKind::AllReduce, [BUCKET + u64::from(layer); 2], 50)?);
                }
            }
            self.shift(backward, line + 4)?;
        }
        let (fault, mut count) = (hang.filter(|_| self.rank.0 == self.args.culprit), BUCKET / 2);
        buckets.into_iter().try_for_each(|bucket| self.wait(bucket, true, 54))?;
        match fault {
            Some(Hang::Stall) => return Ok(()),
            Some(Hang::Size) => count += 1024,
            _ => {}
        }
        if fault == Some(Hang::Skip) {
            self.slot += 1;
        } else {
            let last = self.issue(dp, OpKind::AllReduce, [count; 2], 56)?;
            self.wait(last, hang.is_none() || self.layout.of_rank[self.args.culprit as usize][3] != dp, 57)?;
        }
        let norm = self.issue(WORLD, OpKind::AllReduce, [1, 1], 60)?;
        self.wait(norm, hang.is_none(), 61)?;
        self.sync()
    }

    fn decode(&mut self, launch: u64, hang: Option<Hang>) -> io::Result<()> {
        if hang.is_some() && self.rank.0 == self.args.culprit {
            return Ok(());
        }
        let (stack, began_ns) = (self.stack(70)?, self.next_slot());
        self.put(GraphLaunch { graph: GRAPH, stack, ..GraphLaunch::default() })?;
        self.put(Return::default())?;
        if hang.is_none() || self.rank.0 / self.args.tp != self.args.culprit / self.args.tp {
            self.done(Done { launch: Some(launch), ..Done::default() }, began_ns)?;
        }
        self.sync()
    }

    /// Passes activations round the pipeline, as an interleaved schedule does. A job without one broadcasts instead.
    fn shift(&mut self, backward: bool, line: u32) -> io::Result<()> {
        let own = &self.layout.of_rank[self.rank.index()];
        if self.args.pp == 1 {
            return (0..2).try_for_each(|_| self.run(own[1], OpKind::Broadcast, [ACTIVATIONS; 2], line));
        }
        let (ranks, stage) = (self.args.ranks, self.args.ranks / self.args.pp);
        let mut peers = [stage, ranks - stage].map(|step| Some(Rank((self.rank.0 + step) % ranks)));
        peers.rotate_left(usize::from(backward));
        let (send, began_ns) = (self.op(own[2], OpKind::Send, [ACTIVATIONS, 0], line)?, self.next_slot());
        let (kind, in_count, out_count) = (OpKind::Recv, Some(0), Some(ACTIVATIONS));
        self.put(Op { peer: peers[0], member: Some(0), ..send.clone() })?;
        self.put(Op { peer: peers[1], member: Some(1), kind, in_count, out_count, ..send.clone() })?;
        self.put(Return::default())?;
        self.wait((send.key, began_ns), true, line + 1)
    }

    fn run(&mut self, pg_id: PgId, kind: OpKind, counts: [u64; 2], line: u32) -> io::Result<()> {
        let issued = self.issue(pg_id, kind, counts, line)?;
        self.wait(issued, true, line + 1)
    }

    fn issue(&mut self, pg_id: PgId, kind: OpKind, counts: [u64; 2], line: u32) -> io::Result<Issued> {
        let (op, began_ns) = (self.op(pg_id, kind, counts, line)?, self.next_slot());
        let key = op.key;
        self.put(op)?;
        self.put(Return::default())?;
        Ok((key, began_ns))
    }

    fn op(&mut self, pg_id: PgId, kind: OpKind, [in_count, out_count]: [u64; 2], line: u32) -> io::Result<Op> {
        let seq = *self.seqs.entry((pg_id, kind.is_p2p())).and_modify(|seq| *seq += 1).or_insert(1);
        Ok(Op {
            key: OpKey { seq, is_p2p: kind.is_p2p(), pg_id },
            kind,
            dtype: Dtype::Bfloat16,
            in_count: Some(in_count),
            out_count: Some(out_count),
            is_async: true,
            stack: self.stack(line)?,
            // An allocator hands out another block almost every time.
            in_addr: Some(0x7f00_0000_0000 + ((self.slot % 509) << 26)),
            in_place: in_count == out_count,
            root: (kind == OpKind::Broadcast).then(|| self.layout.groups[pg_id.index()].ranks[0]),
            ..Op::default()
        })
    }

    fn wait(&mut self, (key, began_ns): Issued, completes: bool, line: u32) -> io::Result<()> {
        let stack = self.stack(line)?;
        self.put(Wait { key: Some(key), stack, ..Wait::default() })?;
        let reached_ns = self.now_ns;
        self.put(Return::default())?;
        if completes {
            let stalled_ns =
                self.done(Done { key: Some(key), ..Done::default() }, began_ns)?.saturating_sub(reached_ns);
            (self.sink)(None, Waited { key: Some(key), stalled_ns, reached_ns: Some(reached_ns) }.into())?;
        }
        Ok(())
    }

    /// Completes what began at a time, and says when.
    fn done(&mut self, done: Done, began_ns: u64) -> io::Result<u64> {
        let done_ns = began_ns - began_ns % SLOT_NS + DONE_NS;
        self.now_ns = self.now_ns.max(done_ns);
        let duration_ns = Some(done_ns - began_ns - 5_000);
        self.put(Done { done_ns: Some(done_ns), duration_ns, queued_ns: Some(0), ..done })?;
        Ok(done_ns)
    }

    fn sync(&mut self) -> io::Result<()> {
        let stack = self.stack(80)?;
        self.put(HostSync { stack, stream: Some(StreamId(0)), ..HostSync::default() })
    }

    fn stall(&mut self) -> io::Result<()> {
        let guilty = self.rank.0 == self.args.culprit;
        let stopped = guilty && (self.args.hang == Some(Hang::Stall) || self.args.graph_ops.is_some());
        let (since_ns, frames) = (self.now_ns, frames(if stopped { 55 } else { 80 }));
        self.now_ns += 600_000 * SLOT_NS;
        self.put(Stall { since_ns, threads: vec![ThreadStack { frames, thread: Some(ThreadId(0)), name: None }] })?;
        self.put(End::new(EndState::Stalled))
    }

    /// Moves on to the next slot, at which each rank is a little late, and says when that is.
    fn next_slot(&mut self) -> u64 {
        self.slot += 1;
        let late_ns = ((self.slot << 20 | u64::from(self.rank.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % 40_000;
        self.now_ns = START_NS + self.slot * SLOT_NS + late_ns;
        self.now_ns
    }

    fn stack(&mut self, line: u32) -> io::Result<Option<StackId>> {
        if !self.stacks.contains_key(&line) {
            let id = StackId(self.stacks.len() as u32);
            self.stacks.insert(line, id);
            (self.sink)(None, Stack { id, frames: frames(line) }.into())?;
        }
        Ok(self.stacks.get(&line).copied())
    }

    fn put(&mut self, record: impl Into<Record>) -> io::Result<()> {
        self.now_ns += 3_000;
        (self.sink)(Some(self.now_ns), record.into())
    }
}

/// A stack as deep as those of real jobs: 20 of torch's frames under two of the job's.
fn frames(line: u32) -> Vec<Frame> {
    let frame = |file: &str, line, function: &str, internal| Frame {
        file: file.to_owned(),
        line: Some(line),
        function: function.to_owned(),
        internal,
    };
    let torch = "/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module.py";
    let inner = (0..20).map(|depth| frame(torch, 1700 + depth, "_call_impl", true));
    inner.chain([frame("/job/train.py", line, "step", false), frame("/job/train.py", 99, "main", false)]).collect()
}
