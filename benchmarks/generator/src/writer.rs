//! The records of one rank's calls.

use std::collections::HashMap;
use std::io;

use commtrace_schemas::{
    Device, Done, Dtype, End, EndState, Frame, HostSync, NewGroup, Op, OpKey, OpKind, PgId, Process, Rank, Record,
    Return, Stack, StackId, Stall, Step, StepSource, StreamId, ThreadId, ThreadStack, Wait, Waited,
};

use crate::Args;
use crate::clock::{Clock, SLOT_NS, Span};
use crate::layout::Layout;

/// The line of the host's sync at the end of a step.
pub const SYNC_LINE: u32 = 80;

pub type Sink<'a> = &'a mut dyn FnMut(Option<u64>, Record) -> io::Result<()>;

pub struct Writer<'a> {
    pub args: &'a Args,
    pub layout: &'a Layout,
    pub rank: Rank,
    pub clock: Clock,
    sink: Sink<'a>,
    seqs: HashMap<(PgId, bool), u64>,
    /// By the line of train.py.
    stacks: HashMap<u32, StackId>,
}

/// An op that has been issued.
#[derive(Clone, Copy)]
pub struct Issued {
    key: OpKey,
    span: Span,
}

impl<'a> Writer<'a> {
    /// Writes the rank's start, as far as the creation of its groups.
    pub fn start(args: &'a Args, layout: &'a Layout, rank: Rank, sink: Sink<'a>) -> io::Result<Self> {
        let (seqs, stacks) = Default::default();
        let mut writer = Self { args, layout, rank, clock: Clock::new(rank, args.seed), sink, seqs, stacks };
        let versions =
            [("torch", "2.11.0"), ("nccl", "2.28.9")].into_iter().map(|(k, v)| (k.into(), v.into())).collect();
        let host = Some(format!("node{:04}", rank.0 / 8));
        writer.put(Process { host, pid: Some(4000 + rank.0 % 8), versions, ..Process::default() })?;
        let (kind, index) = ("cuda".to_owned(), Some(rank.0 % 8));
        writer.put(Device { kind, index, tracks_completion: true, ..Device::default() })?;
        let stack = writer.stack(10)?;
        for &pg_id in if args.members_only { writer.groups() } else { &layout.ids } {
            // A file has each group once, among the world's records.
            if args.shards {
                (writer.sink)(None, layout.groups[pg_id.index()].clone().into())?;
            }
            writer.put(NewGroup { pg_id, stack, ..NewGroup::default() })?;
            writer.put(Return::default())?;
        }
        writer.clock.slot = layout.groups.len() as u64;
        Ok(writer)
    }

