//! Reads bytes as choices that make a trace. Most records go to all ranks alike, so that ops meet and the analyses get
//! far, and any number may be at the end of its range.

use std::collections::BTreeMap;

use commtrace_schemas::*;

const EXTREMES: [u64; 8] = [0, 1 << 31, u32::MAX as u64, 1 << 40, 1 << 62, i64::MAX as u64, 1 << 63, u64::MAX];
const KINDS: [OpKind; 13] = {
    use OpKind::*;
    [
        AllReduce,
        Send,
        Recv,
        AllGather,
        ReduceScatter,
        AllToAll,
        Broadcast,
        Reduce,
        Gather,
        Scatter,
        Barrier,
        Custom,
        Unknown,
    ]
};

struct Choices<'a> {
    rest: &'a [u8],
    now_ns: u64,
    keys: Vec<OpKey>,
}

pub fn trace(bytes: &[u8]) -> Trace {
    let mut it = Choices { rest: bytes, now_ns: 1_800_000_000_000_000_000, keys: Vec::new() };
    let world_size = it.pick(&[2, 3, 4, 1]);
    let run = Run {
        world_size,
        started_ns: it.rarely(Choices::number),
        imported_from: it.rarely(|_| "kineto".to_owned()),
        replay_backend: it.rarely(|_| "cpu".to_owned()),
        warm_up_steps: it.id(),
        ..Run::default()
    };
    let groups = (0..3).map(|pg_id| it.group(PgId(pg_id), world_size)).collect();
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    while !it.rest.is_empty() {
        let (only, is_timed) = (it.rarely(|it| u32::from(it.byte()) % world_size), it.rarely(|_| ()).is_none());
        let (t_ns, record) = (it.time(), it.record());
        for rank in (0..world_size).filter(|&rank| only.is_none_or(|only| only == rank)) {
            let t_ns = is_timed.then(|| t_ns.wrapping_add(rank.into()));
            ranks.entry(Rank(rank)).or_default().push(Entry { t_ns, record: as_of(rank, record.clone()) });
        }
    }
    Trace::from_records(run, groups, ranks)
}

/// Rank 1 is at the other end of rank 0's messages.
fn as_of(rank: u32, mut record: Record) -> Record {
    if let (1, Record::Op(op @ Op { kind: OpKind::Send | OpKind::Recv, peer: Some(Rank(1)), .. })) = (rank, &mut record)
    {
        (op.kind, op.peer) = (if op.kind == OpKind::Send { OpKind::Recv } else { OpKind::Send }, Some(Rank(0)));
    }
    record
}