    /// The rank's groups, in the order of [`Layout::of_rank`].
    pub fn groups(&self) -> &'a [PgId] {
        &self.layout.of_rank[self.rank.index()]
    }

    pub fn is_culprit(&self) -> bool {
        self.rank.0 == self.args.culprit
    }

    /// An async op, with the rank's next key on its group.
    pub fn op(&mut self, pg_id: PgId, kind: OpKind, [in_count, out_count]: [u64; 2], line: u32) -> io::Result<Op> {
        let seq = *self.seqs.entry((pg_id, kind.is_p2p())).and_modify(|seq| *seq += 1).or_insert(1);
        let in_place = in_count == out_count && kind != OpKind::AllToAll;
        Ok(Op {
            key: OpKey { seq, is_p2p: kind.is_p2p(), pg_id },
            kind,
            dtype: Dtype::Bfloat16,
            in_count: Some(in_count),
            out_count: Some(out_count),
            is_async: true,
            stack: self.stack(line)?,
            in_addr: Some(self.clock.address()),
            out_addr: (self.clock.has_jitter() && !in_place && !kind.is_p2p()).then(|| self.clock.address()),
            in_place,
            root: (kind == OpKind::Broadcast).then(|| self.layout.groups[pg_id.index()].ranks[0]),
            ..Op::default()
        })
    }

    /// Issues an op, or the members of a batch, in the next slot.
    pub fn issue(&mut self, ops: impl AsRef<[Op]>) -> io::Result<Issued> {
        let key = ops.as_ref()[0].key;
        let span = self.clock.next_slot(key.pg_id);
        ops.as_ref().iter().try_for_each(|op| self.put(op.clone()))?;
        self.put(Return::default())?;
        Ok(Issued { key, span })
    }

    /// An async op, and on the next line its wait.
    pub fn run(&mut self, pg_id: PgId, kind: OpKind, counts: [u64; 2], line: u32) -> io::Result<()> {
        let op = self.op(pg_id, kind, counts, line)?;
        let issued = self.issue([op])?;
        self.wait(issued, true, line + 1)
    }

    /// An op on the caller's stream.
    pub fn run_sync(&mut self, pg_id: PgId, kind: OpKind, counts: [u64; 2], line: u32) -> io::Result<()> {
        let op = self.op(pg_id, kind, counts, line)?;
        let Issued { key, span } = self.issue([Op { is_async: false, ..op }])?;
        self.done(Done { key: Some(key), ..Done::default() }, span)
    }

    pub fn wait(&mut self, Issued { key, span }: Issued, completes: bool, line: u32) -> io::Result<()> {
        let stack = self.stack(line)?;
        self.put(Wait { key: Some(key), stack, ..Wait::default() })?;
        let reached_ns = self.clock.now_ns;
        self.put(Return::default())?;
        if completes {
            self.done(Done { key: Some(key), ..Done::default() }, span)?;
            let stalled_ns = span.done_ns.saturating_sub(reached_ns);
            (self.sink)(None, Waited { key: Some(key), stalled_ns, reached_ns: Some(reached_ns) }.into())?;
        }
        Ok(())
    }

    pub fn done(&mut self, done: Done, Span { ready_ns, done_ns, queued_ns }: Span) -> io::Result<()> {
        self.clock.now_ns = self.clock.now_ns.max(done_ns);
        let duration_ns = Some(done_ns - ready_ns);
        self.put(Done { done_ns: Some(done_ns), duration_ns, queued_ns: Some(queued_ns), ..done })
    }

    /// Enters the host's sync at the end of a step.
    pub fn sync(&mut self) -> io::Result<()> {
        let stack = self.stack(SYNC_LINE)?;
        self.put(HostSync { stack, stream: Some(StreamId(0)), ..HostSync::default() })
    }

    /// Returns from that sync, and marks the step.
    pub fn end_step(&mut self) -> io::Result<()> {
        self.put(Return::default())?;
        self.put(Step { source: StepSource::User, ..Step::default() })
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.put(End { exit_code: Some(0), ..End::new(EndState::Finished) })
    }

    /// Ends the rank, ten minutes after it stopped at this line.
    pub fn stall(&mut self, line: u32) -> io::Result<()> {
        let (since_ns, frames) = (self.clock.now_ns, frames(line));
        self.clock.now_ns += 600_000 * SLOT_NS;
        self.put(Stall {
            early: false,
            since_ns,
            threads: vec![ThreadStack { frames, thread: Some(ThreadId(0)), name: None }].into(),
        })?;
        self.put(End::new(EndState::Stalled))
    }

    pub fn stack(&mut self, line: u32) -> io::Result<Option<StackId>> {
        if !self.stacks.contains_key(&line) {
            let id = StackId(self.stacks.len() as u32);
            self.stacks.insert(line, id);
            (self.sink)(None, Stack { id, frames: frames(line) }.into())?;
        }
        Ok(self.stacks.get(&line).copied())
    }

    pub fn put(&mut self, record: impl Into<Record>) -> io::Result<()> {
        (self.sink)(Some(self.clock.tick()), record.into())
    }
}

/// A stack as deep as those of real jobs: 20 of torch's frames under two of the job's.
fn frames(line: u32) -> Vec<Frame> {
    let frame = |file: &str, line, function: &str, internal| Frame {
        file: file.into(),
        line: Some(line),
        function: function.into(),
        internal,
    };
    let torch = "/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module.py";
    let inner = (0..20).map(|depth| frame(torch, 1700 + depth, "_call_impl", true));
    inner.chain([frame("/job/train.py", line, "step", false), frame("/job/train.py", 99, "main", false)]).collect()
}