impl Choices<'_> {
    fn byte(&mut self) -> u8 {
        self.rest.split_off_first().copied().unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[usize::from(self.byte()) % among.len()]
    }

    fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    fn rarely<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.byte() >= 224).then(|| make(self))
    }

    fn mostly<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.byte() < 224).then(|| make(self))
    }

    fn list<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.byte() % 5).map(|_| make(self)).collect()
    }

    fn number(&mut self) -> u64 {
        self.rarely(|it| it.pick(&EXTREMES)).unwrap_or_else(|| self.pick(&[12, 24, 48, 0, 1, 2, 3, 120_000]))
    }

    fn id(&mut self) -> u32 {
        self.rarely(|it| it.pick(&[1, 1, 1, 2, 2, 3, 7, u32::MAX])).unwrap_or(0)
    }

    fn rank(&mut self) -> Rank {
        Rank(self.id() ^ 1)
    }

    fn time(&mut self) -> u64 {
        self.now_ns += self.pick(&[10, 5_000, 2_000_000, 0]);
        if self.byte() >= 248 { self.pick(&EXTREMES) } else { self.now_ns }
    }

    /// That of one of the last ops.
    fn key(&mut self) -> OpKey {
        let back = self.id() as usize;
        self.keys.iter().rev().nth(back).copied().unwrap_or_default()
    }

    fn graph(&mut self) -> Option<GraphId> {
        self.rarely(|it| GraphId(it.id()))
    }

    fn group(&mut self, pg_id: PgId, world_size: u32) -> Group {
        Group {
            pg_id,
            ranks: self.rarely(|it| it.list(Self::rank)).unwrap_or_else(|| (0..world_size).map(Rank).collect()),
            backend: Some(self.pick(&["nccl", "nccl", "gloo"]).to_owned()),
            init: self.pick(&[Init::Lazy, Init::Eager, Init::Unknown]),
            parent: self.rarely(|it| PgId(it.id())),
            guessed: self.rarely(|_| ()).is_some(),
            comm_id: self.rarely(|_| "1".to_owned()),
            ..Group::default()
        }
    }

    fn op(&mut self) -> Op {
        let (kind, count) = (self.pick(&KINDS), self.number());
        let seq = self.rarely(Self::number).unwrap_or(self.keys.len() as u64 + 1);
        let new = OpKey { seq, is_p2p: kind.is_p2p(), pg_id: PgId(self.id()) };
        let key = self.rarely(Self::key).unwrap_or(new);
        self.keys.push(key);
        Op {
            key,
            kind,
            dtype: self.pick(&[Dtype::Float32, Dtype::Uint8, Dtype::Complex128, Dtype::Bfloat16, Dtype::Unknown]),
            in_count: self.mostly(|_| count),
            out_count: self.pick(&[Some(count), Some(count), None, count.checked_mul(2), Some(count / 2)]),
            is_async: self.flag(),
            in_addr: self.mostly(Self::number),
            out_addr: self.rarely(Self::number),
            peer: self.mostly(Self::rank).filter(|_| kind.is_p2p() || kind == OpKind::Custom),
            member: self.rarely(Self::id),
            root: self.mostly(Self::rank),
            tag: self.rarely(Self::number).unwrap_or(0).cast_signed(),
            in_splits: self.rarely(|it| it.list(Self::number)).unwrap_or_default(),
            out_splits: self.rarely(|it| it.list(Self::number)).unwrap_or_default(),
            graph: self.graph(),
            like: (kind == OpKind::Custom).then(|| self.pick(&KINDS)),
            ..Op::default()
        }
    }

    fn counts(&mut self) -> Counts {
        let channel = |it: &mut Self| ChannelCounts {
            peer: it.rank(),
            sent: it.number(),
            received: it.number(),
            ..ChannelCounts::default()
        };
        let group = |it: &mut Self| GroupCounts {
            pg_id: PgId(it.id()),
            collectives: it.number(),
            channels: it.list(channel),
            digest: it.id(),
            balance: Some(it.id()),
        };
        Counts {
            groups: self.list(group),
            steps: self.number(),
            launches: self.number(),
            longest_gap_ns: self.number(),
        }
    }

    fn record(&mut self) -> Record {
        let (stream, thread, stack) = (StreamId(self.id()), ThreadId(self.id()), Some(StackId(self.id())));
        let (id, frame) = (self.id(), |it: &mut Self| Frame { line: Some(it.id()), ..Frame::default() });
        match self.byte() % 48 {
            0..12 => Op { stream, thread, stack, ..self.op() }.into(),
            12..16 => {
                let (key, blocks, member, graph) =
                    (self.mostly(Self::key), self.flag(), self.rarely(Self::id), self.graph());
                Wait { key, blocks, stack, stream, thread, member, graph, by_future: false }.into()
            }
            16..20 => Return { thread, failed: id != 0 }.into(),
            20..24 => Done {
                key: self.mostly(Self::key),
                done_ns: self.mostly(Self::time),
                duration_ns: self.mostly(Self::number),
                queued_ns: self.mostly(Self::number),
                launch: self.rarely(Self::number),
                ..Done::default()
            }
            .into(),
            24..28 => Step { source: StepSource::User, thread, stream, ..Step::default() }.into(),
            28 => NewGroup { pg_id: PgId(id), stack, thread }.into(),
            29 => DestroyGroup { pg_id: PgId(id), stack, thread }.into(),
            30 => GraphCapture { graph: GraphId(id), stream, stack, thread }.into(),
            31 | 32 => GraphLaunch { graph: GraphId(id), stack, stream, thread }.into(),
            33 => EventRecord { event: EventId(id), stream, thread, graph: self.graph() }.into(),
            34 => StreamWait { event: EventId(id), stream, thread, graph: self.graph() }.into(),
            35 => Compute { duration_ns: self.number(), stream, thread }.into(),
            36 => {
                HostSync { stack, stream: self.mostly(|_| stream), thread, event: self.rarely(|_| EventId(id)) }.into()
            }
            37 => {
                Waited { key: Some(self.key()), stalled_ns: self.number(), reached_ns: self.mostly(Self::time) }.into()
            }
            38 => {
                Reached { call_ns: self.now_ns - self.pick(&[10, 5_000]), lag_ns: self.number(), passed: self.flag() }
                    .into()
            }
            39 => {
                let (key, peer, member, graph) = (self.key(), self.rank(), self.rarely(Self::id), self.graph());
                let (is_send, tag) = (self.flag(), self.rarely(Self::number).unwrap_or(0).cast_signed());
                Source { key, peer, member, graph, is_send, tag }.into()
            }
            40 => {
                let (duration_ns, memory_bytes) = (self.mostly(Self::number), self.mostly(Self::number));
                Communicator { pg_id: PgId(id), duration_ns, memory_bytes, peer: self.rarely(Self::rank) }.into()
            }
            41 => Clock { offset_ns: self.number().cast_signed(), error_ns: self.mostly(Self::number) }.into(),
            42 => self.counts().into(),
            43 => Stall { since_ns: self.time(), ..Default::default() }.into(),
            44 => Stack { id: StackId(id), frames: self.list(frame) }.into(),
            45 => Thread { id: thread, caller: Some(ThreadId(id)), ..Thread::default() }.into(),
            46 => Device { kind: "cuda".to_owned(), tracks_completion: true, ..Device::default() }.into(),
            _ => {
                let state = self.pick(&[EndState::Finished, EndState::Died, EndState::Stalled, EndState::Running]);
                let signal = self.rarely(|it| it.number() as i32);
                End { signal, heartbeat_ns: self.mostly(Self::time), ..End::new(state) }.into()
            }
        }
    }
}
